"""Operations whose launch follows from the layouts of their arrays and a few options."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from nbkern.memory.array import Array, allocate
from nbkern.memory.interchange import tensors_at_hand
from nbkern.memory.layout import Layout, Shape
from nbkern.runtime.access import claim_again
from nbkern.runtime.context import current
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Launch

MOST_REMEMBERED = 512
_PLAIN = {int, float, bool, str, type(None)}


def remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    """For a cache that is filled by hand. It starts again when it is full."""
    if len(cache) >= MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


class _Floats(tuple[float, ...]):
    """A cache tells 1 from 1.0, but not inside a tuple."""


_SEQUENCES: dict[frozenset[type], type] = {
    frozenset([int]): tuple,
    frozenset([int, type(None)]): tuple,
    frozenset([float]): _Floats,
}


def _as_keys(options: Sequence[Any]) -> list[Any] | None:
    """Options that mean the same, and that a cache cannot mistake for others."""
    keys = []
    for each in options:
        if type(each) in _PLAIN:
            keys.append(each)
        elif isinstance(each, tuple | list) and (kind := _SEQUENCES.get(frozenset(map(type, each)))):
            keys.append(kind(each))
        else:
            return None
    return keys


class Operation:
    """`analyze(name, *layouts, *options)` checks a call. An absent array's layout is None."""

    def __init__(self, name: str, analyze: Callable[..., Any]) -> None:
        self.name = name
        self._analyses = analyze, lru_cache(maxsize=1024, typed=True)(analyze)

    def analysis(self, given: Sequence[Any], hashable: bool = True) -> Any:
        return self._analyses[hashable](self.name, *given)

    def shortcut(self, gpu: Device, *given: Any) -> tuple[Launch | None, Layout, Shape]:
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
        stream, keys = current().stream, options if _PLAIN.issuperset(map(type, options)) else _as_keys(options)
        if out is not None or keys is None:
            return self.dispatch(inputs, keys or options, out, keys is not None)
        marks, addresses = stream.marks, []
        layouts: list[Layout | None] = []
        for x in inputs:
            if type(x) is Array and (x.owner.sole is stream or x.owner.is_ready(stream, False)):
                layouts.append(x.layout)
                addresses.append(x.address)
            elif x is None and addresses:
                layouts.append(None)
            elif arrays := tensors_at_hand(inputs, stream):
                return self.apply(arrays, options, None)
            else:
                return self.dispatch(inputs, keys, out, True)
        launch, layout, words = self._remembered(stream.device, *layouts, *keys)
        if launch is None:
            return self.dispatch(inputs, keys, out, True)
        out = allocate(layout, stream)
        launch(*addresses, out.address, *words)
        if stream.marks != marks:
            claim_again(stream, [(x.owner, False) for x in inputs if x is not None])
        return out
