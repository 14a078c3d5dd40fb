"""Lists of arrays, as arguments and as results."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from nbkern.dispatch.call import AnyArray, Call
from nbkern.dispatch.lists import Described, at_once, placed
from nbkern.dispatch.overlap import overlaps, start_of
from nbkern.dtypes import is_float
from nbkern.memory.array import Array, allocate
from nbkern.memory.interchange import layout_of
from nbkern.memory.layout import Layout, dense_layout, dense_like, side_by_side


class Places:
    """Where a list's arrays lie. They come from `_places`, which shares them, so they hash by identity."""

    def __init__(self, layouts: tuple[Layout, ...], addresses: tuple[int, ...]) -> None:
        self.layouts, self.addresses = layouts, addresses

    def array(self, i: int) -> Array:
        return placed(self.layouts[i], self.addresses[i])

    @cached_property
    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The addresses at which the arrays begin and end."""
        at = np.array(self.addresses, np.int64)
        return at + [each.low for each in self.layouts], at + [each.high for each in self.layouts]

    def overlapping(self, other: "Places") -> Iterator[tuple[int, int]]:
        """Pairs of indices, its own and the other's. Only arrays whose spans may meet are compared."""
        starts, ends = other.spans
        order = starts.argsort()
        first = np.maximum.accumulate(ends[order]).searchsorted(self.spans[0], "right")
        last = starts[order].searchsorted(self.spans[1])
        for i in np.flatnonzero(first < last).tolist():
            yield from ((i, j) for j in order[first[i] : last[i]].tolist() if overlaps(self.array(i), other.array(j)))


_places = lru_cache(maxsize=256)(Places)


def places_of(arrays: Sequence[AnyArray]) -> Places:
    """Host and device addresses never coincide, so it takes both."""
    return _places(tuple(map(layout_of, arrays)), tuple(map(start_of, arrays)))


class Column:
    """A list of device arrays. They are `Array`s, unless they come with their description."""

    __slots__ = ("arrays", "layouts", "places")

    def __init__(self, arrays: Sequence[Any], described: Described | None = None) -> None:
        self.layouts, addresses = described or (tuple([x.layout for x in arrays]), tuple([x.address for x in arrays]))
        self.arrays, self.places = arrays, _places(self.layouts, addresses)


def listed(operation: str, name: str, given: Any) -> Sequence[Any]:
    if type(given) is list or type(given) is tuple:
        return given
    if hasattr(given, "shape") or isinstance(given, str | dict) or not np.iterable(given):
        raise TypeError(f"{operation}: {name} is a {type(given).__name__}; it takes a list of arrays")
    return list(given)


def input_column(call: Call, name: str, given: Any) -> Column:
    given = listed(call.operation, name, given)
    described = at_once(call, name, given)
    return Column(given if described else [call.input(f"{name}[{i}]", x) for i, x in enumerate(given)], described)


@lru_cache(maxsize=128)
def layouts_like(sources: tuple[Layout, ...], dtype: np.dtype) -> tuple[list[Layout], list[int]]:
    """Those of new arrays with these shapes and axis orders, and their offsets and size in one allocation."""
    layouts = [dense_like(each, dtype) for each in sources]
    return layouts, side_by_side(layouts)


def arrays_like(column: Column, dtype: np.dtype, make: Callable[[Layout], Array] = allocate) -> list[Array]:
    layouts, offsets = layouts_like(column.layouts, dtype)
    block = make(dense_layout((offsets[-1] // dtype.itemsize,), dtype))
    address, owner = block.address, block.owner
    return [Array(address + offset, layout, owner) for offset, layout in zip(offsets, layouts, strict=False)]


def require_separate(operation: str, names: Sequence[str], places: Places) -> None:
    for i, j in places.overlapping(places):
        if i != j:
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
