"""A block sends for a tile's input, works out its windows meanwhile, and makes it in two passes."""

from functools import cache
from typing import Any

from numba import cuda

from nbkern.dtypes import INT32
from nbkern.intrinsics.barriers import take_turn
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import quick_inverse, times, total
from nbkern.intrinsics.packs import LINE_BYTES, load, prefetch
from nbkern.intrinsics.records import packer, record_reader, record_type
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.unroll import repeat, stay_rolled
from nbkern.runtime.kernel import Kernel
from nbkern.vision import pixels
from nbkern.vision.addresses import far, split, stepped
from nbkern.vision.pixels import SOURCE, TARGET
from nbkern.vision.windows import tile
from nbkern.vision.windows.axis import Filter, bounds
from nbkern.vision.windows.rules import rule
from nbkern.vision.windows.tile import ENTRY_BYTES, SPARE_BYTES, Tiling, Variant, store_entry
from nbkern.vision.windows.tile_passes import along_the_rows, down_the_columns, out_in_packs


def _tabulator(variant: Variant) -> Function:
    kind, _, target, *_, breadth, sheets, _ = variant
    held, (row_table, column_table), spare = pixels.held_for(target), variant.tables, variant.sheet_bytes
    (locate, weight, *_), inverse, narrow = rule(kind, target), quick_inverse(held), as_plain(INT32)
    get, put, zero, identity = shared_load(held, 1), shared_store(held, 1), held.type(0), (held.type(kind.identity),)
    held_size, weighted = held.itemsize, kind.weighted
    weights_of, each_tap = repeat(weight), tuple(range(breadth))
    put_all = repeat(device(lambda tap, value, place, step: put(u32(place + tap * step), 0, (value,))), 2)

    @device
    def store_weights(axis: Any, window: Any, place: Any, step: Any, taps: Any) -> None:
        if weighted and breadth:
            weights = weights_of(each_tap, axis, window)
            put_all(each_tap, times(weights, inverse(total(weights))), place, step)
        elif weighted:
            summed, tap = zero, i32(0)
            while tap < taps:
                stay_rolled()
                value = weight(tap, axis, window)
                put(u32(place + tap * step), 0, (value,))
                summed, tap = summed + value, i32(tap + 1)
            while tap > 0:
                stay_rolled()
                tap = i32(tap - 1)
                put(u32(place + tap * step), 0, (get(u32(place + tap * step))[0] * inverse(summed),))

    @device
    def tabulate(t: Any, shared: Any, x: Any, y: Any, left: Any, rows: Any, columns: Any) -> None:
        item, a = i32(cuda.threadIdx.x), t.arrays
        if item < sheets:
            put(u32(shared + item * (spare + SPARE_BYTES)), spare, identity)
        while item < rows:
            stay_rolled()
            below, row = split(item, t.rows)
            window, (sheet, on_sheet) = locate(t.down, y + row), split(item, t.sheet_rows)
            offset = i32(below * a.source_plane + window[0] * a.source_row)
            place = i32(shared + sheet * (spare + SPARE_BYTES) + on_sheet * t.pitch)
            store_entry(u32(shared + item * ENTRY_BYTES), row_table, (offset, window[1], place, i32(narrow(window[2]))))
            store_weights(
                t.down, window, u32(shared + t.first.weights + item * held_size), t.first.weight_step, t.row_taps
            )
            item = i32(item + cuda.blockDim.x)
        item = i32(item - rows)
        while item < columns:
            stay_rolled()
            window = locate(t.across, x + item)
            place = i32(shared + (window[0] * a.pixel_step + a.channel_start - left) * held_size)
            store_entry(
                u32(shared + item * ENTRY_BYTES), column_table, (place, window[1], place, i32(narrow(window[2])))
            )
            at = u32(shared + t.second.weights + item * held_size)
            store_weights(t.across, window, at, t.second.weight_step, window[1])
            item = i32(item + cuda.blockDim.x)

    return tabulate


@device
def _send_for(t: Any, source: Any, y: Any, picks: Any) -> None:
    """The last warp starts a tile's input on its way. The first pass has too few loads to keep memory busy."""
    item = i32(cuda.blockDim.x - 1 - cuda.threadIdx.x)
    if item < WARP:
        top = max(bounds(t.down, y, picks)[0], i32(0))
        while item < t.all_lines:
            stay_rolled()
            run, line = split(item, t.lines)
            prefetch(source + u32((top + run) * t.arrays.source_row + line * LINE_BYTES), 1)
            item = i32(item + WARP)


@cache
def kernel(variant: Variant, listed: bool) -> Kernel:
    """If `listed`, each image has its own tiling, in a table. Two more words give it, and the image of each block."""
    tabulate, first_pass, second_pass = _tabulator(variant), down_the_columns(variant), along_the_rows(variant)
    size, together, picks = variant.source.itemsize, variant.together, variant.kind is Filter.GREATEST
    staged, third_pass = bool(variant.budget.stage), out_in_packs(variant)
    tiling = record_type(Tiling, pixels.held_for(variant.target))
    # Each stage reads a table's fields anew, or they would all hold registers throughout.
    tiling_of = record_reader(tiling) if listed else device(lambda itself: itself)

    @device
    def make_tile(words: Any, described: Any) -> None:
        t, shared = tiling_of(described), shared_start()
        rest, x = split(cuda.blockIdx.x - t.first_block, t.tiles_across)
        rest, y = split(rest, t.tiles_down)
        image, plane = split(rest, t.stacks)
        x, y, plane, a = i32(x * t.columns), i32(y * t.rows[0]), i32(plane * t.planes), t.arrays
        rows = i32(min(i32(t.rows[0]), i32(t.down.outputs - y)) * min(t.planes, i32(a.planes - plane)))
        columns = min(t.columns, i32(t.across.outputs - x))
        left = i32(max(bounds(t.across, x, picks)[0], i32(0)) * a.pixel_step & -together)
        source = words[SOURCE] + t.source_start + far(image, a.source_image) + far(plane, a.source_plane)
        target = words[TARGET] + t.target_start + far(image, a.target_image) + far(plane, a.target_plane)
        source, target = source + u32(left * size), target + far(y, a.target_row) + far(x, a.target_column)
        _send_for(t, source, y, picks)
        tabulate(t, shared, x, y, left, rows, columns)
        if not listed:
            take_turn()
        cuda.syncthreads()
        first_pass(tiling_of(described), shared, source, i32(a.row_length - left), rows)
        cuda.syncthreads()
        second_pass(tiling_of(described), shared, words, target, plane, rows, columns)
        if staged:
            cuda.syncthreads()
            third_pass(t, shared, target, rows, columns)

    count = pixels.word_count(variant.source, variant.target) + 2 * listed
    read_image, record_bytes = load(4, 1), packer(tiling).size

    @cuda.jit
    def window_tiles(words: Any, t: Any) -> None:
        make_tile(words, t)

    @cuda.jit
    def listed_window_tiles(words: Any) -> None:
        image = read_image(stepped(words[count - 1], cuda.blockIdx.x, 4))[0]
        make_tile(words, stepped(words[count - 2], image, record_bytes))

    function, fixed = (listed_window_tiles, ()) if listed else (window_tiles, (tiling,))
    shared_bytes = variant.stage + variant.budget.stage
    return Kernel(function, count, fixed, tile.MOST_THREADS, variant.budget.registers, shared=shared_bytes)
