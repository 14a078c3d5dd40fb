"""Random shapes, types and layouts, of the kinds that programs have."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from nbkern.cli.sweep.trial import Input

USUAL = 1 << 26
"""Elements, as in the benchmark's rows."""
TINY = 4096
OPERATIONS_PER_ELEMENT = 2048
"""Makes a bfloat16 product of 4096 x 4096 x 4096 the usual size."""

_TINY, _MIDDLE, _LARGE, _TENFOLD = (64, TINY), (TINY, USUAL // 8), (USUAL // 4, 2 * USUAL), (10 * USUAL, 10 * USUAL)
SIZES = (_TINY, _LARGE, _MIDDLE, _LARGE) * 3 + (_TINY, _LARGE, _LARGE, _LARGE) + (_TINY, _LARGE, _LARGE, _TENFOLD)


class Dice(random.Random):
    """For one draw. Its place in the series fixes the range of `work`, which is counted in elements."""

    def __init__(self, seed: int, operation: str, draw: int) -> None:
        super().__init__(f"{seed} {operation} {draw}")
        self.work = self.between(*SIZES[draw % len(SIZES)])
        self.tiny = self.work <= TINY
        self.round = self.chance(0.5)
        """Whether its lengths are multiples of 8 or more."""

    def chance(self, share: float) -> bool:
        return self.random() < share

    def between(self, low: float, high: float) -> int:
        """Evenly over the logarithm."""
        return round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))

    def rounded(self, length: float) -> int:
        unit = 1 if not self.round or length < 8 else 8 if length < 256 else 64
        return max(1, round(length / unit)) * unit

    def length(self, low: float, high: float) -> int:
        return self.rounded(self.between(low, high))

    def float_type(self, wide: bool = True) -> str:
        """With float64, the work halves."""
        dtype = self.choices(["float32", "float16", "bfloat16", "float64"], [4, 2, 3, wide])[0]
        self.work //= 1 + (dtype == "float64")
        return dtype

    def sides(self, count: int, cost: Callable[..., float] | None = None, evenness: float = 2) -> tuple[int, ...]:
        """Lengths whose `cost`, by default their product, is about the work."""
        shares, low, high = [self.gammavariate(evenness, 1) for _ in range(count)], 0.0, 64.0
        for _ in range(40):
            middle = (low + high) / 2
            sides = [2 ** (middle * share / sum(shares)) for share in shares]
            low, high = (middle, high) if (cost(*sides) if cost else math.prod(sides)) < self.work else (low, middle)
        return tuple(map(self.rounded, sides))

    def shape(self, ranks: Sequence[int] = (1, 2, 2, 3, 4)) -> tuple[int, ...]:
        return self.sides(self.choice(ranks))

    def image_shape(self, channels: int, cost: float = 1, least: int = 7) -> tuple[int, int, int, int]:
        """`cost` is the work for each element."""
        pixels = self.work / cost / channels
        side = self.between(least, min(1500, math.sqrt(pixels)))
        height, width = (max(least, self.rounded(side * self.uniform(0.75, 1.33))) for _ in range(2))
        return max(1, round(pixels / height / width)), channels, height, width

    def channels(self, most: int = 1024) -> int:
        return self.randint(1, 4) if self.tiny else 3 if self.chance(0.2) else self.length(8, min(most, self.work / 64))

    def array(self, shape: Sequence[int], dtype: str, orders: Sequence[Any] | None = None, **more: Any) -> Input:
        """Most are dense and aligned. `orders` are the axis orders to choose from; by default any, but mostly C's."""
        axes = range(len(shape))
        order = self.choice(orders) if orders else self.sample(axes, len(axes)) if self.chance(0.2) else ()
        margin = self.choice([1, 3, 8, 64]) * self.chance(0.12) if len(shape) > 1 else 0
        margin = min(margin, shape[order[-1] if order else -1])
        offset = self.choice([1, 2, 3]) * self.chance(0.12)
        return Input(tuple(shape), dtype, () if list(order) == list(axes) else tuple(order), margin, offset, **more)

    def images(self, shape: Sequence[int], dtype: str) -> Input:
        return self.array(shape, dtype, [(), (0, 2, 3, 1)])

    def sizes(self, parts: int) -> list[int]:
        """Very uneven ones, that add up to about the work."""
        weights = [self.between(1, 10_000) for _ in range(parts)]
        return [self.rounded(self.work * weight / sum(weights)) for weight in weights]
