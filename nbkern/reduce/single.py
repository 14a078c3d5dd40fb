"""Operations that are one fold with one result."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nbkern.dispatch.call import Call
from nbkern.memory.array import Array, allocate
from nbkern.memory.layout import Layout, Shape
from nbkern.reduce.engine.fold import Fold
from nbkern.reduce.engine.plan import plan, run
from nbkern.runtime.access import claim_again
from nbkern.runtime.context import current
from nbkern.runtime.kernel import Launch

_PLAIN = {int, float, bool, type(None)}


def _can_be_a_key(options: Sequence[Any]) -> bool:
    """A cache tells 1 from 1.0, but not inside a tuple."""
    return all(type(each) in _PLAIN or (type(each) is tuple and {int} >= set(map(type, each))) for each in options)


class Task(NamedTuple):
    fold: Fold
    axes: Shape
    result: Layout
    words: Shape = ()
    flat: bool = False
    """Whether it is along the only axis of the input in C order."""


class Reduction:
    """`analyze(operation, *layouts, *options)` checks a call and gives its task. An absent array's layout is None."""

    def __init__(self, name: str, parameters: Sequence[str], analyze: Callable[..., Task]) -> None:
        self.name, self.parameters, self._analyze = name, parameters, analyze
        self._task = lru_cache(maxsize=512, typed=True)(analyze)

    @lru_cache(maxsize=1024, typed=True)  # noqa: B019  # every instance lives as long as its module
    def _shortcut(self, processors: int, *given: Any) -> tuple[Launch | None, Layout, Shape]:
        fold, axes, result, words, flat = self._task(self.name, *given)
        layouts = filter(None, given[: len(self.parameters)])
        return None if flat else plan(fold, axes, processors, *layouts, result), result, words

    def apply(self, inputs: Sequence[Any], options: Sequence[Any], out: Any) -> Any:
        """On Arrays that have nothing to wait for, a call like an earlier one goes straight to its launch."""
        stream, hashable = current().stream, _PLAIN.issuperset(map(type, options)) or _can_be_a_key(options)
        if out is not None or not hashable:
            return self._dispatch(inputs, options, out, hashable)
        marks, addresses = stream.marks, []
        layouts: list[Layout | None] = []
        for x in inputs:
            if type(x) is Array and (x.owner.sole is stream or x.owner.is_ready(stream, False)):
                layouts.append(x.layout)
                addresses.append(x.address)
            elif x is None and addresses:
                layouts.append(None)
            else:
                return self._dispatch(inputs, options, out, hashable)
        launch, layout, words = self._shortcut(stream.device.multiprocessors, *layouts, *options)
        if launch is None:
            return self._dispatch(inputs, options, out, hashable)
        out = allocate(layout, stream)
        launch(*addresses, out.address, *words)
        if stream.marks != marks:
            claim_again(stream, [(x.owner, False) for x in inputs if x is not None])
        return out

    def _dispatch(self, inputs: Sequence[Any], options: Sequence[Any], out: Any, hashable: bool) -> Any:
        call = Call(self.name)
        given = [None if i and x is None else call.input(self.parameters[i], x) for i, x in enumerate(inputs)]
        layouts, (x, *sides) = [None if x is None else x.layout for x in given], [x for x in given if x is not None]
        fold, axes, layout, words, flat = (self._task if hashable else self._analyze)(self.name, *layouts, *options)
        result = call.checked_result(out, layout, sides, (x,)) if fold.emit else call.checked_result(out, layout, (x,))
        run(call, fold, axes, (x.reshape(-1), result.reshape(())) if flat else (x, *sides, result), words)
        return call.finish()[0]
