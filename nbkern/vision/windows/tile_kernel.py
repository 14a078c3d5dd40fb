"""A block makes a tile of the result: down the columns from memory into shared memory, then along the rows from there.

The first pass reads whole rows in packs, whatever the windows are, and shrinks what the second has to pick from.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import INT32
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import quick_inverse
from nbkern.intrinsics.packs import LINE_BYTES, PACK_BYTES, load, prefetch, store
from nbkern.intrinsics.records import Divisor, Int32, Int64, packer, record_reader, record_type
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.unroll import flatten, recut, regroup, repeat, stay_rolled
from nbkern.runtime.kernel import Kernel
from nbkern.vision import pixels
from nbkern.vision.pixels import SOURCE, TARGET, far, only_if, progression, split, stepped
from nbkern.vision.windows.axis import Axis, bounds
from nbkern.vision.windows.rules import Filter, rule

THREADS = 128
REGISTERS = 56
BETWEEN_BYTES = 16 << 10
"""For the values between the passes."""
TABLE_BYTES = 4 << 10
"""For each axis: an entry for each window, and then their weights, tap by tap."""
ENTRY_BYTES = 16
PREFETCH_STEP = LINE_BYTES


class Variant(NamedTuple):
    kind: Filter
    source: np.dtype
    target: np.dtype
    width: int
    """The elements that a thread takes in the first pass."""
    together: int
    """How many of them go in one load."""
    depth: int
    """The rows that it loads at once."""
    deeper: bool
    """Whether a window may have more."""
    breadth: int
    """The most columns in a window if they are few enough for registers, or else 0."""
    abreast: int
    """The neighbouring results that a thread makes in the second pass, and stores at once."""
    sheets: int
    """The rows that it takes at once. Each is in its own part of shared memory, at a constant offset."""


class Pass(NamedTuple):
    """An item is a lane and a first row. A thread that has one goes on down, `groups` rows at a time."""

    items: Int32
    lanes: Divisor
    groups: Int32
    step: Int32
    """The bytes from tap to tap."""
    weights: Int32
    weight_step: Int32
    """In shared memory: where they start, and the bytes from tap to tap."""


class Tiling(NamedTuple):
    """A tile has `rows` of the result, or several whole planes. Strides are in bytes, and steps in elements."""

    down: Axis
    across: Axis
    first: Pass
    second: Pass
    tiles_across: Divisor
    tiles_down: Divisor
    stacks: Divisor
    """Of planes, in an image."""
    planes: Int32
    planes_in_tile: Int32
    rows: Divisor
    columns: Int32
    row_taps: Int32
    """Rounded up to a multiple of the depth."""
    row_length: Int32
    pixel_step: Int32
    channel_step: Int32
    channel_start: Int32
    """Within a pixel, whose channels may be reversed."""
    pitch: Int32
    """The stride of the rows between the passes."""
    sheet_rows: Divisor
    lines: Divisor
    """In each run of bytes to prefetch."""
    all_lines: Int32
    inner: Divisor
    """The second pass's lanes are columns and channels, in the order of the result's memory."""
    channels_inner: Int32
    source_image: Int64
    source_plane: Int64
    source_row: Int32
    target_image: Int64
    target_plane: Int64
    target_row: Int64
    target_column: Int64
    target_channel: Int64
    source_start: Int64
    target_start: Int64 = 0
    first_block: Int32 = 0


_load_entry, _store_entry = shared_load(INT32, 4), shared_store(INT32, 4)
MOST_SHEETS = 8
_SPARE = 16
"""After each sheet is the filter's identity, which stands in for the taps that a window lacks."""


def tables() -> tuple[int, int]:
    start = BETWEEN_BYTES + MOST_SHEETS * _SPARE
    return start, start + TABLE_BYTES


def _tabulator(variant: Variant) -> Function:
    """`tabulate(axis, window, place, gap, taps)` stores a window's weights, `gap` apart."""
    held = pixels.held_for(variant.target)
    weight, inverse, weighted = rule(variant.kind, held, False).weight, quick_inverse(held), variant.kind.weighted
    get, put, zero = shared_load(held, 1), shared_store(held, 1), held.type(0)

    @device
    def tabulate(axis: Any, window: Any, place: Any, gap: Any, taps: Any) -> None:
        if weighted:
            total, tap = zero, i32(0)
            while tap < taps:
                stay_rolled()
                value = weight(tap, axis, window)
                put(u32(place + tap * gap), 0, (value,))
                total, tap = total + value, i32(tap + 1)
            while tap > 0:
                stay_rolled()
                tap = i32(tap - 1)
                put(u32(place + tap * gap), 0, (get(u32(place + tap * gap))[0] * inverse(total),))

    return tabulate


def _first_pass(variant: Variant) -> Function:
    kind, source, target, width, together, depth, deeper, *_ = variant
    held, table = pixels.held_for(target), tables()[0]
    (_, _, gather, _, divided), convert = rule(kind, held, target.itemsize > 2), as_plain(held)
    read, decode = pixels.reader(source, held, tuple(range(0, width, together)), together, kind.identity)
    size, held_size, weighted, taps = source.itemsize, held.itemsize, kind.weighted, tuple(range(depth))
    get, (zero, one), nothing = shared_load(held, 1), map(held.type, (0, 1)), (held.type(kind.identity),) * width
    count = min(width, PACK_BYTES // held_size)
    put, in_packs, starts = shared_store(held, count), recut(count), tuple(range(0, width * held_size, PACK_BYTES))
    put_all = repeat(device(lambda start, pack, place: put(place, start, pack)), 2)

    @device
    def weight(tap: Any, place: Any, step: Any, left: Any) -> Any:
        return get(u32(place + tap * step))[0] if weighted else one if i32(tap) < left else zero

    @device
    def fetch(address: Any, weight: Any, left: Any) -> Any:
        return read(address, size, weight != zero if width == together else only_if(left, weight != zero))

    weights_of, fetch_all, decode_all, rows_from = repeat(weight), repeat(fetch, 2), repeat(decode), progression(depth)

    @device
    def first_pass(t: Any, shared: Any, address: Any, length: Any, rows: Any) -> None:
        item, p = i32(cuda.threadIdx.x), t.first
        while item < p.items:
            row, pack = split(item, p.lanes)
            start, left = stepped(address, pack, width * size), i32(length - pack * width)
            while row < rows and left > 0:
                stay_rolled()
                offset, count, place, counted = _load_entry(u32(shared + table + row * ENTRY_BYTES))
                at, weights_at, values = start + i32(offset), u32(shared + p.weights + row * held_size), nothing
                while True:
                    weights = weights_of(taps, weights_at, p.weight_step, count)
                    bits = fetch_all(rows_from(at, p.step), weights, left)
                    values, count = gather(values, decode_all(bits), weights), i32(count - depth)
                    if not deeper or count <= 0:
                        break
                    at, weights_at = stepped(at, depth, p.step), u32(weights_at + depth * p.weight_step)
                values = values if weighted else divided(values, convert(counted))
                put_all(starts, in_packs((values,)), u32(place + pack * width * held_size))
                row = i32(row + p.groups)
            item = i32(item + cuda.blockDim.x)

    return first_pass


def _row_combiner(variant: Variant) -> tuple[Function, Function]:
    """`prepare` gives what does not change down a column. `combine` gives the values of a row in each sheet."""
    kind, _, target, *_, breadth, _, sheets = variant
    held, table = pixels.held_for(target), tables()[1]
    (_, _, gather, _, divided), convert = rule(kind, held, target.itemsize > 2), as_plain(held)
    held_size, weighted, has_zeros, spare = held.itemsize, kind.weighted, kind is Filter.CUBIC, BETWEEN_BYTES // sheets
    get, (zero, one), nothing = shared_load(held, 1), map(held.type, (0, 1)), (held.type(kind.identity),) * sheets
    each_sheet, each_tap = tuple(range(0, sheets * (spare + _SPARE), spare + _SPARE)), tuple(range(breadth))
    get_each = repeat(device(lambda sheet, place: get(u32(place + sheet))[0]))

    @device
    def tap_of(tap: Any, t: Any, shared: Any, place: Any, count: Any, weights_at: Any) -> Any:
        weight = get(u32(weights_at + tap * t.second.weight_step))[0] if weighted else one
        there = (i32(tap) < count) & (weight != zero)
        return i32(place + tap * t.second.step if there else shared + spare), only_if(t.pitch, there), weight

    taps_of, weights_of = repeat(tap_of), repeat(device(lambda tap: tap[2]))
    get_all = repeat(device(lambda tap, row: get_each(each_sheet, i32(tap[0] + row * tap[1]))))

    @device
    def prepare(ahead: Any, t: Any, shared: Any, column: Any, channel: Any) -> Any:
        place, count, _, counted = _load_entry(u32(shared + table + (column + ahead) * ENTRY_BYTES))
        place = i32(place + channel * t.channel_step * held_size)
        weights_at = u32(shared + t.second.weights + (column + ahead) * held_size)
        if breadth:
            return taps_of(each_tap, t, shared, place, count, weights_at), convert(counted)
        return (place, count, weights_at), convert(counted)

    @device
    def combine(prepared: Any, t: Any, row: Any) -> Any:
        if breadth:
            values = gather(nothing, get_all(prepared[0], row), weights_of(prepared[0]))
        else:
            (first, count, weights_at), values = prepared[0], nothing
            place = u32(first + row * t.pitch)
            while count > 0:
                weight = get(weights_at)[0] if weighted else one
                if not has_zeros or weight != zero:  # 0 times infinity would be NaN
                    values = gather(values, (get_each(each_sheet, place),), (weight,))
                place, weights_at, count = (
                    u32(place + t.second.step),
                    u32(weights_at + t.second.weight_step),
                    i32(count - 1),
                )
        return values if weighted else divided(values, prepared[1])

    return prepare, combine


def _second_pass(variant: Variant) -> Function:
    kind, source, target, *_, abreast, sheets = variant
    (prepare, combine), each_column = map(repeat, _row_combiner(variant)), tuple(range(abreast))
    finish = pixels.finisher(source, target, kind is Filter.CUBIC, abreast * sheets)
    statistics, put = pixels.statistics_reader(source, target), store(target.itemsize, abreast, True)
    in_packs, each_sheet, rows_from = recut(abreast), tuple(range(sheets)), progression(sheets)
    write = repeat(device(lambda sheet, bits, to, apart, left: put(to, bits, i32(sheet * apart) < left)), 3)

    @device
    def second_pass(t: Any, shared: Any, words: Any, address: Any, plane: Any, rows: Any, columns: Any) -> None:
        item, p, apart = i32(cuda.threadIdx.x), t.second, i32(t.sheet_rows[0])
        while item < p.items:
            row, lane = split(item, p.lanes)
            outer, inner = split(lane, t.inner)
            column, channel = (outer, inner) if t.channels_inner else (i32(inner * abreast), outer)
            if column < columns:
                prepared, scaling = prepare(each_column, t, shared, column, channel), statistics(words, plane + channel)
                to = address + far(row, t.target_row) + far(column, t.target_column) + far(channel, t.target_channel)
                while row < min(apart, rows):
                    stay_rolled()
                    bits = in_packs((finish(flatten(regroup(combine(prepared, t, row))), scaling),))
                    write(each_sheet, bits, rows_from(to, far(apart, t.target_row)), apart, i32(rows - row))
                    row, to = i32(row + p.groups), to + far(p.groups, t.target_row)
            item = i32(item + cuda.blockDim.x)

    return second_pass


@cache
def kernel(variant: Variant, listed: bool) -> Kernel:
    """If `listed`, each image has its own tiling, in a table. Two more words give it, and the image of each block."""
    kind, source, target, _, together, *_, breadth, _, sheets = variant
    held, (row_table, column_table) = pixels.held_for(target), tables()
    tiling, locate, narrow = record_type(Tiling, held), rule(kind, held, False).locate, as_plain(INT32)
    tabulate, first_pass, second_pass = _tabulator(variant), _first_pass(variant), _second_pass(variant)
    size, held_size, picks, spare = source.itemsize, held.itemsize, kind is Filter.GREATEST, BETWEEN_BYTES // sheets
    word_count, line_step = 2 + 2 * (source != target) + 2 * listed, PREFETCH_STEP
    put, identity = shared_store(held, 1), (held.type(kind.identity),)

    @device
    def make_tile(words: Any, describe: Any) -> None:
        t, shared, thread = tiling_of(describe), shared_start(), i32(cuda.threadIdx.x)
        rest, x = split(cuda.blockIdx.x - t.first_block, t.tiles_across)
        rest, y = split(rest, t.tiles_down)
        image, plane = split(rest, t.stacks)
        x, y, plane = i32(x * t.columns), i32(y * t.rows[0]), i32(plane * t.planes_in_tile)
        columns = min(t.columns, i32(t.across.outputs - x))
        rows = i32(min(i32(t.rows[0]), i32(t.down.outputs - y)) * min(t.planes_in_tile, i32(t.planes - plane)))
        left = i32(max(bounds(t.across, x, picks)[0], i32(0)) * t.pixel_step & -together)
        address = (
            words[SOURCE] + t.source_start + far(image, t.source_image) + far(plane, t.source_plane) + u32(left * size)
        )

        # All of the tile's input sets out now. The first pass has too few loads in flight to keep memory busy.
        item = i32(cuda.blockDim.x - 1 - thread)
        if item < WARP:
            top = max(bounds(t.down, y, picks)[0], i32(0))
            while item < t.all_lines:
                run, line = split(item, t.lines)
                prefetch(address + u32((top + run) * t.source_row + line * line_step), 1)
                item = i32(item + WARP)

        if thread < sheets:
            put(u32(shared + thread * (spare + _SPARE)), spare, identity)
        item = thread
        while item < rows:
            below, row = split(item, t.rows)
            window, (sheet, on_sheet) = locate(t.down, y + row), split(item, t.sheet_rows)
            offset = i32(below * t.source_plane + window[0] * t.source_row)
            place = i32(shared + sheet * (spare + _SPARE) + on_sheet * t.pitch)
            _store_entry(
                u32(shared + item * ENTRY_BYTES), row_table, (offset, window[1], place, i32(narrow(window[2])))
            )
            tabulate(t.down, window, u32(shared + t.first.weights + item * held_size), t.first.weight_step, t.row_taps)
            item = i32(item + cuda.blockDim.x)
        item = i32(item - rows)
        while item < columns:
            window = locate(t.across, x + item)
            place = i32(shared + (window[0] * t.pixel_step + t.channel_start - left) * held_size)
            _store_entry(
                u32(shared + item * ENTRY_BYTES), column_table, (place, window[1], place, i32(narrow(window[2])))
            )
            weights_at = u32(shared + t.second.weights + item * held_size)
            tabulate(t.across, window, weights_at, t.second.weight_step, i32(breadth) if breadth else window[1])
            item = i32(item + cuda.blockDim.x)

        to = words[TARGET] + t.target_start + far(image, t.target_image) + far(plane, t.target_plane)
        to, left = to + far(y, t.target_row) + far(x, t.target_column), i32(t.row_length - left)
        cuda.syncthreads()
        first_pass(tiling_of(describe), shared, address, left, rows)
        cuda.syncthreads()
        second_pass(tiling_of(describe), shared, words, to, plane, rows, columns)

    # Each stage reads a table's fields anew, or they would all hold registers throughout.
    tiling_of = record_reader(tiling) if listed else device(lambda itself: itself)
    read_image, record_bytes = load(4, 1), packer(tiling).size

    @cuda.jit
    def window_tiles(words: Any, t: Any) -> None:
        make_tile(words, t)

    @cuda.jit
    def listed_window_tiles(words: Any) -> None:
        image = read_image(stepped(words[word_count - 1], cuda.blockIdx.x, 4))[0]
        make_tile(words, stepped(words[word_count - 2], image, record_bytes))

    function, fixed = (listed_window_tiles, ()) if listed else (window_tiles, (tiling,))
    return Kernel(function, word_count, fixed, THREADS, REGISTERS, shared=column_table + TABLE_BYTES)
