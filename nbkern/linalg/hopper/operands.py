"""Dense operands: how the copy engine brings them into a stage, and how the tensor cores multiply them there."""

import math
from typing import Any, NamedTuple

import numpy as np

from nbkern.intrinsics import wgmma
from nbkern.intrinsics.barriers import announce
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.tensor_copy import WIDEST_BOX, load_box, map_at
from nbkern.intrinsics.unroll import repeat
from nbkern.intrinsics.wgmma import ROWS, Tile, await_all_but_last, begin, commit, padded
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.hopper.launch import OPERANDS_AT, Maps, described
from nbkern.linalg.hopper.main_loop import Multiplier
from nbkern.linalg.hopper.order import BATCH, COLUMN, FIRST_K, ROW
from nbkern.linalg.pieces import products_of
from nbkern.linalg.problem import A, B, transposed
from nbkern.memory.layout import Layout


class Operand(NamedTuple):
    tile: Tile
    pieces: int
    """The matrices that it is the sum of, largest first. They are neighbours in the batch, and in a stage."""
    blocks: int
    """That share it. Each loads its part of every box for all."""
    gathered: int = 0
    """The axes of the images whose windows its lines are, if they are."""

    @classmethod
    def of(
        cls, config: GemmConfig, which: int, dtype: np.dtype, along_k: bool, pieces: int, promoted: bool
    ) -> "Operand":
        lines, at_once = (config.tile_m, ROWS) if which == A else (config.tile_n, config.block_columns(promoted))
        width = math.gcd(WIDEST_BOX, dtype.itemsize * (config.tile_k if along_k else at_once))
        return cls(Tile(dtype, lines, config.tile_k, along_k, width), pieces, config.cluster if which == B else 1)

    @property
    def room(self) -> int:
        return self.pieces * padded(self.tile.bytes)

    def last_lines(self, lines: int) -> int:
        """That the last tile loads. The engine is slow to fill rows with zeros, and their sums are not wanted."""
        return (lines - 1) % self.tile.lines + 1 if self.tile.along_k and self.blocks == 1 else self.tile.lines

    def boxes(self, lines: int) -> tuple[tuple[int, int], ...]:
        """The width and rows of each tensor map's. The second map is for the last tile."""
        tiles = self.tile, self.tile._replace(lines=self.last_lines(lines))
        return tuple((each.width, each.box_rows // self.blocks) for each in tiles)

    def maps(self, lines: Layout) -> Maps:
        return described(lines if self.tile.along_k else transposed(lines), self.pieces), self.boxes(lines.shape[1])

    def run_time(self, matrices: Layout) -> tuple[int, int, int]:
        """The step through the batch, the last tile's first line, and that tile's bytes in a stage."""
        lines = matrices.shape[1]
        last = self.tile._replace(lines=self.last_lines(lines))
        return (
            self.pieces * bool(matrices.strides[0]),
            (lines - 1) // self.tile.lines * self.tile.lines,
            self.pieces * last.bytes,
        )


def loader(operand: Operand, which: int, offset: int, first_map: int) -> Function:
    tile, blocks = operand.tile, operand.blocks
    along_k, depth, rows, width = tile.along_k, tile.depth, tile.box_rows // blocks, tile.width
    boxes = tuple(
        (offset + piece * padded(tile.bytes) + box * tile.box_bytes, box * width // tile.dtype.itemsize, piece)
        for piece in range(operand.pieces)
        for box in range(tile.bytes // tile.box_bytes)
    )
    size, side, copy = operand.pieces * tile.bytes, ROW if which == A else COLUMN, load_box(blocks)
    copy_all = repeat(
        device(
            lambda box, stage, source, barrier, x, y, z: copy(
                stage + box[0], source, barrier, x + box[1], y, z + box[2]
            )
        )
    )

    @device
    def load(stage: Any, barrier: Any, step: Any, context: Any) -> None:
        place, rank, _, given, maps = context
        k, own = i32(place[FIRST_K] + step * depth), i32(rank * rows if blocks > 1 else 0)
        x, y = (k, place[side]) if along_k else (place[side], k)
        batch_step, last_line, last_size = given[OPERANDS_AT][which]
        last = place[side] >= last_line
        announce(barrier, last_size if last else size)
        source = map_at(maps, first_map + last)
        copy_all(boxes, stage + own * width, source, barrier, x, y + own, place[BATCH] * batch_step)

    return load


def multiplier(config: GemmConfig, a: Operand, b: Operand, promoted: bool, unit: float) -> Multiplier:
    """Promoted, each stage is summed from zero and then added outside the tensor cores, times `unit`."""
    columns = config.block_columns(promoted)
    starts = tuple(
        (a.tile.offset(row, 0), a.room + b.tile.offset(column, 0)) for row, column in config.corners(columns)
    )
    # Smallest first, so that only the last few additions truncate anything that matters.
    pieces = sorted(products_of(a.pieces, b.pieces), key=sum, reverse=True)
    pairs = tuple((i * padded(a.tile.bytes), j * padded(b.tile.bytes)) for i, j in pieces)
    start, settled = wgmma.products(a.tile, b.tile, columns, pairs, not promoted), wgmma.settled(columns)
    group_bytes, zeros = a.tile.offset(ROWS * config.slabs, 0), ((np.float32(0),) * (columns // 2),) * len(starts)

    if promoted:
        factor = np.float32(unit)
        plus = repeat(device(lambda total, part: total + part * factor), 2)

        @device
        def add_block(totals: Any, offsets: Any, stage: Any, own: Any) -> Any:
            begin()
            parts = start(stage + own + offsets[0], stage + offsets[1])
            commit()
            return plus(totals, settled(parts))

        add_blocks = repeat(add_block, 2)
        add_stage = device(lambda sums, stage, group, step: add_blocks(sums, starts, stage, u32(group * group_bytes)))
        return Multiplier(zeros, add_stage, device(lambda sums: sums), False)

    lags, settle = config.stages > 1, repeat(settled)
    start_all = repeat(
        device(lambda sums, at, stage, own, step: start(stage + own + at[0], stage + at[1], sums, step)), 2
    )

    @device
    def add(sums: Any, stage: Any, group: Any, step: Any) -> Any:
        begin()
        sums = start_all(sums, starts, stage, u32(group * group_bytes), step)
        commit()
        if lags:
            await_all_but_last()
            return sums
        return settle(sums)

    return Multiplier(zeros, add, settle, lags)
