"""Products on cuBLASLt.

cuBLAS is column-major, so it is asked for the transpose, `c.T = b.T @ a.T`: a row-major matrix is its own transpose
in column-major order.
"""

import ctypes
import math
import threading
from ctypes import c_int32, c_int64, c_uint32, c_uint64, c_void_p

from nbkern.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from nbkern.errors import OutOfMemoryError
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg import cublas_api as api
from nbkern.linalg.problem import Gemm, Problem
from nbkern.memory.array import Array
from nbkern.memory.device_pool import Allocation
from nbkern.memory.layout import Layout, dense_layout
from nbkern.memory.transfer import download
from nbkern.runtime.context import aside, local

_WORKSPACE_BYTES = 32 << 20

# From library_types.h, cublas_api.h and cublasLt.h.
_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_PLAIN, _RELU, _BIAS = 1, 2, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTIONS, _ALIGNMENT_OF_A = 1, 3, 5
_REDUCE_IN_COMPUTE_TYPE = 2


def leading_dimension(matrices: Layout, transposed: bool) -> int | None:
    """The elements between rows, if these are row-major matrices, or between columns if `transposed`."""
    step = -1 if transposed else 1
    (count, length), (between, along) = matrices.shape[1:][::step], matrices.strides[1:][::step]
    size = matrices.dtype.itemsize
    if matrices.strides[0] < 0 or (length > 1 and along != size) or (count > 1 and between < length * size):
        return None
    return between // size if count > 1 else length


def alignment(matrices: Layout) -> int:
    """The bytes that every row or column starts at a multiple of, up to 16."""
    steps = (s for n, s in zip(matrices.shape, matrices.strides, strict=True) if n > 1 and s != matrices.dtype.itemsize)
    return math.gcd(PACK_BYTES, matrices.phase, *steps)


def _describe(matrices: Layout) -> tuple[api.Descriptor, bool]:
    batch, rows, columns = matrices.shape
    transposed = leading_dimension(matrices, False) is None
    sides = (rows, columns) if transposed else (columns, rows)
    described = api.Descriptor(
        "MatrixLayout", _TYPES[matrices.dtype], *sides, leading_dimension(matrices, transposed) or 0
    )
    if batch > 1:
        described.set(_BATCH_COUNT, c_int32(batch))
        described.set(_BATCH_STRIDE, c_int64(matrices.strides[0] // matrices.dtype.itemsize))
    return described, transposed


def plan(problem: Problem) -> Gemm | None:
    """None if cuBLAS has no right kernel for it. `c` must be row-major; `a` and `b` may be transposed."""
    if max(*problem.c.shape, problem.a.shape[2]) >= 1 << 31:
        return None
    with aside():  # cuBLAS may allocate as it starts
        return _plan(problem)


def _plan(problem: Problem) -> Gemm | None:
    wide = problem.a.dtype == FLOAT64
    compute = _COMPUTE_64F if wide else _COMPUTE_TF32 if problem.tf32 else _COMPUTE_32F
    (first, first_turned), (second, second_turned), (result, _) = map(_describe, (problem.b, problem.a, problem.c))
    operation = api.Descriptor("MatmulDesc", compute, _TYPES[FLOAT64 if wide else FLOAT32])
    operation.set(_TRANSPOSE_A, c_int32(first_turned))
    operation.set(_TRANSPOSE_B, c_int32(second_turned))
    operation.set(_EPILOGUE, c_uint32(_RELU * problem.relu | _BIAS * problem.bias or _PLAIN))
    if problem.bias:
        operation.set(_BIAS_POINTER, c_void_p(PACK_BYTES))  # the heuristic looks only at its alignment

    preference = api.Descriptor("MatmulPreference")
    preference.set(_MAX_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
    # The other ways to split K round the partial sums to the result's type.
    preference.set(_REDUCTIONS, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
    for i, matrices in enumerate((problem.b, problem.a, problem.c, problem.c)):
        preference.set(_ALIGNMENT_OF_A + i, c_uint32(alignment(matrices)))

    handle, chosen, found = api.handle(local.state.device), api.Heuristic(), ctypes.c_int()
    described = operation, first, second, result, result, preference
    status = api.library().cublasLtMatmulAlgoGetHeuristic(handle, *described, 1, chosen, found)
    if status == api.NOT_SUPPORTED or not (status or found.value):
        return None
    api.check(status)

    matmul, workspace_bytes, in_use = api.library().cublasLtMatmul, chosen.workspace, threading.Lock()
    alpha_is, beta_is = ((ctypes.c_double if wide else ctypes.c_float)() for _ in range(2))
    a_at, b_at, c_at, workspace_at, stream = (c_void_p() for _ in range(5))
    arguments = (
        handle, operation, ctypes.byref(alpha_is), b_at, first, a_at, second,
        ctypes.byref(beta_is), c_at, result, c_at, result, chosen.algorithm, workspace_at,
        ctypes.c_size_t(workspace_bytes), stream,
    )  # fmt: skip

    def gemm(a: int, b: int, c: int, bias: int, alpha: float, beta: float) -> None:
        ours = local.state.stream
        workspace = Allocation(workspace_bytes, ours) if workspace_bytes else None
        with in_use:  # the arguments belong to the plan, which threads share
            a_at.value, b_at.value, c_at.value, alpha_is.value, beta_is.value = a, b, c, alpha, beta
            stream.value, workspace_at.value = ours.handle, workspace.address if workspace else 0
            if bias:
                operation.set(_BIAS_POINTER, c_void_p(bias))
            status = matmul(*arguments)
        if status:
            api.check(status)

    return None if problem.relu and not _keeps_nan(problem, gemm) else gemm


def _keeps_nan(problem: Problem, gemm: Gemm) -> bool:
    """The ReLU of some cuBLAS kernels turns NaN into 0, and nothing documents which. So the chosen one is tried."""
    result = dense_layout((), problem.c.dtype)
    try:
        operands = Allocation(max(problem.a.high, problem.b.high, problem.c.shape[2] * 8))
        c = Allocation(problem.c.high)
    except OutOfMemoryError:
        return False
    gemm(operands.address, operands.address, c.address, operands.address * problem.bias, math.nan, 0)
    first = download(Array(c.address, result, c))
    return bool(first != first)
