"""Fits NumPy's stacks of matrices to a backend: which operands are used in place, and which are repacked."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nbkern.dtypes import HALVES
from nbkern.errors import CudaError
from nbkern.intrinsics.define import SIMULATED
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg import cublas, tiled
from nbkern.linalg.problem import Gemm, Problem
from nbkern.memory.layout import Layout, Shape, broadcast_strides, dense_layout, layout
from nbkern.memory.views import reshaped_strides
from nbkern.runtime.devices import Device

_SHORTEST_PADDED_SIDE, _LEAST_PADDED_WORK = 512, 1 << 31
"""From here up, copying into aligned matrices costs less than cuBLAS's tensor-core kernels for unaligned ones do."""


class Plan(NamedTuple):
    """Each layout is None if that array is used as it is, and otherwise that of its stand-in.

    The matrices of a stand-in may be larger. The rest of them is to be zero.
    """

    a: Layout | None
    b: Layout | None
    c: Layout | None
    gemm: Gemm
    relu_left: bool = False
    """Whether the ReLU is still to be applied."""


def _as_batch(stack: Layout, batch: Shape) -> Layout | None:
    """`stack` broadcast to `batch` and seen with one batch axis, if its strides allow."""
    shape, single = (*batch, *stack.shape[-2:]), (math.prod(batch), *stack.shape[-2:])
    strides = broadcast_strides(stack, shape)
    between = reshaped_strides(layout(batch, strides[:-2], stack.dtype, 0), single[:1])
    if between is None:
        return None
    return layout(single, (between[0] if single[0] > 1 else 0, *strides[-2:]), stack.dtype, stack.phase)


def _as_rows(matrices: Layout) -> Layout | None:
    """A batch as one tall matrix, if its strides allow."""
    batch, rows, columns = matrices.shape
    between = reshaped_strides(layout((batch, rows), matrices.strides[:2], matrices.dtype, 0), (batch * rows,))
    if between is None:
        return None
    return layout((1, batch * rows, columns), (0, between[0], matrices.strides[2]), matrices.dtype, matrices.phase)


def _by_columns(stack: Layout) -> bool:
    return stack.order[-1] == len(stack.shape) - 2


def _padded_sides(a: Layout, b: Layout, dtype: np.dtype) -> Shape:
    """m, n and k, with each that runs along memory in some operand rounded up to whole packs."""
    along_memory = _by_columns(a), True, not _by_columns(a) or _by_columns(b)
    sides, step = (a.shape[-2], b.shape[-1], a.shape[-1]), PACK_BYTES // dtype.itemsize
    return tuple(side + -side % step * along for side, along in zip(sides, along_memory, strict=True))


def _transposed(stack: Layout) -> Layout:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (stack.shape, stack.strides))
    return layout(shape, strides, stack.dtype, stack.phase)


def _fit(
    stack: Layout, batch: Shape, sides: Shape, dtype: np.dtype, suits: Callable[[Layout], bool], by_columns: bool
) -> tuple[Layout | None, Layout]:
    """The stand-in for `stack`, if it needs one, and whichever is used as a batch of matrices."""
    matrices = _as_batch(stack, batch)
    if matrices and stack.dtype == dtype and stack.shape[-2:] == sides and suits(matrices):
        return None, matrices
    outer = batch if math.prod(stack.shape[:-2]) > 1 else stack.shape[:-2]
    order = (*range(len(outer)), len(outer) + by_columns, len(outer) + 1 - by_columns)
    stand_in = dense_layout((*outer, *sides), dtype, order)
    matrices = _as_batch(stand_in, batch)
    assert matrices
    return stand_in, matrices


@lru_cache(maxsize=1024)
def plan(
    a: Layout, b: Layout, c: Layout, dtype: np.dtype, bias: bool, relu: bool, tf32: bool, backend: str, device: Device
) -> Plan:
    """For non-empty stacks with at least two axes each, multiplied as `dtype` on `device`, the current GPU."""
    if not bias and min(c.shape[-2:]) > 1 and abs(c.strides[-2]) < abs(c.strides[-1]):
        turned = plan(_transposed(b), _transposed(a), _transposed(c), dtype, bias, relu, tf32, backend, device)
        for_b, for_a, for_c = (each and _transposed(each) for each in turned[:3])
        return Plan(for_a, for_b, for_c, lambda a, b, *rest: turned.gemm(b, a, *rest), turned.relu_left)

    on_cublas = backend in ("auto", "cublas") and not SIMULATED
    rows, k, n = a.size // a.shape[-1], *b.shape[-2:]
    large = min(rows, n, k) >= _SHORTEST_PADDED_SIDE and rows * n * k >= _LEAST_PADDED_WORK
    align = on_cublas and large and (dtype in HALVES or tf32)
    m, n, k = _padded_sides(a, b, dtype) if align else (a.shape[-2], n, k)

    def suits(*transposes: bool) -> Callable[[Layout], bool]:
        return lambda matrices: (
            not on_cublas
            or (
                any(cublas.leading_dimension(matrices, each) for each in transposes)
                and (not align or cublas.alignment(matrices) == PACK_BYTES)
            )
        )

    batch = c.shape[:-2]
    for_a, left = _fit(a, batch, (m, k), dtype, suits(False, True), _by_columns(a))
    for_b, right = _fit(b, batch, (k, n), dtype, suits(False, True), _by_columns(b))
    for_c, result = _fit(c, batch, (m, n), c.dtype, suits(False), False)
    tall_left, tall_result = _as_rows(left), _as_rows(result)
    if (
        right.strides[0] == 0
        and tall_left
        and tall_result
        and suits(False, True)(tall_left)
        and suits(False)(tall_result)
    ):
        left, right, result = tall_left, layout((1, *right.shape[1:]), right.strides, dtype, right.phase), tall_result
    problem = Problem(left, right, result, bias, relu, tf32)
    gemm = cublas.plan(problem) if on_cublas else None
    if gemm is None and on_cublas and relu:
        return plan(a, b, c, dtype, bias, False, tf32, backend, device)._replace(relu_left=True)
    if gemm is None and on_cublas and backend == "cublas":
        raise CudaError(f"cuBLAS has no kernel for {dtype} {a.shape} @ {b.shape} on this GPU; backend='auto' has")
    return Plan(for_a, for_b, for_c, gemm or tiled.plan(problem))
