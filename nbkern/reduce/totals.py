"""Sums, means and maxima along any axes."""

import math
from functools import cache
from typing import Any

import numpy as np

from nbkern.dispatch.checks import refuse_fp8
from nbkern.dtypes import FLOAT64, INT32, INT64, UINT64, computed_as, is_float
from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import added, last_marked, maximum
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import pairwise, repeat
from nbkern.memory.layout import Layout, Shape, dense_layout
from nbkern.memory.views import as_axes, as_one_axis
from nbkern.reduce.engine.fold import Fold, termwise
from nbkern.reduce.single import Reduction, Task


def _of_values(held: np.dtype, combine: Function, identity: Any, **more: Any) -> Fold:
    convert = as_plain(held)
    term = device(lambda element, line, settings: (convert(element[1]),))
    return Fold((held.type(identity),), termwise(term, combine), combine, **more)


@cache
def summing(held: np.dtype) -> Fold:
    return _of_values(held, added, 0)


@cache
def averaging(held: np.dtype) -> Fold:
    """Its word is the number of elements."""
    convert = as_plain(held)
    finish = device(lambda state, line, count: (state[0] / convert(count[0]),))
    return _of_values(held, added, 0, finish=finish, words=1)


def _lowest(held: np.dtype) -> Any:
    return held.type(-np.inf if held.kind == "f" else np.iinfo(held).min)


@cache
def greatest_of(held: np.dtype) -> Fold:
    greater = maximum(held)
    return _of_values(held, device(lambda a, b: (greater(a[0], b[0]),)), _lowest(held), padding=(-np.inf,))


@cache
def _place_of_greatest(held: np.dtype) -> Fold:
    """The state is a value and its place. NaN is the greatest, and of equals the first wins."""
    convert, lowest, nowhere = as_plain(held), _lowest(held), np.int64(np.iinfo(np.int64).max)
    beats = device(lambda a, b: not a <= b and b == b)
    values, greatest = repeat(device(lambda element: convert(element[1]))), pairwise(maximum(held))
    offsets = repeat(device(lambda element: u32(element[0][1] + element[0][2])))
    marked = repeat(device(lambda value, offset, top: ((value == top) | (value != value), offset)), 2)

    @device
    def gather(elements: Any, line: Any, settings: Any) -> Any:
        top = greatest(values(elements))
        offset = last_marked(marked(values(elements), offsets(elements), top)[::-1])[1]
        return top, line[0] + offset if elements[0][0][0] else nowhere

    merge = device(lambda a, b: b if beats(b[0], a[0]) or (b[1] < a[1] and not beats(a[0], b[0])) else a)
    finish = device(lambda state, line, settings: (state[1],))
    return Fold((lowest, nowhere), gather, merge, padding=(-np.inf,), finish=finish)


def _fold(operation: str, dtype: np.dtype) -> tuple[Fold, np.dtype]:
    """The fold, and the result's type."""
    refuse_fp8(operation, ["x"], [dtype])
    held = computed_as(dtype) if is_float(dtype) else UINT64 if dtype.kind == "u" else INT64
    if operation == "sum":
        return summing(held), held
    if operation == "mean":
        held = held if is_float(dtype) else FLOAT64
        return averaging(held), held
    held = INT32 if np.can_cast(dtype, INT32) else held
    return (greatest_of(held), dtype) if operation == "max" else (_place_of_greatest(held), INT64)


def without_axes(source: Layout, axes: Shape, dtype: np.dtype, keepdims: bool = False) -> Layout:
    """The layout of a new array with a value for each line. Its axes keep their order in memory."""
    kept = [axis for axis in range(len(source.shape)) if keepdims or axis not in axes]
    shape = tuple(1 if axis in axes else source.shape[axis] for axis in kept)
    return dense_layout(shape, dtype, tuple(kept.index(axis) for axis in source.order if axis in kept))


def _analyze(operation: str, x: Layout, axis: Any, keepdims: Any) -> Task:
    if not isinstance(keepdims, int | np.bool_):
        raise TypeError(f"{operation}: keepdims is {keepdims!r}; it takes True or False")
    find = as_one_axis if operation == "argmax" and axis is not None else as_axes
    axes, (fold, dtype) = find(f"{operation}: axis", axis, len(x.shape)), _fold(operation, x.dtype)
    count, result = math.prod(x.shape[axis] for axis in axes), without_axes(x, axes, dtype, bool(keepdims))
    if count == 0 and operation in ("max", "argmax"):
        raise ValueError(f"{operation}: x has shape {x.shape}; it takes at least one element along the axes {axes}")
    if operation == "argmax" and len(axes) > 1:
        return Task(fold, (0,), result, flat=True)
    return Task(fold, axes, result, (count,) * fold.words)


_SUM, _MEAN, _MAX, _ARGMAX = (Reduction(name, ("x",), _analyze) for name in ("sum", "mean", "max", "argmax"))


def sum(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Any:
    """The sum along an axis, a tuple of axes, or all. It is float32 for 16-bit floats, and 64-bit for integers.

    The error of a sum or a mean is relative to the sum of the magnitudes, so it shows more where terms cancel.

    >>> nk.sum([[1, 2], [3, 4]], axis=0).tolist()
    [4, 6]
    """
    return _SUM.apply((x,), (axis, keepdims), out)


def mean(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Any:
    """The mean along an axis, a tuple of axes, or all. It is float32 for 16-bit floats, and float64 for integers.

    >>> nk.mean([[1, 2], [3, 4]], axis=1, keepdims=True).tolist()
    [[1.5], [3.5]]
    """
    return _MEAN.apply((x,), (axis, keepdims), out)


def max(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Any:
    """The greatest element along an axis, a tuple of axes, or all; NaN if there is one. It needs an element.

    >>> nk.max([[1.0, 5.0], [np.nan, 2.0]], axis=1).tolist()
    [5.0, nan]
    """
    return _MAX.apply((x,), (axis, keepdims), out)


def argmax(x: Any, axis: int | None = None, keepdims: bool = False, *, out: Any = None) -> Any:
    """The int64 index of the first NaN or else the first greatest element, along `axis` or in C order.

    >>> nk.argmax([[1, 5, 5], [7, 2, 0]], axis=1).tolist()
    [1, 0]
    """
    return _ARGMAX.apply((x,), (axis, keepdims), out)
