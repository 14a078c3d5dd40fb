"""A warp's finished rows go through shared memory, a box at a time, and leave while it works on its next tile."""

import math
from typing import Any

import numpy as np
from numba import cuda

from nbkern.dtypes import FLOAT32, unsigned
from nbkern.intrinsics.barriers import elected, sync_warp
from nbkern.intrinsics.bits import i32, to_bits, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.narrow import pair_encoder
from nbkern.intrinsics.packs import store
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.tensor_copy import WIDEST_BOX, await_stores, map_at, show_to_engine, store_box, swizzled
from nbkern.intrinsics.unroll import recut, repeat
from nbkern.intrinsics.wgmma import ROWS
from nbkern.linalg.epilogue import RESULT, SIDES, Epilogue, evaluator
from nbkern.linalg.hopper.config import SLOT_BYTES, WARP_ROWS, GemmConfig
from nbkern.linalg.hopper.order import COLUMN, OUTER, ROW
from nbkern.linalg.problem import C

FRAME_AT = 1
"""In a kernel's `given`."""

_swizzled, _bits = device(swizzled), to_bits(FLOAT32)


def box_width(config: GemmConfig, dtype: np.dtype) -> int:
    return math.gcd(WIDEST_BOX, config.tile_n * dtype.itemsize)


def _by_engine() -> Function:
    @device
    def send(slot: Any, words: Any, frame: Any, maps: Any, outer: Any, row: Any, column: Any) -> None:
        show_to_engine()
        sync_warp()
        if elected():
            store_box(slot, map_at(maps, C), column, row, outer)

    return send


def _by_hand(size: int, width: int) -> Function:
    """For a `c` that the copy engine cannot address. Lanes go along the rows."""
    read, write, columns = shared_load(unsigned(size), 1), store(size, 1, True), width // size
    turns = range(WARP_ROWS * columns // WARP)
    places = tuple(divmod(turn * WARP, columns) for turn in turns)

    @device
    def move(place: Any, slot: Any, offset: Any, at: Any, strides: Any, rows_left: Any, columns_left: Any) -> None:
        bits = read(slot + _swizzled(u32(offset + place[0] * width + place[1] * size), width))
        write(
            at + place[0] * strides[1] + place[1] * strides[2], bits, (place[0] < rows_left) & (place[1] < columns_left)
        )

    move_all = repeat(move)

    @device
    def send(slot: Any, words: Any, frame: Any, maps: Any, outer: Any, row: Any, column: Any) -> None:
        lane, strides, (m, n, _) = u32(cuda.threadIdx.x & 31), frame[RESULT], frame[SIDES]
        row, column = row + i32(lane // u32(columns)), column + i32(lane % u32(columns))
        at = words[C] + outer * strides[0] + row * strides[1] + column * strides[2]
        sync_warp()
        move_all(places, slot, lane * size, at, strides, i32(m - row), i32(n - column))

    return send


def finisher(config: GemmConfig, epilogue: Epilogue, by_engine: bool) -> Function:
    size, width = epilogue.result.itemsize, box_width(config, epilogue.result)
    columns, evaluate = width // size, evaluator(epilogue)
    corners = [(ROWS * slab, column) for slab in range(config.slabs) for column in range(0, config.tile_n, columns)]
    slots = max(each for each in range(1, config.slots + 1) if len(corners) % each == 0)
    boxes = tuple((row, column, i % slots * SLOT_BYTES) for i, (row, column) in enumerate(corners))
    places = tuple((8 * (i % 2), 8 * (i // 2)) for i in range(columns // 4))
    slots_at, warp_bytes, group_rows, team_warps = (
        config.slots_at,
        config.slots * SLOT_BYTES,
        ROWS * config.slabs,
        config.team_warps,
    )
    in_boxes, in_pairs, await_slot = recut(columns // 2), recut(2), await_stores(slots - 1)
    send, write = _by_engine() if by_engine else _by_hand(size, width), shared_store(unsigned(4), size // 2)
    if size == 2:
        both = pair_encoder(epilogue.result)
        encode = device(lambda pair: (both(pair),))
    else:
        encode = device(lambda pair: (_bits(pair[0]), _bits(pair[1])))

    @device
    def finish_pair(
        place: Any, pair: Any, alpha: Any, words: Any, frame: Any, outer: Any, row: Any, column: Any
    ) -> Any:
        return encode(evaluate(pair, alpha, words, frame, outer, row + place[0], column + place[1]))

    finish_pairs = repeat(finish_pair, 2)
    put = repeat(device(lambda place, bits, at: write((at ^ place[1] * size) + place[0] * width, bits)), 2)

    @device
    def finish_box(
        box: Any, sums: Any, own: Any, alpha: Any, words: Any, frame: Any, maps: Any, outer: Any, row: Any, column: Any
    ) -> None:
        g, t = i32(cuda.threadIdx.x >> 2 & 7), i32(cuda.threadIdx.x & 3)
        row, column, slot = row + box[0], column + box[1], u32(own + box[2])
        results = finish_pairs(places, in_pairs((sums,)), alpha, words, frame, outer, row + g, column + 2 * t)
        await_slot()
        sync_warp()  # the slot is free for every lane
        put(places, results, u32(slot + _swizzled(u32(g * width + 2 * t * size), width)))
        send(slot, words, frame, maps, outer, row, column)

    finish_boxes = repeat(finish_box, 2)

    @device
    def finish(sums: Any, tile: Any, warp: Any, alpha: Any, words: Any, given: Any, maps: Any) -> None:
        in_team, own = i32(u32(warp) % u32(team_warps)), u32(shared_start() + slots_at + warp * warp_bytes)
        row = i32(tile[ROW] + (in_team >> 2) * group_rows + (in_team & 3) * WARP_ROWS)
        finish_boxes(boxes, in_boxes(sums), own, alpha, words, given[FRAME_AT], maps, tile[OUTER], row, tile[COLUMN])

    return finish
