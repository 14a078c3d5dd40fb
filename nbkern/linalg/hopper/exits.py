"""How a warp's 16 rows of results reach memory: a box at a time, through a slot in shared memory."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from numba import cuda

from nbkern.dtypes import unsigned
from nbkern.intrinsics.barriers import elected, sync_warp
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.mma import g_and_t, transpose
from nbkern.intrinsics.packs import PACK_BYTES, store
from nbkern.intrinsics.shared import shared_load, shared_store
from nbkern.intrinsics.tensor_copy import WIDEST_BOX, map_at, show_to_engine, store_box, swizzle
from nbkern.intrinsics.unroll import recut, repeat
from nbkern.linalg.epilogue import RESULT, SIDES, Places
from nbkern.linalg.hopper.config import WARP_ROWS, GemmConfig
from nbkern.linalg.hopper.order import OUTER
from nbkern.linalg.problem import C, addressable, by_columns, in_packs, transposed
from nbkern.memory.layout import Layout

FRAME_AT = 1
"""In a kernel's `given`."""

RESULT_MAP = 2


@lru_cache(maxsize=4)  # the cost model asks for each config
def _whole_packs(c: Layout) -> bool:
    return addressable(c) and in_packs(c, PACK_BYTES // c.dtype.itemsize)


class Exit(NamedTuple):
    itemsize: int
    columns: int
    """Of a box."""
    by_engine: bool
    turned: bool
    """Whether `c`, and so each box, is stored by columns."""

    @classmethod
    def of(cls, config: GemmConfig, c: Layout) -> "Exit":
        size, by_rows = c.dtype.itemsize, _whole_packs(c)
        if not by_rows and ((packed := _whole_packs(transposed(c))) or by_columns(c)):
            fitting = (each for each in range(8, WIDEST_BOX // size + 1, 8) if config.tile_n % each == 0)
            return cls(size, max(fitting), packed, True)
        return cls(size, math.gcd(WIDEST_BOX // size, config.tile_n), by_rows, False)

    @property
    def box(self) -> tuple[int, int]:
        """Its width in bytes and its rows, as it lies in memory."""
        along, rows = (WARP_ROWS, self.columns) if self.turned else (self.columns, WARP_ROWS)
        return along * self.itemsize, rows

    @property
    def places(self) -> Places:
        """Of a lane's pairs in a box, from its first."""
        return tuple((8 * (i % 2), 8 * (i // 2)) for i in range(self.columns // 4))


@device
def first_place() -> Any:
    """Of a lane's first pair in a box."""
    g, t = g_and_t()
    return g, i32(2 * t)


def _by_engine(turned: bool) -> Function:
    @device
    def send(slot: Any, row: Any, column: Any, context: Any) -> None:
        tile, _, _, _, maps = context
        show_to_engine()
        sync_warp()
        if elected():
            store_box(slot, map_at(maps, RESULT_MAP), row if turned else column, column if turned else row, tile[OUTER])

    return send


def _by_hand(way: Exit) -> Function:
    """For a `c` that the copy engine cannot address. Lanes go along the rows, as they lie in memory."""
    size, (width, rows), turned = way.itemsize, way.box, way.turned
    read, write, columns = shared_load(unsigned(size), 1), store(size, 1, True), width // size
    firsts, rows_apart = tuple(range(0, columns, WARP)), max(WARP // columns, 1)

    @device
    def move(first: Any, slot: Any, offset: Any, at: Any, along: Any, left: Any) -> None:
        write(at + first * along, read(slot + swizzle(u32(offset + first * size), width)), first < left)

    move_row = repeat(move)

    @device
    def send(slot: Any, row: Any, column: Any, context: Any) -> None:
        tile, _, words, given, _ = context
        lane, (m, n, _) = u32(cuda.threadIdx.x & 31), given[FRAME_AT][SIDES]
        apart, between, along = given[FRAME_AT][RESULT]
        if turned:
            row, column, m, n, between, along = column, row, n, m, along, between
        offset, end = i32(lane * size), i32(max(min(m - row, rows), 0) * width)
        row, column = row + i32(lane // u32(columns)), column + i32(lane % u32(columns))
        at = words[C] + tile[OUTER] * apart + row * between + column * along
        sync_warp()
        while offset < end:
            move_row(firsts, slot, offset, at, along, i32(n - column))
            offset, at = i32(offset + rows_apart * width), at + rows_apart * between

    return send


def sender(way: Exit) -> Function:
    """`f(bits of each pair, the warp's first slot, a free one's offset, row, column, context)`."""
    size, (width, _), singly = way.itemsize, way.box, way.turned and way.itemsize == 4
    places, write = way.places, shared_store(unsigned(4), 1 if way.turned else size // 2)
    if singly:  # a pair's elements go to neighbouring rows
        places, arrange = tuple((column + i, row) for row, column in places for i in range(2)), recut(1)
    elif way.turned:
        places, arrange = tuple(each[::-1] for each in places), repeat(device(lambda bits: (transpose(bits[0]),)))
    else:
        arrange = device(lambda results: results)
    put = repeat(device(lambda place, bits, at, slot: write(at ^ place[1] * size, slot + place[0] * width, bits)), 2)
    move = _by_engine(way.turned) if way.by_engine else _by_hand(way)

    @device
    def send(results: Any, slots: Any, offset: Any, row: Any, column: Any, context: Any) -> None:
        down, along = first_place()
        if singly:
            down, along = along, down
        put(places, arrange(results), u32(slots + swizzle(u32(down * width + along * size), width)), offset)
        move(u32(slots + offset), row, column, context)

    return send
