"""The kernel that is bound by reading the weights, which go from memory straight into registers.

A block has a few rows of x and a few units' rows of weights. Its warps take the blocks of K in turn, so that each
element of x is read once, and at the end add their sums in order. More rows of x take more blocks.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, types

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.architecture import EARLY_START, architecture
from nbkern.intrinsics.barriers import await_previous, elected, let_next_start
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.numbers import total
from nbkern.intrinsics.packs import load
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.shuffle import shuffle_index
from nbkern.intrinsics.tensor_copy import prefetch
from nbkern.intrinsics.unroll import repeat
from nbkern.linalg.epilogue import (
    FRAME,
    SIDES,
    STRIDES,
    Epilogue,
    alpha_reader,
    called_off,
    evaluator,
    frame_of,
    writer,
)
from nbkern.linalg.problem import WORDS, A, B, Gemm, Problem
from nbkern.linalg.split_k import in_parts
from nbkern.linalg.ternary.methods import Method
from nbkern.linalg.ternary.units import (
    BLOCK,
    DECODED,
    RUN,
    UNIT_BYTES,
    UNIT_ROWS,
    chunk_at,
    scaled_adder,
    scales_at,
    scales_of,
    units_down,
)
from nbkern.runtime.kernel import Kernel

_AHEAD_BYTES = 128 << 10
"""Of a block's weights, that are on their way into the L2 cache before it needs them."""
_EARLY = True
_LAST = True

_ZERO = np.float32(0)


class Shape(NamedTuple):
    rows: int
    units: int
    warps: int
    splits: int = 1
    registers: int | None = None

    @property
    def width(self) -> int:
        return self.units * UNIT_ROWS

    @property
    def pitch(self) -> int:
        """Bytes between rows of sums in shared memory. The four spare ones put a warp's in different banks."""
        return 4 * (self.width + 4)


def plan(problem: Problem, method: Method, shape: Shape) -> Gemm:
    """For an x that is `addressable`."""
    batch, m, n, _ = problem.sides
    down, across = -(-m // shape.rows), -(-n // shape.width)
    counts = divisor(across), divisor(down), divisor(shape.splits)

    def launch(part: Problem) -> Gemm:
        kernel = _kernel(method, problem.a.dtype.itemsize, shape._replace(splits=1), Epilogue.of(part))
        fixed = frame_of(part), problem.a.strides, units_down(n) * UNIT_BYTES, *counts
        return kernel.configure(batch * shape.splits * down * across, kernel.threads, *fixed)

    return in_parts(problem, shape.splits, launch)


def _finisher(shape: Shape, epilogue: Epilogue) -> Function:
    """Each thread adds the warps' sums for some rows of one column."""
    rows, width, pitch, apart = shape.rows, shape.width, shape.pitch, shape.warps * WARP // shape.width
    turns, warps = tuple(range(0, rows, apart)), tuple(range(0, shape.warps * rows * pitch, rows * pitch))
    fetch, apply = evaluator(epilogue, tuple((turn, 0) for turn in turns))
    read, write, read_alpha = shared_load(FLOAT32, 1), writer(epilogue), alpha_reader(FLOAT32)
    read_all = repeat(device(lambda warp, at: read(at + warp)[0]))
    add_up = repeat(device(lambda turn, at, left: total(read_all(warps, at + turn * pitch)) if turn < left else _ZERO))

    @device
    def write_row(turn: Any, value: Any, left: Any, words: Any, frame: Any, outer: Any, row: Any, column: Any) -> None:
        if turn < left:
            write(value, words, frame, outer, row + turn, column)

    write_all = repeat(write_row, 2)

    @device
    def finish(words: Any, frame: Any, outer: Any, row: Any, column: Any) -> None:
        down, along = i32(u32(cuda.threadIdx.x) // u32(width)), i32(u32(cuda.threadIdx.x) % u32(width))
        left = i32(min(frame[SIDES][0] - row, rows) - down if down < apart else 0)
        alpha, fetched = read_alpha(words), fetch(words, frame, outer, row + down, column + along)
        cuda.syncthreads()  # every warp's sums are there
        if left > 0:
            sums = add_up(turns, u32(shared_start() + down * pitch + 4 * along), left)
            write_all(turns, apply(sums, alpha, fetched, words), left, words, frame, outer, row + down, column + along)

    return finish


@lru_cache(maxsize=256)
def _kernel(method: Method, itemsize: int, shape: Shape, epilogue: Epilogue) -> Kernel:
    (group, read_x, prepare, decode, multiply, gather, cells), (rows, count, warps, *_) = method, shape
    width, pitch, span = shape.width, shape.pitch, count * UNIT_BYTES
    groups, units, ahead = tuple(range(0, rows, group)), tuple(range(count)), _AHEAD_BYTES // (warps * span)
    zeros, finish, early = (((_ZERO,) * len(cells),) * len(groups),) * count, _finisher(shape, epilogue), _EARLY

    read_codes, read_scales = load(4, 4, True, last=_LAST), load(4, 1, True, last=_LAST)
    read_unit = repeat(
        device(
            lambda unit, codes, scales, wanted: (
                read_codes(codes + unit * UNIT_BYTES, wanted),
                read_scales(scales + unit * UNIT_BYTES, wanted)[0],
            )
        )
    )
    read_units = device(lambda at, g, t, wanted: read_unit(units, at + chunk_at(g, t), at + scales_at(g), wanted))
    # Rows past the last repeat it, which saves a test.
    row_starts = repeat(device(lambda first, at, stride, row, last: at + min(row + first, last) * stride))
    read_rows = repeat(device(lambda at, block, wanted: read_x(at + block * (BLOCK * itemsize), wanted)))
    prepare_rows = repeat(prepare)
    add_scaled = scaled_adder(len(cells), len(cells) // 2)
    add_groups = repeat(device(lambda sums, x, weights, scales: add_scaled(sums, multiply(x, weights), scales)), 2)
    add_units = repeat(
        device(lambda sums, unit, xs: add_groups(sums, xs, decode(unit[0]), scales_of(unit[1], DECODED))), 2
    )

    write, gather_all = shared_store(FLOAT32, 1), repeat(repeat(gather))
    put = repeat(device(lambda cell, value, at: write(at, cell[0] * pitch + 4 * cell[1], (value,))), 2)
    put_groups = repeat(device(lambda first, sums, at: put(cells, sums, at + first * pitch)), 2)
    put_units = repeat(device(lambda unit, sums, at: put_groups(groups, sums, at + unit * 4 * UNIT_ROWS)), 2)

    @device
    def ask_for(at: Any, condition: Any) -> None:
        if condition:
            if elected():
                prefetch(at, span)

    @cuda.jit
    def ternary_rows(words: Any, frame: Any, a: Any, between: Any, across: Any, down: Any, splits: Any) -> None:
        (m, _, k), (rest, tile) = frame[SIDES], divide(cuda.blockIdx.x, across)
        outer, band = divide(rest, down)
        batch, split = divide(outer, splits)
        warp, lane = i32(shuffle_index(i32(cuda.threadIdx.x >> 5), 0)), i32(cuda.threadIdx.x & 31)
        block, stride, blocks = i32(split * warps + warp), i32(splits[0] * warps), i32(k >> 7)
        weights, row, g, t = words[B] + tile * span, band * rows, lane >> 2, lane & 3
        wanted, first_reader = block, batch == 0 and band == 0
        if architecture() >= EARLY_START:  # the weights never change, so they need not wait for the kernel before
            if early:
                let_next_start()
            while first_reader and wanted < min(blocks, block + ahead * stride):
                ask_for(weights + wanted * between, True)
                wanted = i32(wanted + stride)
            await_previous()
        if called_off(words):
            return
        x_at = words[A] + batch * a[0] + t * RUN * itemsize
        starts, sums = row_starts(groups, x_at, a[1], row + (g if group > 1 else 0), m - 1), zeros
        # A step's loads are the end of the step before. Otherwise the assembler puts some off until others are in.
        fetched = read_units(weights + block * between, g, t, block < blocks)
        x = read_rows(starts, block, block < blocks)
        while block < blocks:
            if ahead and architecture() >= EARLY_START:
                ask_for(weights + wanted * between, first_reader and wanted < blocks)
            sums = add_units(sums, fetched, prepare_rows(x))
            block, wanted = i32(block + stride), i32(wanted + stride)
            fetched = read_units(weights + block * between, g, t, block < blocks)
            x = read_rows(starts, block, block < blocks)
        sums = gather_all(sums)
        if group > 1 or t == 0:
            put_units(units, sums, shared_start() + (warp * rows + 2 * t) * pitch + 4 * g)
        finish(words, frame, outer, row, tile * width)

    fixed = FRAME, STRIDES, types.int64, DIVISOR, DIVISOR, DIVISOR
    return Kernel(ternary_rows, WORDS, fixed, warps * WARP, shape.registers, shared=warps * rows * pitch)
