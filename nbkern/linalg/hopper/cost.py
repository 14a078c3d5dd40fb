"""The config, the number of parts of K, and the orientation with which a product should take the least time.

Times are microseconds. The constants are a least-squares fit to an H100's times on some 80 shapes.
"""

import contextlib
import math
import operator
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.packs import SECTOR_BYTES
from nbkern.intrinsics.tensor_copy import WIDEST_BOX
from nbkern.intrinsics.wgmma import ROWS
from nbkern.linalg.epilogue import Epilogue
from nbkern.linalg.hopper import seeds
from nbkern.linalg.hopper.config import WARP_ROWS, GemmConfig, Tf32Config, operand_size
from nbkern.linalg.hopper.exits import Exit
from nbkern.linalg.hopper.gather import Gather, Gathers
from nbkern.linalg.hopper.order import tile_counts
from nbkern.linalg.hopper.results import holds_results
from nbkern.linalg.problem import Problem, addressable, by_columns, transpose_of, transposed
from nbkern.memory.layout import dense_layout

# tile_m, tile_n, consumer warps, cluster
_SMALL = (64, 64, 4, 1), (128, 64, 8, 1), (128, 128, 8, 1)
_LARGE = (64, 128, 4, 1), (128, 192, 8, 2), (128, 256, 8, 1), (128, 256, 8, 2)
_UNPROMOTED = (
    (128, 160, 8, 1),
    (128, 176, 8, 1),
    (128, 192, 8, 1),
    (256, 144, 8, 1),
    (192, 192, 12, 1),
    (192, 192, 12, 2),
)
_PING_PONG = (64, 128, 8, 1), (128, 128, 8, 1), (128, 128, 8, 2), (128, 160, 8, 1), (128, 192, 8, 1)
# Convolutions have many pixels and few filters.
_GATHERING = (
    ((256, 64, 8, 1), False),
    ((256, 128, 8, 1), False),
    ((256, 128, 8, 2), False),
    ((128, 64, 8, 1), True),
    ((192, 128, 8, 1), True),
)

# For each byte of K: of a cell of the tile, and of a row that is loaded. The last is for a GPU that is all busy.
_MULTIPLY, _LOAD, _LOAD_IN_WAVES, _LOAD_ACROSS_SECTORS, _CONTENTION = 1.29e-7, 9.1e-6, 11e-6, 20e-6, 2e-6
_SHORTEST_STEP, _TILE, _CLUSTER = 0.17, 0.04, 0.22
# For a cell of the tile.
_STORE_BYTE, _ACTIVATION, _TERM, _BY_HAND = 1.6e-5, 6.5e-5, 7.2e-5, 5.1e-5
_NARROW, _HELD_SHARE, _ALONE, _BESIDE = 0.28, 0.43, 1.4, 2.5
"""What narrow boxes add to the stores, how much of those holding hides, and how much slower a warpgroup finishes
without a partner, and beside another's products."""

_GATHERED_ROW = 1.55e-3, 2.4e-3, 3.5e-3
"""The engine's time for a row of a box of windows: one that is aligned, one across lines, and one across sectors."""
_CACHED_ROW, _SHARED_BYTE, _STORED_ROW, _SEED, _COLD_TILE = 2.56e-3, 5.0e-6, 1.2e-3, 3e-5, 0.6
"""What else shows beside gathering: the L2 cache, shared memory, narrow stores, a cell's seed, and a cold start."""

_MERGE, _MERGE_RATE, _MEMORY_RATE = 3, 1.6e6, 2.7e6
_ENDLESS, _PARTS = 1e9, dense_layout((1, 1, 4), FLOAT32)


@cache
def candidates(dtype: np.dtype, promoted: bool, gathering: bool = False) -> list[GemmConfig]:
    in_pieces, tf32 = dtype == FLOAT32 and promoted, dtype == FLOAT32 and not promoted
    kind, size = (Tf32Config, dtype.itemsize) if tf32 else (GemmConfig, operand_size(dtype))
    shapes = [(each, False) for each in _SMALL + _LARGE * (not in_pieces) + _UNPROMOTED * (not promoted)]
    shapes += [*((each, True) for each in _PING_PONG), *_GATHERING * gathering] * (not promoted)
    found = []
    for (m, n, warps, cluster), turns in shapes:
        with contextlib.suppress(ValueError):
            found.append(kind.with_most_stages(m, n, WIDEST_BOX // size, warps, cluster, turns, dtype))
    return found


class _Work(NamedTuple):
    """All that the model knows of a problem, but for its result's layout."""

    sides: tuple[int, int, int, int]
    across_sectors: bool
    epilogue: Epilogue
    promoted: bool
    processors: int
    rows: tuple[float, ...]
    """The engine's time for 128 bytes of a line of `a` and of `b`, or 0 for one that is not gathered."""
    operand_bytes: int
    cold: bool
    """Whether windows are gathered with no look-ahead."""


def _row_time(windows: Gather) -> float:
    width, step = windows.box * windows.images.dtype.itemsize, windows.images.strides[-2]
    return _GATHERED_ROW[(step % width != 0) + (step % SECTOR_BYTES != 0)] * WIDEST_BOX / width


def _gathering(work: _Work, config: GemmConfig, products: int, busy: float) -> float:
    size, lines = config.tile_k * config.itemsize, (config.tile_m, config.tile_n / config.cluster)
    per_line = (row and max(row, busy * _CACHED_ROW) * size / WIDEST_BOX for row in work.rows)
    read = products * config.tile_m * (1 + config.tile_n / ROWS) + config.pieces * (config.tile_m + config.tile_n)
    return max(config.pieces * sum(map(operator.mul, lines, per_line)), read * size * _SHARED_BYTE)


def _step(work: _Work, config: GemmConfig, tiles: int, waves: int) -> float:
    pieces, products = config.pieces, config.pieces * (config.pieces + 1) // 2
    rows, shared = pieces * (config.tile_m + config.tile_n), pieces * config.tile_n * (1 - 1 / config.cluster)
    busy = tiles / waves / work.processors
    multiplying = config.tile_m * config.tile_n * products * _MULTIPLY + rows * busy * _CONTENTION
    loading = (rows - shared) * (
        _LOAD_ACROSS_SECTORS if work.across_sectors else _LOAD_IN_WAVES if waves > 1 else _LOAD
    )
    gathering = any(work.rows) and _gathering(work, config, products, busy)
    return max(config.tile_k * config.itemsize * max(multiplying, loading), gathering, _SHORTEST_STEP)


@lru_cache(maxsize=1024)
def finishing(config: GemmConfig, epilogue: Epilogue, way: Exit, promoted: bool, splits: int) -> tuple[float, float]:
    """A tile's epilogue, and the part of it that holding hides. It is endless if it would spill registers."""
    if splits > 1:
        epilogue, way = Epilogue(FLOAT32, FLOAT32, None, (), epilogue.together), Exit.of(config, _PARTS)
    cells, heavy = config.tile_m * config.tile_n, epilogue.activation not in (None, "relu")
    spilled = max(16 * (epilogue.term_bytes + heavy) - 8, 32 * heavy) - config.spare_registers(promoted)
    if spilled > 0:
        return _ENDLESS * spilled, 0
    storing = cells * way.itemsize * _STORE_BYTE * (1 + _NARROW * (WIDEST_BOX / way.box[0] - 1))
    loads = sum(2 - each.packed for each in epilogue.terms if each.by_row and each.by_column)
    crowding = max(1, config.sums / 128) if config.ping_pong else 1  # fewer registers leave less to overlap
    rest = cells * (_ACTIVATION * heavy * crowding + _TERM * loads + _BY_HAND * (not way.by_engine))
    hidden = _HELD_SHARE * storing * holds_results(config, epilogue, promoted, way)
    return storing + rest, hidden


def merging(splits: int, results: int) -> float:
    return (_MERGE + splits * results * FLOAT32.itemsize / _MERGE_RATE) * (splits > 1)


def _time(work: _Work, config: GemmConfig, way: Exit, splits: int, seeded: bool) -> float:
    batch, m, n, k = work.sides
    tiles = batch * splits * config.cluster * math.prod(tile_counts(config, m, n))
    waves, steps = -(-tiles // work.processors), -(-k // (config.tile_k * splits))
    main = steps * _step(work, config, tiles, waves) + _TILE + _CLUSTER * (config.cluster > 1)
    cells, epilogue = config.tile_m * config.tile_n, work.epilogue
    main += cells * (_SEED * seeded + any(work.rows) * way.turned * _STORED_ROW / WARP_ROWS)
    main += _COLD_TILE * (work.cold and not config.ping_pong)
    if seeded:
        epilogue = epilogue._replace(terms=epilogue.terms[:-1])
    finish, hidden = finishing(config, epilogue, way, work.promoted, splits)
    each = max(main, (main + _BESIDE * finish) / 2) if config.ping_pong else main + finish - hidden
    written = batch * splits * m * n * (FLOAT32.itemsize if splits > 1 else way.itemsize)
    moving = (work.operand_bytes + written) / _MEMORY_RATE
    computing = (waves - 1) * each + main + finish * (_ALONE if config.ping_pong else 1)
    overlapped = (computing**6 + moving**6) ** (1 / 6)  # nearly the greater
    return overlapped + merging(splits, batch * m * n)


def _work(problem: Problem, promoted: bool, processors: int, gathers: Gathers) -> _Work:
    across_sectors = any(max(each.strides[1:]) % SECTOR_BYTES for each in (problem.a, problem.b))
    size = sum(
        each.images.nbytes if each else lines.size * operand_size(problem.dtype)
        for each, lines in zip(gathers, problem[:2], strict=True)
    )
    rows = tuple(_row_time(each) if each else 0 for each in gathers)
    cold = any(gathers) and not any(each.streamed for each in gathers if each)
    return _Work(problem.sides, across_sectors, Epilogue.of(problem, 2), promoted, processors, rows, size, cold)


def choose(
    problem: Problem, given: GemmConfig | None, promoted: bool, processors: int, gathers: Gathers = (None, None)
) -> tuple[GemmConfig, int, bool]:
    """The last says whether to compute the transpose, which may fit better: `tile_n` comes in finer steps."""
    options = []
    for turn, frame in (False, problem), (True, transpose_of(problem)):
        work, (batch, m, n, k) = _work(frame, promoted, processors, gathers[:: -1 if turn else 1]), frame.sides
        c_by_columns, b_along_k = by_columns(frame.c), addressable(transposed(frame.b))
        for config in [given] if given else candidates(frame.dtype, promoted, any(gathers)):
            way, in_narrow_boxes = Exit.of(config, frame.c), config.tile_n % 64 and not b_along_k
            if (c_by_columns and not (way.turned and way.by_engine and way.itemsize == 2)) or (
                in_narrow_boxes and not given
            ):
                continue
            most = min(
                processors // (batch * config.cluster * math.prod(tile_counts(config, m, n))), k // (2 * config.tile_k)
            )
            for splits in [1] if c_by_columns else sorted({1, most // 2, most} - {0}):
                seeded = seeds.suits(config, promoted, splits, frame)
                options.append((_time(work, config, way, splits, seeded), (config, splits, turn)))
        if given and options:
            break
    return min(options, key=lambda option: option[0])[1]
