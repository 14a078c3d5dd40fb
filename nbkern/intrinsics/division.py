"""Division without the divider: Numba's `//` is a 64-bit call."""

from typing import Any

from numba import types

from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.define import device

DIVISOR = types.UniTuple(types.uint32, 3)


def divisor(value: int) -> tuple[int, int, int]:
    """What `divide` needs in place of a `value` from 1 to 2^31: the value, a multiplier and a shift."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


@device
def divide(index: Any, by: Any) -> Any:
    """`divmod(index, value)` for an index below 2^31, where `by` is `divisor(value)`."""
    quotient = u32(u32(index) * by[1] >> by[2])
    return quotient, u32(index - quotient * by[0])
