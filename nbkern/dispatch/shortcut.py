"""Operations whose launch follows from the layouts of their arrays and a few options."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from nbkern.memory.array import Array, allocate
from nbkern.memory.layout import Layout, Shape
from nbkern.runtime.access import claim_again
from nbkern.runtime.context import current
from nbkern.runtime.kernel import Launch

_PLAIN = {int, float, bool, str, type(None)}


def _can_be_a_key(options: Sequence[Any]) -> bool:
    """A cache tells 1 from 1.0, but not inside a tuple."""
    return all(type(each) in _PLAIN or (type(each) is tuple and {int} >= set(map(type, each))) for each in options)


class Operation:
    def shortcut(self, processors: int, *given: Any) -> tuple[Launch | None, Layout, Shape]:
        """For these layouts and options: the launch if one will do, the result's layout, and the launch's words."""
        raise NotImplementedError

    def dispatch(self, inputs: Sequence[Any], options: Sequence[Any], out: Any, hashable: bool) -> Any:
        """The operation on any arguments."""
        raise NotImplementedError

    @lru_cache(maxsize=1024, typed=True)  # noqa: B019  # every instance lives as long as its module
    def _remembered(self, *given: Any) -> tuple[Launch | None, Layout, Shape]:
        return self.shortcut(*given)

    def apply(self, inputs: Sequence[Any], options: Sequence[Any], out: Any) -> Any:
        """On Arrays that have nothing to wait for, a call like an earlier one goes straight to its launch."""
        stream, hashable = current().stream, _PLAIN.issuperset(map(type, options)) or _can_be_a_key(options)
        if out is not None or not hashable:
            return self.dispatch(inputs, options, out, hashable)
        marks, addresses = stream.marks, []
        layouts: list[Layout | None] = []
        for x in inputs:
            if type(x) is Array and (x.owner.sole is stream or x.owner.is_ready(stream, False)):
                layouts.append(x.layout)
                addresses.append(x.address)
            elif x is None and addresses:
                layouts.append(None)
            else:
                return self.dispatch(inputs, options, out, hashable)
        launch, layout, words = self._remembered(stream.device.multiprocessors, *layouts, *options)
        if launch is None:
            return self.dispatch(inputs, options, out, hashable)
        out = allocate(layout, stream)
        launch(*addresses, out.address, *words)
        if stream.marks != marks:
            claim_again(stream, [(x.owner, False) for x in inputs if x is not None])
        return out
