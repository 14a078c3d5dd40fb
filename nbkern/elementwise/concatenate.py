"""Arrays joined along an axis."""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.lists import at_once, placed
from nbkern.dispatch.shortcut import Operation
from nbkern.dtypes import FP8, promote
from nbkern.elementwise.cast import caster
from nbkern.elementwise.join import plan_join
from nbkern.memory.array import Array
from nbkern.memory.layout import Layout, Shape, dense_layout, layout_at
from nbkern.memory.views import as_axis
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Launch


def _analyze(name: str, *given: Any) -> tuple[Layout, int]:
    """The result's layout, and the axis."""
    *parts, axis = given
    first, dtypes = parts[0].shape, {part.dtype for part in parts}
    axis = as_axis(f"{name}: axis", axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    for i, part in enumerate(parts):
        if len(part.shape) != len(first) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise ValueError(
                f"{name}: arrays[{i}] has shape {part.shape} and arrays[0] has shape {first}; "
                f"it takes shapes that differ along axis {axis} alone"
            )
    if len(dtypes) > 1 and dtypes.intersection(FP8):
        raise TypeError(f"{name}: arrays has the types {sorted(map(str, dtypes))}; FP8 joins only its own type")
    shape = *before, sum(part.shape[axis] for part in parts), *after
    return dense_layout(shape, promote(dtypes) if len(dtypes) > 1 else parts[0].dtype), axis


@lru_cache(maxsize=256)
def _plan(parts: tuple[Layout, ...], axis: int, result: Layout) -> Launch:
    """For the parts' addresses and then the result's."""
    if not result.size:
        return lambda *words: None
    if not all(filled := [part.size > 0 for part in parts]):
        rest = _plan(tuple(itertools.compress(parts, filled)), axis, result)
        return lambda *words: rest(*itertools.compress(words, filled), words[-1])
    alike = len(parts) > 1 and all(part.dtype == result.dtype for part in parts)
    if alike and (together := plan_join(parts, axis, result)):
        return together
    starts = itertools.accumulate((part.shape[axis] * result.strides[axis] for part in parts), initial=0)
    copies = [(_copier(part, result, start), start) for part, start in zip(parts, starts, strict=False)]

    def copy_each(*words: int) -> None:
        for (copy, start), address in zip(copies, words, strict=False):
            copy(address, words[-1] + start)

    return copy_each


def _copier(part: Layout, result: Layout, start: int) -> Launch:
    window = layout_at(result.phase + start, part.shape, result.strides, result.dtype)
    return caster("concatenate", result.dtype).launcher([part], window)


class _Concatenation(Operation):
    def shortcut(self, gpu: Device, *given: Any) -> tuple[Launch | None, Layout, Shape]:
        result, axis = self.analysis(given)
        return _plan(given[:-1], axis, result), result, ()

    def dispatch(self, inputs: Sequence[Any], options: Sequence[Any], out: Any, hashable: bool) -> Any:
        call, (axis,) = Call(self.name), options
        if axis is not None and (described := at_once(call, "arrays", inputs)):
            parts = list(map(placed, *described))
        else:
            parts = [call.input(f"arrays[{i}]", x) for i, x in enumerate(inputs)]
        if axis is None:
            parts, axis = [part.reshape(-1) for part in parts], 0
        layouts = tuple([part.layout for part in parts])
        fresh, axis = self.analysis((*layouts, axis), hashable)
        result = call.checked_result(out, fresh, reads=parts)
        _plan(layouts, axis, result.layout)(*[part.address for part in parts], result.address)
        return call.finish()[0]


_CONCATENATION = _Concatenation("concatenate", _analyze)


def concatenate(arrays: Iterable[Any], axis: int | None = 0, *, out: Any = None) -> Any:
    """The arrays joined along `axis`, or flattened and joined if it is `None`. The result is in C order.

    >>> nk.concatenate([[1, 2], [3]]).tolist()
    [1, 2, 3]
    """
    if type(arrays) is not list and not np.iterable(arrays):
        raise TypeError(f"concatenate: arrays is a {type(arrays).__name__}; it takes a sequence of arrays")
    if not (arrays := list(arrays)):
        raise ValueError("concatenate: arrays is empty; it takes at least one array")
    if axis is None or set(map(type, arrays)) != {Array}:
        return _CONCATENATION.dispatch(arrays, (axis,), out, type(axis) is int)
    return _CONCATENATION.apply(arrays, (axis,), out)
