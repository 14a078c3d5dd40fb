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
from nbkern.intrinsics.mma import transpose
from nbkern.intrinsics.packs import PACK_BYTES, store
from nbkern.intrinsics.shared import shared_load, shared_store
from nbkern.intrinsics.tensor_copy import WIDEST_BOX, map_at, show_to_engine, store_box, swizzled
from nbkern.intrinsics.unroll import repeat
from nbkern.linalg.epilogue import RESULT, SIDES, Places
from nbkern.linalg.hopper.config import WARP_ROWS, GemmConfig
from nbkern.linalg.hopper.order import OUTER
from nbkern.linalg.problem import C, addressable, in_packs, transposed
from nbkern.memory.layout import Layout

FRAME_AT = 1
"""In a kernel's `given`."""

RESULT_MAP = 4

_swizzled = device(swizzled)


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
        if size == 2 and not by_rows and _whole_packs(transposed(c)):
            return cls(size, max(each for each in range(8, 65, 8) if config.tile_n % each == 0), True, True)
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
    return i32(cuda.threadIdx.x >> 2 & 7), i32(2 * (cuda.threadIdx.x & 3))


def _by_engine(turned: bool) -> Function:
    @device
    def send(slot: Any, row: Any, column: Any, context: Any) -> None:
        tile, _, _, _, maps = context
        show_to_engine()
        sync_warp()
        if elected():
            store_box(slot, map_at(maps, RESULT_MAP), row if turned else column, column if turned else row, tile[OUTER])

    return send


def _by_hand(size: int, columns: int) -> Function:
    """For a `c` that the copy engine cannot address. Lanes go along the rows."""
    read, write, width = shared_load(unsigned(size), 1), store(size, 1, True), columns * size
    firsts, rows_apart = tuple(range(0, columns, WARP)), max(WARP // columns, 1)

    @device
    def move(first: Any, slot: Any, offset: Any, at: Any, along: Any, left: Any) -> None:
        write(at + first * along, read(slot + _swizzled(u32(offset + first * size), width)), first < left)

    move_row = repeat(move)

    @device
    def send(slot: Any, row: Any, column: Any, context: Any) -> None:
        tile, _, words, given, _ = context
        lane, strides, (m, n, _) = u32(cuda.threadIdx.x & 31), given[FRAME_AT][RESULT], given[FRAME_AT][SIDES]
        offset, end = i32(lane * size), i32(max(min(m - row, WARP_ROWS), 0) * width)
        row, column = row + i32(lane // u32(columns)), column + i32(lane % u32(columns))
        at = words[C] + tile[OUTER] * strides[0] + row * strides[1] + column * strides[2]
        sync_warp()
        while offset < end:
            move_row(firsts, slot, offset, at, strides[2], i32(n - column))
            offset, at = i32(offset + rows_apart * width), at + rows_apart * strides[1]

    return send


def sender(way: Exit) -> Function:
    """`f(bits of each pair, the warp's first slot, a free one's offset, row, column, context)`."""
    size, (width, _), write = way.itemsize, way.box, shared_store(unsigned(4), way.itemsize // 2)
    places = tuple(place[::-1] for place in way.places) if way.turned else way.places
    arrange = repeat(device((lambda bits: (transpose(bits[0]),)) if way.turned else lambda bits: bits))
    put = repeat(device(lambda place, bits, at, slot: write(at ^ place[1] * size, slot + place[0] * width, bits)), 2)
    move = _by_engine(way.turned) if way.by_engine else _by_hand(size, way.columns)

    @device
    def send(results: Any, slots: Any, offset: Any, row: Any, column: Any, context: Any) -> None:
        down, along = first_place()
        put(places, arrange(results), u32(slots + _swizzled(u32(down * width + along * size), width)), offset)
        move(u32(slots + offset), row, column, context)

    return send
