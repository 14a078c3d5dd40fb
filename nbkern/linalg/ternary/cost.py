"""The shape in which each kernel should take the least time. Times are microseconds, fitted to an H100's."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.powers import power_covering
from nbkern.linalg.epilogue import Epilogue
from nbkern.linalg.hopper import cost as dense
from nbkern.linalg.hopper.config import MOST_STAGES
from nbkern.linalg.hopper.exits import Exit
from nbkern.linalg.hopper.order import tile_counts
from nbkern.linalg.problem import Problem, transpose_of
from nbkern.linalg.ternary.feeds import Step
from nbkern.linalg.ternary.few_rows import Shape
from nbkern.linalg.ternary.many_rows import TernaryConfig
from nbkern.linalg.ternary.methods import Method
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


class _Tile(NamedTuple):
    most_units: int
    """That fit in registers. The other two are for many waves."""
    units: int
    warps: int


_TILES = _Tile(2, 2, 4), _Tile(MOST_UNITS, 4, 4), _Tile(7, 7, 8), _Tile(7, 6, 8)
"""By the number of `mma` products that a unit takes."""

_RING_WEIGHTS, _HALF_SHARED, _OVER_A_THIRD = 52 << 10, 112 << 10, 80 << 10
_SHORTEST_WALK = 8
"""Steps of a warp."""


def is_few(problem: Problem) -> bool:
    return problem.sides[1] <= _most_rows(problem)


def _most_rows(problem: Problem) -> int:
    return 8 if problem.a.dtype == FLOAT32 else 16


def _stages(step: Step, warps: int) -> int:
    """Of a ring, which pays while nearly all its bytes, and a good share of its copies, are weights."""
    stages = min(max(round(_RING_WEIGHTS / (warps * step.span)), 2), MOST_STAGES)
    pays = step.rows <= 2 and step.stage_bytes <= 1.4 * step.span
    return stages if pays and stages * warps * step.stage_bytes <= _HALF_SHARED else 0


def shape(problem: Problem, method: Method, gpu: Device) -> tuple[Shape, int, int]:
    """And the tiles across, and the parts of K.

    If one wave will do, every multiprocessor gets a block, and on Hopper has room for one more at most. A kernel that
    starts early then puts one block on each too.
    """
    (batch, m, n, k), processors = problem.sides, gpu.multiprocessors
    rows = min(power_covering(m), _most_rows(problem) if method.products else 4)
    bands, total, blocks = batch * -(-m // rows), units_down(n), k // BLOCK
    products = method.products * -(-rows // method.group)
    (widest, width, warps), across = _TILES[products], min(processors // bands, total)
    if one_wave := across * widest >= total:
        units = -(-total // across)
        narrow = units <= (3 if rows > 2 and blocks >= 8 * _SHORTEST_WALK else 2)
        warps = 16 if gpu.has_wgmma and narrow and products in (1, 2) else 8
    else:
        waves = -(-bands * -(-total // width) // processors)
        units = -(-total // (waves * processors // bands))  # as narrow as these waves allow
        across = -(-total // units)
    warps = min(warps, power_covering(max(blocks, -(-units // 2))))
    paired, step = one_wave and gpu.has_wgmma, Step(units, rows, method.group, problem.a.dtype.itemsize)
    stages = _stages(step, warps) if paired and products == 1 else 0
    splits = max(min(processors // (bands * across), blocks // (_SHORTEST_WALK * warps)), 1)
    chosen = Shape(rows, units, warps, stages, looks_ahead=one_wave and not stages, least_shared=_OVER_A_THIRD * paired)
    return chosen, across, splits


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
