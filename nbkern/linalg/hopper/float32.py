"""float32 on the 16-bit tensor cores: each operand is exactly the sum of three bfloat16 pieces.

Of the nine products of pieces, the three smallest are below float32's rounding. The pieces are scaled up, which makes
them exact for subnormals too. A value too large for that, or not finite, raises a flag on the device, and then
another kernel computes the product from the operands as they were given.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, types

from nbkern.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from nbkern.intrinsics.bits import from_bits, i32, u32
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
_BUNDLE = 8
"""Of rows that neighbouring threads take, where those are neighbours in memory: a sector's worth."""

_FLAG = dense_layout((), INT32)
_SHORTEST_HALF = 512

Places = tuple[int, ...]
"""The operands that are split: `a`, or both."""


class Split(NamedTuple):
    """Of a batch of matrices, into pieces that are stored by rows."""

    source: Layout
    first: Layout
    """The first piece of each. It may have more columns, which become zeros."""
    apart: int
    """The bytes from a piece to the next."""

    @property
    def pieces(self) -> int:
        return _FEWER_PIECES.get(self.source.dtype, PIECES)

    @property
    def room(self) -> int:
        return (self.pieces - 1) * self.apart + self.first.high + -self.first.high % PACK_BYTES

    def launch(self) -> Launch:
        """It takes the source, the room and the flag."""
        source, (batch, rows, columns) = self.source, self.source.shape
        lines, runs = (batch if self.first.strides[0] else 1) * rows, -(-self.first.shape[2] // _RUN)
        packed = in_packs(source, min(_RUN, PACK_BYTES // source.dtype.itemsize))
        bundle = _BUNDLE if by_columns(source) else 1
        to, blocks = (*self.first.strides[:2], self.apart), -(-(lines + bundle - 1) * runs // _THREADS)
        return _kernel(source.dtype, self.pieces, packed, bundle).configure(
            blocks, _THREADS, source.strides, to, divisor(runs), divisor(rows), lines, columns
        )


def _split_of(lines: Layout) -> Split:
    """The pieces lie as the matrices do, and those of a matrix follow each other."""
    source = transposed(lines) if by_columns(lines) else lines
    one = stand_in(source, BFLOAT16, aligned=True)
    split = Split(source, one, one.shape[1] * one.strides[1])
    return split._replace(first=layout(one.shape, (split.pieces * one.strides[0], *one.strides[1:]), BFLOAT16, 0))


def _lines(problem: Problem, place: int) -> Layout:
    return problem.a if place == A else transposed(problem.b)


def _rooms(problem: Problem, places: Places) -> list[int]:
    return [_split_of(_lines(problem, place)).room for place in places]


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
    if sum(_rooms(problem, places)) > MOST_WORKSPACE:
        return _in_halves(problem, places, partial(in_pieces, places, on_pieces, as_given))
    splits = [_split_of(_lines(problem, place)) for place in places]
    stand_ins = {
        place: transposed(split.first) if by_columns(_lines(problem, place)) != (place == B) else split.first
        for place, split in zip(places, splits, strict=True)
    }
    return after_splitting(splits, partial(on_pieces, problem.replacing(stand_ins)), as_given(problem))


def after_splitting(splits: Sequence[Split], on_pieces: Callable[[tuple[int, ...], float], Gemm], exact: Gemm) -> Gemm:
    """Of the first operands. `exact` gets them as they are, and a guard."""
    rooms, splitters = [each.room for each in splits], [each.launch() for each in splits]
    fast = on_pieces(tuple(each.pieces for each in splits), float(RAISED) ** -len(splits))

    def gemm(*words: int) -> None:
        pieces, flag = [*map(Allocation, rooms)], zeroed(_FLAG)
        for split, source, target in zip(splitters, words, pieces, strict=False):
            split(source, target.address, flag.address)
        fast(*(each.address for each in pieces), *words[len(pieces) : GUARD], flag.address)
        exact(*words[:GUARD], flag.address + 1)

    return gemm


def plan(problem: Problem, config: GemmConfig | None, gpu: Device) -> Gemm:
    return in_pieces((A, B), partial(dense.on_usable, config, gpu), partial(tiled.plan, gpu=gpu), problem)


@cache
def _kernel(dtype: np.dtype, pieces: int, packed: bool, bundle: int) -> Kernel:
    count = min(_RUN, PACK_BYTES // dtype.itemsize)
    read, decode = strips(dtype, FLOAT32, count, packed)
    read_all = joined(read, tuple(range(0, _RUN, count)))
    write, raise_flag, number, in_pairs = store(4, _RUN // 2), store(4, 1, True), from_bits(FLOAT32), recut(2)
    all_small = folded(device(lambda so_far, x: so_far & (abs(x) < _TOO_LARGE)))
    rounded = repeat(pair_encoder(BFLOAT16))
    rest = repeat(device(lambda pair, bits: (pair[0] - number(bits << 16), pair[1] - number(bits & 0xFFFF0000))), 2)

    @cuda.jit
    def split_float32(words: Any, source: Any, target: Any, runs: Any, rows: Any, lines: Any, columns: Any) -> None:
        index = u32(cuda.blockIdx.x * _THREADS + cuda.threadIdx.x)
        first, run = divide(index // u32(bundle), runs)
        line = first * bundle + index % u32(bundle)
        if line >= lines:
            return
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
