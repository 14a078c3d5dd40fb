"""Where the windows lie along one axis of an image.

Positions are in fixed point. In float32 they would be off by 1e-4 of a pixel across a photograph.
"""

import math
from enum import Enum
from typing import Any, NamedTuple

from nbkern.dtypes import FLOAT32, INT32
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.convert import truncate
from nbkern.intrinsics.define import device
from nbkern.intrinsics.division import divide, divisor
from nbkern.intrinsics.records import Divisor, Float32, Int32, Int64
from nbkern.intrinsics.scalar import as_plain
from nbkern.vision.addresses import far

LONGEST = 1 << 28
"""Of an axis, a window or a stride, so that their sums stay 32-bit."""

_FINE_BITS = 31
_ROUNDING = 4
"""The most that a position is off by, in its last place."""


class Filter(Enum):
    LINEAR = 1
    CUBIC = 2
    AVERAGE = 3
    GREATEST = 4
    """Also nearest-neighbour resampling, whose windows are single pixels."""

    @property
    def weighted(self) -> bool:
        return self in (Filter.LINEAR, Filter.CUBIC)

    @property
    def identity(self) -> float:
        return -math.inf if self is Filter.GREATEST else 0.0


class Axis(NamedTuple):
    """Window `i` is from `floor(i * step + low)` to before `floor(i * step + high)`, as far as that is inside."""

    length: Int32
    outputs: Int32
    step: Int64
    fine: Int32
    """Further bits of `step`."""
    low: Int64
    high: Int64
    centre: Int64
    shift: Int32
    """The bits after the point."""
    extent: Int32
    """The most pixels that a window spans."""
    spacing: float
    """Of the pixels, as a filter sees them."""
    unit: float
    """The same, of the last place of a position."""
    dilation: Divisor = divisor(1)
    margin: Int32 = 0
    """The padding that an average counts."""
    bend: float = 0
    """The cubic's slope at 1."""
    repeats_edge: Int32 = 0
    """Whether the weights of pixels outside go to the one at the edge, instead of being shared among all."""
    ratio: Float32 = 0
    offset: Float32 = 0
    """With a `ratio`, window `i` is instead the pixel `floor((i + offset) * ratio)`, in float32."""

    @property
    def scale(self) -> float:
        return self.step / (1 << self.shift)

    @property
    def taps(self) -> int:
        """The most pixels in a window."""
        return -(-min(self.extent, self.length) // self.dilation[0])

    def span(self, outputs: int) -> int:
        """The most pixels that so many neighbouring windows span."""
        rounding = 1 + (self.length >> 21) if self.ratio else 0
        return min(self.length, math.ceil((outputs - 1) * self.scale + 1e-6) + self.extent + rounding)


class Windows(NamedTuple):
    kind: Filter
    down: Axis
    across: Axis


def spanning(length: int, outputs: int, step: int, start: int, end: int, pixel: int = 1, spacing: float = 1) -> Axis:
    """Window `i` has the pixels that overlap `start` to `end`, moved by `i` steps. Each is `pixel` long."""
    shift = 62 - (max(length, (outputs * step + abs(end)) // pixel) + abs(start) // pixel + 4).bit_length()
    whole, fine = divmod((step << shift + _FINE_BITS) // pixel, 1 << _FINE_BITS)
    low, high = (start << shift) // pixel + _ROUNDING, (end + pixel << shift) // pixel - _ROUNDING
    centre = (start + end - pixel << shift - 1) // pixel
    latest = pixel - math.gcd(pixel, step, start)  # how far into a pixel a window can start
    extent = -(-(latest + end - start) // pixel)
    return Axis(length, outputs, whole, fine, low, high, centre, shift, extent, spacing, math.ldexp(spacing, -shift))


_as_float32, _floor = as_plain(FLOAT32), truncate(INT32, FLOAT32)


@device
def bounds(axis: Any, index: Any, picks: Any) -> Any:
    """A window's start and end, which may be outside, and its position. Only with `picks` can it have a `ratio`."""
    position = far(index, axis.step) + u32(u32(index) * u32(axis.fine) >> _FINE_BITS)
    start, end = i32(position + axis.low >> axis.shift), i32(position + axis.high >> axis.shift)
    if picks and axis.ratio != 0:
        start = min(i32(_floor((_as_float32(i32(index)) + axis.offset) * axis.ratio)), i32(axis.length - 1))
        end = i32(start + 1)
    return start, end, position


@device
def inside(axis: Any, start: Any, end: Any, dilates: Any) -> Any:
    """The first of a window's pixels in the image, and their number."""
    first, end = max(start, i32(0)), min(end, axis.length)
    if dilates and axis.dilation[0] != 1:
        gap = axis.dilation[0]
        first = i32(start + i32(divide(first - start + gap - 1, axis.dilation)[0]) * gap)
        return first, i32(divide(max(i32(end - first + gap - 1), i32(0)), axis.dilation)[0])
    return first, i32(end - first)
