"""Cuts a result into tiles that fit shared memory."""

import bisect
from typing import NamedTuple

from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.division import divisor
from nbkern.intrinsics.packs import LINE_BYTES, PACK_BYTES, SECTOR_BYTES
from nbkern.memory.layout import Layout, is_channels_last
from nbkern.vision import pixels
from nbkern.vision.windows import tile
from nbkern.vision.windows.axis import Axis, Windows
from nbkern.vision.windows.tile import ENTRY_BYTES, Budget, Pass, Planes, Tiling, Variant

MOST_INTERLEAVED = 16
"""Elements from pixel to pixel. With more, a tile has too few pixels."""
MOST_TAPS = 256
"""A thread takes them one after another."""
UNROLLED_TAPS = 1, 2, 3, 4, 5, 6, 8
LEAST_ROWS = LEAST_COLUMNS = 8
LEAST_VALUES = 512
MOST_INPUT_BYTES = 32 << 10
"""Of a tile. Those that have been prefetched must all stay in the L2 cache."""
SPECIALIZED_ELEMENTS = 1 << 16
"""With fewer, the launch takes longer than the work, and one kernel serves all shapes."""
TILE_ELEMENTS = 4096
"""Roughly."""
BUSY_BLOCKS = 8
"""They fill a multiprocessor."""
_REACH = 1 << 31


class Tiles(NamedTuple):
    variant: Variant
    tiling: Tiling
    blocks: int
    threads: int


def _pixel(source: Layout) -> tuple[int, int]:
    """The channels that are neighbours, and the elements from one pixel to the next."""
    size = source.dtype.itemsize
    channels = source.shape[1] if abs(source.strides[1]) == size and is_channels_last(source) else 1
    return channels, source.strides[3] // size if source.shape[3] > 1 else channels


def has_rows(source: Layout) -> bool:
    """Whether its pixels are close together, from left to right."""
    channels, step = _pixel(source)
    return channels <= step <= MOST_INTERLEAVED


def _planes(source: Layout, target: Layout) -> Planes:
    """Unless it matters which channel a plane is, as many as can be are in one image."""
    (images, planes, height, width), (channels, pixel_step) = source.shape, _pixel(source)
    source_image, source_plane, source_row, _ = source.strides
    target_image, target_plane, target_row, column = target.strides
    planes, backward, alike = planes // channels, channels > 1 and source_plane < 0, source.dtype == target.dtype
    if alike and planes == 1:
        images, planes, source_plane, target_plane = 1, images, source_image, target_image
    elif alike and source_image == planes * source_plane and target_image == planes * target_plane:
        images, planes = 1, images * planes
    return Planes(
        images, planes, channels, (width - 1) * pixel_step + channels, pixel_step, -1 if backward else 1,
        (channels - 1) * backward, source_image * (images > 1), source_plane * (planes > 1), source_row * (height > 1),
        target_image, target_plane, target_row if target.shape[2] > 1 else target_plane, column, target.strides[1],
    )  # fmt: skip


def general_variant(windows: Windows, source: Layout, target: Layout, sheets: int) -> Variant:
    """For any alignment and any number of taps."""
    width = PACK_BYTES // pixels.held_for(target.dtype).itemsize
    return Variant(windows.kind, source.dtype, target.dtype, width, 1, 4, 0, sheets, tile.ROOMY)


def _budget(source: Layout, target: Layout, p: Planes, unrolled: bool, share: float) -> Budget:
    if max(source.size, target.size) <= share * BUSY_BLOCKS * TILE_ELEMENTS:
        return tile.ROOMY
    size = target.dtype.itemsize
    in_runs = p.target_column == p.channels * size and (p.channels == 1 or p.target_channel == size)
    if (
        in_runs
        and p.target_row > 0
        and (p.target_row | target.phase) % SECTOR_BYTES
        and target.nbytes >= 2 * source.nbytes
    ):
        return tile.STAGING
    return tile.LEAN if unrolled and source.dtype == target.dtype and source.size >= target.size else tile.ROOMY


def _variant(windows: Windows, source: Layout, target: Layout, p: Planes, share: float) -> Variant:
    general, size = general_variant(windows, source, target, 1), source.dtype.itemsize
    if max(source.size, target.size) < SPECIALIZED_ELEMENTS:
        return general
    start = source.phase - p.channel_start * size
    together = pixels.pack_width(size, start, p.source_image, p.source_plane, p.source_row, p.row_length * size)
    breadth = next((each for each in UNROLLED_TAPS if each >= max(windows.down.taps, windows.across.taps)), 0)
    return general._replace(
        width=max(together, general.width),
        together=together,
        depth=breadth or general.depth,
        breadth=breadth,
        sheets=tile.MOST_SHEETS if 0 < breadth < 3 else tile.MOST_SHEETS // 2,
        budget=_budget(source, target, p, bool(breadth), share),
    )


def _evenly(total: int, most: int, multiple: int = 1) -> int:
    """The length of the fewest parts of at most `most`, if possible a multiple."""
    length = -(-total // -(-total // most))
    rounded = length + -length % multiple
    return rounded if rounded <= most and length < total else length


def _pitch(across: Axis, p: Planes, variant: Variant, columns: int) -> int:
    """The elements of a row that so many columns need."""
    elements = min(across.span(columns) * p.pixel_step + variant.together - 1, p.row_length)
    return elements + -elements % variant.width


def _row_taps(down: Axis, variant: Variant) -> int:
    return down.taps + -down.taps % variant.depth


def _stage_row(p: Planes, variant: Variant, columns: int) -> int:
    size = columns * p.channels * variant.target.itemsize
    return size + (p.target_row - size) % PACK_BYTES


def _cut(windows: Windows, p: Planes, variant: Variant, share: float) -> tuple[int, int]:
    """The columns of a tile, and the most rows. The rows are 0 if a window does not fit."""
    (kind, down, across), held_size = windows, pixels.held_for(variant.target).itemsize
    most_rows, most_columns = (
        tile.TABLE_BYTES // (ENTRY_BYTES + kind.weighted * taps * held_size)
        for taps in (_row_taps(down, variant), variant.breadth or across.taps)
    )

    def pitch(columns: int) -> int:
        return _pitch(across, p, variant, columns)

    # Rows run on from plane to plane where the result's do.
    stacks = variant.source == variant.target and p.target_plane == down.outputs * p.target_row
    all_rows = down.outputs * (min(p.planes, _REACH // 4 // max(abs(p.source_plane), 1) + 1) if stacks else 1)
    sheet = variant.sheet_bytes // held_size
    everything = p.images * p.planes * down.outputs * pitch(across.outputs)
    read = variant.source.itemsize * max(min(down.scale, down.taps), 1)
    room = max(int(min(everything / (share * BUSY_BLOCKS), MOST_INPUT_BYTES / read)), LEAST_VALUES)
    room = min(room, sheet * variant.sheets)
    widest = min(max(room // min(LEAST_ROWS, all_rows), pitch(LEAST_COLUMNS)), sheet)
    if stage := variant.budget.stage:
        most_columns = min(most_columns, (stage // LEAST_ROWS - 2 * PACK_BYTES) // p.target_column)
    if not (columns := bisect.bisect(range(1, min(across.outputs, most_columns) + 1), widest, key=pitch)):
        return 0, 0
    columns = _evenly(across.outputs, columns, WARP)
    on_sheet = sheet // pitch(columns)
    if stage:
        on_sheet = min(on_sheet, (stage - PACK_BYTES) // _stage_row(p, variant, columns) // variant.sheets)
    return columns, min(max(room // pitch(columns), 1), most_rows, all_rows, on_sheet * variant.sheets)


def _pass(variant: Variant, axis: int, lanes: int, rows: int, step: int, entries: int) -> Pass:
    groups, held_size = _evenly(rows, max(variant.budget.threads // lanes, 1)), pixels.held_for(variant.target).itemsize
    weights = variant.tables[axis] + entries * ENTRY_BYTES
    return Pass(lanes * groups, divisor(lanes), groups, step, weights, entries * held_size)


def _prefetched(down: Axis, p: Planes, rows: int, planes: int, row_bytes: int) -> tuple[int, int]:
    """How many runs of bytes a tile's input is, and the cache lines in each. No runs if rows are skipped or uneven."""
    runs = down.span(rows) + (planes - 1) * down.length
    if down.scale > down.extent or p.source_row < 0 or (planes > 1 and p.source_plane != down.length * p.source_row):
        return 0, 1
    if p.source_row <= row_bytes:
        runs, row_bytes = 1, (runs - 1) * p.source_row + row_bytes
    return runs, -(-row_bytes // LINE_BYTES) + bool((row_bytes | p.source_row) % LINE_BYTES)


def _laid_out(windows: Windows, p: Planes, variant: Variant, columns: int, most_rows: int) -> Tiles:
    (_, down, across), size, held_size = windows, variant.source.itemsize, pixels.held_for(variant.target).itemsize
    planes = _evenly(p.planes, max(most_rows // down.outputs, 1))
    rows, pitch = _evenly(down.outputs, most_rows, variant.sheets), _pitch(across, p, variant, columns)
    entries = rows * planes
    sheet_rows, tap_step = -(-entries // variant.sheets), p.pixel_step * across.dilation[0] * (across.taps > 1)
    first = _pass(variant, 0, pitch // variant.width, entries, p.source_row * down.dilation[0], entries)
    second = _pass(variant, 1, columns * p.channels, sheet_rows, tap_step * held_size, columns)
    (runs, lines), stage_row = _prefetched(down, p, rows, planes, pitch * size), _stage_row(p, variant, columns)
    staged_run = stage_row * (entries if columns * p.target_column == p.target_row else 1)
    tiles_across, tiles_down, stacks = -(-across.outputs // columns), -(-down.outputs // rows), -(-p.planes // planes)
    channels_inner = p.channels > 1 and abs(p.target_channel) < abs(p.target_column)
    tiling = Tiling(
        down, across, p, first, second, divisor(tiles_across), divisor(tiles_down), divisor(stacks), planes,
        divisor(rows), columns, _row_taps(down, variant), pitch * held_size, divisor(sheet_rows), divisor(lines),
        runs * lines, divisor(p.channels if channels_inner else columns), channels_inner, stage_row,
        divisor(staged_run // PACK_BYTES + 2), -p.channel_start * size,
    )  # fmt: skip
    items, blocks = max(first.items, second.items), p.images * stacks * tiles_down * tiles_across
    return Tiles(variant, tiling, blocks, min(items + -items % WARP, variant.budget.threads))


def tiles(windows: Windows, source: Layout, target: Layout, share: float, given: Variant | None = None) -> Tiles | None:
    """None if the arrays or the windows do not suit. `share` is how many multiprocessors the arrays have to fill."""
    (_, down, across), p = windows, _planes(source, target)
    tall = (down.length + UNROLLED_TAPS[-1] * down.dilation[0]) * abs(p.source_row)
    too_large = 2 * max(tall, p.row_length * source.dtype.itemsize, p.images * p.planes) >= _REACH
    if too_large or not has_rows(source) or max(down.taps, across.taps) > MOST_TAPS:
        return None
    variant = given or _variant(windows, source, target, p, share)
    columns, rows = _cut(windows, p, variant, share)
    leaves_idle = rows < variant.sheets or 2 * rows * columns * p.channels < variant.sheets * variant.budget.threads
    if leaves_idle and not given:
        variant = variant._replace(sheets=1)
        columns, rows = _cut(windows, p, variant, share)
    tiled = _laid_out(windows, p, variant, columns, rows) if rows else None
    return tiled if tiled and tiled.blocks < _REACH else None
