"""Warp shuffles of 32- and 64-bit numbers. All 32 lanes of the warp must take part."""

import threading
from collections.abc import Callable
from typing import Any

from numba import cuda, types

from nbkern.intrinsics.define import SIMULATED, Emit, Function, device, primitive
from nbkern.intrinsics.unroll import repeat

WARP = 32
_EVERY_LANE = 0xFFFFFFFF
PATIENCE_SECONDS = 60
"""How long a simulated thread waits for the others."""

SOURCE_LANE: dict[str, Callable[[int, int], int]] = {
    "xor": lambda lane, mask: lane ^ mask,
    "down": lambda lane, delta: lane + delta if lane + delta < WARP else lane,
    "index": lambda lane, source: source % WARP,
}


def _twin(mode: str) -> Function:
    def shuffle(value: Any, operand: int) -> Any:
        thread: Any = threading.current_thread()
        warp, lane = divmod(thread.thread_id, WARP)
        block, turn = vars(thread._manager), vars(thread).get("shuffles", 0)
        barrier = block.get(f"warp {warp}") or block.setdefault(f"warp {warp}", threading.Barrier(WARP))
        values = block.setdefault(f"warp {warp}, turn {turn}", [None] * WARP)
        values[lane], thread.shuffles = value, turn + 1
        barrier.wait(PATIENCE_SECONDS)
        return values[SOURCE_LANE[mode](lane, operand)]

    return shuffle


def _resolve_signed(typingctx: Any, given: Any) -> tuple[Any, Emit]:
    result = types.Integer.from_bitwidth(given.bitwidth) if isinstance(given, types.Integer) else given
    return result, lambda context, builder, values: values[0]


def _compiled(shuffle: Function) -> Function:
    signed = primitive(_resolve_signed, lambda value: value)  # Numba's shuffles refuse unsigned integers
    return device(lambda value, operand: type(value)(shuffle(_EVERY_LANE, signed(value), operand)))


if SIMULATED:
    shuffle_xor, shuffle_down, shuffle_index = _twin("xor"), _twin("down"), _twin("index")
else:
    shuffle_xor, shuffle_down, shuffle_index = map(_compiled, (cuda.shfl_xor_sync, cuda.shfl_down_sync, cuda.shfl_sync))


def nested(shuffle: Function, depth: int) -> Function:
    """The shuffle of every number in tuples that are this deep. A twin passes them in one piece."""
    return shuffle if SIMULATED or depth == 0 else repeat(nested(shuffle, depth - 1))
