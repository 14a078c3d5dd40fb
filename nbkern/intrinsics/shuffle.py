"""Warp shuffles of 32- and 64-bit numbers. All 32 lanes of the warp must take part."""

from collections.abc import Callable
from typing import Any

from numba import cuda, types

from nbkern.intrinsics.block import WARP, exchange, this_thread
from nbkern.intrinsics.define import SIMULATED, Emit, Function, device, primitive
from nbkern.intrinsics.numbers import added
from nbkern.intrinsics.unroll import folded, repeat

_EVERY_LANE = 0xFFFFFFFF

SOURCE_LANE: dict[str, Callable[[int, int], int]] = {
    "xor": lambda lane, mask: lane ^ mask,
    "index": lambda lane, source: source % WARP,
}


def _twin(mode: str) -> Function:
    return lambda value, operand: exchange(value)[SOURCE_LANE[mode](this_thread().thread_id % WARP, operand)]


def _resolve_signed(typingctx: Any, given: Any) -> tuple[Any, Emit]:
    result = types.Integer.from_bitwidth(given.bitwidth) if isinstance(given, types.Integer) else given
    return result, lambda context, builder, values: values[0]


def _compiled(shuffle: Function) -> Function:
    signed = primitive(_resolve_signed, lambda value: value)  # Numba's shuffles refuse unsigned integers
    return device(lambda value, operand: type(value)(shuffle(_EVERY_LANE, signed(value), operand)))


if SIMULATED:
    shuffle_xor, shuffle_index = _twin("xor"), _twin("index")
else:
    shuffle_xor, shuffle_index = map(_compiled, (cuda.shfl_xor_sync, cuda.shfl_sync))


def nested(shuffle: Function, depth: int) -> Function:
    """The shuffle of every number in tuples that are this deep. A twin passes them in one piece."""
    return shuffle if SIMULATED or depth == 0 else repeat(nested(shuffle, depth - 1))


def among_lanes(combine: Function, distances: tuple[int, ...]) -> Function:
    """Combines the tuples of the lanes that differ in these bits, place by place. Each of them gets the result."""
    swap = nested(shuffle_xor, 1)
    merge = folded(device(lambda values, distance: combine(values, swap(values, distance))))
    return device(lambda values: merge(values, distances))


def warp_total(lanes: int) -> Function:
    """Adds a tuple of floats up, place by place, over each group of so many neighbouring lanes."""
    return among_lanes(added, tuple(1 << i for i in range(lanes.bit_length() - 1)))
