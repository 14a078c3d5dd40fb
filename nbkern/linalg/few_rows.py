"""Products in which `a` has few rows, so that the time goes to reading `b`, the weights, once.

The warps of a block share some columns and take steps along K in turn. Weights go from memory straight into
registers: with g and t as `divmod(lane, 4)`, a lane gets the g-th eighth of the columns and a quarter of the step.
"""

import itertools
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
from nbkern.intrinsics.numbers import added
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.shuffle import nested, shuffle_xor
from nbkern.intrinsics.unroll import flatten, folded, recut, regroup, repeat
from nbkern.linalg.epilogue import FRAME, SIDES, STRIDES, Epilogue, alpha_reader, finisher, frame_of
from nbkern.linalg.problem import WORDS, A, B, Gemm, Problem, in_packs, transposed, turned
from nbkern.linalg.split_k import in_parts
from nbkern.linalg.strips import Strips, strips
from nbkern.memory.layout import Layout
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Kernel

MOST_ROWS = 16
_FEWEST = 4
"""Rows of x that plain arithmetic multiplies by float32 weights as fast as they come."""

LINES = 0
_MOST_WARPS = 8
_PACKS = 8
"""Of weights, that a lane has in flight."""

_ZERO, _RAISED, _LOWERED, _LARGEST = np.array([0, 2**10, 2**-10, np.finfo(FLOAT32).max], FLOAT32)
_bits, _number = to_bits(FLOAT32), from_bits(FLOAT32)


class _Operand(NamedTuple):
    dtype: np.dtype
    packed: bool


class _Share(NamedTuple):
    """A lane's weights in one step: for each of `lines` columns, `runs` of `run` neighbours along K.

    So many neighbouring `lanes` have the same columns.
    """

    along_k: bool
    lanes: int
    lines: int
    runs: int
    run: int

    @property
    def step(self) -> int:
        return self.lanes * self.runs * self.run

    @property
    def width(self) -> int:
        return WARP // self.lanes * self.lines

    def starts(self, count: int) -> tuple[int, ...]:
        """Of its strips of this length along K, from its first element."""
        return tuple(self.lanes * self.run * run + i for run in range(self.runs) for i in range(0, self.run, count))


def runs_along_k(weights: Layout) -> bool:
    """For (batch, n, k)."""
    return weights.shape[1] == 1 or abs(weights.strides[2]) <= abs(weights.strides[1])


def _share(weights: Layout, rows: int, processors: int) -> _Share:
    (batch, n, k), count = weights.shape, PACK_BYTES // weights.dtype.itemsize
    if not runs_along_k(weights):
        return _Share(False, 4, count, 1, _PACKS)
    if rows <= _FEWEST and k >= 2 * WARP * count:  # long runs suit the memory best, but x is read once for each warp
        run = count if in_packs(weights, count) else 1
        return _Share(True, WARP, 2, _PACKS // 2 * count // run, run)
    lines = LINES or (2 if batch * n < 64 * processors and rows <= MOST_ROWS // 2 else 4)
    return _Share(True, 4, lines, _PACKS // lines, count)


def takes(problem: Problem) -> bool:
    known = all(each.dtype == FLOAT32 or each.dtype in HALVES for each in (problem.a, problem.b))
    return known and problem.summed == FLOAT32 and min(problem.sides[1:3]) <= MOST_ROWS


def plan(problem: Problem, gpu: Device) -> Gemm:
    batch, m, n, k = problem.sides
    if n < m:
        return turned(problem, lambda other: plan(other, gpu))
    x, weights = problem.a, transposed(problem.b)
    on_mma = m > _FEWEST // (4 // weights.dtype.itemsize) and (SIMULATED or gpu.assumed >= OLDEST_MMA)
    rows = max(1 << (m - 1).bit_length(), 8 * on_mma)
    share = _share(weights, rows, gpu.multiprocessors)
    operands = (
        _Operand(x.dtype, in_packs(x, min(share.run, PACK_BYTES // x.dtype.itemsize))),
        _Operand(weights.dtype, in_packs(weights, share.run) if share.along_k else in_packs(problem.b, share.lines)),
    )
    across, steps = -(-n // share.width), -(-k // share.step)
    tiles = batch * across
    splits = max(1, min(gpu.multiprocessors // tiles, steps // (2 * _MOST_WARPS)))

    def launch(part: Problem) -> Gemm:
        kernel = _kernel(*operands, share, rows, on_mma, Epilogue.of(part))
        fixed = frame_of(part), x.strides, weights.strides, divisor(across), divisor(splits)
        # As many warps as let all blocks run at once, since a few left for later would take as long again.
        allowed = (min(each, steps) for each in (_MOST_WARPS, 4, 3, 2, 1))
        fitting = (each for each in allowed if kernel.resident_blocks(each * WARP) >= tiles * splits)
        warps = next(fitting, 0) or min((4, 5, 3, 6, 2), key=lambda each: -steps % each)
        return kernel.configure(tiles * splits, warps * WARP, *fixed)

    return in_parts(problem, splits, launch)


def _reader(operand: _Operand, share: _Share, lines: tuple[int, ...], streamed: bool) -> Strips:
    """`read(address, strides, lines_left, depth_left)` gets a lane's part of these lines, and `decode` their values."""
    size, packed = operand.dtype.itemsize, operand.packed
    if streamed and not share.along_k:
        (read, decode), depths = strips(operand.dtype, FLOAT32, len(lines), packed, True), share.starts(1)
        across = repeat(
            device(lambda k, at, strides, lines, left: read(at + k * strides[2], strides[1], lines * (k < left)))
        )
        decode_all = repeat(decode)
        return Strips(
            device(lambda at, strides, lines_left, depth_left: across(depths, at, strides, lines_left, depth_left)),
            device(lambda bits: regroup(decode_all(bits))),
        )
    count = min(share.run, PACK_BYTES // size)
    (read, decode), starts = strips(operand.dtype, FLOAT32, count, packed, streamed), share.starts(count)
    along = repeat(device(lambda start, at, stride, left: read(at + start * stride, stride, left - start)))

    @device
    def read_line(line: Any, at: Any, strides: Any, lines_left: Any, depth_left: Any) -> Any:
        left = i32(depth_left if line < lines_left else 0)
        return flatten(along(starts, at + line * strides[1], size if packed else strides[2], left))

    each = repeat(read_line)
    return Strips(
        device(lambda at, strides, lines_left, depth_left: each(lines, at, strides, lines_left, depth_left)),
        repeat(decode),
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
    swap, distances = nested(shuffle_xor, 1), tuple(1 << i for i in range(share.lanes.bit_length() - 1))
    merge = folded(device(lambda sums, distance: added(sums, swap(sums, distance))))
    gather = device(lambda sums: merge(sums, distances))

    cells = tuple((0, line) for line in range(share.lines))
    return _Method(tuple(range(rows)), device(lambda sums, x, weights: add(sums, weights, x)), gather, cells)


_quieted = repeat(device(lambda x: x + _ZERO))  # a NaN's payload may be all in the bits that are dropped
_rest = repeat(device(lambda x: (x - _number(_bits(x) & KEPT_BITS)) * _RAISED))


def _pieces(dtype: np.dtype) -> Function:
    """float32 is three operands of `mma`. The later ones are scaled up, so that they are exact for subnormals too."""
    if dtype != FLOAT32:
        return device(lambda values: (values,))
    return device(lambda values: (_quieted(values), _rest(values), _rest(_rest(values))))


@device
def _joined(high: Any, low: Any, lowest: Any) -> Any:
    """Beside infinity the lower products are NaN."""
    return high + (low + lowest * _LOWERED) * _LOWERED if abs(high) <= _LARGEST else high


def _by_mma(share: _Share, rows: int, x_type: np.dtype, weight_type: np.dtype) -> _Method:
    """A step's sums start from zero, because the tensor cores truncate as they add."""
    zeros, pairs, fours, split_x, split_weights = (
        (_ZERO,) * 4,
        recut(2),
        recut(4),
        _pieces(x_type),
        _pieces(weight_type),
    )
    counts = (range(3 if each == FLOAT32 else 1) for each in (weight_type, x_type))
    terms = list(itertools.product(*counts))
    levels = tuple(level for total in range(3) if (level := tuple(each for each in terms if sum(each) == total)))
    chain = folded(device(lambda sums, both: mma(sums, both[0], both[1])))
    add_term = folded(
        device(lambda sums, term, a, b: chain(sums, regroup((fours((a[term[0]],)), pairs((b[term[1]],))))))
    )
    by_level = repeat(device(lambda level, a, b: add_term(zeros, level, a, b)))
    join = repeat(
        device((lambda parts: _joined(parts[0], parts[1], parts[2])) if len(levels) > 1 else lambda parts: parts[0])
    )

    @device
    def add_lines(sums: Any, two_lines: Any, x: Any) -> Any:
        return added(sums, join(regroup(by_level(levels, split_weights(flatten(regroup(two_lines))), x))))

    each = repeat(add_lines, 2)
    add = device(lambda sums, x, weights: flatten(each(fours((sums,)), pairs((weights,)), split_x(x))))
    cells = tuple((row, line) for line in range(share.lines) for row in range(2))
    return _Method(tuple(range(0, rows, 8)), add, device(lambda sums: sums), cells)


@lru_cache(maxsize=256)
def _kernel(x: _Operand, weights: _Operand, share: _Share, rows: int, on_mma: bool, epilogue: Epilogue) -> Kernel:
    x_rows, add, gather, cells = _by_mma(share, rows, x.dtype, weights.dtype) if on_mma else _by_arithmetic(share, rows)
    lanes, lines, run, step, width = share.lanes, share.lines, share.run, share.step, share.width
    read_weights, decode_weights = _reader(weights, share, tuple(range(lines)), True)
    read_x, decode_x = _reader(x, share, x_rows, False)
    zeros, warp_bytes = ((_ZERO,) * len(cells),) * len(x_rows), 4 * rows * width
    read, write = shared_load(FLOAT32, 1), shared_store(FLOAT32, 1)
    read_alpha, finish = alpha_reader(FLOAT32), finisher(epilogue)

    add_rows, gather_all = repeat(add, 2), repeat(gather)

    put = repeat(device(lambda cell, value, at: write(at, 4 * (cell[0] * width + cell[1]), (value,))), 2)
    put_all = repeat(device(lambda row, sums, at: put(cells, sums, at + 4 * row * width)), 2)

    @cuda.jit
    def few_rows(words: Any, frame: Any, a: Any, b: Any, across: Any, splits: Any) -> None:
        (m, n, k), (outer, tile) = frame[SIDES], divide(cuda.blockIdx.x, across)
        batch, split = divide(outer, splits)
        thread, warps = i32(cuda.threadIdx.x), i32(cuda.blockDim.x >> 5)
        warp, g, t = thread >> 5, i32(u32(thread & 31) // u32(lanes)), thread & lanes - 1
        column, row, start = tile * width + g * lines, g if on_mma else 0, (split * warps + warp) * step
        x_at, weights_at = words[A] + batch * a[0] + row * a[1], words[B] + batch * b[0] + column * b[1]
        columns_left, sums = i32(min(n - column, lines)), zeros
        while start < k:
            first, left = start + t * run, i32(min(k - start, step) - t * run)
            fetched = read_weights(weights_at + first * b[2], b, columns_left, left)
            xs = decode_x(read_x(x_at + first * a[2], a, i32(m - row), left))
            sums = add_rows(sums, xs, decode_weights(fetched))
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
