"""Lists of arrays, as arguments and as results."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.overlap import overlaps
from nbkern.dtypes import is_float
from nbkern.memory.array import Array, allocate
from nbkern.memory.layout import Layout, dense_layout, dense_like
from nbkern.runtime.usage import Memory

_ALIGNMENT = 256


class Places:
    """Where a list's arrays lie. They come from `_places`, which shares them, so they hash by identity."""

    __slots__ = ("addresses", "layouts")

    def __init__(self, layouts: tuple[Layout, ...], addresses: tuple[int, ...]) -> None:
        self.layouts, self.addresses = layouts, addresses

    def arrays(self) -> list[Array]:
        """They serve only to compare addresses."""
        nobody = Memory()
        return [Array(address, layout, nobody) for address, layout in zip(self.addresses, self.layouts, strict=True)]


_places = lru_cache(maxsize=256)(Places)


class Column:
    """A list of device arrays."""

    __slots__ = ("arrays", "layouts", "places")

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays, self.places = (
            arrays,
            _places(tuple([x.layout for x in arrays]), tuple([x.address for x in arrays])),
        )
        self.layouts = self.places.layouts


def listed(operation: str, name: str, given: Any) -> Sequence[Any]:
    if type(given) is list or type(given) is tuple:
        return given
    if hasattr(given, "shape") or isinstance(given, str | dict) or not np.iterable(given):
        raise TypeError(f"{operation}: {name} is a {type(given).__name__}; it takes a list of arrays")
    return list(given)


def all_ours(given: Sequence[Any]) -> bool:
    return set(map(type, given)) == {Array}


def input_column(call: Call, name: str, given: Any) -> Column:
    given = listed(call.operation, name, given)
    if not all_ours(given):
        return Column([call.input(f"{name}[{i}]", x) for i, x in enumerate(given)])
    call.on_host = False
    call.use_all(name, [x.owner for x in given], False)
    return Column(given)


@lru_cache(maxsize=64)
def _side_by_side(sources: tuple[Layout, ...], dtype: np.dtype) -> tuple[Layout, list[tuple[int, Layout]]]:
    size, parts = 0, []
    for source in sources:
        parts.append((size, dense_like(source, dtype)))
        size += -(-parts[-1][1].nbytes // _ALIGNMENT) * _ALIGNMENT
    return dense_layout((size // dtype.itemsize,), dtype), parts


def arrays_like(column: Column, dtype: np.dtype, make: Callable[[Layout], Array] = allocate) -> list[Array]:
    """New arrays of these shapes and axis orders, in one allocation."""
    whole, parts = _side_by_side(column.layouts, dtype)
    block = make(whole)
    return [Array(block.address + offset, layout, block.owner) for offset, layout in parts]


def overlapping(arrays: Sequence[Array]) -> Iterator[tuple[int, int]]:
    """Pairs of indices, the lower first. Only arrays whose spans meet are compared."""
    spans = [(x.address + x.layout.low, x.address + x.layout.high, i) for i, x in enumerate(arrays) if x.layout.size]
    still_open: list[tuple[int, int]] = []
    for start, end, i in sorted(spans):
        still_open = [each for each in still_open if each[0] > start]
        for _, j in still_open:
            if overlaps(arrays[i], arrays[j]):
                yield min(i, j), max(i, j)
        still_open.append((end, i))


def require_separate(operation: str, names: Sequence[str], arrays: Sequence[Array]) -> None:
    for i, j in overlapping(arrays):
        raise ValueError(f"{operation}: {names[i]} and {names[j]} share memory; it takes separate arrays")


def require_floats(operation: str, name: str, layouts: Sequence[Layout]) -> None:
    for i, each in enumerate(layouts):
        if not is_float(each.dtype):
            raise TypeError(f"{operation}: {name}[{i}] has type {each.dtype}; it takes floats")


def require_shapes(operation: str, name: str, given: Sequence[Any], other: str, wanted: Sequence[Any]) -> None:
    if len(given) != len(wanted):
        raise ValueError(
            f"{operation}: {name} has {len(given)} arrays; it takes one for each of the {len(wanted)} in {other}"
        )
    for i, (own, theirs) in enumerate(zip(given, wanted, strict=True)):
        if own.shape != theirs.shape:
            raise ValueError(
                f"{operation}: {name}[{i}] has shape {own.shape}; it takes that of {other}[{i}], {theirs.shape}"
            )
