"""A pack of 16-bit elements from any even address."""

from typing import Any

from numba import types

from nbkern.intrinsics.bits import halves, u32
from nbkern.intrinsics.define import device, ptx
from nbkern.intrinsics.packs import load
from nbkern.intrinsics.unroll import flatten, repeat

MARGIN = 8
"""Up to this many bytes on either side of the pack are read too."""

funnel = ptx(
    "shf.r.wrap.b32 $0, $1, $2, $3;",
    types.uint32,
    (types.uint32,) * 3,
    lambda low, high, shift: (int(high) << 32 | int(low)) >> (shift & 31) & 0xFFFFFFFF,
)

_load = load(4, 2, True, 0)
_fetch = repeat(device(lambda ahead, start, valid: _load(start + ahead, valid)))
_choose = repeat(device(lambda this, following, late: following if late else this), 2)
_shift = repeat(device(lambda low, high, bits: funnel(low, high, bits)), 2)


@device
def load_unaligned(address: Any, valid: Any) -> Any:
    """Three aligned loads. Eight of two bytes each would ask more of the L1 cache than memory does."""
    six = flatten(_fetch((0, 8, 16), address & -8, valid))
    five = _choose(six[:5], six[1:], u32(address) & 4 != 0)
    return halves(_shift(five[:4], five[1:], u32(address << 3)))
