"""The shape in which each kernel should take the least time. Times are microseconds, fitted to an H100's."""

import math
from functools import cache

import numpy as np

from nbkern.dtypes import FLOAT32
from nbkern.linalg.epilogue import Epilogue
from nbkern.linalg.hopper import cost as dense
from nbkern.linalg.hopper.config import MOST_STAGES
from nbkern.linalg.hopper.exits import Exit
from nbkern.linalg.hopper.order import tile_counts
from nbkern.linalg.problem import Problem, transpose_of
from nbkern.linalg.ternary.feeds import Step
from nbkern.linalg.ternary.few_rows import Shape
from nbkern.linalg.ternary.many_rows import TernaryConfig
from nbkern.linalg.ternary.units import BLOCK, MOST_UNITS, units_down
from nbkern.runtime.devices import Device

# The time of a step, by the tile's rows of weights and of x.
_STEPS = {
    (64, 16): 0.21, (64, 32): 0.22, (64, 64): 0.31, (128, 16): 0.3, (128, 32): 0.34, (128, 64): 0.41, (128, 96): 0.52,
    (128, 128): 0.64, (192, 64): 0.59, (192, 96): 0.74, (256, 128): 1.2,
}  # fmt: skip
_FLOAT32_STEPS = {
    (64, 16): 0.33, (64, 32): 0.36, (128, 16): 0.51, (128, 32): 0.58, (128, 64): 0.91, (128, 96): 1.29, (128, 128): 1.7,
}  # fmt: skip
_SHORTEST_PART = 4
"""Steps."""

_RING_WEIGHTS, _HALF_SHARED, _OVER_A_THIRD = 64 << 10, 112 << 10, 80 << 10
_SHORTEST_WALK = 8
"""Steps of a warp."""


def is_few(problem: Problem) -> bool:
    return problem.sides[1] <= _most_rows(problem)


def _most_rows(problem: Problem) -> int:
    return 8 if problem.a.dtype == FLOAT32 else 16


def _stages(step: Step, warps: int) -> int:
    """Of a ring, which pays while most of it is weights."""
    if step.itemsize > 2 or step.rows > step.group or step.stage_bytes > 2 * step.span:
        return 0
    return min(round(_RING_WEIGHTS / (warps * step.span)), _HALF_SHARED // (warps * step.stage_bytes), MOST_STAGES)


def shape(problem: Problem, group: int, gpu: Device) -> tuple[Shape, int, int]:
    """And the tiles across, and the parts of K.

    If one wave will do, every multiprocessor gets a block, and has room for just one more. A kernel that starts early
    then puts one block on each too.
    """
    (batch, m, n, k), size, on_mma = problem.sides, problem.a.dtype.itemsize, group > 1
    rows = min(1 << (m - 1).bit_length(), _most_rows(problem) if on_mma else 4)
    bands, total, blocks, light = batch * -(-m // rows), units_down(n), k // BLOCK, rows <= group and size == 2
    most = (MOST_UNITS if light else MOST_UNITS - 1) if on_mma else 2
    across = min(max(gpu.multiprocessors // bands, 1), total)
    if one_wave := across * most >= total and bands <= gpu.multiprocessors:
        units = -(-total // across)
        warps = 16 if units <= 2 and on_mma and size == 2 and gpu.has_wgmma else 8
    else:
        across = -(-total // (min(most, 4) if light else most))
        units, warps = -(-total // across), 4 if light or not on_mma else 8
    warps = min(warps, 1 << (max(blocks, -(-units // 2)) - 1).bit_length())
    splits = max(min(gpu.multiprocessors // (bands * across), blocks // (_SHORTEST_WALK * warps)), 1)
    paired = one_wave and on_mma and gpu.has_wgmma
    stages = _stages(Step(units, rows, group, size), warps) if paired else 0
    return Shape(rows, units, warps, stages, one_wave and not stages, _OVER_A_THIRD * paired), across, splits


@cache
def candidates(dtype: np.dtype) -> dict[TernaryConfig, float]:
    """And the time of each one's step."""
    steps = _FLOAT32_STEPS if dtype == FLOAT32 else _STEPS
    return {
        TernaryConfig.with_most_stages(m, n, BLOCK, 12 if m == 192 else min(m // 16, 8), 1, False, dtype): step
        for (m, n), step in steps.items()
    }


def config(problem: Problem, given: TernaryConfig | None, processors: int) -> tuple[TernaryConfig, int]:
    """And the number of parts of K."""
    turned, options = transpose_of(problem), []
    (batch, n, m, k), epilogue = turned.sides, Epilogue.of(turned, 2)
    for each, step in ({given: 1.0} if given else candidates(problem.dtype)).items():
        tiles = batch * math.prod(tile_counts(each, n, m))
        for splits in sorted({1, max(min(processors // (tiles * each.cluster), k // (BLOCK * _SHORTEST_PART)), 1)}):
            finishing, hidden = dense.finishing(each, epilogue, Exit.of(each, turned.c), True, splits)
            waves, main = -(-tiles * splits // processors), -(-k // (BLOCK * splits)) * step
            time = waves * (main + finishing - hidden) + hidden + dense.merging(splits, batch * m * n)
            options.append((time, (each, splits)))
    return min(options, key=lambda option: option[0])[1]
