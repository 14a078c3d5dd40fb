"""One call of cublasLtMatmul, on arrays that it can use.

cuBLAS is column-major, so it is asked for the transpose, `c.T = b.T @ a.T`: a row-major matrix is its own transpose
in column-major order.
"""

import ctypes
import math
import threading
from ctypes import c_int32, c_int64, c_uint32, c_uint64, c_void_p

from nbkern.dispatch.scalars import float_word
from nbkern.dtypes import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64
from nbkern.errors import OutOfMemoryError
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.cublas import api
from nbkern.linalg.problem import Gemm, Problem, alignment, pitch, transposed
from nbkern.memory.array import Array
from nbkern.memory.device_pool import Allocation
from nbkern.memory.layout import Layout, dense_layout
from nbkern.memory.transfer import download
from nbkern.runtime.context import aside, local
from nbkern.runtime.streams import beside_captures

_WORKSPACE_BYTES = 32 << 20

LIMIT = 1 << 31
"""cuBLAS's sides and leading dimensions are below it. Some of its kernels also need that of the bytes between rows."""

# From library_types.h, cublas_api.h and cublasLt.h.
_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14, E4M3: 28, E5M2: 29}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER, _SCALE_POINTER = 3, 4, 7, 8, 17
_PLAIN, _RELU, _BIAS = 1, 2, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTIONS, _ALIGNMENT_OF_A = 1, 3, 5
_REDUCE_IN_COMPUTE_TYPE = 2
_ALGORITHM_ID, _PARTS_OF_K = 0, 2

_FAULTY_FAMILY = 66
"""The tensor-core kernels from compute capability 9.0 on."""
_STEP_OF_K = 16
"""Each of that family's steps is a multiple of it."""
_ALTERNATIVES = 16


def _rows(matrices: Layout) -> tuple[Layout, bool]:
    """As row-major ones, and whether that is their transpose."""
    return (matrices, False) if pitch(matrices) else (transposed(matrices), True)


def _leading(matrices: Layout) -> int:
    return (pitch(matrices) or 0) // matrices.dtype.itemsize


def _describe(matrices: Layout) -> api.Descriptor:
    (batch, rows, columns), size = matrices.shape, matrices.dtype.itemsize
    described = api.Descriptor("MatrixLayout", _TYPES[matrices.dtype], columns, rows, _leading(matrices))
    if batch > 1:
        described.set(_BATCH_COUNT, c_int32(batch))
        described.set(_BATCH_STRIDE, c_int64(matrices.strides[0] // size))
    return described


def _is_faulty(chosen: api.Heuristic, k: int, widest_pitch: int) -> bool:
    """Whether some releases of cuBLAS 12 and 13 would give a wrong result, and report nothing.

    One family of kernels overflows on long rows, and drops the remainder of K when the quotient is whole steps.
    """
    if api.setting(chosen, _ALGORITHM_ID) != _FAULTY_FAMILY:
        return False
    part, remainder = divmod(k, max(api.setting(chosen, _PARTS_OF_K), 1))
    return widest_pitch >= LIMIT or (remainder > 0 and part % _STEP_OF_K == 0)


def _choose(handle: c_void_p, described: tuple[api.Descriptor, ...], k: int, widest_pitch: int) -> api.Heuristic | None:
    for count in 1, _ALTERNATIVES:  # a longer list takes longer to make
        offered, found = (api.Heuristic * count)(), ctypes.c_int()
        status = api.library().cublasLtMatmulAlgoGetHeuristic(handle, *described, count, offered, found)
        if status == api.NOT_SUPPORTED or not (status or found.value):
            break
        api.check(status)
        for each in offered[: found.value]:
            if not each.state and not _is_faulty(each, k, widest_pitch):
                return each
    return None


def plan(problem: Problem, whole_k: bool = False) -> Gemm | None:
    """None if cuBLAS has no right kernel for it. `c` must be row-major; `a` and `b` may be transposed.

    With `whole_k`, K is not split, which may be slow.
    """
    matrices = filter(None, (problem.a, problem.b, problem.c, problem.old))
    if max(*problem.sides, *(_leading(_rows(each)[0]) for each in matrices)) >= LIMIT:
        return None
    with aside():  # cuBLAS may allocate as it starts
        return _plan(problem, whole_k)


def _plan(problem: Problem, whole_k: bool) -> Gemm | None:
    wide = problem.a.dtype == FLOAT64
    compute = _COMPUTE_64F if wide else _COMPUTE_TF32 if problem.tf32 else _COMPUTE_32F
    (b, first_turned), (a, second_turned), relu = _rows(problem.b), _rows(problem.a), problem.activation == "relu"
    arrays = b, a, problem.old or problem.c, problem.c
    first, second, added, result = map(_describe, arrays)
    added = result if arrays[2] is problem.c else added  # one address may serve both only with one descriptor
    operation = api.Descriptor("MatmulDesc", compute, _TYPES[FLOAT64 if wide else FLOAT32])
    operation.set(_TRANSPOSE_A, c_int32(first_turned))
    operation.set(_TRANSPOSE_B, c_int32(second_turned))
    operation.set(_EPILOGUE, c_uint32(_RELU * relu | _BIAS * bool(problem.bias) or _PLAIN))
    for attribute in [_BIAS_POINTER] * bool(problem.bias) + [_SCALE_POINTER] * problem.scaled:
        operation.set(attribute, c_void_p(PACK_BYTES))  # the heuristic looks only at its alignment

    preference = api.Descriptor("MatmulPreference")
    preference.set(_MAX_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
    # The other ways to split K round the partial sums to the result's type.
    preference.set(_REDUCTIONS, c_uint32(0 if whole_k else _REDUCE_IN_COMPUTE_TYPE))
    for i, matrices in enumerate(arrays):
        preference.set(_ALIGNMENT_OF_A + i, c_uint32(alignment(matrices)))

    handle, described = api.handle(local.state.device), (operation, first, second, added, result, preference)
    chosen = _choose(handle, described, problem.sides[3], max(pitch(each) or 0 for each in arrays))
    if chosen is None:
        return None

    matmul, workspace_bytes, in_use = api.library().cublasLtMatmul, chosen.workspace, threading.Lock()
    alpha_is, beta_is = c_int64(), c_int64()
    a_at, b_at, c_at, old_at, workspace_at, stream = (c_void_p() for _ in range(6))
    arguments = (
        handle, operation, ctypes.byref(alpha_is), b_at, first, a_at, second,
        ctypes.byref(beta_is), old_at, added, c_at, result, chosen.algorithm, workspace_at,
        ctypes.c_size_t(workspace_bytes), stream,
    )  # fmt: skip

    def gemm(
        a: int, b: int, c: int, old: int, bias: int, residual: int, alpha: int, scale: int, beta: int, guard: int
    ) -> None:
        ours = local.state.stream
        workspace = Allocation(workspace_bytes, ours) if workspace_bytes else None
        with in_use:  # the arguments belong to the plan, which threads share
            a_at.value, b_at.value, c_at.value, old_at.value = a, b, c, old or c
            alpha_is.value, beta_is.value = alpha, beta
            stream.value, workspace_at.value = ours.handle, workspace.address if workspace else 0
            if bias:
                operation.set(_BIAS_POINTER, c_void_p(bias))
            if scale:
                operation.set(_SCALE_POINTER, c_void_p(scale))
            if ours.recording:
                with beside_captures():  # cuBLAS may load or allocate at a kernel's first use
                    status = matmul(*arguments)
            else:
                status = matmul(*arguments)
        if status:
            api.check(status)

    return None if relu and not _keeps_nan(problem, gemm) else gemm


def _keeps_nan(problem: Problem, gemm: Gemm) -> bool:
    """The ReLU of some cuBLAS kernels turns NaN into 0, and nothing documents which. So the chosen one is tried."""
    result, old = dense_layout((), problem.c.dtype), problem.old
    try:
        operands = Allocation(max(problem.a.high, problem.b.high, problem.c.shape[2] * 8, old.high if old else 0))
        c = Allocation(problem.c.high)
    except OutOfMemoryError:
        return False
    anything, nan = operands.address, float_word(problem.summed)(math.nan)
    old_at, bias, scale = (anything * bool(each) for each in (old, problem.bias, problem.scaled))
    gemm(anything, anything, c.address, old_at, bias, 0, nan, scale, 0, 0)
    first = download(Array(c.address, result, c))
    return bool(first != first)
