"""float32 on the 16-bit tensor cores: each operand is exactly the sum of three bfloat16 pieces.

Of the nine products of pieces, the three smallest are below float32's rounding. The pieces are scaled up, which makes
them exact for subnormals too. A value too large for that, or not finite, raises a flag on the device, and then
another kernel computes the product from the operands as they were given.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numba import cuda, types

from nbkern.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from nbkern.intrinsics.bits import from_bits, i32
from nbkern.intrinsics.define import device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.narrow import pair_encoder
from nbkern.intrinsics.numbers import times
from nbkern.intrinsics.packs import PACK_BYTES, store
from nbkern.intrinsics.unroll import folded, recut, repeat
from nbkern.linalg import tiled
from nbkern.linalg.cuts import cut, in_cuts
from nbkern.linalg.epilogue import STRIDES
from nbkern.linalg.hopper import dense
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.pieces import PIECES, RAISED
from nbkern.linalg.problem import GUARD, A, B, Gemm, Planner, Problem, by_columns, in_packs, transposed
from nbkern.linalg.stand_ins import stand_in
from nbkern.linalg.strips import joined, strips
from nbkern.memory.allocation import zeroed
from nbkern.memory.device_pool import Allocation
from nbkern.memory.layout import Layout, dense_layout, layout
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Kernel, Launch

MOST_WORKSPACE = 1 << 30
_FEWER_PIECES = {BFLOAT16: 1, FLOAT16: 2}
_TOO_LARGE = np.float32(2**44)
"""Below this, no sum of a stage's scaled products overflows."""

_RUN, _THREADS = 8, 256
_FLAG = dense_layout((), INT32)
_SHORTEST_HALF = 512

Places = tuple[int, ...]
"""The operands that are split: `a`, or both."""


def _pieces_of(lines: Layout) -> tuple[Layout, int]:
    """The first piece of each matrix, and how many there are."""
    count, one = _FEWER_PIECES.get(lines.dtype, PIECES), stand_in(lines, BFLOAT16, by_columns(lines), aligned=True)
    return layout(one.shape, (count * one.strides[0], *one.strides[1:]), BFLOAT16, 0), count


def _matrix_bytes(first: Layout) -> int:
    rows = transposed(first) if by_columns(first) else first
    return rows.shape[1] * rows.strides[1]


def _room(lines: Layout) -> int:
    first, count = _pieces_of(lines)
    return count * _matrix_bytes(first) * (first.shape[0] if first.strides[0] else 1)


def _lines(problem: Problem, place: int) -> Layout:
    return problem.a if place == A else transposed(problem.b)


def _rooms(problem: Problem, places: Places) -> list[int]:
    return [_room(_lines(problem, place)) for place in places]


def fits(problem: Problem, places: Places) -> bool:
    """Whether halving the batch, m and n can bring the pieces of these operands within the workspace."""
    for axis, most in enumerate((1, 2 * _SHORTEST_HALF, 2 * _SHORTEST_HALF)):
        problem, _ = cut(problem, axis, 0, min(problem.c.shape[axis], most))
    return sum(_rooms(problem, places)) <= MOST_WORKSPACE


def _in_halves(problem: Problem, places: Places, planner: Planner) -> Gemm:
    batch, m, n, _ = problem.sides
    axis, unit = (0, 1) if batch > 1 else (1 if m >= n or B not in places else 2, _SHORTEST_HALF)
    length = problem.c.shape[axis]
    return in_cuts(problem, axis, (0, length // (2 * unit) * unit, length), planner)


def in_pieces(places: Places, on_pieces: Callable[..., Gemm], as_given: Planner, problem: Problem) -> Gemm:
    """For a problem that `fits`. `on_pieces` also takes each operand's number of pieces, and their products' unit."""
    rooms = _rooms(problem, places)
    if sum(rooms) > MOST_WORKSPACE:
        return _in_halves(problem, places, partial(in_pieces, places, on_pieces, as_given))
    operands = [_lines(problem, place) for place in places]
    (firsts, counts), splitters = zip(*map(_pieces_of, operands), strict=True), [*map(_splitter, operands)]
    stand_ins = {place: each if place == A else transposed(each) for place, each in zip(places, firsts, strict=True)}
    fast, exact = on_pieces(problem.replacing(stand_ins), counts, float(RAISED) ** -len(places)), as_given(problem)

    def gemm(*words: int) -> None:
        pieces, flag = [*map(Allocation, rooms)], zeroed(_FLAG)
        for split, source, target in zip(splitters, words, pieces, strict=False):
            split(source, target.address, flag.address)
        fast(*(each.address for each in pieces), *words[len(pieces) : GUARD], flag.address)
        exact(*words[:GUARD], flag.address + 1)

    return gemm


def plan(problem: Problem, config: GemmConfig | None, gpu: Device) -> Gemm:
    return in_pieces((A, B), partial(dense.on_usable, config, gpu), partial(tiled.plan, gpu=gpu), problem)


def _splitter(lines: Layout) -> Launch:
    first, count = _pieces_of(lines)
    source, target = (transposed(lines), transposed(first)) if by_columns(lines) else (lines, first)
    (batch, rows, columns), runs = source.shape, -(-source.shape[2] // _RUN)
    total = (batch if source.strides[0] else 1) * rows * runs
    kernel = _kernel(source.dtype, count, in_packs(source, min(_RUN, PACK_BYTES // source.dtype.itemsize)))
    to = *target.strides[:2], _matrix_bytes(first)
    return kernel.configure(
        -(-total // _THREADS), _THREADS, source.strides, to, divisor(runs), divisor(rows), total, columns
    )


@cache
def _kernel(dtype: np.dtype, pieces: int, packed: bool) -> Kernel:
    count = min(_RUN, PACK_BYTES // dtype.itemsize)
    read, decode = strips(dtype, FLOAT32, count, packed)
    read_all = joined(read, tuple(range(0, _RUN, count)))
    write, raise_flag, number, in_pairs = store(4, _RUN // 2), store(4, 1, True), from_bits(FLOAT32), recut(2)
    all_small = folded(device(lambda so_far, x: so_far & (abs(x) < _TOO_LARGE)))
    rounded = repeat(pair_encoder(BFLOAT16))
    rest = repeat(device(lambda pair, bits: (pair[0] - number(bits << 16), pair[1] - number(bits & 0xFFFF0000))), 2)

    @cuda.jit
    def split_float32(words: Any, source: Any, target: Any, runs: Any, rows: Any, total: Any, columns: Any) -> None:
        index = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        if index >= total:
            return
        line, run = divide(index, runs)
        (batch, row), column = divide(line, rows), run * _RUN
        at = words[0] + batch * source[0] + row * source[1] + column * source[2]
        values = decode(read_all(at, source[2], i32(columns - column)))
        raise_flag(words[2], (1,), not all_small(index >= 0, values))
        pairs = in_pairs((times(values, RAISED),))
        for piece in range(pieces):
            bits = rounded(pairs)
            write(words[1] + batch * target[0] + row * target[1] + piece * target[2] + 2 * column, bits)
            pairs = rest(pairs, bits)

    return Kernel(split_float32, 3, (STRIDES, STRIDES, DIVISOR, DIVISOR, types.int64, types.int64), _THREADS)
