"""Hopper's route: the warp-specialized product, whose loader gathers the windows. No matrix of them is ever written."""

import math
from functools import partial

import numpy as np

from nbkern.dtypes import BFLOAT16, FLOAT32, HALVES
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.hopper import dense
from nbkern.linalg.hopper.config import LONGEST_SIDE
from nbkern.linalg.hopper.float32 import Split, after_splitting
from nbkern.linalg.hopper.gather import Gather, course
from nbkern.linalg.problem import A, B, C, Gemm, addressable, transposed
from nbkern.linalg.stand_ins import through
from nbkern.memory.layout import Layout, Shape, dense_layout, is_channels_last, layout
from nbkern.runtime.devices import Device
from nbkern.vision.conv import direct
from nbkern.vision.conv.convolution import CHANNELS_LAST, Convolution, in_packed_pixels, permuted, reshaped

BOX_COSTS = {64: 1.0, 32: 0.6, 16: 0.4}
"""By its channels."""
LEAST_PIXELS = 512
"""Of an image that has tiles to itself. The results of smaller ones are stored channels-last first."""


def _box(run: int, whole: bool) -> int:
    """The cheapest for a tap. With `whole`, it has to be whole boxes, or else this is 0."""
    fitting = [box for box in BOX_COSTS if not (whole and run % box)]
    return min(fitting, key=lambda box: -(-run // box) * BOX_COSTS[box], default=0)


def _readable(images: Layout, dtype: np.dtype) -> bool:
    """Of `(N, H, W, C)`."""
    steps = [step for length, step in zip(images.shape[:3], images.strides, strict=False) if length > 1]
    packed = images.dtype == dtype and (images.shape[3] == 1 or images.strides[3] == dtype.itemsize)
    return packed and min(steps, default=1) > 0 and math.gcd(images.phase, *steps) % PACK_BYTES == 0


def _by_taps(conv: Convolution) -> Gather | None:
    """For any x, though only one that is `_readable` can be loaded."""
    run = conv.weight.shape[1]
    down, across = (
        course(conv.result.shape[axis], slide.stride, -slide.before, conv.weight.shape[axis], slide.dilation)
        for axis, slide in ((2, conv.down), (3, conv.across))
    )
    windows = Gather(
        permuted(conv.x, CHANNELS_LAST), down, across, run, _box(run, conv.groups > 1), 0, run * (conv.groups > 1)
    )
    return windows if windows.box and windows.fits else None


def by_rows(conv: Convolution) -> tuple[Gather, Shape] | None:
    """Windows whose rows are whole boxes where they lie, as patches' are, and the order of the weight's axes.

    To the engine each window is one pixel, and all the bytes that it spans are its channels.
    """
    x, (_, channels, rows, columns), size = conv.x, conv.weight.shape, conv.x.dtype.itemsize
    (image, channel, row, column), last = x.strides, is_channels_last(x)
    run, planes = (channels * columns, 1) if last else (columns, channels)
    in_runs = column == size * (channels if last else 1) and (not last or channel == size)
    if conv.padded or conv.groups > 1 or conv.across.dilation > 1 or not in_runs or x.dtype not in HALVES:
        return None
    steps = channel * (planes > 1), row * conv.down.dilation * (rows > 1)
    span = ((planes - 1) * steps[0] + (rows - 1) * steps[1]) // size + run
    strides = image, row * conv.down.stride, column * conv.across.stride, size
    images = layout((x.shape[0], *conv.result.shape[2:], span), strides, x.dtype, x.phase)
    if min(steps) < 0 or math.gcd(*steps) % PACK_BYTES or span >= LONGEST_SIDE or not _box(run, True):
        return None
    courses = (
        course(n, 1, 0, taps, 0, step // size)
        for n, taps, step in zip(images.shape[1:3], (planes, rows), steps, strict=True)
    )
    windows = Gather(images, *courses, run, _box(run, True))  # type: ignore[call-arg]
    return (windows, CHANNELS_LAST if last else (0, 1, 2, 3)) if _readable(images, conv.result.dtype) else None


def _flat(conv: Convolution, order: Shape) -> Layout | None:
    """The weight as a dense operand."""
    weight, groups = conv.weight, conv.groups
    lines = reshaped(permuted(weight, order), groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))
    return lines if lines and addressable(lines) else None


def _gathered_weights(conv: Convolution, box: int) -> Gather:
    """Each filter is an image with one window, so that a tap's last box ends in zeros, as x's does."""
    filters, run, rows, columns = conv.weight.shape
    courses = course(1, 1, 0, rows, 1), course(1, 1, 0, columns, 1)
    return Gather(permuted(conv.weight, CHANNELS_LAST), *courses, run, box, filters // conv.groups * (conv.groups > 1))


def takes(conv: Convolution) -> bool:
    windows = _by_taps(conv)
    return bool(by_rows(conv) or (windows and _gathered_weights(conv, windows.box).fits))


def _per_image(conv: Convolution) -> bool:
    """Whether results go straight to planes, or to images that are apart."""
    alone = conv.groups == 1 and math.prod(conv.result.shape[2:]) >= LEAST_PIXELS
    return alone and not conv.matrices(conv.result, False) and bool(conv.matrices(conv.result, True))


def _output_stand_ins(conv: Convolution) -> dict[int, Layout]:
    per_image = _per_image(conv)
    return {
        place: dense_layout(each.shape, each.dtype, None if per_image else CHANNELS_LAST)
        for place, each in conv.outputs.items()
        if not conv.matrices(each, per_image)
    }


def _as_lines(images: Layout) -> Layout | None:
    """As a batch of matrices of pixels by channels."""
    pixels = permuted(images, CHANNELS_LAST)
    count, rows, columns, channels = pixels.shape
    return reshaped(pixels, count, rows * columns, channels) or reshaped(pixels, count * rows, columns, channels)


def _stand_ins(conv: Convolution) -> dict[int, Layout]:
    dtype, stand_ins, patches = conv.result.dtype, _output_stand_ins(conv), by_rows(conv)
    if patches:
        if conv.weight.dtype != dtype or not _flat(conv, patches[1]):
            stand_ins[B] = dense_layout(conv.weight.shape, dtype, patches[1])
        return stand_ins
    for place, each in (A, conv.x), (B, conv.weight):
        if not (_as_lines(each) if dtype == FLOAT32 else _readable(permuted(each, CHANNELS_LAST), dtype)):
            stand_ins[place] = in_packed_pixels(each.shape, each.dtype if dtype == FLOAT32 else dtype)
    return stand_ins


def room(conv: Convolution) -> int:
    copies = sum(each.high for place, each in _stand_ins(conv).items() if place != B)
    return copies + (_split(conv.x).room if conv.result.dtype == FLOAT32 and _as_lines(conv.x) else 0)


def _split(images: Layout) -> Split:
    source, first = _as_lines(images), in_packed_pixels(images.shape, BFLOAT16)
    lines = source and reshaped(permuted(first, CHANNELS_LAST), *source.shape)
    assert source and lines
    return Split(source, lines, first.shape[0] * first.strides[0])


def plan(conv: Convolution, gpu: Device) -> Gemm:
    """For one that it `takes`."""
    return through(conv, _stand_ins(conv), partial(_on_usable, gpu))


def _on_usable(gpu: Device, conv: Convolution) -> Gemm:
    if conv.result.dtype != FLOAT32:
        return _multiply(gpu, conv)
    pieces = conv.replacing({place: in_packed_pixels(conv.arrays[place].shape, BFLOAT16) for place in (A, B)})
    exact = direct.plan(conv, 8 * gpu.multiprocessors)
    return after_splitting([_split(conv.x), _split(conv.weight)], partial(_multiply, gpu, pieces), exact)


def _multiply(gpu: Device, conv: Convolution, pieces: tuple[int, ...] = (1, 1), unit: float = 1) -> Gemm:
    windows, order = (conv.result.dtype != FLOAT32 and by_rows(conv)) or (_by_taps(conv), CHANNELS_LAST)
    assert windows
    per_image, outputs = _per_image(conv), {}
    for place, each in conv.outputs.items():
        matrices = conv.matrices(each, per_image)
        assert matrices
        outputs[place] = permuted(matrices, (0 if per_image else 1, 2, 3))
    (batch, pixels, filters), dtype, flat = outputs[C].shape, conv.x.dtype, _flat(conv, order)
    a, weights = (dense_layout((batch, lines, windows.depth), dtype) for lines in (pixels, filters))
    gathers: tuple[Gather | None, ...] = (
        windows._replace(batch_lines=pixels * per_image),
        _gathered_weights(conv, windows.box),
    )
    if flat and flat.shape[2] == windows.depth and (conv.groups == 1 or pieces[B] == 1):
        weights, gathers = (
            layout(weights.shape, (flat.strides[0], flat.strides[1] or weights.strides[1], flat.strides[2]), dtype, 0),
            (gathers[A], None),
        )
    problem = conv.product(a, transposed(weights), outputs)._replace(tf32=False)
    return dense.on_usable(None, gpu, problem, pieces, unit, gathers)
