"""Resizing."""

from functools import cache
from typing import Any

import numpy as np

from nbkern.dispatch.scalars import non_negative
from nbkern.dtypes import FLOATS, UINT8, unsigned
from nbkern.intrinsics.bits import low_bits
from nbkern.intrinsics.define import Function, device
from nbkern.memory.layout import Layout, is_channels_last, layout
from nbkern.memory.walk.copy import copy_bits
from nbkern.memory.walk.plan import plan_walk
from nbkern.runtime.kernel import Launch
from nbkern.vision.images import Windowed, check_images, flag, pair, sides
from nbkern.vision.pixels import widest
from nbkern.vision.resampling import MODES, Resampling, check_mode
from nbkern.vision.windows.axis import LONGEST, Axis, Filter, Windows
from nbkern.vision.windows.plan import plan_windows

_LARGEST_ELEMENT = 8


def _scaled(lengths: tuple[int, int], scale_factor: Any) -> list[tuple[int, float | None]]:
    given = list(scale_factor) if np.iterable(scale_factor) else [scale_factor]
    factors = [non_negative("interpolate", "scale_factor", each) for each in given] * (2 if len(given) == 1 else 1)
    if len(factors) != 2 or not all(1 <= n * each <= LONGEST for n, each in zip(lengths, factors, strict=True)):
        raise ValueError(
            f"interpolate: scale_factor is {scale_factor!r}; it takes one or two numbers that turn the height and "
            f"width of x, {lengths}, into 1 to {LONGEST:,} pixels"
        )
    return [(int(n * each), each) for n, each in zip(lengths, factors, strict=True)]


def _analyze(
    operation: str, x: Layout, size: Any, scale_factor: Any, mode: Any, align_corners: Any, antialias: Any
) -> Windows:
    check_images(operation, x, (*FLOATS, UINT8))
    check_mode(operation, mode)
    lengths = sides(operation, "x", x.shape[-2:])
    how = Resampling(mode, flag(operation, "align_corners", align_corners), flag(operation, "antialias", antialias))
    if (how.align_corners or how.antialias) and not MODES[mode].weighted:
        name = "antialias" if how.antialias else "align_corners"
        raise ValueError(f"{operation}: {name} is True and mode is {mode!r}; it takes 'bilinear' or 'bicubic'")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{operation}: size is {size!r} and scale_factor is {scale_factor!r}; it takes exactly one")
    wanted = _scaled(lengths, scale_factor) if size is None else [(n, None) for n in pair(operation, "size", size)]
    if lengths == (wanted[0][0], wanted[1][0]) and not how.antialias:  # PyTorch copies, whatever the factors
        how, wanted = Resampling("nearest"), [(n, None) for n in lengths]
    return Windows(MODES[how.mode], *(how.axis(n, *each) for n, each in zip(lengths, wanted, strict=True)))


@cache
def _repeater(itemsize: int, count: int) -> Function:
    """A walk's body, which makes one wide element of so many copies."""
    narrow, ones = low_bits(itemsize * count), np.uint64(sum(1 << 8 * itemsize * i for i in range(count)))
    return device(lambda bits: (narrow(bits[0] * ones),))


def _repeats(axis: Axis) -> int:
    """How often each pixel is repeated, or 0 if that is not what happens."""
    return 0 if axis.ratio or axis.scale * axis.outputs != axis.length else axis.outputs // axis.length


def _plan(windows: Windows, source: Layout, target: Layout, processors: int) -> Launch:
    """Repeating pixels is a copy that broadcasts. Along a row, the copies of a pixel go as one wide element."""
    down, across, size = _repeats(windows.down), _repeats(windows.across), source.dtype.itemsize
    *outer, row, column = target.strides
    joined = widest(min(across, _LARGEST_ELEMENT // size), size, target.phase, *outer, row) if column == size else 1
    if windows.kind is not Filter.GREATEST or not down * across or (across > joined and not is_channels_last(target)):
        return plan_windows(windows, source, target, processors)
    shape = (*source.shape[:3], down, source.shape[3], across // joined)
    repeated = layout(shape, (*source.strides[:3], 0, source.strides[3], 0), source.dtype, source.phase)
    strides = (*outer, row * down, row, column * across, column * joined)
    wide = layout(shape, strides, unsigned(size * joined), target.phase)
    return plan_walk(_repeater(size, joined), [repeated], [wide]) if joined > 1 else copy_bits(repeated, wide)


_INTERPOLATE = Windowed("interpolate", _analyze, _plan)


def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = False,
    antialias: bool = False,
    *,
    out: Any = None,
) -> Any:
    """`x` resized to `size`, or by `scale_factor`, as PyTorch does it. uint8 works too, rounded once and clamped.

    `mode` is `"nearest"`, `"nearest-exact"`, `"bilinear"` or `"bicubic"`. `antialias` widens the filter when it
    shrinks. Without it, a pixel with no weight has no effect, even if it is infinite or NaN.

    >>> nk.interpolate(np.float32([[[0, 4]]]), (1, 4), mode="bilinear").round(3).tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    return _INTERPOLATE.apply((x,), (size, scale_factor, mode, align_corners, antialias), out)
