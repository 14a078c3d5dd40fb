"""The kernel that is bound by reading the weights.

A thread block has a few rows of x and a few units' rows of weights. Its warps take the blocks of K in turn, so that
each element of x is read once, and at the end add their sums in order. More rows of x take more thread blocks.

Weights never change, so it starts reading them while the kernel before it is still running.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, types

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.architecture import EARLY_START, architecture
from nbkern.intrinsics.barriers import BARRIER_BYTES, await_previous, let_next_start
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.mma import g_and_t
from nbkern.intrinsics.numbers import total
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.shuffle import shuffle_index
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
from nbkern.linalg.problem import GUARD, WORDS, A, B, Gemm, Problem
from nbkern.linalg.split_k import in_parts
from nbkern.linalg.ternary import feeds
from nbkern.linalg.ternary.feeds import Step
from nbkern.linalg.ternary.methods import Method
from nbkern.linalg.ternary.units import DECODED, UNIT_BYTES, UNIT_ROWS, scaled_adder, scales_of, units_down
from nbkern.runtime.kernel import Kernel

_HALF_THE_REGISTERS = 1 << 15


class Shape(NamedTuple):
    rows: int
    units: int
    warps: int
    stages: int = 0
    """Of each warp's ring, if it has one. The block then leaves half the registers to the next kernel's."""
    looks_ahead: bool = False
    """Whether, without a ring, it asks the L2 cache for the next step's weights."""
    least_shared: int = 0

    @property
    def width(self) -> int:
        return self.units * UNIT_ROWS

    @property
    def pitch(self) -> int:
        """Bytes between rows of sums in shared memory. The four spare ones put a warp's in different banks."""
        return 4 * (self.width + 4)


def plan(problem: Problem, method: Method, shape: Shape, across: int, splits: int) -> Gemm:
    """For an x that is `addressable`. The units are shared evenly among so many tiles `across`."""
    batch, m, n, _ = problem.sides
    down, units = -(-m // shape.rows), units_down(n)
    counts = units * UNIT_BYTES, divmod(units, across), divisor(across), divisor(down), divisor(splits)

    def launch(part: Problem) -> Gemm:
        kernel = _kernel(method, problem.a.dtype.itemsize, shape, Epilogue.of(part))
        blocks = batch * splits * down * across
        return kernel.configure(blocks, kernel.threads, frame_of(part), problem.a.strides, *counts)

    return in_parts(problem, splits, launch)


def _adder(method: Method, read_unit: Function) -> Function:
    """`f(sums, handles, bits of x)`, with sums for each unit and group of rows."""
    decode, multiply, prepare_rows = method.decode, method.multiply, repeat(method.prepare)
    add_scaled = scaled_adder(len(method.cells), len(method.cells) // 2)
    add_groups = repeat(device(lambda sums, x, weights, scales: add_scaled(sums, multiply(x, weights), scales)), 2)

    @device
    def add_unit(sums: Any, handle: Any, xs: Any) -> Any:
        codes, scales = read_unit(handle)
        return add_groups(sums, xs, decode(codes), scales_of(scales, DECODED))

    add_units = repeat(add_unit, 2)
    return device(lambda sums, handles, bits: add_units(sums, handles, prepare_rows(bits)))


def _putter(method: Method, shape: Shape) -> Function:
    """`f(sums, address)` leaves a warp's sums in shared memory."""
    cells, rows, pitch, write = method.cells, shape.rows, shape.pitch, shared_store(FLOAT32, 1)
    groups, units, in_group = tuple(range(0, rows, method.group)), tuple(range(shape.units)), min(method.group, rows)

    @device
    def put_cell(cell: Any, value: Any, at: Any) -> None:
        if cell[0] < rows:
            write(at, cell[0] * pitch + 4 * cell[1], (value,))

    put_cells, gather = repeat(put_cell, 2), repeat(repeat(method.gather))
    put_groups = repeat(device(lambda first, sums, at: put_cells(cells, sums, at + first * pitch)), 2)
    put_units = repeat(device(lambda unit, sums, at: put_groups(groups, sums, at + unit * 4 * UNIT_ROWS)), 2)

    @device
    def put(sums: Any, at: Any) -> None:
        sums, (g, t) = gather(sums), g_and_t()
        if 2 * t < in_group:
            put_units(units, sums, at + 2 * t * pitch + 4 * g)

    return put


def _finisher(shape: Shape, room: int, epilogue: Epilogue) -> tuple[Function, Function]:
    """Each thread adds the warps' sums for some rows of one column. The first function fetches what that will need."""
    rows, width, pitch, apart = shape.rows, shape.width, shape.pitch, shape.warps * WARP // shape.width
    turns, warps = tuple(range(0, rows, apart)), tuple(range(0, shape.warps * room, room))
    fetch, apply = evaluator(epilogue, tuple((turn, 0) for turn in turns))
    read, write, read_alpha = shared_load(FLOAT32, 1), writer(epilogue), alpha_reader(FLOAT32)
    read_all = repeat(device(lambda warp, at: read(at + warp)[0]))
    add_up = repeat(device(lambda turn, down, at: total(read_all(warps, at + min(i32(down + turn), rows - 1) * pitch))))
    own = device(lambda: (i32(u32(cuda.threadIdx.x) // u32(width)), i32(u32(cuda.threadIdx.x) % u32(width))))

    @device
    def write_row(turn: Any, value: Any, left: Any, words: Any, frame: Any, outer: Any, row: Any, column: Any) -> None:
        if turn < left:
            write(value, words, frame, outer, row + turn, column)

    write_all = repeat(write_row, 2)

    @device
    def prepare(words: Any, frame: Any, outer: Any, row: Any, column: Any) -> Any:
        down, along = own()
        return read_alpha(words), fetch(words, frame, outer, row + down, column + along)

    @device
    def finish(prepared: Any, columns: Any, words: Any, frame: Any, outer: Any, row: Any, column: Any) -> None:
        down, along = own()
        cuda.syncthreads()  # every warp's sums are there
        if down < min(apart, rows) and along < columns:
            results = apply(add_up(turns, down, u32(shared_start() + 4 * along)), prepared[0], prepared[1], words)
            left = i32(rows - down if rows % apart else rows)
            write_all(turns, results, left, words, frame, outer, row + down, column + along)

    return prepare, finish


@lru_cache(maxsize=256)
def _kernel(method: Method, itemsize: int, shape: Shape, epilogue: Epilogue) -> Kernel:
    rows, units, warps, stages, *_ = shape
    step, threads = Step(units, rows, method.group, itemsize), warps * WARP
    barriers_at = max(stages * step.stage_bytes, rows * shape.pitch)  # in the end the sums take the ring's place
    room = barriers_at + (stages + stages % 2) * BARRIER_BYTES
    feed = feeds.ring(step, stages, barriers_at) if stages else feeds.direct(step, shape.looks_ahead)
    (start, begin, take, advance, read_unit), (prepare, finish) = feed, _finisher(shape, room, epilogue)
    add, put, last_steps = _adder(method, read_unit), _putter(method, shape), max(stages, 1)
    zeros = (((np.float32(0),) * len(method.cells),) * -(-rows // method.group),) * units

    @cuda.jit
    def ternary_rows(
        words: Any, frame: Any, a: Any, between: Any, shares: Any, across: Any, down: Any, splits: Any
    ) -> None:
        (m, _, k), (rest, tile), early = frame[SIDES], divide(cuda.blockIdx.x, across), architecture() >= EARLY_START
        outer, band = divide(rest, down)
        batch, split = divide(outer, splits)
        if early and words[GUARD]:
            await_previous()
        if called_off(words):
            return
        warp, row = i32(shuffle_index(i32(cuda.threadIdx.x >> 5), 0)), band * rows
        first, columns = tile * shares[0] + min(tile, shares[1]), i32(UNIT_ROWS * (shares[0] + (tile < shares[1])))
        block, stride, blocks = i32(split * warps + warp), i32(splits[0] * warps), i32(k >> 7)
        x, last_row = words[A] + batch * a[0] + row * a[1], i32(min(m - row, rows) - 1)
        own = u32(shared_start() + warp * room)
        walk = words[B] + first * UNIT_BYTES, between, x, a[1], last_row, stride, blocks, own
        started = start(block, walk)
        if early:
            await_previous()
        state, sums = begin(started, block, walk), zeros
        prepared = prepare(words, frame, outer, row, first * UNIT_ROWS)
        while block < blocks:
            handles, bits = take(state, block, walk)
            if early and i32(block + last_steps * stride) >= blocks:  # any sooner, and its loads would hold these up
                let_next_start()
            sums = add(sums, handles, bits)
            state, block = advance(state, block, walk), i32(block + stride)
        if early:
            let_next_start()
        put(sums, own)
        finish(prepared, columns, words, frame, outer, row, first * UNIT_ROWS)

    fixed = FRAME, STRIDES, types.int64, types.UniTuple(types.int64, 2), DIVISOR, DIVISOR, DIVISOR
    registers = min(_HALF_THE_REGISTERS // threads, 128) if stages else None
    return Kernel(ternary_rows, WORDS, fixed, threads, registers, shared=max(warps * room, shape.least_shared))
