"""For too few tiles to fill the GPU: blocks sum parts of K, and a second kernel adds the parts in order."""

from functools import lru_cache
from typing import Any

from numba import cuda, types

from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.numbers import total
from nbkern.linalg.epilogue import FRAME, Epilogue, alpha_reader, called_off, finisher, frame_of
from nbkern.linalg.problem import WORDS, A, B, Gemm, Planner, Problem
from nbkern.linalg.stand_ins import into_workspace
from nbkern.linalg.strips import strips
from nbkern.memory.layout import dense_layout, layout
from nbkern.runtime.kernel import Kernel

_THREADS = 256
_AT_ONCE = 8


def in_parts(problem: Problem, splits: int, planner: Planner) -> Gemm:
    """`planner`'s kernel puts part `split` of matrix `batch` in matrix `batch * splits + split` of its `c`."""
    if splits == 1:
        return planner(problem)
    batch, m, n, _ = problem.sides
    room = dense_layout((batch * splits, m, n + -n % 4), problem.summed)
    parts = layout((batch * splits, m, n), room.strides, room.dtype, 0)
    multiply, size = into_workspace(problem, parts, planner), batch * m * n
    merge = _kernel(Epilogue.of(problem)).configure(
        -(-size // _THREADS), _THREADS, frame_of(problem), parts.strides[:2], divisor(n), divisor(m), size, splits
    )

    def gemm(*words: int) -> None:
        workspace = multiply(words)
        merge(workspace.address, *words[B:])

    return gemm


@lru_cache(maxsize=256)
def _kernel(epilogue: Epilogue) -> Kernel:
    summed, size = epilogue.summed, epilogue.summed.itemsize
    read, decode = strips(summed, summed, _AT_ONCE, False)
    read_alpha, finish, zero = alpha_reader(summed), finisher(epilogue), summed.type(0)

    @cuda.jit
    def merge_parts(words: Any, frame: Any, parts: Any, columns: Any, rows: Any, count: Any, splits: Any) -> None:
        index = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        if index >= count or called_off(words):
            return
        rest, column = divide(index, columns)
        batch, row = divide(rest, rows)
        at, left, whole = words[A] + batch * splits * parts[0] + row * parts[1] + column * size, splits, zero
        while left > 0:
            whole += total(decode(read(at, parts[0], left)))
            at, left = at + _AT_ONCE * parts[0], left - _AT_ONCE
        finish(whole, read_alpha(words), words, frame, batch, row, column)

    fixed = FRAME, types.UniTuple(types.int64, 2), DIVISOR, DIVISOR, types.int64, types.int64
    return Kernel(merge_parts, WORDS, fixed, _THREADS)
