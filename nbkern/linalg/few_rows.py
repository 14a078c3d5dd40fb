"""Products in which `a` has few rows, so that the time goes to reading `b`, the weights, once.

The warps of a block share some columns and take steps along K in turn. Weights go from memory straight into
registers: with g and t as `divmod(lane, 4)`, a lane gets the g-th eighth of the columns and a quarter of the step.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import FLOAT32, HALVES
from nbkern.intrinsics.bits import from_bits, i32, to_bits, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import SIMULATED, Function, device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.mma import KEPT_BITS, OLDEST_MMA, mma
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.shuffle import nested, shuffle_xor
from nbkern.intrinsics.unroll import flatten, folded, recut, regroup, repeat
from nbkern.linalg.epilogue import FRAME, SIDES, STRIDES, Epilogue, alpha_reader, finisher, frame_of
from nbkern.linalg.problem import WORDS, A, B, Gemm, Problem, in_packs, transposed, turned
from nbkern.linalg.split_k import in_parts
from nbkern.linalg.strips import strip_decoder, strip_reader
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Kernel

MOST_ROWS = 16
_MOST_WARPS = 8
_WARPS_PER_PROCESSOR = 16
_MOST_ROWS_WITHOUT_MMA = 2
_PACKS = 8
"""Of weights, that a lane has in flight."""

_ZERO, _RAISED, _LOWERED, _LARGEST = np.array([0, 2**10, 2**-10, np.finfo(FLOAT32).max], FLOAT32)
_bits, _number = to_bits(FLOAT32), from_bits(FLOAT32)


class _Operand(NamedTuple):
    dtype: np.dtype
    packed: bool


class _Share(NamedTuple):
    """A lane's weights in one step: for each of `lines` columns, `runs` of `run` neighbours along K."""

    along_k: bool
    lines: int
    runs: int
    run: int

    @classmethod
    def of(cls, weights: np.dtype, along_k: bool) -> "_Share":
        count = PACK_BYTES // weights.itemsize
        return cls(True, _PACKS // 2, 2, count) if along_k else cls(False, count, 1, _PACKS)

    @property
    def depth(self) -> int:
        return self.runs * self.run

    def starts(self, count: int) -> tuple[int, ...]:
        """Of its strips of this length along K, from its first element."""
        return tuple(4 * self.run * run + i for run in range(self.runs) for i in range(0, self.run, count))


def takes(problem: Problem) -> bool:
    known = all(each.dtype == FLOAT32 or each.dtype in HALVES for each in (problem.a, problem.b))
    return known and problem.summed == FLOAT32 and min(problem.sides[1:3]) <= MOST_ROWS


def plan(problem: Problem, gpu: Device) -> Gemm:
    batch, m, n, k = problem.sides
    if n < m:
        return turned(problem, lambda other: plan(other, gpu))
    x, weights = problem.a, transposed(problem.b)
    share = _Share.of(weights.dtype, n == 1 or abs(weights.strides[2]) <= abs(weights.strides[1]))
    operands = (
        _Operand(x.dtype, in_packs(x, min(share.run, PACK_BYTES // x.dtype.itemsize))),
        _Operand(weights.dtype, in_packs(weights, share.run) if share.along_k else in_packs(problem.b, share.lines)),
    )
    on_mma = weights.dtype in HALVES and m > _MOST_ROWS_WITHOUT_MMA and (SIMULATED or gpu.assumed >= OLDEST_MMA)
    rows = max(1 << (m - 1).bit_length(), 8 * on_mma)
    across, steps = -(-n // (8 * share.lines)), -(-k // (4 * share.depth))
    wanted = max(1, _WARPS_PER_PROCESSOR * gpu.multiprocessors // (batch * across))
    warps = min(wanted, steps, _MOST_WARPS)
    splits = max(1, min(wanted // warps, steps // (2 * warps))) if 4 * batch * across < 3 * gpu.multiprocessors else 1

    def launch(part: Problem) -> Gemm:
        kernel = _kernel(*operands, share, rows, on_mma, Epilogue.of(part))
        fixed = frame_of(part), x.strides, weights.strides, divisor(across), divisor(splits)
        return kernel.configure(batch * splits * across, warps * WARP, *fixed)

    return in_parts(problem, splits, launch)


def _line_reader(operand: _Operand, share: _Share, last: bool) -> Function:
    """`f(line, address, strides, lines_left, depth_left)` gives the bits of the lane's part of one line."""
    size, packed = operand.dtype.itemsize, operand.packed
    count = min(share.run, PACK_BYTES // size)
    read, starts = strip_reader(size, count, packed, last), share.starts(count)
    strips = repeat(device(lambda start, at, stride, left: read(at + start * stride, stride, left - start)))

    @device
    def read_line(line: Any, at: Any, strides: Any, lines_left: Any, depth_left: Any) -> Any:
        left = i32(depth_left if line < lines_left else 0)
        return flatten(strips(starts, at + line * strides[1], size if packed else strides[2], left))

    return read_line


def _weight_reader(weights: _Operand, share: _Share) -> Function:
    """Like `_line_reader`'s, for all the lane's lines."""
    if share.along_k:
        each, lines = repeat(_line_reader(weights, share, weights.packed)), tuple(range(share.lines))
        return device(lambda at, strides, lines_left, depth_left: each(lines, at, strides, lines_left, depth_left))
    read, depths = strip_reader(weights.dtype.itemsize, share.lines, weights.packed, weights.packed), share.starts(1)
    strips = repeat(
        device(lambda k, at, strides, lines, left: read(at + k * strides[2], strides[1], lines * (k < left)))
    )
    return device(
        lambda at, strides, lines_left, depth_left: regroup(strips(depths, at, strides, lines_left, depth_left))
    )


class _Method(NamedTuple):
    """How a warp multiplies. A lane has a tuple of sums for each of the `rows` of x that it reads."""

    rows: tuple[int, ...]
    add: Function
    """(sums, row of x, lines of weights) to new sums."""
    gather: Function
    """Makes all the sums the warp's own."""
    cells: tuple[tuple[int, int], ...]
    """The row and line of each of a tuple of sums. The row is counted from that of x, and under `mma` from 2t."""


def _by_arithmetic(share: _Share, rows: int) -> _Method:
    dot = folded(device(lambda total, pair: total + pair[0] * pair[1]))
    add = repeat(device(lambda total, weights, x: total + dot(_ZERO, regroup((weights, x)))), 2)
    plus = repeat(device(lambda own, other: own + other), 2)
    swap = nested(shuffle_xor, 1)

    @device
    def gather(sums: Any) -> Any:
        sums = plus(sums, swap(sums, 1))
        return plus(sums, swap(sums, 2))

    cells = tuple((0, line) for line in range(share.lines))
    return _Method(tuple(range(rows)), device(lambda sums, x, weights: add(sums, weights, x)), gather, cells)


def _by_mma(share: _Share, rows: int, x_type: np.dtype) -> _Method:
    """A step's sums start from zero, because the tensor cores truncate as they add."""
    zeros, pairs, fours, wide = (_ZERO,) * 4, recut(2), recut(4), x_type == FLOAT32
    chain = folded(device(lambda sums, both: mma(sums, both[0], both[1])))
    product = device(lambda two_lines, x: chain(zeros, regroup((fours(regroup(two_lines)), pairs((x,))))))
    plus = repeat(device(lambda total, part: total + part), 2)
    # float32 takes three pieces. The later ones are scaled up, so that they are exact for subnormals too.
    quieted = repeat(device(lambda x: x + _ZERO))
    rest = repeat(device(lambda x: (x - _number(_bits(x) & KEPT_BITS)) * _RAISED))
    joined = repeat(
        device(
            lambda high, low, lowest: high + (low + lowest * _LOWERED) * _LOWERED if abs(high) <= _LARGEST else high
        ),
        3,
    )

    @device
    def add_lines(sums: Any, two_lines: Any, x: Any) -> Any:
        if wide:
            low = rest(x)
            return plus(
                sums, joined(product(two_lines, quieted(x)), product(two_lines, low), product(two_lines, rest(low)))
            )
        return plus(sums, product(two_lines, x))

    each = repeat(add_lines, 2)
    add = device(lambda sums, x, weights: flatten(each(fours((sums,)), pairs((weights,)), x)))
    cells = tuple((row, line) for line in range(share.lines) for row in range(2))
    return _Method(tuple(range(0, rows, 8)), add, device(lambda sums: sums), cells)


@lru_cache(maxsize=256)
def _kernel(x: _Operand, weights: _Operand, share: _Share, rows: int, on_mma: bool, epilogue: Epilogue) -> Kernel:
    x_rows, add, gather, cells = _by_mma(share, rows, x.dtype) if on_mma else _by_arithmetic(share, rows)
    lines, run, step, width = share.lines, share.run, 4 * share.depth, 8 * share.lines
    read_weights, read_x = _weight_reader(weights, share), _line_reader(x, share, False)
    decode_weights, decode_x = repeat(strip_decoder(weights.dtype, FLOAT32)), strip_decoder(x.dtype, FLOAT32)
    zeros, warp_bytes = ((_ZERO,) * len(cells),) * len(x_rows), 4 * rows * width
    read, write = shared_load(FLOAT32, 1), shared_store(FLOAT32, 1)
    read_alpha, finish = alpha_reader(FLOAT32), finisher(epilogue)

    @device
    def add_row(row: Any, sums: Any, held: Any, at: Any, strides: Any, rows_left: Any, depth_left: Any) -> Any:
        return add(sums, decode_x(read_x(row, at, strides, rows_left, depth_left)), held)

    add_rows, gather_all = repeat(add_row, 2), repeat(gather)
    put = repeat(device(lambda cell, value, at: write(at + 4 * (cell[0] * width + cell[1]), (value,))), 2)
    put_all = repeat(device(lambda row, sums, at: put(cells, sums, at + 4 * row * width)), 2)

    @cuda.jit
    def few_rows(words: Any, frame: Any, a: Any, b: Any, across: Any, splits: Any) -> None:
        (m, n, k), (outer, tile) = frame[SIDES], divide(cuda.blockIdx.x, across)
        batch, split = divide(outer, splits)
        thread, warps = i32(cuda.threadIdx.x), i32(cuda.blockDim.x >> 5)
        warp, g, t = thread >> 5, thread >> 2 & 7, thread & 3
        column, row, start = tile * width + g * lines, g if on_mma else 0, (split * warps + warp) * step
        x_at, weights_at = words[A] + batch * a[0] + row * a[1], words[B] + batch * b[0] + column * b[1]
        columns_left, sums = i32(min(n - column, lines)), zeros
        while start < k:
            first, left = start + t * run, i32(min(k - start, step) - t * run)
            held = decode_weights(read_weights(weights_at + first * b[2], b, columns_left, left))
            sums = add_rows(x_rows, sums, held, x_at + first * a[2], a, i32(m - row), left)
            start += splits[0] * warps * step
        sums = gather_all(sums)
        if on_mma or t == 0:
            put_all(x_rows, sums, shared_start() + warp * warp_bytes + 4 * (2 * t * width + g * lines))
        cuda.syncthreads()  # every warp's sums are there
        alpha, cell = read_alpha(words), thread
        while cell < m * width:
            total = _ZERO
            for other in range(warps):
                total += read(shared_start() + other * warp_bytes + 4 * cell)[0]
            finish(total, alpha, words, frame, outer, i32(u32(cell) // u32(width)), tile * width + (cell & width - 1))
            cell = i32(cell + cuda.blockDim.x)

    fixed = FRAME, STRIDES, STRIDES, DIVISOR, DIVISOR
    return Kernel(few_rows, WORDS, fixed, _MOST_WARPS * WARP, shared=_MOST_WARPS * warp_bytes)
