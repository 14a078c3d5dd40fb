"""The warp-specialized kernel on ternary weights.

It computes the transposed product, so that the weights are the operand that may be in registers. A stage is one block
of K: x as the tensor cores read it, and then the units as they are, which each consumer warp decodes for itself.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numba import cuda

from nbkern.dtypes import unsigned
from nbkern.intrinsics import wgmma
from nbkern.intrinsics.barriers import announce
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.mma import g_and_t
from nbkern.intrinsics.shared import shared_load
from nbkern.intrinsics.tensor_copy import hand_to_engine, load_bytes
from nbkern.intrinsics.unroll import flatten, recut, repeat
from nbkern.intrinsics.wgmma import ROWS, commit, padded
from nbkern.linalg.epilogue import Epilogue
from nbkern.linalg.hopper import results
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.hopper.exits import RESULT_MAP, Exit
from nbkern.linalg.hopper.launch import OPERANDS_AT, given_type, launcher
from nbkern.linalg.hopper.main_loop import Multiplier, warp_specialized
from nbkern.linalg.hopper.operands import Operand, loader
from nbkern.linalg.hopper.order import FIRST_K, ROW
from nbkern.linalg.problem import A, B, Gemm, Problem, addressable, turned
from nbkern.linalg.split_k import in_parts
from nbkern.linalg.ternary.units import (
    BLOCK,
    DECODED,
    UNIT_BYTES,
    UNIT_ROWS,
    chunk_at,
    fragments,
    scaled_adder,
    scales_at,
    scales_of,
    units_down,
)
from nbkern.runtime.kernel import Kernel

_SLAB_BYTES = ROWS // UNIT_ROWS * UNIT_BYTES


@dataclass(frozen=True)
class TernaryConfig(GemmConfig):
    """`tile_m` counts rows of the weights, and `tile_n` rows of x."""

    other_registers = 48

    @classmethod
    def like(cls, config: GemmConfig, dtype: Any) -> "TernaryConfig":
        return cls(**vars(config) | {"dtype": dtype})

    @property
    def stage_bytes(self) -> int:
        return self.pieces * padded(self.tile_n * BLOCK * self.itemsize) + padded(self.tile_m // ROWS * _SLAB_BYTES)

    def block_columns(self, promoted: bool) -> int:
        """A block's sums always leave the tensor cores, to be scaled."""
        return super().block_columns(True)


def plan(problem: Problem, config: TernaryConfig, splits: int, processors: int, pieces: int, unit: float) -> Gemm:
    """For an x that is `addressable`, each of whose matrices is so many `pieces`, in this `unit`."""
    assert addressable(problem.a)
    (_, _, n, k), x = problem.sides, Operand.of(config, B, problem.a.dtype, True, pieces, True)
    numbers, maps = ((units_down(n), k // BLOCK, 0), x.run_time(problem.a)), (((), ()), x.maps(problem.a))
    launch = partial(launcher, config, splits, processors, partial(_kernel, config, x, unit), numbers, maps)
    return in_parts(problem, splits, lambda part: turned(part, launch))


def _loader(config: TernaryConfig, offset: int) -> Function:
    most = config.tile_m // UNIT_ROWS

    @device
    def load(stage: Any, barrier: Any, step: Any, context: Any) -> None:
        """Past the end of K, x is zero, and past the last row nothing is stored. Any weights will do there."""
        tile, _, words, given, _ = context
        down, blocks, _ = given[OPERANDS_AT][A]
        first, block = min(i32(tile[ROW] >> 4), i32(down - 1)), min(i32((tile[FIRST_K] >> 7) + step), i32(blocks - 1))
        size = u32(min(i32(down - first), most) * UNIT_BYTES)
        hand_to_engine()  # the consumers have read the units. Fences of their own would slow them
        announce(barrier, size)
        load_bytes(stage + offset, words[A] + (block * down + first) * UNIT_BYTES, barrier, size)

    return load


def _multiplier(config: TernaryConfig, x: Operand, unit: float) -> Multiplier:
    columns, factor, read = config.block_columns(True), np.float32(unit * DECODED), shared_load(unsigned(4), 1)
    smallest_first = tuple(piece * padded(x.tile.bytes) for piece in reversed(range(x.pieces)))
    start, settled = wgmma.products_of_registers(x.tile, columns, smallest_first), wgmma.settled(columns)
    starts = tuple(x.tile.offset(column, 0) for column in range(0, config.tile_n, columns))
    slabs, chunks = tuple(x.room + slab * _SLAB_BYTES for slab in range(config.slabs)), tuple(range(4))
    add_scaled, by_slab, group_bytes = scaled_adder(columns // 2, 2), recut(len(starts)), len(slabs) * _SLAB_BYTES
    read_words = repeat(device(lambda chunk, at, g, t: read(u32(at + chunk_at(g, chunk) + 4 * t))[0]))

    @device
    def add_block(totals: Any, offset: Any, stage: Any, weights: Any, scales: Any) -> Any:
        parts = start(weights, stage + offset)
        commit()
        return add_scaled(totals, settled(parts), scales)

    add_blocks = repeat(add_block, 2)

    @device
    def add_slab(totals: Any, offset: Any, stage: Any, own: Any) -> Any:
        at, (g, t) = u32(stage + offset + own), g_and_t()
        scales = scales_of(read(u32(at + scales_at(g)))[0], factor)
        return add_blocks(totals, starts, stage, fragments(read_words(chunks, at, g, t)), scales)

    add_slabs = repeat(add_slab, 2)

    @device
    def add(sums: Any, stage: Any, group: Any, step: Any) -> Any:
        own = u32(group * group_bytes + (cuda.threadIdx.x >> 5 & 3) * UNIT_BYTES)
        return flatten(add_slabs(by_slab((sums,)), slabs, stage, own))

    zeros = ((np.float32(0),) * (columns // 2),) * (len(slabs) * len(starts))
    return Multiplier(zeros, add, device(lambda sums: sums), False)


@lru_cache(maxsize=256)
def _kernel(config: TernaryConfig, x: Operand, unit: float, epilogue: Epilogue, way: Exit) -> Kernel:
    return warp_specialized(
        config,
        (_loader(config, x.room), loader(x, B, 0, 0)),
        _multiplier(config, x, unit),
        results.finisher(config, epilogue, True, way),
        given_type(),
        RESULT_MAP + way.by_engine,
    )
