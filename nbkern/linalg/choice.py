"""Which kernel a problem gets."""

import math

from nbkern.dtypes import FLOAT32, FLOAT64, FP8
from nbkern.errors import CudaError
from nbkern.intrinsics.architecture import HOPPER
from nbkern.intrinsics.define import SIMULATED
from nbkern.linalg import few_rows, tiled
from nbkern.linalg.cublas import plan as cublas
from nbkern.linalg.hopper import dense, float32
from nbkern.linalg.hopper.config import LONGEST_SIDE, GemmConfig
from nbkern.linalg.problem import Gemm, Problem, addressable, transposed
from nbkern.runtime.devices import Device

BACKENDS = ("auto", "cublas", "nbkern", "tiled")
_LARGE = 1 << 30
"""Multiplications, beside which a few more launches are nothing."""

_SHORTEST_STREAM = 256


def _fits_hopper(problem: Problem) -> bool:
    in_reach = problem.dtype != FLOAT64 and max(problem.sides) < LONGEST_SIDE
    return in_reach and (problem.dtype != FLOAT32 or float32.fits(problem))


def _on_hopper(problem: Problem, config: GemmConfig | None, gpu: Device) -> Gemm:
    if not _fits_hopper(problem):
        raise ValueError(
            f"config: the warp-specialized kernel cannot take {problem.dtype} sides of {problem.sides[1:]}"
        )
    return (float32 if problem.dtype == FLOAT32 else dense).plan(problem, config, gpu)


def _splitting_pays(problem: Problem) -> bool:
    """The pieces cost time in proportion to the operands' size. So does cuBLAS's copy of a 16-bit operand."""
    (_, m, n, k), mixed = problem.sides, problem.a.dtype != problem.b.dtype
    return math.prod(problem.sides) >= _LARGE and k >= 64 and (mixed or m * n >= 200 * (m + n))


def _best(problem: Problem, gpu: Device) -> Gemm:
    if few_rows.takes(problem):
        return few_rows.plan(problem, gpu)
    if gpu.assumed == HOPPER and _fits_hopper(problem) and (problem.dtype != FLOAT32 or _splitting_pays(problem)):
        return _on_hopper(problem, None, gpu)
    return tiled.plan(problem, gpu)


def _beats_cublas(problem: Problem, gpu: Device) -> bool:
    few, (_, m, n, k) = few_rows.takes(problem), problem.sides
    if few and problem.a.dtype != problem.b.dtype:
        return True
    if gpu.assumed != HOPPER or not _fits_hopper(problem):
        return False
    if few:
        suited = problem.dtype == FLOAT32 or few_rows.runs_along_k(transposed(problem.b) if m <= n else problem.a)
        return (suited and k >= _SHORTEST_STREAM) or not cublas.has_epilogue(problem)
    if problem.dtype == FLOAT32:
        return _splitting_pays(problem) and not problem.tf32
    aligned = all(addressable(each) or addressable(transposed(each)) for each in (problem.a, problem.b, problem.c))
    slow = not aligned and math.prod(problem.sides) >= _LARGE // 2
    return slow or problem.dtype in FP8 or not cublas.has_epilogue(problem) or dense.drifts(problem)


def choose(problem: Problem, backend: str, config: GemmConfig | None, gpu: Device) -> Gemm:
    def without_cublas(other: Problem) -> Gemm:
        if backend == "cublas":
            raise CudaError(f"cuBLAS has no kernel for {other.dtype} sides of {other.sides[1:]}; backend='auto' has")
        return tiled.plan(other, gpu)

    if config:
        return _on_hopper(problem, config, gpu)
    if backend == "tiled" or (SIMULATED and backend != "nbkern"):
        return tiled.plan(problem, gpu)
    if backend == "nbkern" or (backend == "auto" and _beats_cublas(problem, gpu)):
        return _best(problem, gpu)
    return cublas.plan(problem, without_cublas)
