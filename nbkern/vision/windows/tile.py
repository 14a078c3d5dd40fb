"""What the tile kernel is told, and how it divides its shared memory."""

from typing import NamedTuple

import numpy as np

from nbkern.dtypes import INT32
from nbkern.intrinsics.records import Divisor, Int32, Int64
from nbkern.intrinsics.shared import shared_load, shared_store
from nbkern.vision.windows.axis import Axis, Filter

MOST_THREADS = 256
MOST_SHEETS = 8
SPARE_BYTES = 16
"""After each sheet is the filter's identity, which stands in for the taps that a window lacks."""
TABLE_BYTES = 4 << 10
"""For each axis: an entry for each window, and then their weights, tap by tap."""
ENTRY_BYTES = 16
"""Where its first pixel is, how many it has, where its result goes, and what an average is divided by."""

load_entry, store_entry = shared_load(INT32, 4), shared_store(INT32, 4)


class Budget(NamedTuple):
    """Of a block."""

    threads: int
    registers: int
    between: int
    """Bytes, for the values between the passes."""
    stage: int = 0
    """Bytes. With any, the results wait there and go out in whole packs."""


ROOMY, LEAN, STAGING = Budget(128, 56, 16 << 10), Budget(256, 32, 16 << 10), Budget(256, 48, 24 << 10, 18 << 10)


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
    breadth: int
    """The most rows and columns in a window if they are few enough to unroll, or else 0."""
    sheets: int
    """The rows that it takes at once in the second. Each is in its own part of shared memory, at a constant offset."""
    budget: Budget

    @property
    def sheet_bytes(self) -> int:
        return self.budget.between // self.sheets

    @property
    def tables(self) -> tuple[int, int]:
        start = self.budget.between + MOST_SHEETS * SPARE_BYTES
        return start, start + TABLE_BYTES

    @property
    def stage(self) -> int:
        return self.tables[1] + TABLE_BYTES


class Planes(NamedTuple):
    """The arrays as images of planes, whose rows have pixels of channels. Steps are in elements, strides in bytes."""

    images: Int32
    planes: Int32
    channels: Int32
    row_length: Int32
    pixel_step: Int32
    channel_step: Int32
    channel_start: Int32
    """Within a pixel, whose channels may be reversed."""
    source_image: Int64
    source_plane: Int64
    source_row: Int32
    target_image: Int64
    target_plane: Int64
    target_row: Int64
    target_column: Int64
    target_channel: Int64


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
    """A tile has some `rows` of a plane, or a stack of whole planes."""

    down: Axis
    across: Axis
    arrays: Planes
    first: Pass
    second: Pass
    tiles_across: Divisor
    tiles_down: Divisor
    stacks: Divisor
    """In an image."""
    planes: Int32
    rows: Divisor
    columns: Int32
    row_taps: Int32
    """Rounded up to a multiple of the depth."""
    pitch: Int32
    """The stride of the rows between the passes."""
    sheet_rows: Divisor
    lines: Divisor
    """In each run of bytes to prefetch."""
    all_lines: Int32
    inner: Divisor
    """The second pass's lanes are columns and channels, in the order of the result's memory."""
    channels_inner: Int32
    stage_row: Int32
    """The stride of the staged rows. It is the result's, or differs by whole packs."""
    stage_packs: Divisor
    """In each run of the result, which is a row or the whole tile."""
    source_start: Int64
    target_start: Int64 = 0
    first_block: Int32 = 0
