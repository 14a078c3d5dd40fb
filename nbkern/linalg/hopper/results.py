"""The epilogue of a tile, box by box, and when its results leave."""

from typing import Any

import numpy as np

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.barriers import sync_warp
from nbkern.intrinsics.bits import i32, to_bits, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.narrow import pair_encoder
from nbkern.intrinsics.shared import shared_start
from nbkern.intrinsics.tensor_copy import await_stores
from nbkern.intrinsics.unroll import folded, recut, regroup, repeat
from nbkern.intrinsics.wgmma import ROWS
from nbkern.linalg.epilogue import Epilogue, evaluator
from nbkern.linalg.hopper.config import SLOT_BYTES, WARP_ROWS, GemmConfig
from nbkern.linalg.hopper.exits import FRAME_AT, Exit, first_place, sender
from nbkern.linalg.hopper.main_loop import Finisher
from nbkern.linalg.hopper.order import COLUMN, OUTER, ROW

_bits = to_bits(FLOAT32)


def holds_results(config: GemmConfig, epilogue: Epilogue, promoted: bool, way: Exit) -> bool:
    """Whether there are registers for a whole tile's results, or its terms, beside the next tile's sums."""
    needed = config.sums * max(epilogue.result.itemsize, epilogue.term_bytes) / 4
    return way.by_engine and not config.ping_pong and needed < config.spare_registers(promoted)


def first_row(config: GemmConfig) -> Function:
    """Of a warp, given the context. It has 16 rows of each of its warpgroup's slabs."""
    team_warps, group_rows = config.team_warps, ROWS * config.slabs

    @device
    def row(context: Any) -> Any:
        in_team = i32(u32(context[1]) % u32(team_warps))
        return i32(context[0][ROW] + (in_team >> 2) * group_rows + (in_team & 3) * WARP_ROWS)

    return row


def finisher(config: GemmConfig, epilogue: Epilogue, promoted: bool, way: Exit) -> Finisher:
    size, places, corners = way.itemsize, way.places, config.corners(way.columns)
    slots = max(each for each in range(1, config.slots + 1) if len(corners) % each == 0)
    boxes = tuple((*corner, i % slots * SLOT_BYTES, i) for i, corner in enumerate(corners))
    (fetch, apply), slots_at, warp_bytes = evaluator(epilogue, places), config.slots_at, config.slots * SLOT_BYTES
    in_boxes, in_pairs, await_slot, send = recut(way.columns // 2), recut(2), await_stores(slots - 1), sender(way)
    if size == 2:
        both = pair_encoder(epilogue.result)
        encode = repeat(device(lambda pair: (u32(both(pair)),)))
    else:
        encode = repeat(device(lambda pair: (_bits(pair[0]), _bits(pair[1]))))

    warp_row = first_row(config)
    corner_of = device(lambda box, context: (i32(warp_row(context) + box[0]), context[0][COLUMN] + box[1]))

    @device
    def fetch_box(box: Any, context: Any) -> Any:
        (tile, _, words, given, _), (row, column), (down, along) = context, corner_of(box, context), first_place()
        return fetch(words, given[FRAME_AT], tile[OUTER], row + down, column + along)

    @device
    def finish_box(sums: Any, fetched: Any, alpha: Any, context: Any) -> Any:
        return encode(in_pairs((apply(sums, alpha, fetched, context[2]),)))

    @device
    def send_box(box: Any, results: Any, context: Any) -> None:
        row, column = corner_of(box, context)
        await_slot()
        sync_warp()  # the slot is free for every lane
        send(results, u32(shared_start() + slots_at + context[1] * warp_bytes), box[2], row, column, context)

    if holds_results(config, epilogue, promoted, way):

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
