"""Operations that are one fold with one result."""

from collections.abc import Callable, Sequence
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
    """Its analysis is a `Task`."""

    def __init__(self, name: str, parameters: Sequence[str], analyze: Callable[..., Task]) -> None:
        super().__init__(name, analyze)
        self.parameters = parameters

    def shortcut(self, gpu: Device, *given: Any) -> tuple[Launch | None, Layout, Shape]:
        fold, axes, result, words, flat = self.analysis(given)
        layouts = filter(None, given[: len(self.parameters)])
        return None if flat else plan(fold, axes, gpu.multiprocessors, *layouts, result), result, words

    def dispatch(self, inputs: Sequence[Any], options: Sequence[Any], out: Any, hashable: bool) -> Any:
        call = Call(self.name)
        given = [None if i and x is None else call.input(self.parameters[i], x) for i, x in enumerate(inputs)]
        layouts, (x, *sides) = [None if x is None else x.layout for x in given], [x for x in given if x is not None]
        fold, axes, layout, words, flat = self.analysis((*layouts, *options), hashable)
        result = call.checked_result(out, layout, sides, (x,)) if fold.emit else call.checked_result(out, layout, (x,))
        run(call, fold, axes, (x.reshape(-1), result.reshape(())) if flat else (x, *sides, result), words)
        return call.finish()[0]
