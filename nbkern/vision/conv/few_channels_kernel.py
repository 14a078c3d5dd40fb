"""Hopper's kernel for a first layer, whose pixels are too small for the copy engine.

A block keeps some filters in shared memory, and loads the patch of x under a tile of results beside them. Its
threads pick the windows out of the patch into the registers that the tensor cores read. A unit is four channels.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import FLOAT32, unsigned
from nbkern.intrinsics import wgmma
from nbkern.intrinsics.barriers import take_turn
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.mma import g_and_t
from nbkern.intrinsics.numbers import only_if
from nbkern.intrinsics.records import Divisor, Int32, record_type
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.tensor_copy import show_to_engine, swizzle
from nbkern.intrinsics.unroll import flatten, picked, repeat
from nbkern.intrinsics.wgmma import DEPTH_BYTES, ROWS, WARPGROUP, Tile, commit
from nbkern.linalg.problem import WORDS, A, B
from nbkern.linalg.strips import strips
from nbkern.runtime.kernel import Kernel
from nbkern.vision.addresses import Strides, far, split
from nbkern.vision.conv.convolution import AXIS
from nbkern.vision.conv.sheets import SHEETS, Ending, finisher

UNIT, STEP_UNITS = 4, 4
"""The channels of a unit, and the units of one `wgmma`."""
PATCH_UNITS = 3072
"""A multiple of those that a block loads at once."""
RESIDENT, REGISTERS = 4, 128
"""Blocks on a multiprocessor, which load while the others multiply."""
_AT_ONCE, _UNIT_BYTES = 4, 8

_put, _put_word = shared_store(unsigned(4), 2), shared_store(unsigned(4), 1)
_get = shared_load(unsigned(4), 2)


class Variant(NamedTuple):
    ending: Ending
    x_packed: bool
    filters: int
    steps: int


class Grid(NamedTuple):
    tiles: Int32
    parts: Divisor
    """Of the filters. A block keeps to one."""
    tiles_across: Divisor
    tiles_down: Divisor
    rows: Int32
    columns: Divisor
    """Of a tile. They are even."""
    patch_units: Int32
    patch_columns: Divisor
    units: Divisor
    """Of a pixel."""
    taps_across: Divisor
    window_units: Int32
    channels: Int32
    filters: Int32


def _unit_reader(dtype: np.dtype, packed: bool) -> tuple[Function, Function]:
    """As `strips`, but the second step gives two words."""
    joined = device(lambda bits: (u32(bits[0] | u32(bits[1]) << 16), u32(bits[2] | u32(bits[3]) << 16)))
    return strips(dtype, FLOAT32, UNIT, packed).read, device(lambda bits: bits) if packed else joined


def _filter_loader(tile: Tile) -> Function:
    """The filters are shuffled, so that a thread's sums are runs of eight neighbours."""
    (read, as_words), lines, box_bytes = _unit_reader(tile.dtype, False), tile.lines, tile.box_bytes
    steps = tuple(range(tile.depth // (UNIT * STEP_UNITS)))

    @device
    def fetch(step: Any, at: Any, wanted: Any, strides: Any, grid: Any) -> Any:
        index = i32(step * STEP_UNITS + (cuda.threadIdx.x & 3))
        tap, unit = split(index, grid.units)
        y, x = split(tap, grid.taps_across)
        left = only_if(i32(grid.channels - unit * UNIT), wanted and index < grid.window_units)
        return read(
            at + far(unit * UNIT, strides.channel) + far(y, strides.row) + far(x, strides.column),
            strides.channel,
            left,
        )

    @device
    def keep(step: Any, bits: Any, at: Any) -> None:
        words = as_words(bits)
        _put_word(at, step * box_bytes, (words[0],))
        _put_word(at ^ 16, step * box_bytes, (words[1],))

    fetch_all, keep_all = repeat(fetch), repeat(keep, 2)

    @device
    def load(address: Any, first: Any, strides: Any, grid: Any) -> None:
        line = i32(cuda.threadIdx.x >> 2)
        while line < lines:
            which = i32(first + (line & -32) + (line & 6) * 4 + (line >> 2 & 6) + (line & 1))
            bits = fetch_all(steps, address + far(which, strides.image), which < grid.filters, strides, grid)
            offset = swizzle(u32(line * DEPTH_BYTES + (cuda.threadIdx.x & 3) * 4), DEPTH_BYTES)
            keep_all(steps, bits, u32(shared_start() + offset))
            line = i32(line + WARPGROUP // 4)
        show_to_engine()

    return load


def _patch_loader(dtype: np.dtype, packed: bool, patch_at: int) -> Function:
    (read, as_words), turns = _unit_reader(dtype, packed), tuple(range(0, _AT_ONCE * WARPGROUP, WARPGROUP))

    @device
    def fetch(turn: Any, first: Any, corner: Any, strides: Any, sides: Any, grid: Any) -> Any:
        pixel, unit = split(first + turn, grid.units)
        y, x = split(pixel, grid.patch_columns)
        y, x, channel = i32(y + corner[1]), i32(x + corner[2]), i32(unit * UNIT)
        wanted = (u32(y) < u32(sides[0])) & (u32(x) < u32(sides[1])) & (i32(first + turn) < grid.patch_units)
        at = corner[0] + far(y, strides.row) + far(x, strides.column) + far(channel, strides.channel)
        return read(at, strides.channel, only_if(i32(grid.channels - channel), wanted))

    fetch_all = repeat(fetch)
    keep_all = repeat(device(lambda turn, bits, at: _put(at, turn * _UNIT_BYTES, as_words(bits))), 2)

    @device
    def load(corner: Any, strides: Any, sides: Any, grid: Any) -> None:
        first = i32(cuda.threadIdx.x)
        while first < grid.patch_units:
            bits = fetch_all(turns, first, corner, strides, sides, grid)
            keep_all(turns, bits, u32(shared_start() + patch_at + first * _UNIT_BYTES))
            first = i32(first + _AT_ONCE * WARPGROUP)

    return load


@lru_cache(maxsize=256)
def kernel(variant: Variant) -> Kernel:
    ending, x_packed, filters, count = variant
    dtype, along_channels, steps = ending.epilogue.result, ending.epilogue.together > 2, tuple(range(count))
    tile = Tile(dtype, filters, count * STEP_UNITS * UNIT, True, DEPTH_BYTES)
    patch_at, start, settled = tile.bytes, wgmma.products_of_registers(tile, filters, (0,)), wgmma.settled(filters)
    load_filters, load_patch = _filter_loader(tile), _patch_loader(dtype, x_packed, patch_at)
    # A thread has two neighbouring pixels. Each sum is (its filter from the thread's first, its pixel).
    own = [(i // 16 * 32 + i // 4 % 4 * 2 + i % 2, i // 2 % 2) for i in range(filters // 2)]
    ordered = sorted(each[::-1] if along_channels else each for each in own)
    in_order = picked((tuple(own.index(each[::-1] if along_channels else each) for each in ordered),))
    finish = finisher(ending, tuple(ordered[:: ending.epilogue.together]))

    @device
    def locate_unit(step: Any, down: Any, across: Any, grid: Any) -> Any:
        tap, unit = split(min(i32(step * STEP_UNITS + (cuda.threadIdx.x & 3)), i32(grid.window_units - 1)), grid.units)
        y, x = split(tap, grid.taps_across)
        pixel = i32(y * down.dilation * grid.patch_columns[0] + x * across.dilation)
        return u32(shared_start() + patch_at + (pixel * grid.units[0] + unit) * _UNIT_BYTES)

    @device
    def pick(step: Any, at: Any, first: Any, second: Any, last_mask: Any) -> Any:
        left, right, mask = _get(u32(at + first)), _get(u32(at + second)), u32(last_mask if step == count - 1 else -1)
        return u32(left[0] & mask), u32(right[0] & mask), u32(left[1] & mask), u32(right[1] & mask)

    locate_units, pick_all = repeat(locate_unit), repeat(pick, 2)

    @cuda.jit
    def few_channels(words: Any, source: Any, weight: Any, outputs: Any, down: Any, across: Any, grid: Any) -> None:
        (index, part), (g, t) = split(cuda.blockIdx.x, grid.parts), g_and_t()
        units, pixel_bytes = locate_units(steps, down, across, grid), i32(grid.units[0] * _UNIT_BYTES)
        last_mask = u32(-1 if (count - 1) * STEP_UNITS + t < grid.window_units else 0)
        channel, blocks = i32(part * filters + 8 * t), split(cuda.gridDim.x, grid.parts)[0]
        take_turn()
        load_filters(words[B], i32(part * filters), weight, grid)
        while index < grid.tiles:
            rest, left = split(index, grid.tiles_across)
            image, top = split(rest, grid.tiles_down)
            top, left = i32(top * grid.rows), i32(left * grid.columns[0])
            y, x = i32(top * down.stride - down.before), i32(left * across.stride - across.before)
            load_patch((words[A] + far(image, source.image), y, x), source, (down.length, across.length), grid)
            cuda.syncthreads()
            done, rows = i32(0), min(grid.rows, i32(down.outputs - top))
            while done < i32(rows * grid.columns[0]):
                y, x = split(done + (cuda.threadIdx.x >> 5) * 16 + 2 * g, grid.columns)
                pixel = i32(min(y, i32(rows - 1)) * down.stride * grid.patch_columns[0] + x * across.stride)
                first, second = u32(pixel * pixel_bytes), u32((pixel + across.stride) * pixel_bytes)
                sums = start(flatten(pick_all(steps, units, first, second, last_mask)), shared_start())
                commit()
                x = i32(left + x if y < rows else across.outputs)
                row, column = (x, channel) if along_channels else (channel, x)
                finish(in_order((settled(sums),))[0], words, outputs, image, i32(top + y), row, column)
                done = i32(done + ROWS)
            cuda.syncthreads()
            index = i32(index + blocks)

    strides = record_type(Strides, FLOAT32)
    fixed = strides, strides, SHEETS, AXIS, AXIS, record_type(Grid, FLOAT32)
    return Kernel(few_channels, WORDS, fixed, WARPGROUP, REGISTERS, shared=patch_at + PATCH_UNITS * _UNIT_BYTES)
