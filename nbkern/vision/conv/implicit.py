"""Hopper's route: the warp-specialized product, whose loader gathers the windows. No matrix of them is ever written."""

import math
from functools import partial

from nbkern.dtypes import BFLOAT16, FLOAT32
from nbkern.linalg.hopper import dense
from nbkern.linalg.hopper.float32 import Split, after_splitting
from nbkern.linalg.hopper.gather import Gather
from nbkern.linalg.problem import A, B, C, Gemm, addressable, transposed
from nbkern.linalg.stand_ins import through
from nbkern.memory.layout import Layout, Shape, dense_layout, layout
from nbkern.runtime.devices import Device
from nbkern.vision.conv import direct
from nbkern.vision.conv.convolution import CHANNELS_LAST, Convolution, permuted, reshaped
from nbkern.vision.conv.gathers import by_pixels, by_rows, by_taps, in_boxes, of_filters, readable

LEAST_PIXELS = 512
"""Of an image that has tiles to itself. The results of smaller ones are stored channels-last first."""
_FALLBACK_BLOCKS = 4
"""For each multiprocessor."""


def _in_pieces(conv: Convolution) -> bool:
    return conv.result.dtype == FLOAT32 and not conv.tf32


def _windows(conv: Convolution) -> tuple[Gather, Shape]:
    """And the weight's axis order."""
    itemsize = BFLOAT16.itemsize if _in_pieces(conv) else conv.result.dtype.itemsize
    return by_rows(conv) or (by_taps(conv, itemsize), CHANNELS_LAST)


def takes(conv: Convolution) -> bool:
    windows, _ = _windows(conv)
    return bool(windows.box) and windows.fits


def _flat(conv: Convolution, order: Shape) -> Layout | None:
    """The weight as a dense operand."""
    lines = conv.filters(order)
    return lines if lines and addressable(lines) else None


def _per_image(conv: Convolution) -> bool:
    """Whether results go straight to planes, or to images that are apart."""
    alone = conv.groups == 1 and math.prod(conv.result.shape[2:]) >= LEAST_PIXELS
    return alone and not conv.matrices(conv.result, False) and bool(conv.matrices(conv.result, True))


def _as_lines(images: Layout) -> Layout | None:
    """As a batch of matrices of pixels by channels."""
    count, channels, rows, columns = images.shape
    return by_pixels(images) or reshaped(permuted(images, CHANNELS_LAST), count * rows, columns, channels)


def _stand_ins(conv: Convolution) -> dict[int, Layout]:
    dtype, stand_ins = conv.result.dtype, conv.unlike_matrices(_per_image(conv))
    if patches := by_rows(conv):
        usable = conv.weight.dtype == dtype and _flat(conv, patches[1])
        return stand_ins if usable else stand_ins | {B: dense_layout(conv.weight.shape, dtype, patches[1])}
    for place, each in (A, conv.x), (B, conv.weight):
        if _in_pieces(conv):
            stand_ins |= {} if _as_lines(each) else {place: dense_layout(each.shape, each.dtype, CHANNELS_LAST)}
        elif each.dtype != dtype or not readable(permuted(each, CHANNELS_LAST)) or (place == B and not by_pixels(each)):
            stand_ins[place] = in_boxes(each.shape, dtype)
    return stand_ins


def room(conv: Convolution) -> int:
    stand_ins = _stand_ins(conv)
    copies = sum(each.high for place, each in stand_ins.items() if place != B)
    return copies + (_split(stand_ins.get(A, conv.x))[0].room if _in_pieces(conv) else 0)


def _split(images: Layout) -> tuple[Split, Layout]:
    """And its first piece."""
    source, first = _as_lines(images), in_boxes(images.shape, BFLOAT16, True)
    lines = source and reshaped(permuted(first, CHANNELS_LAST), *source.shape[:2], first.shape[1])
    assert source and lines
    return Split(source, lines, first.nbytes), first


def plan(conv: Convolution, gpu: Device) -> Gemm:
    """For one that it `takes`. A copy of x may be gathered in another way, which asks more of the weight."""
    if stand_ins := _stand_ins(conv):
        return through(conv, stand_ins, partial(plan, gpu=gpu))
    return (_splitting if _in_pieces(conv) else _multiply)(gpu, conv)


def _splitting(gpu: Device, conv: Convolution) -> Gemm:
    splits, firsts = zip(*map(_split, conv[:2]), strict=True)
    if conv.groups > 1:  # a group's channels are whole boxes, though perhaps narrow ones
        firsts = tuple(layout(old.shape, new.strides, new.dtype, 0) for old, new in zip(conv[:2], firsts, strict=True))
    exact = direct.plan(conv, _FALLBACK_BLOCKS * gpu.multiprocessors)
    return after_splitting(splits, partial(_multiply, gpu, conv.replacing(dict(enumerate(firsts)))), exact)


def _multiply(gpu: Device, conv: Convolution, pieces: tuple[int, ...] = (1, 1), unit: float = 1) -> Gemm:
    (windows, order), per_image = _windows(conv), _per_image(conv)
    outputs = {place: permuted(each, (int(not per_image), 2, 3)) for place, each in conv.as_matrices(per_image).items()}
    (batch, pixels, filters), flat = outputs[C].shape, _flat(conv, order)
    a, weights = (dense_layout((batch, lines, windows.depth), conv.x.dtype) for lines in (pixels, filters))
    reread = (conv.down.stride, conv.across.stride, conv.groups, pieces[A]) == (1, 1, 1, 1) and conv.x.dense
    windows = windows._replace(batch_lines=pixels * per_image, streamed=conv.x.nbytes * reread)
    if flat and flat.shape[2] == windows.depth and (conv.groups == 1 or pieces[B] == 1):
        weights, gathered = layout(weights.shape, flat.strides, flat.dtype, 0), None
    else:
        gathered = of_filters(conv, windows.box)
    return dense.on_usable(None, gpu, conv.product(a, transposed(weights), outputs), pieces, unit, (windows, gathered))
