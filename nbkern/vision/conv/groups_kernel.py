"""The kernel for groups of 8 to about 56 channels, on the tensor cores.

A warp keeps 16 filters in registers, as two bands of 8 that each lie in one group. A block loads the patch of x under
a tile of results, for its warps' groups, and they pick the windows out of it. A unit is eight channels.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import FLOAT32, unsigned
from nbkern.intrinsics.barriers import take_turn
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.mma import g_and_t, narrow_mma
from nbkern.intrinsics.packs import PACK_BYTES, load
from nbkern.intrinsics.records import Divisor, Int32, record_type
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.shuffle import nested, shuffle_xor
from nbkern.intrinsics.unroll import flatten, folded, repeat
from nbkern.linalg.problem import WORDS, A, B
from nbkern.runtime.kernel import Kernel
from nbkern.vision.addresses import Strides, far, split
from nbkern.vision.conv.convolution import AXIS
from nbkern.vision.conv.sheets import SHEETS, Ending, finisher

UNIT, WARP_FILTERS, PIXELS, TOGETHER = 8, 16, 16, 4
"""A warp multiplies so many pixels at once, and a thread finishes so many channels of each of two."""
MOST_THREADS, REGISTERS = 256, 96
PATCH_BYTES = 36 << 10
_AT_ONCE = 16

_read_unit, _read_pair = load(4, 4, True, 0), load(4, 1, True, 0)
_put, _get = shared_store(unsigned(4), 4), shared_load(unsigned(4), 1)


class Variant(NamedTuple):
    ending: Ending
    taps: int
    units: int
    """Of a group."""
    one_group: bool
    """Whether both of a warp's bands always lie in the same one."""


class Grid(NamedTuple):
    tiles: Int32
    slabs: Divisor
    """Of the filters. A block keeps to one."""
    tiles_across: Divisor
    tiles_down: Divisor
    rows: Int32
    columns: Divisor
    """Of a tile."""
    patch_pixels: Int32
    patch_columns: Divisor
    patch_units: Divisor
    pitch: Int32
    """The bytes of a pixel in the patch: an odd number of units, so that a warp's pixels lie in different banks."""
    taps_across: Divisor
    group_filters: Divisor
    channels: Int32
    filters: Int32


def _patch_loader() -> Function:
    """A thread keeps to one unit of the pixels."""
    turns = tuple(range(_AT_ONCE))

    @device
    def fetch(turn: Any, first: Any, step: Any, corner: Any, strides: Any, sides: Any, grid: Any) -> Any:
        pixel = i32(first + turn * step)
        y, x = split(pixel, grid.patch_columns)
        y, x, wanted = i32(y + corner[1]), i32(x + corner[2]), pixel < grid.patch_pixels
        inside = wanted & (u32(y) < u32(sides[0])) & (u32(x) < u32(sides[1]))
        return pixel, wanted, _read_unit(corner[0] + far(y, strides.row) + far(x, strides.column), inside)

    @device
    def keep(fetched: Any, at: Any, pitch: Any) -> None:
        if fetched[1]:
            _put(u32(at + fetched[0] * pitch), 0, fetched[2])

    fetch_all, keep_all = repeat(fetch), repeat(keep)

    @device
    def load_patch(address: Any, channel: Any, y: Any, x: Any, strides: Any, sides: Any, grid: Any) -> None:
        (pixel, unit), step = split(cuda.threadIdx.x, grid.patch_units), split(cuda.blockDim.x, grid.patch_units)[0]
        channel, at = i32(channel + unit * UNIT), u32(shared_start() + unit * PACK_BYTES)
        pixel = pixel if (pixel < step) & (channel < grid.channels) else grid.patch_pixels
        while pixel < grid.patch_pixels:
            corner = address + far(channel, 2), y, x
            keep_all(fetch_all(turns, pixel, step, corner, strides, sides, grid), at, grid.pitch)
            pixel = i32(pixel + _AT_ONCE * step)

    return load_patch


def _multiplier(variant: Variant) -> Function:
    """`f(weights, taps, pixels, second)` gives each band's sums. The second band's group lies so many bytes further."""
    dtype, one_group = variant.ending.epilogue.result, variant.one_group
    count = variant.units
    steps = tuple((i, i // count, i % count * PACK_BYTES) for i in range(variant.taps * count))
    pairs, last = tuple(zip(steps[::2], steps[1::2], strict=False)), ((steps[-1],),)

    @device
    def pick(step: Any, taps: Any, pixels: Any, further: Any) -> Any:
        at = u32(u32(taps[step[1]] + further) + step[2])
        return _get(u32(pixels[0] + at))[0], _get(u32(pixels[1] + at))[0]

    pick_all, choose = repeat(pick), repeat(device(lambda step, weights: weights[step[0]]))

    def adder(depth: int) -> Function:
        multiply = narrow_mma(dtype, depth, depth)

        @device
        def add(sums: Any, some: Any, weights: Any, taps: Any, pixels: Any, second: Any) -> Any:
            own = flatten(pick_all(some, taps, pixels, 0))
            other = own if one_group else flatten(pick_all(some, taps, pixels, second))
            return multiply(sums[0], own, choose(some, weights[0])), multiply(sums[1], other, choose(some, weights[1]))

        return folded(add)

    add_pairs, add_last, odd, zeros = adder(2 * UNIT), adder(UNIT), len(steps) % 2 == 1, ((np.float32(0),) * 4,) * 2

    @device
    def multiply_window(weights: Any, taps: Any, pixels: Any, second: Any) -> Any:
        sums = add_pairs(zeros, pairs, weights, taps, pixels, second)
        return add_last(sums, last, weights, taps, pixels, second) if odd else sums

    return multiply_window


_swap, _either = nested(shuffle_xor, 1), repeat(device(lambda a, b, second: b if second else a), 2)


@device
def _side_by_side(sums: Any, odd: Any) -> Any:
    """Even lanes take four neighbours of the first band, and odd ones of the second, so that stores fill sectors."""
    given = _swap(_either(sums[1], sums[0], odd), 1)
    low, high = _either(sums[0], given, odd), _either(given, sums[1], odd)
    return (low[0], low[1], high[0], high[1]), (low[2], low[3], high[2], high[3])


@lru_cache(maxsize=256)
def kernel(variant: Variant) -> Kernel:
    """For x and a weight that are channels-last. The weight has no gaps."""
    units, each_tap, each_step = variant.units, tuple(range(variant.taps)), tuple(range(variant.taps * variant.units))
    load_patch, multiply, finish = _patch_loader(), _multiplier(variant), finisher(variant.ending, ((0, 0),))
    read_steps = repeat(device(lambda step, at, wanted: _read_pair(at + step * PACK_BYTES, wanted)[0]))
    filter_bytes = len(each_step) * PACK_BYTES

    @device
    def read_band(which: Any, address: Any, count: Any) -> Any:
        return read_steps(each_step, address + far(which, filter_bytes), which < count)

    @device
    def locate_tap(tap: Any, down: Any, across: Any, grid: Any) -> Any:
        y, x = split(tap, grid.taps_across)
        return u32((y * down.dilation * grid.patch_columns[0] + x * across.dilation) * grid.pitch)

    @device
    def group_start(which: Any, grid: Any) -> Any:
        """The first of x's channels for this filter."""
        return i32(split(min(i32(which), i32(grid.filters - 1)), grid.group_filters)[0] * (units * UNIT))

    @device
    def locate_pixel(index: Any, origin: Any, rows: Any, down: Any, across: Any, grid: Any) -> Any:
        y, x = split(index, grid.columns)
        pixel = i32(min(y, i32(rows - 1)) * down.stride * grid.patch_columns[0] + x * across.stride)
        return u32(origin + pixel * grid.pitch), y, i32(x if y < rows else across.outputs)

    read_bands, locate_taps = repeat(read_band), repeat(locate_tap)

    @cuda.jit
    def small_groups(words: Any, source: Any, outputs: Any, down: Any, across: Any, grid: Any) -> None:
        (index, slab), (g, t) = split(cuda.blockIdx.x, grid.slabs), g_and_t()
        blocks, lowest = split(cuda.gridDim.x, grid.slabs)[0], i32(slab * (cuda.blockDim.x >> 5) * WARP_FILTERS)
        own, first = i32(lowest + (cuda.threadIdx.x >> 5) * WARP_FILTERS), group_start(lowest, grid)
        origin = u32(shared_start() + 2 * (group_start(own, grid) - first) + 4 * t)
        second = u32(2 * (group_start(own + UNIT, grid) - group_start(own, grid)))
        taps, channel = locate_taps(each_tap, down, across, grid), i32(own + (t & 1) * UNIT + (t & 2) * 2)
        take_turn()
        weights = read_bands((i32(own + g), i32(own + UNIT + g)), words[B] + 4 * t, grid.filters)
        while index < grid.tiles:
            rest, left = split(index, grid.tiles_across)
            image, top = split(rest, grid.tiles_down)
            top, left = i32(top * grid.rows), i32(left * grid.columns[0])
            y, x = i32(top * down.stride - down.before), i32(left * across.stride - across.before)
            load_patch(words[A] + far(image, source.image), first, y, x, source, (down.length, across.length), grid)
            cuda.syncthreads()
            done, rows = i32(0), min(grid.rows, i32(down.outputs - top))
            while done < i32(rows * grid.columns[0]):
                near = locate_pixel(done + g, origin, rows, down, across, grid)
                later = locate_pixel(done + g + PIXELS // 2, origin, rows, down, across, grid)
                sums = _side_by_side(multiply(weights, taps, (near[0], later[0]), second), t & 1 != 0)
                finish(sums[0], words, outputs, image, i32(top + near[1]), i32(left + near[2]), channel)
                finish(sums[1], words, outputs, image, i32(top + later[1]), i32(left + later[2]), channel)
                done = i32(done + PIXELS)
            cuda.syncthreads()
            index = i32(index + blocks)

    fixed = record_type(Strides, FLOAT32), SHEETS, AXIS, AXIS, record_type(Grid, FLOAT32)
    return Kernel(small_groups, WORDS, fixed, MOST_THREADS, REGISTERS, shared=PATCH_BYTES)
