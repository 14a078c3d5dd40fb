"""Division without the divider: Numba's `//` is a 64-bit call, and a float quotient is nine instructions."""

from typing import Any

import numpy as np
from numba import types

from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.define import device, ptx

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


def _flushed(x: Any) -> Any:
    return x * np.float32(0) if abs(x) < 2.0**-126 else x


# Each is one instruction, within two units in the last place. Subnormals count as zero.
reciprocal = ptx(
    "rcp.approx.ftz.f32 $0, $1;", types.float32, (types.float32,), lambda x: _flushed(1 / _flushed(np.float32(x)))
)
exp2 = ptx("ex2.approx.ftz.f32 $0, $1;", types.float32, (types.float32,), lambda x: _flushed(np.exp2(np.float32(x))))
log2 = ptx("lg2.approx.ftz.f32 $0, $1;", types.float32, (types.float32,), lambda x: np.log2(_flushed(np.float32(x))))
"""Near 1, its error is instead 2^-22."""

root = ptx("sqrt.approx.f32 $0, $1;", types.float32, (types.float32,), lambda x: np.sqrt(np.float32(x)))
"""Within a unit in the last place, and without the exact one's call to a subroutine."""
