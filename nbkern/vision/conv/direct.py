"""For depthwise convolutions and small groups: a thread sums the windows of a strip of rows, for a few channels."""

import math
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import FLOAT32, computed_as
from nbkern.intrinsics.barriers import take_turn
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import device
from nbkern.intrinsics.division import divisor
from nbkern.intrinsics.numbers import added
from nbkern.intrinsics.records import Divisor, Int32, record_type
from nbkern.intrinsics.unroll import flatten, folded, repeat, stay_rolled
from nbkern.linalg.epilogue import called_off
from nbkern.linalg.problem import WORDS, A, B, Gemm
from nbkern.linalg.stand_ins import through
from nbkern.memory.layout import dense_layout, is_channels_last
from nbkern.runtime.kernel import Kernel
from nbkern.vision import pixels
from nbkern.vision.addresses import Strides, far, progression, split
from nbkern.vision.conv.convolution import AXIS, Convolution
from nbkern.vision.conv.sheets import SHEETS, Ending, finisher, sheets

THREADS = 128
PACK = 4
"""Of the result's channels, for a thread that has several."""
ROWS, LONE_ROWS = 8, 16
"""Of a strip, for a pack of channels and for one."""
MOST_TAPS, MOST_STRIDE = 7, 2
"""Down a window whose rows are unrolled, so that the windows of a strip share their pixels."""
MOST_DEEP_TAPS = 3
"""Down a window for which there are registers to load a pack of a group's channels."""
RUN = 96
"""Terms that float32 can add up in turn, within its accuracy even if they are all alike."""
MOST_BLOCKS = 1 << 20
_FILTERS_INNERMOST = 2, 3, 1, 0


class Variant(NamedTuple):
    x: np.dtype
    weight: np.dtype
    ending: Ending
    channels_inner: bool
    depthwise: bool
    """Whether a pack of x's channels has one for each of the result's. Otherwise all are for each."""
    loaded: int
    weighed: int
    """Of x's channels and of the filters, in one access."""
    rows: int
    taps: int
    stride: int
    staged: bool
    """Whether runs of terms are summed by themselves."""


class _Grid(NamedTuple):
    size: Int32
    first: Divisor
    second: Divisor
    third: Divisor
    group_outputs: Divisor
    group_inputs: Int32
    row_step: Int32
    """Between the pixels that a thread loads at once."""


def plan(conv: Convolution, most_blocks: int = 0) -> Gemm:
    """`most_blocks` is for a launch that is likely to be called off. Then nothing is copied first."""
    (filters, channels, _, _), narrow = conv.weight.shape, conv.result.dtype.itemsize <= 4
    in_packs = narrow and pixels.pack_across_channels(conv.x, conv.x) >= PACK
    depthwise = in_packs and channels == 1 and conv.groups == filters
    pack = PACK if depthwise or (narrow and filters // conv.groups % PACK == 0) else 1
    loaded = PACK if depthwise or (in_packs and channels % PACK == 0 and conv.weight.shape[2] <= MOST_DEEP_TAPS) else 1
    weighed = 1 if most_blocks else pack
    copy = dense_layout(conv.weight.shape, computed_as(conv.result.dtype), _FILTERS_INNERMOST)
    launch = partial(_launch, pack, depthwise, loaded, weighed, most_blocks or MOST_BLOCKS)
    return through(conv, {B: copy} if weighed > 1 else {}, launch)


def _launch(pack: int, depthwise: bool, loaded: int, weighed: int, most_blocks: int, conv: Convolution) -> Gemm:
    (x, weight, result), down, (ending, outputs) = conv[:3], conv.axis(2), sheets(conv, (0, 3, 2, 1), pack)
    unrolled = down.taps <= MOST_TAPS and down.stride <= MOST_STRIDE and down.dilation == 1
    taps, stride = (down.taps, down.stride) if unrolled else (1, 1)
    rows = 1 if down.outputs == 1 else ROWS if pack > 1 or down.outputs <= ROWS else LONE_ROWS
    if loaded > 1 or pack == 1:  # the pixels take more registers than the sums
        rows = -(-rows // stride)
    inner, staged = is_channels_last(result), result.dtype == FLOAT32 and math.prod(weight.shape[1:]) > 2 * RUN
    variant = Variant(x.dtype, weight.dtype, ending, inner, depthwise, loaded, weighed, rows, taps, stride, staged)

    (images, channels, _, columns), strips = result.shape, -(-down.outputs // rows)
    lengths = (channels // pack, columns, strips) if inner else (columns, strips, channels // pack)
    size, (first, second, third) = images * math.prod(lengths), map(divisor, lengths)
    row_step = 1 if unrolled else down.stride
    grid = _Grid(size, first, second, third, divisor(channels // conv.groups), weight.shape[1], row_step)
    fixed = Strides(*x.strides), Strides(*weight.strides), outputs, down, conv.axis(3), grid
    return _kernel(variant).configure(min(-(-size // THREADS), most_blocks), THREADS, *fixed)


@lru_cache(maxsize=256)
def _kernel(variant: Variant) -> Kernel:
    x_type, weight_type, ending, inner, depthwise, loaded, weighed, rows, taps, stride, staged = variant
    summed, pack, lines = ending.epilogue.summed, ending.epilogue.together, (rows - 1) * stride + taps
    read_x, decode_x = pixels.reader(x_type, summed, (0,), loaded, 0)
    read_weights, decode_weights = pixels.reader(weight_type, summed, tuple(range(0, pack, weighed)), weighed, 0)
    depth, own = (1, 1) if depthwise else (loaded, 0)
    each_line, each_row, each_channel, each_depth = (tuple(range(n)) for n in (lines, rows, pack, depth))
    x_lines, weight_lines, each_tap = progression(lines), progression(taps), tuple(range(taps))
    finish, zeros = finisher(ending, tuple((row, 0) for row in each_row)), ((summed.type(0),) * pack,) * rows

    load_x = repeat(device(lambda line, at, y, step, height: decode_x(read_x(at, 0, u32(y + line * step) < height))), 2)
    load_weights = repeat(device(lambda at, step: decode_weights(read_weights(at, step, pack))))
    add_pack = repeat(
        device(lambda total, channel, weight, values, deep: total + weight * values[channel * own + deep]), 3
    )

    @device
    def add_tap(sums: Any, tap: Any, row: Any, values: Any, weights: Any, deep: Any) -> Any:
        return add_pack(sums, each_channel, weights[tap], values[row * stride + tap], deep)

    add_taps = folded(add_tap)
    add_rows = repeat(
        device(lambda sums, row, values, weights, deep: add_taps(sums, each_tap, row, values, weights, deep)), 2
    )

    @device
    def add_channel(sums: Any, deep: Any, values: Any, at: Any, weight: Any) -> Any:
        weights = load_weights(weight_lines(at + deep * weight.channel, weight.row), weight.image)
        return add_rows(sums, each_row, values, weights, deep)

    add_channels, combine, turns = folded(add_channel), repeat(added, 2), RUN // (taps * depth)

    @device
    def convolve(words: Any, source: Any, weight: Any, down: Any, across: Any, grid: Any, place: Any) -> Any:
        image, channel, top, column = place
        top, left = i32(top * down.stride - down.before), i32(column * across.stride - across.before)
        first = channel if depthwise else i32(split(channel, grid.group_outputs)[0] * grid.group_inputs)
        start = words[A] + far(image, source.image) + far(first, source.channel)
        sums, filters, c, j, i = zeros, words[B] + far(channel, weight.image), i32(0), i32(0), i32(0)
        totals, left_in_run = zeros, i32(turns)
        while c < grid.group_inputs:
            stay_rolled()
            y, x = i32(top + j * down.dilation), i32(left + i * across.dilation)
            at = start + far(c, source.channel) + y * source.row + x * source.column
            height = u32(down.length if u32(x) < u32(across.length) else 0)
            values = load_x(each_line, x_lines(at, far(grid.row_step, source.row)), y, grid.row_step, height)
            taps_at = filters + far(c, weight.channel) + far(j, weight.row) + far(i, weight.column)
            sums, i = add_channels(sums, each_depth, values, taps_at, weight), i32(i + 1)
            left_in_run = i32(left_in_run - 1)
            if staged and left_in_run == 0:
                totals, sums, left_in_run = combine(totals, sums), zeros, i32(turns)
            if i == across.taps:
                i, j = i32(0), i32(j + taps)
                if j == down.taps:
                    j, c = i32(0), i32(c + depth)
        return combine(totals, sums) if staged else sums

    @cuda.jit
    def direct_convolution(
        words: Any, source: Any, weight: Any, outputs: Any, down: Any, across: Any, grid: Any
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
            finish(flatten(sums), words, outputs, image, x, y, channel)
            index = i32(index + cuda.gridDim.x * THREADS)

    strides = record_type(Strides, summed)
    return Kernel(
        direct_convolution, WORDS, (strides, strides, SHEETS, AXIS, AXIS, record_type(_Grid, summed)), THREADS
    )
