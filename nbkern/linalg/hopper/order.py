"""Which tile a block takes next. Tiles go down a band of rows before moving on, so that neighbours share the L2."""

from typing import Any

from numba import types

from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.linalg.hopper.config import GemmConfig

ORDER = types.UniTuple(DIVISOR, 6)
OUTER, BATCH, FIRST_K, ROW, COLUMN = range(5)
"""A tile's fields. `OUTER` counts the matrices of the result, which has one for each part of K."""

_BAND_ROWS = 2048


def tile_counts(config: GemmConfig, m: int, n: int) -> tuple[int, int]:
    """Down and across. The tiles of a cluster, one above the other, count as one."""
    return -(-m // (config.tile_m * config.cluster)), -(-n // config.tile_n)


def order_of(config: GemmConfig, sides: tuple[int, ...], splits: int, more_steps: int) -> tuple[Any, ...]:
    """It starts with the number of tiles, and the steps that each takes."""
    batch, m, n, k = sides
    down, across = tile_counts(config, m, n)
    band = min(down, _BAND_ROWS // (config.tile_m * config.cluster))
    counts = batch * splits * down * across, -(-k // (config.tile_k * splits)) + more_steps, down // band
    return counts, *map(divisor, (down * across, splits, band * across, band, down % band or band))


def locator(config: GemmConfig) -> Function:
    tile_m, tile_n, tile_k, cluster = config.tile_m, config.tile_n, config.tile_k, config.cluster

    @device
    def locate(index: Any, rank: Any, order: Any) -> Any:
        (_, steps, whole_bands), per_matrix, splits, per_band, band_rows, last_rows = order
        outer, within = divide(index, per_matrix)
        batch, split = divide(outer, splits)
        band, within = divide(within, per_band)
        column, row = divide(within, band_rows if band < whole_bands else last_rows)
        row = u32(u32(band * band_rows[0] + row) * cluster + rank)
        return i32(outer), i32(batch), i32(split * steps * tile_k), i32(row * tile_m), i32(column * tile_n)

    return locate
