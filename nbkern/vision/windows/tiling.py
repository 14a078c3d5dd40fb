"""Cuts a result into tiles that fit shared memory."""

import bisect
from typing import NamedTuple

from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.division import divisor
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.memory.layout import Layout, is_channels_last
from nbkern.vision import pixels
from nbkern.vision.windows import tile_kernel
from nbkern.vision.windows.axis import Axis
from nbkern.vision.windows.rules import Filter
from nbkern.vision.windows.tile_kernel import ENTRY_BYTES, Pass, Tiling, Variant

MOST_INTERLEAVED = 16
"""Elements from pixel to pixel. With more, a tile has too few pixels."""
MOST_TAPS = 256
"""A thread takes them one after another."""
LEAST_ROWS = 8
LEAST_COLUMNS = 8
LEAST_BETWEEN = 1024
BLOCKS_PER_PROCESSOR = 4
MOST_SHEETS = 8
MOST_DEPTH = 4
MOST_BREADTH = 4
MOST_ABREAST = 2
_REACH = 1 << 31


class Tiles(NamedTuple):
    variant: Variant
    tiling: Tiling
    blocks: int
    threads: int


def _evenly(total: int, most: int, multiple: int = 1) -> int:
    """The length of the fewest parts of at most `most`, if possible a multiple."""
    length = -(-total // -(-total // most))
    rounded = length + -length % multiple
    return rounded if rounded <= most and length < total else length


def _pass(lanes: int, rows: int, step: int, table: int, entries: int, held_size: int) -> Pass:
    groups = -(-rows // -(-rows // max(tile_kernel.THREADS // lanes, 1)))
    return Pass(lanes * groups, divisor(lanes), groups, step, table + entries * ENTRY_BYTES, entries * held_size)


def _pixel(source: Layout) -> tuple[int, int]:
    """The channels that are neighbours, and the elements from one pixel to the next."""
    size = source.dtype.itemsize
    channels = source.shape[1] if abs(source.strides[1]) == size and is_channels_last(source) else 1
    return channels, source.strides[3] // size if source.shape[3] > 1 else channels


def has_rows(source: Layout) -> bool:
    """Whether its pixels are close together, from left to right."""
    channels, step = _pixel(source)
    return channels <= step <= MOST_INTERLEAVED


def tiles(
    kind: Filter, down: Axis, across: Axis, source: Layout, target: Layout, share: float, like: Variant | None = None
) -> Tiles | None:
    """None if the arrays or the windows do not suit. `share` is how many multiprocessors the arrays have to fill."""
    (images, _, height, length), size = source.shape, source.dtype.itemsize
    source_image, source_plane, source_row, _ = source.strides
    target_image, target_plane, target_row, target_column = target.strides
    channels, pixel_step = _pixel(source)
    planes, normalizes = source.shape[1] // channels, source.dtype != target.dtype
    if not has_rows(source) or max(down.taps, across.taps) > MOST_TAPS:
        return None
    channel_step, target_channel = source_plane // size if channels > 1 else 0, target_plane
    if planes == 1 and not normalizes:
        images, planes, source_plane, target_plane = 1, images, source_image, target_image
    elif not normalizes and (source_image, target_image) == (planes * source_plane, planes * target_plane):
        images, planes = 1, images * planes
    source_row, target_row = source_row * (height > 1), target_row * (down.outputs > 1)
    channel_start, row_length = (channels - 1) * (channel_step < 0), (length - 1) * pixel_step + channels
    reaches = (height + MOST_DEPTH * down.dilation[0]) * abs(source_row), row_length * size, abs(target_column)
    if max(*reaches, 2 * down.outputs * abs(target_row)) >= _REACH:
        return None

    held_size = pixels.held_for(target.dtype).itemsize
    starts = source.phase - channel_start * size, source_image * (images > 1), source_plane * (planes > 1), source_row
    together = pixels.widest(min(PACK_BYTES // size, 8), size, *starts, row_length * size)
    width, depth = max(together, PACK_BYTES // held_size), min(down.taps, MOST_DEPTH)
    channels_inner, breadth = (
        channels > 1 and abs(target_channel) < abs(target_column),
        across.taps * (across.taps <= MOST_BREADTH),
    )
    abreast, target_size = 1, target.dtype.itemsize
    if breadth and across.scale <= 1 and target_column == target_size < 4:
        abreast = pixels.widest(
            MOST_ABREAST, target_size, target.phase, across.outputs * target_size, *target.strides[:3]
        )
    if like:
        together, width, depth, breadth, abreast = like.together, like.width, like.depth, like.breadth, like.abreast
    row_taps = down.taps + -down.taps % depth
    most_rows, most_columns = (
        tile_kernel.TABLE_BYTES // (ENTRY_BYTES + kind.weighted * taps * held_size) for taps in (row_taps, across.taps)
    )

    def pitch(columns: int) -> int:
        elements = min(across.span(columns) * pixel_step + together - 1, row_length)
        return elements + -elements % width

    # Rows run on from plane to plane where the result's do.
    flat_row = target_plane if down.outputs == 1 else target_row
    stacked = not normalizes and target_plane == down.outputs * flat_row
    most_planes = min(planes, _REACH // 4 // max(abs(source_plane), abs(target_plane), 1)) if stacked else 1
    all_rows = down.outputs * max(most_planes, 1)
    capacity = tile_kernel.BETWEEN_BYTES // held_size
    everything = images * planes * down.outputs * pitch(across.outputs)
    room = min(capacity, max(int(everything / (share * BLOCKS_PER_PROCESSOR)), LEAST_BETWEEN))
    widest = max(room // min(LEAST_ROWS, all_rows), min(pitch(LEAST_COLUMNS), capacity // (like.sheets if like else 1)))
    columns = bisect.bisect(range(1, min(across.outputs, most_columns) + 1), widest, key=pitch)
    if not columns or not most_rows:
        return None
    abreast = min(abreast, 1 << columns.bit_length() - 1)
    columns = _evenly(across.outputs // abreast, columns // abreast, WARP) * abreast
    rows = max(1, min(room // pitch(columns), most_rows, all_rows))
    sheets = like.sheets if like else max(MOST_SHEETS // abreast // (2 if breadth > 2 else 1), 1)
    while (
        not like
        and sheets > 1
        and (sheets > rows or 4 * rows * columns * channels < 3 * sheets * abreast * tile_kernel.THREADS)
    ):
        sheets //= 2
    rows = min(rows, capacity // sheets // pitch(columns) * sheets)
    if not rows:
        return None
    planes_in_tile = _evenly(planes, max(rows // down.outputs, 1))
    rows = _evenly(down.outputs, rows, sheets)
    sheet_rows, packs = -(-rows * planes_in_tile // sheets), pitch(columns) // width

    runs, run_bytes = down.span(rows) + (planes_in_tile - 1) * height, pitch(columns) * size
    if down.scale > down.extent or source_row < 0 or (planes_in_tile > 1 and source_plane != height * source_row):
        runs = 0  # rows are skipped, or are not evenly spaced
    elif source_row <= run_bytes:
        runs, run_bytes = 1, (runs - 1) * source_row + run_bytes
    lines = -(-run_bytes // tile_kernel.PREFETCH_STEP) + bool(run_bytes % tile_kernel.PREFETCH_STEP or source_row % 128)

    counts = -(-across.outputs // columns), -(-down.outputs // rows), -(-planes // planes_in_tile)
    divided = divisor(counts[0]), divisor(counts[1]), divisor(counts[2])
    (row_table, column_table), entries = tile_kernel.tables(), rows * planes_in_tile
    first = _pass(packs, entries, source_row * down.dilation[0], row_table, entries, held_size)
    tap_step = pixel_step * across.dilation[0] * held_size
    second = _pass(columns // abreast * channels, sheet_rows, tap_step, column_table, columns, held_size)
    tiling = Tiling(
        down, across, first, second, *divided, planes, planes_in_tile, divisor(rows), columns, row_taps, row_length,
        pixel_step, channel_step, channel_start, pitch(columns) * held_size, divisor(sheet_rows), divisor(lines),
        runs * lines, divisor(channels if channels_inner else columns // abreast), channels_inner, source_image,
        source_plane, source_row, target_image, target_plane, flat_row if planes_in_tile > 1 else target_row,
        target_column, target_channel, -channel_start * size,
    )  # fmt: skip
    items = max(first.items, second.items)
    variant = Variant(
        kind, source.dtype, target.dtype, width, together, depth, down.taps > depth, breadth, abreast, sheets
    )
    return Tiles(
        variant, tiling, images * counts[0] * counts[1] * counts[2], min(items + -items % WARP, tile_kernel.THREADS)
    )
