"""The config, and the number of parts of K, with which a product should take the least time.

Times are microseconds. The constants are a least-squares fit to an H100's times for every candidate on some 60 shapes.
"""

import contextlib
from functools import cache

import numpy as np

from nbkern.dtypes import FLOAT32, FP8
from nbkern.intrinsics.tensor_copy import WIDEST_BOX
from nbkern.linalg.epilogue import Epilogue
from nbkern.linalg.hopper.config import MOST_STAGES, GemmConfig
from nbkern.linalg.hopper.exits import Exit
from nbkern.linalg.hopper.order import tile_counts
from nbkern.linalg.hopper.results import holds_results
from nbkern.linalg.problem import Problem, addressable, by_columns, transpose_of, transposed
from nbkern.memory.layout import dense_layout

# tile_m, tile_n, consumer warps, cluster, ping-pong
_SMALL = (64, 64, 4, 1, False), (128, 64, 8, 1, False), (128, 128, 8, 1, False)
_LARGE = (64, 128, 4, 1, False), (128, 192, 8, 2, False), (128, 256, 8, 1, False), (128, 256, 8, 2, False)
_UNPROMOTED = (128, 160, 8, 1, False), (128, 192, 8, 1, False), (128, 224, 8, 1, False), (192, 192, 12, 2, False)
_PING_PONG = (64, 128, 8, 1, True), (128, 128, 8, 1, True), (128, 128, 8, 2, True), (128, 192, 8, 1, True)

# For each byte of K: of a cell of the tile, and of a row that is loaded. The last is for a GPU that is all busy.
_MULTIPLY, _LOAD, _LOAD_ACROSS_SECTORS, _CONTENTION = 1.17e-7, 9.2e-6, 19.9e-6, 3.9e-6
_SHORTEST_STEP, _TILE, _CLUSTER = 0.17, 0.03, 0.03
# For a cell of the tile.
_STORE_BYTE, _ACTIVATION, _TERM, _BY_HAND = 1.7e-5, 4.7e-5, 5.9e-5, 9.8e-5
_NARROW = 0.3
_HELD_SHARE, _ALONE = 0.38, 2.25
"""How much of the stores holding hides, and how much slower a warpgroup finishes beside another's products."""

_MERGE, _MERGE_RATE, _MEMORY_RATE = 2.7, 1.5e6, 3e6
_SECTOR_BYTES = 32


@cache
def candidates(dtype: np.dtype, promoted: bool) -> list[GemmConfig]:
    """Each has as many stages as fit."""
    found, tile_k = [], WIDEST_BOX // (1 if dtype in FP8 else 2)
    for m, n, warps, *rest in _SMALL + _LARGE * (dtype != FLOAT32) + (_UNPROMOTED + _PING_PONG) * (not promoted):
        for stages in range(MOST_STAGES, 0, -1):
            with contextlib.suppress(ValueError):
                found.append(
                    GemmConfig(m, n, tile_k, stages, 4 if warps > 4 else 1, warps, rest[0], bool(rest[1]), dtype)
                )
                break
    return found


def _step(problem: Problem, config: GemmConfig, busy: float) -> float:
    pieces, products = config.pieces, config.pieces * (config.pieces + 1) // 2
    depth, pitches = config.tile_k * config.itemsize, (max(each.strides[1:]) for each in (problem.a, problem.b))
    rows, shared = pieces * (config.tile_m + config.tile_n), pieces * config.tile_n * (1 - 1 / config.cluster)
    multiplying = config.tile_m * config.tile_n * products * _MULTIPLY + rows * busy * _CONTENTION
    loading = (rows - shared) * (_LOAD_ACROSS_SECTORS if any(each % _SECTOR_BYTES for each in pitches) else _LOAD)
    return max(depth * multiplying, depth * loading, _SHORTEST_STEP)


def _finishing(config: GemmConfig, epilogue: Epilogue, way: Exit) -> tuple[float, float]:
    """A tile's time for storing, and for the rest of the epilogue."""
    cells, heavy = config.tile_m * config.tile_n, epilogue.activation not in (None, "relu")
    storing = cells * way.itemsize * _STORE_BYTE * (1 + _NARROW * (WIDEST_BOX / way.box[0] - 1))
    return storing, cells * (_ACTIVATION * heavy + _TERM * (epilogue.term_bytes > 1) + _BY_HAND * (not way.by_engine))


def _time(problem: Problem, config: GemmConfig, splits: int, promoted: bool, processors: int) -> float:
    batch, m, n, k = problem.sides
    problem = problem.bare(dense_layout((batch * splits, m, n + -n % 4), FLOAT32)) if splits > 1 else problem
    epilogue, way = Epilogue.of(problem, 2), Exit.of(config, problem.c)
    down, across = tile_counts(config, m, n)
    tiles = batch * splits * down * config.cluster * across
    waves, steps = -(-tiles // processors), -(-k // (config.tile_k * splits))
    main = steps * _step(problem, config, tiles / waves / processors) + _TILE + _CLUSTER * (config.cluster > 1)
    storing, rest = _finishing(config, epilogue, way)
    if config.ping_pong:
        finishing = (storing + rest) * _ALONE
        each = max(main, (main + finishing) / 2)
    else:
        finishing = storing + rest
        each = main + finishing - _HELD_SHARE * storing * holds_results(config, epilogue, promoted, way)
    moving = (batch * (m + n) * k * config.itemsize + problem.c.nbytes) / _MEMORY_RATE
    overlapped = (((waves - 1) * each + main + finishing) ** 6 + moving**6) ** (1 / 6)  # nearly the greater
    return overlapped + (_MERGE + problem.c.nbytes / _MERGE_RATE) * (splits > 1)


def _suits(problem: Problem, config: GemmConfig, promoted: bool) -> bool:
    """Not if it would spill registers, or load `b` in narrow boxes."""
    epilogue = Epilogue.of(problem, 2)
    needed = 16 * (epilogue.term_bytes + (epilogue.activation is not None)) - 8
    wide = config.tile_n % 64 == 0 or addressable(transposed(problem.b))
    return config.tile_m == config.tile_n == 64 or (wide and needed <= config.spare_registers(promoted))


def choose(problem: Problem, given: GemmConfig | None, promoted: bool, processors: int) -> tuple[GemmConfig, int, bool]:
    """The last says whether to compute the transpose, whose tiles, like a config's, come in finer steps along n."""
    options = []
    for turn, frame in (False, problem), (True, transpose_of(problem)):
        batch, m, n, k = frame.sides
        for config in [given] if given else candidates(frame.dtype, promoted):
            if (by_columns(frame.c) and not Exit.of(config, frame.c).turned) or not (
                given or _suits(frame, config, promoted)
            ):
                continue
            down, across = tile_counts(config, m, n)
            most = min(processors // (batch * down * config.cluster * across), k // (2 * config.tile_k))
            for splits in [1] if by_columns(frame.c) else sorted({1, most // 2, most} - {0}):
                options.append((_time(frame, config, splits, promoted, processors), (config, splits, turn)))
        if given and options:
            break
    return min(options, key=lambda option: option[0])[1]
