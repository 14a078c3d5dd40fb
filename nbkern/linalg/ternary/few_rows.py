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
from nbkern.intrinsics.barriers import await_previous, let_next_start, sync_warp
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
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
from nbkern.linalg.ternary.units import (
    DECODED,
    UNIT_BYTES,
    UNIT_ROWS,
    scaled_adder,
    scales_of,
    units_down,
)
from nbkern.runtime.kernel import Kernel

_ZERO = np.float32(0)


class Shape(NamedTuple):
    rows: int
    units: int
    warps: int
    stages: int = 0
    left: int = 1
    splits: int = 1
    registers: int | None = 128
    ahead: int = 0
    bulk: bool = True
    eager: int = 99
    pad: int = 1
    least: int = 0
    trace: bool = False

    @property
    def width(self) -> int:
        return self.units * UNIT_ROWS

    @property
    def pitch(self) -> int:
        """Bytes between rows of sums in shared memory. The four spare ones put a warp's in different banks."""
        return 4 * (self.width + 4)

    def room(self, step: Step) -> int:
        """A warp's bytes of shared memory: its ring, and in the end its sums."""
        return max(self.stages * step.stage_bytes, (self.rows + -self.rows % step.group) * self.pitch)


from nbkern.intrinsics.define import instruction
from nbkern.intrinsics.packs import store

_now = instruction("mov.u32 $0, %globaltimer_lo;", (), lambda: 0, types.uint32)
_sm = instruction("mov.u32 $0, %smid;", (), lambda: 0, types.uint32)
_put4 = store(4, 4, True)


def plan(problem: Problem, method: Method, shape: Shape) -> Gemm:
    """For an x that is `addressable`."""
    batch, m, n, _ = problem.sides
    down, across = -(-m // shape.rows), -(-n // shape.width)
    counts = divisor(across), divisor(down), divisor(shape.splits)

    def launch(part: Problem) -> Gemm:
        kernel = _kernel(method, problem.a.dtype.itemsize, shape._replace(splits=1), Epilogue.of(part))
        blocks = batch * shape.splits * down * across
        fixed = frame_of(part), problem.a.strides, units_down(n) * UNIT_BYTES, blocks, *counts
        return kernel.configure(blocks + -blocks % shape.pad, kernel.threads, *fixed)

    return in_parts(problem, shape.splits, launch)


def _finisher(shape: Shape, room: int, epilogue: Epilogue) -> tuple[Function, Function]:
    """Each thread adds the warps' sums for some rows of one column. The first function fetches what it will need."""
    rows, width, pitch, apart = shape.rows, shape.width, shape.pitch, shape.warps * WARP // shape.width
    turns, warps = tuple(range(0, rows, apart)), tuple(range(0, shape.warps * room, room))
    fetch, apply = evaluator(epilogue, tuple((turn, 0) for turn in turns))
    read, write, read_alpha = shared_load(FLOAT32, 1), writer(epilogue), alpha_reader(FLOAT32)
    read_all = repeat(device(lambda warp, at: read(at + warp)[0]))
    add_up = repeat(device(lambda turn, at, left: total(read_all(warps, at + turn * pitch)) if turn < left else _ZERO))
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
    def finish(prepared: Any, words: Any, frame: Any, outer: Any, row: Any, column: Any) -> None:
        down, along = own()
        left = i32(min(frame[SIDES][0] - row, rows) - down if down < apart else 0)
        cuda.syncthreads()  # every warp's sums are there
        if left > 0:
            sums = add_up(turns, u32(shared_start() + down * pitch + 4 * along), left)
            results = apply(sums, prepared[0], prepared[1], words)
            write_all(turns, results, left, words, frame, outer, row + down, column + along)

    return prepare, finish


@lru_cache(maxsize=256)
def _kernel(method: Method, itemsize: int, shape: Shape, epilogue: Epilogue) -> Kernel:
    (group, prepare, decode, multiply, gather, cells), (rows, count, warps, *_) = method, shape
    step = Step(count, rows, group, itemsize)
    width, pitch, room, span = shape.width, shape.pitch, shape.room(step), step.span
    groups, units, left, trace = tuple(range(0, rows, group)), tuple(range(count)), shape.left, shape.trace
    zeros, (look_ahead, finish) = (((_ZERO,) * len(cells),) * len(groups),) * count, _finisher(shape, room, epilogue)
    start, begin, take, advance = (
        feeds.ring(step, shape.stages, shape.bulk, min(shape.eager, shape.stages))
        if shape.stages
        else feeds.direct(step, shape.ahead)
    )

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

    @cuda.jit
    def ternary_rows(
        words: Any, frame: Any, a: Any, between: Any, busy: Any, across: Any, down: Any, splits: Any
    ) -> None:
        t0 = _now() if trace else u32(0)
        (m, _, k), (rest, tile), early = frame[SIDES], divide(cuda.blockIdx.x, across), architecture() >= EARLY_START
        outer, band = divide(rest, down)
        batch, split = divide(outer, splits)
        if early and (words[GUARD] or cuda.blockIdx.x >= busy):
            await_previous()
        if cuda.blockIdx.x >= busy or called_off(words):
            return
        warp, row = i32(shuffle_index(i32(cuda.threadIdx.x >> 5), 0)), band * rows
        block, stride, blocks = i32(split * warps + warp), i32(splits[0] * warps), i32(k >> 7)
        x_at, last, own = (
            words[A] + batch * a[0] + row * a[1],
            i32(min(m - row, rows) - 1),
            u32(shared_start() + warp * room),
        )
        walk = words[B] + tile * span, between, x_at, a[1], last, stride, blocks, own
        if early and left == 99:
            let_next_start()
        started = start(block, walk)  # the weights never change, so they need not wait for the kernel before
        t1 = _now() if trace else u32(0)
        if early:
            await_previous()
        t2 = _now() if trace else u32(0)
        t3 = u32(0)
        state, sums = begin(started, block, walk), zeros
        prepared = look_ahead(words, frame, outer, row, tile * width)
        while block < blocks:
            fetched, x = take(state, block, walk)
            if trace and t3 == 0:
                t3 = _now()
            if early and block + left * stride >= blocks:
                let_next_start()
            sums = add_units(sums, fetched, prepare_rows(x))
            state, block = advance(state, block, walk), i32(block + stride)
        if early and left >= 0:
            let_next_start()
        t4 = _now() if trace else u32(0)
        sums, g, t = gather_all(sums), i32(cuda.threadIdx.x >> 2 & 7), i32(cuda.threadIdx.x & 3)
        sync_warp()
        if 2 * t < min(group, rows):
            put_units(units, sums, own + 2 * t * pitch + 4 * g)
        t5 = _now() if trace else u32(0)
        finish(prepared, words, frame, outer, row, tile * width)
        if trace:
            to = words[8] + (cuda.blockIdx.x * warps + warp) * 32
            _put4(to + 16, (t4, t5, _now(), _sm()), cuda.threadIdx.x & 31 == 0)
            _put4(to, (t0, t1, t2, t3), cuda.threadIdx.x & 31 == 0)

    fixed = FRAME, STRIDES, types.int64, types.int64, DIVISOR, DIVISOR, DIVISOR
    return Kernel(
        ternary_rows, WORDS, fixed, warps * WARP, shape.registers, shared=max(warps * room, shape.least << 10)
    )
