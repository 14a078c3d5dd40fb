"""Epilogues of the warp-specialized kernel that reduce a tile of similarities while it is in registers."""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.bits import from_bits, i32, to_bits, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.mma import g_and_t
from nbkern.intrinsics.numbers import added, dot, either, finite, fmax, quick_exp, quick_log, rounded_product, total
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.shuffle import among_lanes, nested, shuffle_xor, warp_total
from nbkern.intrinsics.unroll import pairwise, picked, recut, regroup, repeat
from nbkern.intrinsics.wgmma import ROWS
from nbkern.linalg.epilogue import SIDES, Epilogue
from nbkern.linalg.hopper import results
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.hopper.exits import FRAME_AT, Exit
from nbkern.linalg.hopper.main_loop import Finisher
from nbkern.linalg.hopper.order import COLUMN, ROW
from nbkern.linalg.problem import BETA, BIAS, OLD, RESIDUAL, SCALE
from nbkern.reduce.softmax import weigher

OF_ROWS, OF_COLUMNS, WHOLE_ROWS, OWN = OLD, BIAS, RESIDUAL, BETA
"""The words that the terms would have. `OWN` is 0 in a panel that is off the diagonal.

`OF_ROWS` is written, with a line for each tile across. `OF_COLUMNS` is written with a line for each warp down, or read.
"""

_IN_A_ROW, _IN_A_COLUMN = (1, 2), (4, 8, 16)
"""The bits in which the lanes differ."""
_SIZE, _MASKED, _ZERO = FLOAT32.itemsize, np.float32(-np.inf), np.float32(0)
_FAR = 1 << 30

_bits, _number, _put, _get = to_bits(FLOAT32), from_bits(FLOAT32), store(_SIZE, 1, True), load(_SIZE, 1, True, 0)
_exp, _log, _weight, _logit = quick_exp(FLOAT32), quick_log, weigher(FLOAT32), rounded_product(FLOAT32)
_greatest, _greater, _finite = repeat(pairwise(fmax(FLOAT32))), repeat(fmax(FLOAT32), 2), repeat(finite(FLOAT32))
_exponentials = repeat(device(lambda x, top: _exp(x - top)))
_totals = repeat(device(lambda line, top: total(_exponentials(line, top))), 2)
_logarithms = repeat(device(lambda whole, top: top + _log(whole)), 2)
_write = repeat(device(lambda place, value, at, left: _put(at + place * _SIZE, (_bits(value),), place < left)), 2)
_read = repeat(device(lambda place, at, left: _number(_get(at + place * _SIZE, place < left)[0])))
_row_totals, _swap = warp_total(4), nested(shuffle_xor, 1)


class _Share(NamedTuple):
    """A thread's rows and columns of a tile, from its first of each."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    by_rows: Function
    as_sums: Function
    locate: Function
    write_rows: Function


def _share(config: GemmConfig) -> _Share:
    rows = tuple(ROWS * slab + half for slab in range(config.slabs) for half in (0, 8))
    columns = tuple(8 * (i // 2) + i % 2 for i in range(config.tile_n // 4))
    count, warp_row, tile_n = len(columns), results.first_row(config), config.tile_n
    places = [
        [2 * count * (i // 2) + 4 * (j // 2) + 2 * (i % 2) + j % 2 for j in range(count)] for i in range(len(rows))
    ]
    by_rows, as_sums = picked(tuple(map(tuple, places))), picked((tuple(np.argsort(places, axis=None).tolist()),))

    @device
    def locate(context: Any) -> Any:
        """The first row and column, how many of each are left, and that row's own column from there."""
        (g, t), (m, n, _) = g_and_t(), context[3][FRAME_AT][SIDES]
        row, column = i32(warp_row(context) + g), i32(context[0][COLUMN] + 2 * t)
        return row, column, i32(m - row), i32(n - column), i32(row - column if context[2][OWN] else _FAR)

    @device
    def write_rows(values: Any, context: Any) -> None:
        (row, _, left, _, _), line = locate(context), u32(context[0][COLUMN]) // u32(tile_n)
        at = context[2][OF_ROWS] + (line * context[3][FRAME_AT][SIDES][0] + row) * _SIZE
        _write(rows, values, at, i32(left if cuda.threadIdx.x & 3 == 0 else 0))

    return _Share(rows, columns, by_rows, as_sums, locate, write_rows)


def _dealer(count: int, distances: tuple[int, ...]) -> Function:
    """`(totals, tops)`: lanes add up their totals, and at each distance keep half: the second if the bit is set."""
    if not distances:
        return device(lambda totals, tops: (totals, tops))
    distance, halve, further = distances[0], recut(count // 2), _dealer(count // 2, distances[1:])
    choose = repeat(device(lambda first, second, upper: second if upper else first), 2)

    @device
    def deal(totals: Any, tops: Any) -> Any:
        (low, high), (low_tops, high_tops), upper = halve((totals,)), halve((tops,)), cuda.threadIdx.x & distance != 0
        kept = added(choose(low, high, upper), _swap(choose(high, low, upper), distance))
        return further(kept, choose(low_tops, high_tops, upper))

    return deal


def reducing(config: GemmConfig, epilogue: Epilogue, promoted: bool, way: Exit) -> Finisher:
    """Writes `Partials`, and the own logits. Alpha is the scale. `tile_n` is a multiple of 64."""
    rows, columns, by_rows, _, locate, write_rows = _share(config)
    tile_m, tile_n, team_warps = config.tile_m, config.tile_n, config.team_warps
    scaled, deal, kept = repeat(repeat(_logit)), _dealer(len(columns), _IN_A_COLUMN), columns[: len(columns) // 8]
    row_tops, column_tops = among_lanes(_greater, _IN_A_ROW), among_lanes(_greater, _IN_A_COLUMN)

    @device
    def mask(column: Any, logit: Any, own: Any, at: Any, left: Any) -> Any:
        _put(at, (_bits(logit),), (column == own) & (column < left))
        return logit if (column != own) & (column < left) else _MASKED

    mask_row = repeat(mask, 2)
    mask_rows = repeat(
        device(
            lambda row, logits, at, place: mask_row(
                columns, logits, i32(place[4] + row), at + row * _SIZE, i32(place[3] if row < place[2] else 0)
            )
        ),
        2,
    )

    @device
    def finish(sums: Any, prepared: Any, scale: Any, context: Any) -> Any:
        (tile, warp, words, given, _), place, logits = context, locate(context), scaled(by_rows(sums), scale)
        m, n, _ = given[FRAME_AT][SIDES]
        crossed = words[OWN] != 0 and -tile_m < tile[ROW] - tile[COLUMN] < tile_n
        if crossed or tile[ROW] + tile_m > m or tile[COLUMN] + tile_n > n:
            logits = mask_rows(rows, logits, words[OWN] + place[0] * _SIZE, place)
        tops = _finite(row_tops(_greatest(logits)))
        write_rows(_logarithms(_row_totals(_totals(logits, tops)), tops), context)
        lines = regroup(logits)
        column_shifts = _finite(column_tops(_greatest(lines)))
        totals, shifts = deal(_totals(lines, column_shifts), column_shifts)
        lane, line = i32(cuda.threadIdx.x), u32(tile[ROW]) // u32(tile_m) * team_warps + u32(warp) % u32(team_warps)
        first = i32((lane & 4) * (tile_n // 8) + (lane & 8) * (tile_n // 32) + (lane >> 4 & 1) * (tile_n // 8))
        at = words[OF_COLUMNS] + (line * n + place[1] + first) * _SIZE
        _write(kept, _logarithms(totals, shifts), at, i32(place[3] - first if tile[ROW] < m else 0))
        return 0

    return Finisher(device(lambda context: 0), finish, device(lambda results, part, context: 0), 0, 0, True)


def differentiating(config: GemmConfig, epilogue: Epilogue, promoted: bool, way: Exit) -> Finisher:
    """Makes the slopes the result, and writes each row's sum of them times the products. Their unit follows alpha."""
    rows, columns, by_rows, as_sums, locate, write_rows = _share(config)
    plain = results.finisher(config, epilogue, promoted, way)
    prepare_plain, finish_plain = plain.prepare, plain.finish
    zero_filled = config.cluster > 1  # otherwise the columns beyond the last are not loaded, and hold anything

    @device
    def prepare(context: Any) -> Any:
        words, (row, column, rows_left, columns_left, _) = context[2], locate(context)
        whole_rows = _read(rows, words[WHOLE_ROWS] + row * _SIZE, rows_left)
        return prepare_plain(context), whole_rows, _read(columns, words[OF_COLUMNS] + column * _SIZE, columns_left)

    @device
    def slope(column: Any, product: Any, whole_column: Any, whole_row: Any, own: Any, factors: Any, place: Any) -> Any:
        logit = _logit(product, factors[0])
        others = factors[1] * (_weight(logit, whole_row) + _weight(logit, whole_column))
        return either(column == place[0], own, others), product if zero_filled or column < place[1] else _ZERO

    slopes_of = repeat(slope, 3)

    @device
    def slope_row(
        row: Any, products: Any, whole_row: Any, own: Any, whole_columns: Any, factors: Any, place: Any
    ) -> Any:
        limits = i32(place[4] + row), place[3]
        slopes, inside = regroup(slopes_of(columns, products, whole_columns, whole_row, own, factors, limits))
        return slopes, dot(slopes, inside)

    slope_rows = repeat(slope_row, 4)

    @device
    def finish(sums: Any, prepared: Any, scale: Any, context: Any) -> Any:
        (fetched, whole_rows, whole_columns), place, words = prepared, locate(context), context[2]
        factors = scale, _number(_get(words[SCALE] + _SIZE, True)[0])
        own = _read(rows, words[OWN] + place[0] * _SIZE, i32(place[2] if words[OWN] else 0))
        slopes, totals = regroup(slope_rows(rows, by_rows(sums), whole_rows, own, whole_columns, factors, place))
        write_rows(_row_totals(totals), context)
        return finish_plain(as_sums(slopes), fetched, np.float32(1), context)

    return plain._replace(prepare=prepare, finish=finish, overwrites=True)
