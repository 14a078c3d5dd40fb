"""float32 functions in one instruction each. A true quotient is nine."""

from typing import Any

import numpy as np
from numba import types

from nbkern.intrinsics.define import ptx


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
