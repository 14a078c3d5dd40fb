"""The variant of the kernel, and its grid."""

from nbkern.dtypes import FLOAT32, HALVES
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import SIMULATED
from nbkern.intrinsics.division import divisor
from nbkern.intrinsics.mma import OLDEST_MMA
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.powers import power_covering
from nbkern.linalg.epilogue import Epilogue, frame_of
from nbkern.linalg.few_rows.kernel import MOST_WARPS, kernel
from nbkern.linalg.few_rows.share import Operand, Share, runs_along_k
from nbkern.linalg.problem import Gemm, Problem, in_packs, transposed, turned
from nbkern.linalg.split_k import in_parts
from nbkern.memory.layout import Layout
from nbkern.runtime.devices import Device

MOST_ROWS = 16
_FEWEST = 4
"""Rows of x that plain arithmetic multiplies by float32 weights as fast as they come."""

_PACKS = 8
"""Of weights, that a lane has in flight."""


def _share(weights: Layout, rows: int, processors: int) -> Share:
    (batch, n, k), count = weights.shape, PACK_BYTES // weights.dtype.itemsize
    if not runs_along_k(weights):
        return Share(False, 4, count, 1, _PACKS)
    if rows <= _FEWEST and k >= 2 * WARP * count:  # long runs suit the memory best, but x is read once for each warp
        run = count if in_packs(weights, count) else 1
        return Share(True, WARP, 2, _PACKS // 2 * count // run, run)
    lines = 2 if batch * n < 64 * processors and rows <= MOST_ROWS // 2 else 4
    return Share(True, 4, lines, _PACKS // lines, count)


def takes(problem: Problem) -> bool:
    known = all(each.dtype == FLOAT32 or each.dtype in HALVES for each in (problem.a, problem.b))
    return known and problem.summed == FLOAT32 and min(problem.sides[1:3]) <= MOST_ROWS


def weights_of(problem: Problem) -> Layout:
    """The operand with more lines, as (batch, lines, k)."""
    return max(transposed(problem.b), problem.a, key=lambda each: each.shape[1])


def plan(problem: Problem, gpu: Device) -> Gemm:
    batch, m, n, k = problem.sides
    if n < m:
        return turned(problem, lambda other: plan(other, gpu))
    x, weights = problem.a, weights_of(problem)
    on_mma = m > _FEWEST // (4 // weights.dtype.itemsize) and (SIMULATED or gpu.assumed >= OLDEST_MMA)
    rows = max(power_covering(m), 8 * on_mma)
    share = _share(weights, rows, gpu.multiprocessors)
    operands = (
        Operand(x.dtype, in_packs(x, min(share.run, PACK_BYTES // x.dtype.itemsize))),
        Operand(weights.dtype, in_packs(weights, share.run) if share.along_k else in_packs(problem.b, share.lines)),
    )
    across, steps = -(-n // share.width), -(-k // share.step)
    tiles = batch * across
    splits = max(1, min(gpu.multiprocessors // tiles, steps // (2 * MOST_WARPS)))

    def launch(part: Problem) -> Gemm:
        chosen = kernel(*operands, share, rows, on_mma, Epilogue.of(part))
        fixed = frame_of(part), x.strides, weights.strides, divisor(across), divisor(splits)
        # As many warps as let all blocks run at once, since a few left for later would take as long again.
        allowed = (min(each, steps) for each in (MOST_WARPS, 4, 3, 2, 1))
        fitting = (each for each in allowed if chosen.resident_blocks(each * WARP) >= tiles * splits)
        warps = next(fitting, 0) or min((4, 5, 3, 6, 2), key=lambda each: -steps % each)
        return chosen.configure(tiles * splits, warps * WARP, *fixed)

    return in_parts(problem, splits, launch)
