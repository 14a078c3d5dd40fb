"""Every operation's random calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nbkern.cli.sweep import elementwise_draws, list_draws, product_draws, reduction_draws, vision_draws
from nbkern.cli.sweep.dice import USUAL, Dice
from nbkern.cli.sweep.trial import Trial

_MODULES: tuple[Any, ...] = elementwise_draws, reduction_draws, list_draws, product_draws, vision_draws
DRAWS: dict[str, Callable[[Dice], Trial]] = {name: each for module in _MODULES for name, each in module.DRAWS.items()}


class Draw(NamedTuple):
    seed: int
    operation: str
    number: int

    @property
    def size(self) -> str:
        dice = Dice(*self)
        return "tiny" if dice.tiny else "large" if dice.work > USUAL // 8 else "middle"

    def trial(self) -> Trial:
        return DRAWS[self.operation](Dice(*self))
