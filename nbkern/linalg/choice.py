"""Which kernel a problem gets."""

from nbkern.dtypes import FLOAT32, FLOAT64, HALVES
from nbkern.errors import CudaError
from nbkern.intrinsics.architecture import HOPPER
from nbkern.intrinsics.define import SIMULATED
from nbkern.linalg import few_rows, tiled
from nbkern.linalg.cublas import plan as cublas
from nbkern.linalg.hopper import dense, float32
from nbkern.linalg.hopper.config import LONGEST_SIDE, GemmConfig
from nbkern.linalg.problem import Gemm, Problem, transposed
from nbkern.runtime.devices import Device

BACKENDS = ("auto", "cublas", "nbkern", "tiled")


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
    """The pieces cost time in proportion to the operands' size, and a few launches."""
    batch, m, n, k = problem.sides
    return m * n >= 200 * (m + n) and batch * m * n * k >= 1 << 30


def _best(problem: Problem, gpu: Device) -> Gemm:
    if few_rows.takes(problem):
        return few_rows.plan(problem, gpu)
    if gpu.assumed == HOPPER and _fits_hopper(problem) and (problem.dtype != FLOAT32 or _splitting_pays(problem)):
        return _on_hopper(problem, None, gpu)
    return tiled.plan(problem, gpu)


def _beats_cublas(problem: Problem, gpu: Device) -> bool:
    if few_rows.takes(problem):
        return True
    if gpu.assumed != HOPPER or not _fits_hopper(problem):
        return False
    if problem.dtype == FLOAT32:
        return _splitting_pays(problem) and not problem.tf32
    aligned = all(dense.addressable(each) or dense.addressable(transposed(each)) for each in problem.arrays[:3])
    return not (cublas.has_epilogue(problem) and aligned) or (problem.dtype in HALVES and dense.drifts(problem))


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
