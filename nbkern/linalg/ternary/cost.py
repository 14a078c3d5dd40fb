"""The shape in which each kernel should take the least time. Times are microseconds, fitted to an H100's."""

import math
from functools import cache

import numpy as np

from nbkern.dtypes import FLOAT32
from nbkern.linalg.epilogue import Epilogue
from nbkern.linalg.hopper import cost as dense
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
    (64, 32): 0.21, (64, 64): 0.3, (128, 16): 0.3, (128, 32): 0.335, (128, 48): 0.41, (128, 64): 0.42,
    (128, 96): 0.52, (128, 128): 0.63, (192, 96): 0.72, (256, 128): 1.19,
}  # fmt: skip
_FLOAT32_STEPS = {(64, 32): 0.5, (128, 16): 0.6, (128, 32): 0.7, (128, 64): 1.0, (128, 96): 1.35}
_SHORTEST_PART = 4
"""Steps."""

_RING_BYTES = 112 << 10


def is_few(problem: Problem) -> bool:
    return problem.sides[1] <= (8 if problem.dtype == FLOAT32 else 16)


def shape(problem: Problem, group: int, gpu: Device) -> Shape:
    (batch, m, n, k), processors, size = problem.sides, gpu.multiprocessors, problem.a.dtype.itemsize
    rows = min(1 << (m - 1).bit_length(), 4 if group == 1 else 8 if size == 4 else 16)
    bands, blocks = batch * -(-m // rows), k // BLOCK

    def tiles(units: int) -> int:
        return bands * -(-units_down(n) // units)

    most = MOST_UNITS if group > 1 else 2
    units = min(range(1, most + 1), key=lambda each: -(-tiles(each) // processors) * (each + 1))
    warps = min(8, 1 << (max(blocks, -(-units // 2)) - 1).bit_length())
    splits = max(min(processors // tiles(units), blocks // (8 * warps)), 1)
    stage_bytes = warps * Step(units, rows, group, size).stage_bytes
    stages = max(min(_RING_BYTES // stage_bytes, 8), 2) if gpu.has_wgmma and group > 1 and size == 2 else 0
    return Shape(
        rows,
        units,
        warps,
        stages,
        1,
        splits,
        128 if size == 2 else None,
        pad=processors if stages else 1,
        least=80 if stages else 0,
    )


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
