"""How an array's elements lie in memory."""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from nbkern.intrinsics.packs import PACK_BYTES

Shape = tuple[int, ...]

_ALIGNMENT = 256


class Layout:
    """Shape, strides in bytes, type, and the address modulo 16: all that a plan depends on.

    Layouts come from `layout`, which shares them, so they hash by identity and cost almost nothing as cache keys.
    """

    __slots__ = ("dense", "dtype", "high", "low", "nbytes", "order", "phase", "shape", "size", "strides")

    def __init__(self, shape: Shape, strides: Shape, dtype: np.dtype, phase: int) -> None:
        self.shape, self.strides, self.dtype, self.phase = shape, strides, dtype, phase
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        # The bytes it spans, relative to its first element.
        self.low = sum(reach for reach in reaches if reach < 0) if self.size else 0
        self.high = sum(reach for reach in reaches if reach > 0) + dtype.itemsize if self.size else 0
        # Its axes, outermost in memory first. Those that do not move through memory keep their places.
        moving = iter(sorted((axis for axis, reach in enumerate(reaches) if reach), key=lambda a: -abs(strides[a])))
        self.order = tuple(next(moving) if reach else axis for axis, reach in enumerate(reaches))
        self.dense = self.follows(self.order)

    def follows(self, order: Sequence[int]) -> bool:
        """Whether it is without gaps, with its axes in this order."""
        return self.size == 0 or same_steps(self.shape, self.strides, dense_strides(self.shape, self.dtype, order))

    def overlaps_itself(self) -> bool:
        if self.dense:
            return False
        axes = sorted((abs(s), n) for n, s in zip(self.shape, self.strides, strict=True) if n > 1)
        covered = self.dtype.itemsize
        for stride, length in axes:
            if stride < covered:
                break
            covered += stride * (length - 1)
        else:
            return False
        # Slicing never interleaves axes, but as_strided can. Only then are the elements counted out.
        if self.nbytes > self.high - self.low or axes[0][0] == 0:
            return True
        offsets = sum(np.ix_(*(np.arange(length) * stride for stride, length in axes)))
        return bool((np.diff(np.sort(offsets, axis=None)) < self.dtype.itemsize).any())


@lru_cache(maxsize=4096)
def layout(shape: Shape, strides: Shape, dtype: np.dtype, phase: int) -> Layout:
    return Layout(shape, strides, dtype, phase)


def layout_at(address: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype) -> Layout:
    return layout(tuple(shape), tuple(strides), dtype, address % PACK_BYTES)


def same_steps(shape: Shape, these: Shape, those: Shape) -> bool:
    return these == those or all(a == b for length, a, b in zip(shape, these, those, strict=True) if length > 1)


def dense_strides(shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Shape:
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


@lru_cache(maxsize=1024)
def dense_layout(shape: Shape, dtype: np.dtype, order: Shape | None = None) -> Layout:
    """The layout of a new array, in C order by default."""
    return layout(shape, dense_strides(shape, dtype, order), dtype, 0)


def dense_like(source: Layout, dtype: np.dtype | None = None) -> Layout:
    """The layout of a new array with the same shape and axis order."""
    return dense_layout(source.shape, source.dtype if dtype is None else dtype, source.order)


def side_by_side(layouts: Iterable[Layout]) -> list[int]:
    """Well-aligned offsets for these arrays in one allocation, and then its size."""
    return [0, *itertools.accumulate(-((each.low - each.high) // _ALIGNMENT) * _ALIGNMENT for each in layouts)]


def broadcast_strides(source: Layout, shape: Shape) -> Shape:
    own = tuple(stride if length > 1 else 0 for length, stride in zip(source.shape, source.strides, strict=True))
    return (0,) * (len(shape) - len(own)) + own


def broadcast_shape(*shapes: Shape) -> Shape | None:
    """None if they do not broadcast together. NumPy's own stops at 32 axes."""
    lengths = [set(each) - {1} or {1} for each in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    return None if any(len(each) > 1 for each in lengths) else tuple(each.pop() for each in reversed(lengths))


def broadcasts_to(source: Shape, target: Shape) -> bool:
    return broadcast_shape(source, target) == target


def channels_last_order(subject: str, shape: Shape) -> Shape:
    """The axis order of `(N, C, ...)` or `(C, H, W)` with C innermost."""
    if len(shape) < 3:
        raise ValueError(f"{subject}: channels_last takes (C, H, W) or (N, C, H, W, ...); got shape {shape}")
    return (1, 2, 0) if len(shape) == 3 else (0, *range(2, len(shape)), 1)


def is_channels_last(x: Layout) -> bool:
    """Of `(..., C, H, W)`."""
    channel, row, column = map(abs, x.strides[-3:])
    return x.shape[-3] > 1 and 0 < channel < (column if x.shape[-1] > 1 or column > channel else row)
