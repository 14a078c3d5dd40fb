"""A block makes a tile of the result: down the columns from memory into shared memory, then along the rows from there.

The first pass reads whole rows in packs, whatever the windows are, and shrinks what the second has to pick from.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import INT32
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import quick_inverse
from nbkern.intrinsics.packs import LINE_BYTES, PACK_BYTES, load, prefetch, store
from nbkern.intrinsics.records import Divisor, Int32, Int64, packer, record_reader, record_type
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.unroll import recut, repeat
from nbkern.runtime.kernel import Kernel
from nbkern.vision import pixels
from nbkern.vision.pixels import SOURCE, TARGET, split, stepped
from nbkern.vision.windows.axis import Axis, bounds
from nbkern.vision.windows.rules import Filter, rule

THREADS = 256
REGISTERS = 32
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
    sheets: int
    """The rows that it takes in the second pass. Each is in its own part of shared memory, at a constant offset."""


class Tiling(NamedTuple):
    """A tile has `rows` of the result, or several whole planes. Strides are in bytes, and steps in elements."""

    down: Axis
    across: Axis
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
    packs: Divisor
    """Along a row of a tile's input."""
    row_length: Int32
    pixel_step: Int32
    channel_step: Int32
    channel_start: Int32
    """Within a pixel, whose channels may be reversed."""
    source_image: Int64
    source_plane: Int64
    source_row: Int32
    lines: Divisor
    """In each run of bytes to prefetch."""
    all_lines: Int32
    sheet_rows: Divisor
    inner: Divisor
    outer: Divisor
    """The columns and the channels of a tile, in the order of the result's memory."""
    channels_inner: Int32
    target_image: Int64
    target_plane: Int64
    target_row: Int32
    target_column: Int32
    target_channel: Int64
    source_start: Int64
    target_start: Int64 = 0
    first_block: Int32 = 0


_load_entry, _store_entry = shared_load(INT32, 4), shared_store(INT32, 4)
_ROWS, _COLUMNS = BETWEEN_BYTES, BETWEEN_BYTES + TABLE_BYTES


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
                value = weight(tap, axis, window)
                put(u32(place + tap * gap), 0, (value,))
                total, tap = total + value, i32(tap + 1)
            while tap > 0:
                tap = i32(tap - 1)
                put(u32(place + tap * gap), 0, (get(u32(place + tap * gap))[0] * inverse(total),))

    return tabulate


def _first_pass(variant: Variant) -> Function:
    kind, source, target, width, together, depth, _ = variant
    held = pixels.held_for(target)
    (_, _, gather, _, divided), convert = rule(kind, held, target.itemsize > 2), as_plain(held)
    read, decode = pixels.reader(source, held, tuple(range(0, width, together)), together, kind.identity)
    size, held_size, weighted, taps = source.itemsize, held.itemsize, kind.weighted, tuple(range(depth))
    get, (zero, one), nothing = shared_load(held, 1), map(held.type, (0, 1)), (held.type(kind.identity),) * width
    count = min(width, PACK_BYTES // held_size)
    put, in_packs, starts = shared_store(held, count), recut(count), tuple(range(0, width * held_size, PACK_BYTES))
    put_all = repeat(device(lambda start, pack, place: put(place, start, pack)), 2)

    @device
    def weight(tap: Any, place: Any, gap: Any, left: Any) -> Any:
        return get(u32(place + tap * gap))[0] if weighted else one if tap < left else zero

    @device
    def fetch(tap: Any, weight: Any, address: Any, stride: Any, left: Any) -> Any:
        return read(stepped(address, tap, stride), size, left if weight != zero else i32(0))

    weights_of, fetch_all, decode_all = repeat(weight), repeat(fetch, 2), repeat(decode)

    @device
    def first_pass(t: Any, address: Any, left: Any, rows: Any) -> None:
        shared, item, gap = shared_start(), i32(cuda.threadIdx.x), i32(t.rows[0] * t.planes_in_tile * held_size)
        stride = i32(t.source_row * t.down.dilation[0])
        while item < i32(rows * t.packs[0]):
            row, pack = split(item, t.packs)
            offset, count, place, counted = _load_entry(u32(shared + _ROWS + row * ENTRY_BYTES))
            at, values = stepped(address, i32(offset + pack * width * size), 1), nothing
            weights_at = u32(shared + _ROWS + gap // held_size * ENTRY_BYTES + row * held_size)
            while True:
                weights = weights_of(taps, weights_at, gap, count)
                bits = fetch_all(taps, weights, at, stride, i32(left - pack * width))
                values, count = gather(values, decode_all(bits), weights), i32(count - depth)
                if count <= 0:
                    break
                at, weights_at = stepped(at, depth, stride), u32(weights_at + depth * gap)
            values = values if weighted else divided(values, convert(counted))
            put_all(starts, in_packs((values,)), u32(place + pack * width * held_size))
            item = i32(item + cuda.blockDim.x)

    return first_pass


def _second_pass(variant: Variant) -> Function:
    kind, source, target, width, _, _, sheets = variant
    held = pixels.held_for(target)
    (_, _, gather, _, divided), convert = rule(kind, held, target.itemsize > 2), as_plain(held)
    held_size, weighted, has_zeros = held.itemsize, kind.weighted, kind is Filter.CUBIC
    get, (zero, one), nothing = shared_load(held, 1), map(held.type, (0, 1)), (held.type(kind.identity),) * sheets
    each_sheet, sheet_bytes = tuple(range(sheets)), BETWEEN_BYTES // sheets
    get_all = repeat(device(lambda sheet, place: get(u32(place + sheet * sheet_bytes))[0]))
    finish, put = pixels.finisher(source, target, has_zeros), store(target.itemsize, 1, True)

    @device
    def write(sheet: Any, bits: Any, address: Any, stride: Any, apart: Any, left: Any) -> None:
        put(stepped(address, sheet, stride), (bits,), i32(sheet * apart) < left)

    write_all = repeat(write, 2)

    @device
    def second_pass(t: Any, words: Any, address: Any, plane: Any, rows: Any, columns: Any) -> None:
        shared, item, apart = shared_start(), i32(cuda.threadIdx.x), i32(t.sheet_rows[0])
        pitch, gap = i32(t.packs[0] * width * held_size), i32(t.columns * held_size)
        step = i32(t.pixel_step * t.across.dilation[0] * held_size)
        while item < i32(min(apart, rows) * t.inner[0] * t.outer[0]):
            rest, inner = split(item, t.inner)
            row, outer = split(rest, t.outer)
            column, channel = (outer, inner) if t.channels_inner else (inner, outer)
            if column < columns:
                place, count, _, counted = _load_entry(u32(shared + _COLUMNS + column * ENTRY_BYTES))
                place, values = u32(place + row * pitch + channel * t.channel_step * held_size), nothing
                weight_at = u32(shared + _COLUMNS + t.columns * ENTRY_BYTES + column * held_size)
                while count > 0:
                    weight = get(weight_at)[0] if weighted else one
                    if not has_zeros or weight != zero:  # 0 times infinity would be NaN
                        values = gather(values, (get_all(each_sheet, place),), (weight,))
                    place, weight_at, count = u32(place + step), u32(weight_at + gap), i32(count - 1)
                bits = finish(values if weighted else divided(values, convert(counted)), plane + channel, words)
                to = stepped(stepped(address, row, t.target_row), column, t.target_column) + channel * t.target_channel
                write_all(each_sheet, bits, to, i32(apart * t.target_row), apart, i32(rows - row))
            item = i32(item + cuda.blockDim.x)

    return second_pass


@cache
def kernel(variant: Variant, listed: bool) -> Kernel:
    """If `listed`, each image has its own tiling, in a table. Two more words give it, and the image of each block."""
    kind, source, target, width, together, _, sheets = variant
    held = pixels.held_for(target)
    tiling, locate, narrow = record_type(Tiling, held), rule(kind, held, False).locate, as_plain(INT32)
    tabulate, first_pass, second_pass = _tabulator(variant), _first_pass(variant), _second_pass(variant)
    size, held_size, picks, sheet_bytes = (
        source.itemsize,
        held.itemsize,
        kind is Filter.GREATEST,
        BETWEEN_BYTES // sheets,
    )
    word_count, line_step = 2 + 2 * (source != target) + 2 * listed, PREFETCH_STEP

    @device
    def make_tile(words: Any, describe: Any) -> None:
        t = tiling_of(describe)
        rest, x = split(cuda.blockIdx.x - t.first_block, t.tiles_across)
        rest, y = split(rest, t.tiles_down)
        image, plane = split(rest, t.stacks)
        x, y, plane = i32(x * t.columns), i32(y * t.rows[0]), i32(plane * t.planes_in_tile)
        columns = min(t.columns, i32(t.across.outputs - x))
        rows = i32(min(i32(t.rows[0]), i32(t.down.outputs - y)) * min(t.planes_in_tile, i32(t.planes - plane)))
        left = i32(max(bounds(t.across, x, picks)[0], i32(0)) * t.pixel_step & -together)
        address = stepped(words[SOURCE] + t.source_start + image * t.source_image + plane * t.source_plane, left, size)

        # All of the tile's input sets out now. The first pass has too few loads in flight to keep memory busy.
        item, top = i32(cuda.threadIdx.x), max(bounds(t.down, y, picks)[0], i32(0))
        while item < t.all_lines:
            run, line = split(item, t.lines)
            prefetch(stepped(stepped(address, i32(top + run), t.source_row), line, line_step), 1)
            item = i32(item + cuda.blockDim.x)

        item, shared = i32(cuda.threadIdx.x), shared_start()
        while item < i32(rows + columns):
            if item < rows:
                (below, row), entries = split(item, t.rows), i32(t.rows[0] * t.planes_in_tile)
                window, (sheet, on_sheet) = locate(t.down, y + row), split(item, t.sheet_rows)
                offset = i32(below * t.source_plane + window[0] * t.source_row)
                place = i32(shared + sheet * sheet_bytes + on_sheet * t.packs[0] * width * held_size)
                _store_entry(
                    u32(shared + item * ENTRY_BYTES), _ROWS, (offset, window[1], place, i32(narrow(window[2])))
                )
                weights = u32(shared + _ROWS + entries * ENTRY_BYTES + item * held_size)
                tabulate(t.down, window, weights, i32(entries * held_size), t.row_taps)
            else:
                column = i32(item - rows)
                window = locate(t.across, x + column)
                place = i32(shared + (window[0] * t.pixel_step + t.channel_start - left) * held_size)
                entry = place, window[1], place, i32(narrow(window[2]))
                _store_entry(u32(shared + column * ENTRY_BYTES), _COLUMNS, entry)
                weights = u32(shared + _COLUMNS + t.columns * ENTRY_BYTES + column * held_size)
                tabulate(t.across, window, weights, i32(t.columns * held_size), window[1])
            item = i32(item + cuda.blockDim.x)

        to = words[TARGET] + t.target_start + image * t.target_image + plane * t.target_plane
        to, left = stepped(stepped(to, y, t.target_row), x, t.target_column), i32(t.row_length - left)
        cuda.syncthreads()
        first_pass(tiling_of(describe), address, left, rows)
        cuda.syncthreads()
        second_pass(tiling_of(describe), words, to, plane, rows, columns)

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
    return Kernel(function, word_count, fixed, THREADS, REGISTERS, shared=BETWEEN_BYTES + 2 * TABLE_BYTES)
