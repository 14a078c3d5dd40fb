"""Fits a problem to cuBLAS: copies of the arrays that it cannot use, and a second pass for what it cannot do."""

from nbkern.dispatch.scalars import float_word
from nbkern.dtypes import BFLOAT16, FLOAT32, FLOAT64, FP8, HALVES, promote
from nbkern.elementwise.activations import RELU
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.cublas import call
from nbkern.linalg.problem import (
    BIAS,
    OLD,
    SCALE,
    A,
    B,
    C,
    Gemm,
    Planner,
    Problem,
    addressable,
    by_columns,
    pitch,
    transposed,
    turned,
)
from nbkern.linalg.second_pass import then_map
from nbkern.linalg.stand_ins import stand_in, through
from nbkern.memory.array import allocate
from nbkern.memory.layout import Layout, dense_layout, layout
from nbkern.memory.walk.copy import copy_bits

_SHORTEST_PADDED_SIDE, _LEAST_PADDED_WORK = 512, 1 << 31
"""From here up, copying into aligned matrices costs less than cuBLAS's tensor-core kernels for unaligned ones do."""
_LONG_K, _LEAST_WIDE_WORK = 512, 1 << 26
"""From here up, a second pass costs less than cuBLAS's float64 kernels with an epilogue do."""


def _adds_residual(problem: Problem) -> bool:
    """cuBLAS has one place for a matrix to add: `old`'s, with a beta of 1."""
    residual = problem.residual
    return bool(
        residual and not problem.old and residual.dtype == problem.c.dtype and pitch(residual) and pitch(problem.c)
    )


def has_epilogue(problem: Problem) -> bool:
    """Whether cuBLAS can do all of it in the product's kernel, and should."""
    bias, result, fp8 = problem.bias, problem.c.dtype, problem.dtype in FP8
    _, m, n, k = problem.sides
    if problem.dtype == FLOAT64 and (bias or problem.activation) and k >= _LONG_K and m * n * k >= _LEAST_WIDE_WORK:
        return False
    return (
        problem.activation in (None, "relu")
        and (not problem.residual or _adds_residual(problem))
        and (fp8 or (not problem.scaled and result in (problem.dtype, problem.summed)))
        and not (
            bias and (any(bias.strides[:2]) or promote((bias.dtype, result)) != result or (fp8 and result == FLOAT32))
        )
    )


def _wants_alignment(problem: Problem) -> bool:
    _, m, n, k = problem.sides
    large = min(m, n, k) >= _SHORTEST_PADDED_SIDE and m * n * k >= _LEAST_PADDED_WORK
    return problem.dtype in FP8 or (large and (problem.dtype in HALVES or problem.tf32))


def _is_usable(rows: Layout, align: bool) -> bool:
    """Rows that are too far apart are not, unless a copy's would be too."""
    between, length = pitch(rows), rows.shape[2] * rows.dtype.itemsize
    return between is not None and (between < call.LIMIT or length >= call.LIMIT) and (not align or addressable(rows))


def _stand_ins(problem: Problem) -> dict[int, Layout]:
    (_, m, n, k), fp8, align = problem.sides, problem.dtype in FP8, _wants_alignment(problem)
    a_turned, b_turned = (False, True) if fp8 else (by_columns(problem.a), by_columns(problem.b))
    if align:  # each side that runs along memory in some operand becomes whole packs
        step = PACK_BYTES // problem.dtype.itemsize
        m, n, k = m + -m % step * a_turned, n + -n % step, k + -k % step * (not a_turned or b_turned)
    stand_ins = {}
    for place, sides, turn in (A, (m, k), a_turned), (B, (k, n), b_turned), (C, (m, n), False), (OLD, (m, n), False):
        if each := problem.arrays[place]:
            dtype = problem.dtype if place < C and not fp8 else each.dtype
            views = (each, transposed(each)) if place < C and not align else (transposed(each) if turn else each,)
            usable = any(_is_usable(view, align) for view in views)
            if not (usable and each.dtype == dtype and each.shape[1:] == sides):
                stand_ins[place] = stand_in(each, dtype, turn, sides)
    bias = layout((problem.c.shape[0], m, n), (0, 0, problem.c.dtype.itemsize), problem.c.dtype, 0)
    if problem.bias and problem.bias is not bias:
        stand_ins[BIAS] = bias
    return stand_ins


def plan(problem: Problem, otherwise: Planner) -> Gemm:
    """`otherwise` gets what cuBLAS has no kernel for."""

    def again(other: Problem) -> Gemm:
        return plan(other, otherwise)

    def fitted(usable: Problem) -> Gemm:
        if gemm := call.plan(usable):
            return _with_aligned_scale(gemm) if usable.scaled else gemm
        if usable.activation:
            return _then_relu(again(usable._replace(activation=None)), usable.c)
        return again(usable._replace(dtype=BFLOAT16)) if usable.dtype in FP8 else otherwise(usable)

    if by_columns(problem.c) and not problem.bias:
        return turned(problem, again)
    if not has_epilogue(problem):
        return then_map(problem, again)
    if problem.residual:
        gemm, one = again(problem._replace(old=problem.residual, residual=None)), float_word(problem.summed)(1)
        return lambda a, b, c, old, bias, residual, alpha, scale, beta, guard: gemm(
            a, b, c, residual, bias, 0, alpha, scale, one, guard
        )
    return through(problem, _stand_ins(problem), fitted)


def _with_aligned_scale(multiply: Gemm) -> Gemm:
    scalar = dense_layout((), FLOAT32)
    copy = copy_bits(layout((), (), FLOAT32, FLOAT32.itemsize), scalar)

    def gemm(*words: int) -> None:
        if words[SCALE] % PACK_BYTES:
            aligned = allocate(scalar)
            copy(words[SCALE], aligned.address)
            words = (*words[:SCALE], aligned.address, *words[SCALE + 1 :])
        multiply(*words)

    return gemm


def _then_relu(multiply: Gemm, c: Layout) -> Gemm:
    relu = RELU.launcher([c], c)

    def gemm(*words: int) -> None:
        multiply(*words)
        relu(words[C], words[C])

    return gemm
