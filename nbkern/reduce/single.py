"""Operations that are one fold with one result."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nbkern.dispatch.call import Call
from nbkern.dispatch.shortcut import Operation
from nbkern.memory.layout import Layout, Shape
from nbkern.reduce.engine.fold import Fold
from nbkern.reduce.engine.plan import plan, run
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Launch


class Task(NamedTuple):
    fold: Fold
    axes: Shape
    result: Layout
    words: Shape = ()
    flat: bool = False
    """Whether it is along the only axis of the input in C order."""


class Reduction(Operation):
    """`analyze(operation, *layouts, *options)` checks a call and gives its task. An absent array's layout is None."""

    def __init__(self, name: str, parameters: Sequence[str], analyze: Callable[..., Task]) -> None:
        self.name, self.parameters, self._analyze = name, parameters, analyze
        self._task = lru_cache(maxsize=512, typed=True)(analyze)

    def shortcut(self, gpu: Device, *given: Any) -> tuple[Launch | None, Layout, Shape]:
        fold, axes, result, words, flat = self._task(self.name, *given)
        layouts = filter(None, given[: len(self.parameters)])
        return None if flat else plan(fold, axes, gpu.multiprocessors, *layouts, result), result, words

    def dispatch(self, inputs: Sequence[Any], options: Sequence[Any], out: Any, hashable: bool) -> Any:
        call = Call(self.name)
        given = [None if i and x is None else call.input(self.parameters[i], x) for i, x in enumerate(inputs)]
        layouts, (x, *sides) = [None if x is None else x.layout for x in given], [x for x in given if x is not None]
        fold, axes, layout, words, flat = (self._task if hashable else self._analyze)(self.name, *layouts, *options)
        result = call.checked_result(out, layout, sides, (x,)) if fold.emit else call.checked_result(out, layout, (x,))
        run(call, fold, axes, (x.reshape(-1), result.reshape(())) if flat else (x, *sides, result), words)
        return call.finish()[0]
