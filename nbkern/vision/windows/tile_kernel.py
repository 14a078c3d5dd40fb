"""A block works out the windows of one tile's place, and then makes that tile of several planes."""

from functools import cache
from typing import Any

from numba import cuda

from nbkern.dtypes import INT32
from nbkern.intrinsics.barriers import take_turn
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import quick_inverse
from nbkern.intrinsics.packs import LINE_BYTES, load, prefetch
from nbkern.intrinsics.records import packer, record_reader, record_type
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.unroll import stay_rolled
from nbkern.runtime.kernel import Kernel
from nbkern.vision import pixels
from nbkern.vision.addresses import far, split, stepped
from nbkern.vision.pixels import SOURCE, TARGET
from nbkern.vision.windows import tile
from nbkern.vision.windows.axis import Filter, bounds
from nbkern.vision.windows.rules import rule
from nbkern.vision.windows.tile import ENTRY_BYTES, SPARE_BYTES, Tiling, Variant, store_entry
from nbkern.vision.windows.tile_passes import along_the_rows, down_the_columns


def _tabulator(variant: Variant) -> Function:
    kind, _, target, *_, breadth, sheets = variant
    held, (row_table, column_table), spare = pixels.held_for(target), tile.tables(), variant.sheet_bytes
    (locate, weight, *_), inverse, narrow = rule(kind, target), quick_inverse(held), as_plain(INT32)
    get, put, zero, identity = shared_load(held, 1), shared_store(held, 1), held.type(0), (held.type(kind.identity),)
    held_size, weighted = held.itemsize, kind.weighted

    @device
    def store_weights(axis: Any, window: Any, place: Any, step: Any, taps: Any) -> None:
        if weighted:
            total, tap = zero, i32(0)
            while tap < taps:
                stay_rolled()
                value = weight(tap, axis, window)
                put(u32(place + tap * step), 0, (value,))
                total, tap = total + value, i32(tap + 1)
            while tap > 0:
                stay_rolled()
                tap = i32(tap - 1)
                put(u32(place + tap * step), 0, (get(u32(place + tap * step))[0] * inverse(total),))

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
            store_weights(t.across, window, at, t.second.weight_step, i32(breadth) if breadth else window[1])
            item = i32(item + cuda.blockDim.x)

    return tabulate


@device
def _start_of(t: Any, stack: Any) -> Any:
    image, place = split(stack, t.stacks)
    return image, i32(place * t.planes)


@device
def _send_for(t: Any, source: Any, top: Any, stack: Any) -> None:
    """The last warp starts a tile's input on its way. The first pass has too few loads to keep memory busy."""
    item, a = i32(cuda.blockDim.x - 1 - cuda.threadIdx.x), t.arrays
    if item < WARP:
        image, plane = _start_of(t, stack)
        start = source + far(image, a.source_image) + far(plane, a.source_plane)
        while item < t.all_lines:
            stay_rolled()
            run, line = split(item, t.lines)
            prefetch(start + u32((top + run) * a.source_row + line * LINE_BYTES), 1)
            item = i32(item + WARP)


@cache
def kernel(variant: Variant, listed: bool) -> Kernel:
    """If `listed`, each image has its own tiling, in a table. Two more words give it, and the image of each block."""
    tabulate, first_pass, second_pass = _tabulator(variant), down_the_columns(variant), along_the_rows(variant)
    size, together, picks = variant.source.itemsize, variant.together, variant.kind is Filter.GREATEST
    tiling = record_type(Tiling, pixels.held_for(variant.target))
    # Each stage reads a table's fields anew, or they would all hold registers throughout.
    tiling_of = record_reader(tiling) if listed else device(lambda itself: itself)

    @device
    def make_tiles(words: Any, described: Any) -> None:
        t, shared = tiling_of(described), shared_start()
        rest, x = split(cuda.blockIdx.x - t.first_block, t.tiles_across)
        run, y = split(rest, t.tiles_down)
        x, y, stack, a = i32(x * t.columns), i32(y * t.rows[0]), i32(run * t.turns), t.arrays
        rows, columns = min(i32(t.rows[0]), i32(t.down.outputs - y)), min(t.columns, i32(t.across.outputs - x))
        top = max(bounds(t.down, y, picks)[0], i32(0))
        left = i32(max(bounds(t.across, x, picks)[0], i32(0)) * a.pixel_step & -together)
        source = words[SOURCE] + t.source_start + u32(left * size)
        target = words[TARGET] + t.target_start + far(y, a.target_row) + far(x, a.target_column)
        _send_for(t, source, top, stack)
        tabulate(t, shared, x, y, left, i32(rows * t.planes), columns)
        if not listed:
            take_turn()
        end = min(i32(stack + t.turns), t.all_stacks)
        while stack < end:
            cuda.syncthreads()
            t = tiling_of(described)
            (image, plane), a, stack = _start_of(t, stack), t.arrays, i32(stack + 1)
            if stack < end:
                _send_for(t, source, top, stack)
            all_rows = i32(rows * min(t.planes, i32(a.planes - plane)))
            start = source + far(image, a.source_image) + far(plane, a.source_plane)
            first_pass(t, shared, start, i32(a.row_length - left), all_rows)
            cuda.syncthreads()
            to = target + far(image, a.target_image) + far(plane, a.target_plane)
            second_pass(tiling_of(described), shared, words, to, plane, all_rows, columns)

    count = pixels.word_count(variant.source, variant.target) + 2 * listed
    read_image, record_bytes = load(4, 1), packer(tiling).size

    @cuda.jit
    def window_tiles(words: Any, t: Any) -> None:
        make_tiles(words, t)

    @cuda.jit
    def listed_window_tiles(words: Any) -> None:
        image = read_image(stepped(words[count - 1], cuda.blockIdx.x, 4))[0]
        make_tiles(words, stepped(words[count - 2], image, record_bytes))

    function, fixed = (listed_window_tiles, ()) if listed else (window_tiles, (tiling,))
    return Kernel(function, count, fixed, tile.THREADS, tile.REGISTERS, shared=tile.tables()[1] + tile.TABLE_BYTES)
