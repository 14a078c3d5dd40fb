"""Which kernel a problem gets."""

import math

from nbkern.dtypes import FLOAT32, FLOAT64, FP8
from nbkern.errors import CudaError
from nbkern.intrinsics.define import SIMULATED
from nbkern.linalg import tiled
from nbkern.linalg.cublas import call as cublas_call
from nbkern.linalg.cublas import plan as cublas
from nbkern.linalg.few_rows import plan as few_rows
from nbkern.linalg.few_rows.share import runs_along_k
from nbkern.linalg.hopper import dense, float32
from nbkern.linalg.hopper.config import LONGEST_SIDE, GemmConfig
from nbkern.linalg.problem import A, B, Gemm, Problem, addressable, transposed
from nbkern.runtime.devices import Device

BACKENDS = ("auto", "cublas", "nbkern", "tiled")
_LARGE = 1 << 30
"""Multiplications, beside which a few more launches are nothing."""

_SHORTEST_STREAM = 256


def obstacle(problem: Problem, split: float32.Places = (A, B)) -> str:
    """Why the warp-specialized kernel cannot take it, if so. For float32 it would `split` these operands."""
    if max(problem.sides) >= LONGEST_SIDE:
        return f"it takes sides below {LONGEST_SIDE:,}"
    if problem.dtype == FLOAT32 and not float32.fits(problem, split):
        return f"K is too long for the pieces to fit in {float32.MOST_WORKSPACE >> 20:,} MiB"
    return ""


def _suits_hopper(problem: Problem, gpu: Device) -> bool:
    return gpu.has_wgmma and problem.dtype != FLOAT64 and not obstacle(problem)


def _on_hopper(problem: Problem, config: GemmConfig | None, gpu: Device) -> Gemm:
    return (float32 if problem.dtype == FLOAT32 else dense).plan(problem, config, gpu)


def _splitting_pays(problem: Problem) -> bool:
    """The pieces cost time in proportion to the operands' size. So does cuBLAS's copy of a 16-bit operand."""
    (_, m, n, k), mixed = problem.sides, problem.a.dtype != problem.b.dtype
    return math.prod(problem.sides) >= _LARGE and k >= 64 and (mixed or m * n >= 200 * (m + n))


def _best(problem: Problem, gpu: Device) -> Gemm:
    if few_rows.takes(problem):
        return few_rows.plan(problem, gpu)
    if _suits_hopper(problem, gpu) and (problem.dtype != FLOAT32 or _splitting_pays(problem)):
        return _on_hopper(problem, None, gpu)
    return tiled.plan(problem, gpu)


def _beats_cublas(problem: Problem, gpu: Device) -> bool:
    few, narrow = few_rows.takes(problem), problem.dtype.itemsize < 4
    if few and problem.a.dtype != problem.b.dtype:
        return True
    if not (gpu.has_wgmma if few else _suits_hopper(problem, gpu)):
        return False
    if (few or narrow) and (not cublas.has_epilogue(problem) or (narrow and dense.drifts(problem))):
        return True
    if few:
        weights = few_rows.weights_of(problem)
        streams = runs_along_k(weights) or (not narrow and addressable(transposed(weights)))
        return streams and problem.sides[3] >= _SHORTEST_STREAM
    if not narrow:
        return _splitting_pays(problem) and not problem.tf32
    aligned = all(addressable(each) or addressable(transposed(each)) for each in (problem.a, problem.b, problem.c))
    return problem.dtype in FP8 or (not aligned and math.prod(problem.sides) >= _LARGE // 2)


def choose(operation: str, backend: str, config: GemmConfig | None, gpu: Device, problem: Problem) -> Gemm:
    def described(other: Problem) -> str:
        return f"{other.dtype} {' x '.join(map(str, other.sides[1:]))}"

    def without_cublas(other: Problem) -> Gemm:
        if backend != "cublas":
            return (_best if other.sides[3] >= _SHORTEST_STREAM else tiled.plan)(other, gpu)
        if gemm := cublas_call.plan(other, whole_k=True):
            return gemm
        raise CudaError(f"{operation}: cuBLAS has no kernel for {described(other)}; backend='auto' has")

    if config:
        if reason := obstacle(problem):
            raise ValueError(f"{operation}: config's kernel cannot run {described(problem)}: {reason}")
        return _on_hopper(problem, config, gpu)
    if backend == "tiled" or (SIMULATED and backend != "nbkern"):
        return tiled.plan(problem, gpu)
    if backend == "nbkern" or (backend == "auto" and _beats_cublas(problem, gpu)):
        return _best(problem, gpu)
    return cublas.plan(problem, without_cublas)
