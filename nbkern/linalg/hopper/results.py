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
from nbkern.intrinsics.packs import PACK_BYTES, store
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.tensor_copy import WIDEST_BOX, await_stores, map_at, show_to_engine, store_box, swizzled
from nbkern.intrinsics.unroll import folded, recut, regroup, repeat
from nbkern.intrinsics.wgmma import ROWS
from nbkern.linalg.epilogue import RESULT, SIDES, Epilogue, evaluator
from nbkern.linalg.hopper.config import SLOT_BYTES, WARP_ROWS, GemmConfig
from nbkern.linalg.hopper.main_loop import Finisher
from nbkern.linalg.hopper.order import COLUMN, OUTER, ROW
from nbkern.linalg.problem import C, addressable, in_packs
from nbkern.memory.layout import Layout

FRAME_AT = 1
"""In a kernel's `given`."""

_swizzled, _bits = device(swizzled), to_bits(FLOAT32)


def sent_by_engine(c: Layout) -> bool:
    return addressable(c) and in_packs(c, PACK_BYTES // c.dtype.itemsize)


def box_width(config: GemmConfig, dtype: np.dtype) -> int:
    return math.gcd(WIDEST_BOX, config.tile_n * dtype.itemsize)


@device
def _lane_place() -> Any:
    return i32(cuda.threadIdx.x >> 2 & 7), i32(cuda.threadIdx.x & 3)


@device
def _by_engine(slot: Any, row: Any, column: Any, context: Any) -> None:
    tile, _, _, _, maps = context
    show_to_engine()
    sync_warp()
    if elected():
        store_box(slot, map_at(maps, C), column, row, tile[OUTER])


def _by_hand(size: int, width: int) -> Function:
    """For a `c` that the copy engine cannot address. Lanes go along the rows."""
    read, write, columns = shared_load(unsigned(size), 1), store(size, 1, True), width // size
    firsts, rows_apart = tuple(range(0, columns, WARP)), max(WARP // columns, 1)

    @device
    def move(first: Any, slot: Any, offset: Any, at: Any, along: Any, left: Any) -> None:
        write(at + first * along, read(slot + _swizzled(u32(offset + first * size), width)), first < left)

    move_row = repeat(move)

    @device
    def send(slot: Any, row: Any, column: Any, context: Any) -> None:
        tile, _, words, given, _ = context
        lane, strides, (m, n, _) = u32(cuda.threadIdx.x & 31), given[FRAME_AT][RESULT], given[FRAME_AT][SIDES]
        column, offset, end = (
            column + i32(lane % u32(columns)),
            i32(lane * size),
            i32(max(min(m - row, WARP_ROWS), 0) * width),
        )
        at = words[C] + tile[OUTER] * strides[0] + (row + i32(lane // u32(columns))) * strides[1] + column * strides[2]
        sync_warp()
        while offset < end:
            move_row(firsts, slot, offset, at, strides[2], i32(n - column))
            offset, at = i32(offset + rows_apart * width), at + rows_apart * strides[1]

    return send


def holds_results(config: GemmConfig, epilogue: Epilogue, promoted: bool) -> bool:
    """Whether there are registers for a whole tile's results, or its terms, beside the next tile's sums."""
    needed = config.sums * max(epilogue.result.itemsize, epilogue.term_bytes) / 4
    return not config.ping_pong and needed < config.spare_registers(promoted)


def finisher(config: GemmConfig, epilogue: Epilogue, promoted: bool, by_engine: bool) -> Finisher:
    size, width = epilogue.result.itemsize, box_width(config, epilogue.result)
    columns, team_warps, group_rows = width // size, config.team_warps, ROWS * config.slabs
    corners = config.corners(columns)
    slots = max(each for each in range(1, config.slots + 1) if len(corners) % each == 0)
    boxes = tuple((*corner, i % slots * SLOT_BYTES, i) for i, corner in enumerate(corners))
    places = tuple((8 * (i % 2), 8 * (i // 2)) for i in range(columns // 4))
    (fetch, apply), slots_at, warp_bytes = evaluator(epilogue, places), config.slots_at, config.slots * SLOT_BYTES
    in_boxes, in_pairs, await_slot = recut(columns // 2), recut(2), await_stores(slots - 1)
    send, write = _by_engine if by_engine else _by_hand(size, width), shared_store(unsigned(4), size // 2)
    if size == 2:
        both = pair_encoder(epilogue.result)
        encode = repeat(device(lambda pair: (u32(both(pair)),)))
    else:
        encode = repeat(device(lambda pair: (_bits(pair[0]), _bits(pair[1]))))
    put = repeat(device(lambda place, bits, at, slot: write(at ^ place[1] * size, slot + place[0] * width, bits)), 2)

    @device
    def corner_of(box: Any, context: Any) -> Any:
        tile, in_team = context[0], i32(u32(context[1]) % u32(team_warps))
        return i32(tile[ROW] + (in_team >> 2) * group_rows + (in_team & 3) * WARP_ROWS + box[0]), tile[COLUMN] + box[1]

    @device
    def fetch_box(box: Any, context: Any) -> Any:
        (tile, _, words, given, _), (row, column), (g, t) = context, corner_of(box, context), _lane_place()
        return fetch(words, given[FRAME_AT], tile[OUTER], row + g, column + 2 * t)

    @device
    def finish_box(sums: Any, fetched: Any, alpha: Any, context: Any) -> Any:
        return encode(in_pairs((apply(sums, alpha, fetched, context[2]),)))

    @device
    def send_box(box: Any, results: Any, context: Any) -> None:
        own, (g, t) = u32(shared_start() + slots_at + context[1] * warp_bytes), _lane_place()
        await_slot()
        sync_warp()  # the slot is free for every lane
        put(places, results, u32(own + _swizzled(u32(g * width + 2 * t * size), width)), box[2])
        row, column = corner_of(box, context)
        send(u32(own + box[2]), row, column, context)

    if by_engine and holds_results(config, epilogue, promoted):

        @device
        def send_if_due(box: Any, results: Any, part: Any, context: Any) -> None:
            if part == box[3]:
                send_box(box, results, context)

        fetch_all, finish_all, send_due = repeat(fetch_box), repeat(finish_box, 2), repeat(send_if_due, 2)
        return Finisher(
            device(lambda context: fetch_all(boxes, context)),
            device(lambda sums, fetched, alpha, context: finish_all(in_boxes(sums), fetched, alpha, context)),
            device(lambda results, part, context: send_due(boxes, results, part, context)),
            len(boxes),
            (((np.uint32(0),) * (size // 2),) * len(places),) * len(boxes),
        )

    @device
    def finish_and_send(fetched: Any, item: Any, alpha: Any, context: Any) -> Any:
        """The next box's terms are on their way meanwhile."""
        box, upcoming, sums = item
        ahead = fetch_box(upcoming, context)
        send_box(box, finish_box(sums, fetched, alpha, context), context)
        return ahead

    one_by_one, upcoming = folded(finish_and_send), (*boxes[1:], boxes[0])

    @device
    def finish(sums: Any, fetched: Any, alpha: Any, context: Any) -> Any:
        one_by_one(fetched, regroup((boxes, upcoming, in_boxes(sums))), alpha, context)
        return 0

    return Finisher(
        device(lambda context: fetch_box(boxes[0], context)), finish, device(lambda results, part, context: 0), 0, 0
    )
