"""For depthwise convolutions and small groups: a thread sums the windows of a strip of rows, for a few channels."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import computed_as
from nbkern.intrinsics.barriers import take_turn
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import device
from nbkern.intrinsics.division import divisor
from nbkern.intrinsics.records import Divisor, Int32, record_type
from nbkern.intrinsics.unroll import flatten, folded, recut, repeat, stay_rolled
from nbkern.linalg.epilogue import Epilogue, called_off, evaluator
from nbkern.linalg.problem import WORDS, A, B, C, Gemm
from nbkern.linalg.stand_ins import through
from nbkern.memory.layout import Layout, dense_layout, is_channels_last, layout
from nbkern.runtime.kernel import Kernel
from nbkern.vision import pixels
from nbkern.vision.addresses import Strides, far, progression, split
from nbkern.vision.conv.convolution import Convolution

THREADS = 128
PACK = 4
"""Of the result's channels, for a thread that has several."""
ROWS = 8
MOST_TAPS, MOST_STRIDE = 7, 2
"""Down a window whose rows are unrolled, so that the windows of a strip share their pixels."""
MOST_BLOCKS = 1 << 20
_FILTERS_INNERMOST = 2, 3, 1, 0


class Variant(NamedTuple):
    x: np.dtype
    weight: np.dtype
    epilogue: Epilogue
    channels_inner: bool
    loaded: int
    """Of x's channels: one for each of the result's, or one for all."""
    weighed: int
    stored: int
    """Of the filters and of the result's channels, in one access."""
    rows: int
    taps: int
    stride: int


class _Axis(NamedTuple):
    length: Int32
    taps: Int32
    outputs: Int32
    stride: Int32
    dilation: Int32
    before: Int32


class _Grid(NamedTuple):
    size: Int32
    first: Divisor
    second: Divisor
    third: Divisor
    channels: Int32
    group_outputs: Divisor
    group_inputs: Int32
    row_step: Int32
    """Between the pixels that a thread loads at once."""


def _in_packs(images: Layout) -> bool:
    return images.dtype.itemsize <= 4 and pixels.pack_across_channels(images, images) >= PACK


def plan(conv: Convolution, most_blocks: int = 0) -> Gemm:
    """`most_blocks` is for a launch that is likely to be called off. Then nothing is copied first."""
    (filters, channels, _, _), narrow = conv.weight.shape, conv.result.dtype.itemsize <= 4
    loaded = PACK if narrow and channels == 1 and conv.groups == filters and _in_packs(conv.x) else 1
    pack = PACK if loaded > 1 or (narrow and filters // conv.groups % PACK == 0) else 1
    copied = pack > 1 and not most_blocks
    stand_ins = (
        {B: dense_layout(conv.weight.shape, computed_as(conv.result.dtype), _FILTERS_INNERMOST)} if copied else {}
    )
    return through(conv, stand_ins, lambda usable: _launch(usable, pack, loaded, copied, most_blocks or MOST_BLOCKS))


def _sheets(images: Layout) -> Layout:
    """Rows by channels, as the epilogue sees them. The batch has the alignment of every image and column."""
    (_, channels, rows, _), (image, channel, row, column) = images.shape, images.strides
    return layout((2, rows, channels), (math.gcd(image, column), row, channel), images.dtype, images.phase)


def _launch(conv: Convolution, pack: int, loaded: int, copied: bool, most_blocks: int) -> Gemm:
    x, weight, result = conv[:3]
    down, across = (
        _Axis(*(each.shape[axis] for each in conv[:3]), *slide) for axis, slide in ((2, conv.down), (3, conv.across))
    )
    unrolled = down.taps <= MOST_TAPS and down.stride <= MOST_STRIDE and down.dilation == 1
    taps, stride = (down.taps, down.stride) if unrolled else (1, 1)
    rows, inner = 1 if down.outputs == 1 else ROWS // stride, is_channels_last(result)
    epilogue = Epilogue.of(
        conv.product(x, weight, {place: _sheets(each) for place, each in conv.outputs.items()}), pack
    )
    stored = pack if _in_packs(result) else 1
    variant = Variant(x.dtype, weight.dtype, epilogue, inner, loaded, pack if copied else 1, stored, rows, taps, stride)

    (images, channels, _, columns), strips = result.shape, -(-down.outputs // rows)
    lengths = (channels // pack, columns, strips) if inner else (columns, strips, channels // pack)
    size, groups = images * math.prod(lengths), (divisor(channels // conv.groups), weight.shape[1])
    grid = _Grid(size, *map(divisor, lengths), channels, *groups, 1 if unrolled else down.stride)
    strides = (Strides(*each.strides if each else (0,) * 4) for each in conv[:5])
    return _kernel(variant).configure(min(-(-size // THREADS), most_blocks), THREADS, *strides, down, across, grid)


@lru_cache(maxsize=256)
def _kernel(variant: Variant) -> Kernel:
    x_type, weight_type, epilogue, inner, loaded, weighed, stored, rows, taps, stride = variant
    summed, pack, lines = epilogue.summed, epilogue.together, (rows - 1) * stride + taps
    read_x, decode_x = pixels.reader(x_type, summed, (0,), loaded, 0)
    read_weights, decode_weights = pixels.reader(weight_type, summed, tuple(range(0, pack, weighed)), weighed, 0)
    write = pixels.writer(epilogue.result, tuple(range(0, pack, stored)), stored)
    each_line, each_row, each_channel = tuple(range(lines)), tuple(range(rows)), tuple(range(pack))
    x_lines, weight_lines, result_lines = map(progression, (lines, taps, rows))
    (fetch, apply), in_rows = evaluator(epilogue, tuple((row, 0) for row in each_row)), recut(pack)
    encode, one, zeros = pixels.encoding(epilogue.result, pack), summed.type(1), ((summed.type(0),) * pack,) * rows
    each_tap, own_pixel = tuple(range(taps)), int(loaded > 1)

    load_x = repeat(device(lambda line, at, y, step, height: decode_x(read_x(at, 0, u32(y + line * step) < height))), 2)
    load_weights = repeat(device(lambda at, step: decode_weights(read_weights(at, step, pack))))
    add_pack = repeat(device(lambda total, channel, weight, values: total + weight * values[channel * own_pixel]), 3)
    add_taps = folded(
        device(
            lambda sums, tap, row, values, weights: add_pack(
                sums, each_channel, weights[tap], values[row * stride + tap]
            )
        )
    )
    add_rows = repeat(device(lambda sums, row, values, weights: add_taps(sums, each_tap, row, values, weights)), 2)
    write_rows = repeat(
        device(lambda row, at, values, step, left: write(at, step, pack * (row < left), encode(values))), 3
    )
    sheet = device(
        lambda strides, image, x: (far(image, strides.image) + far(x, strides.column), strides.row, strides.channel)
    )

    @device
    def convolve(words: Any, source: Any, weight: Any, down: Any, across: Any, grid: Any, place: Any) -> Any:
        image, channel, top, column = place
        top, left = i32(top * down.stride - down.before), i32(column * across.stride - across.before)
        first = channel if loaded > 1 else i32(split(channel, grid.group_outputs)[0] * grid.group_inputs)
        start = words[A] + far(image, source.image) + far(first, source.channel)
        sums, own, c, j, i = zeros, words[B] + far(channel, weight.image), i32(0), i32(0), i32(0)
        while c < grid.group_inputs:
            stay_rolled()
            y, x = i32(top + j * down.dilation), i32(left + i * across.dilation)
            at = start + far(c, source.channel) + y * source.row + x * source.column
            height = u32(down.length if u32(x) < u32(across.length) else 0)
            values = load_x(each_line, x_lines(at, far(grid.row_step, source.row)), y, grid.row_step, height)
            taps_at = own + far(c, weight.channel) + far(j, weight.row) + far(i, weight.column)
            sums, i = (
                add_rows(sums, each_row, values, load_weights(weight_lines(taps_at, weight.row), weight.image)),
                i32(i + 1),
            )
            if i == across.taps:
                i, j = i32(0), i32(j + taps)
                if j == down.taps:
                    j, c = i32(0), i32(c + 1)
        return sums

    @cuda.jit
    def direct_convolution(
        words: Any, source: Any, weight: Any, target: Any, bias: Any, residual: Any, down: Any, across: Any, grid: Any
    ) -> None:
        index = i32(cuda.blockIdx.x * THREADS + cuda.threadIdx.x)
        take_turn()
        size = i32(0 if called_off(words) else grid.size)
        while index < size:
            rest, a = split(index, grid.first)
            rest, b = split(rest, grid.second)
            image, c = split(rest, grid.third)
            channel, x, y = (a, b, c) if inner else (c, a, b)
            channel, y = i32(channel * pack), i32(y * rows)
            sums = convolve(words, source, weight, down, across, grid, (image, channel, y, x))
            to = sheet(target, image, x)
            frame = (down.outputs, grid.channels, 0), to, to, sheet(bias, image, x), sheet(residual, image, x)
            results = apply(flatten(sums), one, fetch(words, frame, 1, y, channel), words)
            lines_at = result_lines(words[C] + to[0] + far(y, target.row) + far(channel, target.channel), target.row)
            write_rows(each_row, lines_at, in_rows((results,)), target.channel, i32(down.outputs - y))
            index = i32(index + cuda.gridDim.x * THREADS)

    fixed = [record_type(each, summed) for each in (*[Strides] * 5, _Axis, _Axis, _Grid)]
    return Kernel(direct_convolution, WORDS, fixed, THREADS)
