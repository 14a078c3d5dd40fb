"""The shapes and strides of slices, reshapes and transposes, by NumPy's rules."""

import math
import operator
from typing import Any

import numpy as np

from nbkern.memory.layout import Layout, Shape, dense_strides


def as_shape(subject: str, value: Any) -> Shape:
    try:
        return tuple(map(operator.index, value)) if np.iterable(value) else (operator.index(value),)
    except TypeError:
        raise TypeError(f"{subject} is {value!r}; it takes an integer or a tuple of integers") from None


def as_axis(subject: str, axis: Any, ndim: int) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"{subject} is {axis!r}; it takes an integer")
    if not -ndim <= axis < ndim:
        raise ValueError(f"{subject} is {axis}, which is out of range for an array with {ndim} axes")
    return operator.index(axis) % ndim


def as_one_axis(subject: str, axis: Any, ndim: int) -> Shape:
    """As in NumPy's reductions, a scalar has nothing along axis 0 or -1."""
    if ndim == 0 and isinstance(axis, int | np.integer) and axis in (0, -1):
        return ()
    return (as_axis(subject, axis, ndim),)


def as_axes(subject: str, axes: Any, ndim: int) -> Shape:
    """In ascending order. None is all of them."""
    if axes is None:
        return tuple(range(ndim))
    if not isinstance(axes, tuple | list):
        return as_one_axis(subject, axes, ndim)
    chosen = sorted({as_axis(subject, each, ndim) for each in axes})
    if len(chosen) < len(axes):
        raise ValueError(f"{subject} is {axes}; it takes each axis at most once")
    return tuple(chosen)


def sliced(source: Layout, key: Any) -> tuple[int, list[int], list[int]]:
    """The byte offset, shape and strides of `array[key]`."""
    keys = list(key) if isinstance(key, tuple) else [key]
    for each in keys:
        if isinstance(each, bool) or not (each is None or each is ... or isinstance(each, slice | int | np.integer)):
            raise TypeError(f"Array: an index is a {type(each).__name__}; it takes integers, slices, ... and None")
    unnamed = len(source.shape) - sum(each is not None and each is not ... for each in keys)
    if unnamed < 0 or keys.count(...) > 1:
        raise IndexError(f"Array: too many indices for shape {source.shape}")
    rest = keys.index(...) if ... in keys else len(keys)
    keys[rest : rest + 1] = [slice(None)] * unnamed
    offset, shape, strides, axes = 0, [], [], zip(source.shape, source.strides, strict=True)
    for each in keys:
        length, stride = (1, 0) if each is None else next(axes)
        if each is None or isinstance(each, slice):
            chosen = range(length)[each or slice(None)]
            offset += chosen.start * stride if chosen else 0
            shape.append(len(chosen))
            strides.append(stride * chosen.step if len(chosen) > 1 else stride)
        elif -length <= each < length:
            offset += int(each) % length * stride
        else:
            raise IndexError(f"Array: index {each} is out of range for an axis of length {length}")
    return offset, shape, strides


def completed(shape: Shape, size: int) -> Shape:
    """`shape` with its -1 worked out."""
    known = math.prod(length for length in shape if length != -1)
    full = tuple(size // known if length == -1 and known else length for length in shape)
    if shape.count(-1) > 1 or min(full, default=0) < 0 or math.prod(full) != size:
        raise ValueError(f"reshape: shape is {shape}; it takes one with {size} elements")
    return full


def reshaped_strides(source: Layout, shape: Shape) -> Shape | None:
    """The strides that show the same elements in C order under a new shape, if there are any."""
    if source.size <= 1:
        return dense_strides(shape, source.dtype)
    axes = [(n, stride) for n, stride in zip(source.shape, source.strides, strict=True) if n > 1]
    strides, left, step = [], 1, source.dtype.itemsize
    for length in reversed(shape):
        # `left` elements, `step` apart, remain of the run of source axes that is being cut up.
        while left % length:
            count, stride = axes.pop()
            if left == 1:
                step = stride
            elif stride != left * step:
                return None
            left *= count
        strides.append(step)
        left, step = left // length, step * length
    return tuple(reversed(strides))
