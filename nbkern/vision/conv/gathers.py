"""How the copy engine can go through the windows of a convolution."""

import math

import numpy as np

from nbkern.dtypes import HALVES
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.hopper.config import LONGEST_SIDE
from nbkern.linalg.hopper.gather import Gather, course
from nbkern.memory.layout import Layout, Shape, dense_strides, is_channels_last, layout
from nbkern.vision.conv.convolution import CHANNELS_LAST, PLANAR, Convolution, permuted, reshaped

BOX_COSTS = {128: 1.0, 64: 0.6, 32: 0.4}
"""By its width in bytes."""


def box_for(run: int, itemsize: int, whole: bool = False) -> int:
    """The channels of the cheapest box for a tap. With `whole` it is 0 if no number of boxes is just the tap."""
    fitting = {width // itemsize: cost for width, cost in BOX_COSTS.items() if not (whole and run * itemsize % width)}
    return min(fitting, key=lambda box: -(-run // box) * fitting[box], default=0)


def in_boxes(shape: Shape, dtype: np.dtype, filled: bool = False) -> Layout:
    """New channels-last images, each of whose pixels starts a box. If `filled`, channels are added to end one too."""
    images, channels, *sides = shape
    room = images, channels + -channels % box_for(channels, dtype.itemsize), *sides
    return layout(room if filled else shape, dense_strides(room, dtype, CHANNELS_LAST), dtype, 0)


def readable(images: Layout) -> bool:
    """Of `(N, H, W, C)`."""
    steps = [step for length, step in zip(images.shape[:3], images.strides, strict=False) if length > 1]
    packed = images.shape[3] == 1 or images.strides[3] == images.dtype.itemsize
    return packed and min(steps, default=1) > 0 and math.gcd(images.phase, *steps) % PACK_BYTES == 0


def by_taps(conv: Convolution, itemsize: int) -> Gather:
    """A box must not run on into another group's channels, which may hold NaN."""
    run, grouped, axes = conv.weight.shape[1], conv.groups > 1, (conv.axis(2), conv.axis(3))
    down, across = (course(each.outputs, each.stride, -each.before, each.taps, each.dilation) for each in axes)
    return Gather(permuted(conv.x, CHANNELS_LAST), down, across, run, box_for(run, itemsize, grouped), 0, run * grouped)


def by_pixels(images: Layout) -> Layout | None:
    """As `(N, pixels, C)`."""
    count, channels, rows, columns = images.shape
    return reshaped(permuted(images, CHANNELS_LAST), count, rows * columns, channels)


def of_filters(conv: Convolution, box: int) -> Gather:
    """For a weight that is `by_pixels`. A tap's last box ends in zeros, as x's does."""
    (filters, run, rows, columns), taps = conv.weight.shape, by_pixels(conv.weight)
    assert taps
    down, across = course(1, 1, 0, rows, 0), course(1, 1, 0, columns, 0)
    return Gather(taps, down, across, run, box, filters // conv.groups * (conv.groups > 1))


def by_rows(conv: Convolution) -> tuple[Gather, Shape] | None:
    """For windows whose rows are whole boxes where they lie, as patches' are. It comes with the weight's axis order.

    To the engine each window is one pixel, and all the bytes that it spans are its channels.
    """
    x, (_, channels, rows, columns), size = conv.x, conv.weight.shape, conv.x.dtype.itemsize
    (image, channel, row, column), last = x.strides, is_channels_last(x)
    run, planes = (channels * columns, 1) if last else (columns, channels)
    if last and box_for(channels, size, True) == box_for(run, size, True):  # going by taps is no slower
        return None
    in_runs = conv.across.dilation == 1 and ((channel, column) == (size, size * channels) if last else column == size)
    if conv.padded or conv.groups > 1 or not in_runs or x.dtype not in HALVES or x.dtype != conv.result.dtype:
        return None
    steps, box = (channel * (planes > 1), row * conv.down.dilation * (rows > 1)), box_for(run, size, True)
    span = ((planes - 1) * steps[0] + (rows - 1) * steps[1]) // size + run
    strides = image, row * conv.down.stride, column * conv.across.stride, size
    images = layout((x.shape[0], *conv.result.shape[2:], span), strides, x.dtype, x.phase)
    if min(steps) < 0 or math.gcd(*steps) % PACK_BYTES or span >= LONGEST_SIDE or not box or not readable(images):
        return None
    down = course(images.shape[1], 1, 0, planes, 0, steps[0] // size)
    across = course(images.shape[2], 1, 0, rows, 0, steps[1] // size)
    return Gather(images, down, across, run, box), CHANNELS_LAST if last else PLANAR
