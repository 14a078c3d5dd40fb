"""How a warp multiplies a unit by a few rows of x: on the tensor cores, or with plain arithmetic."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import BFLOAT16, FLOAT32
from nbkern.intrinsics.bits import from_bits, to_bits, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.mma import narrow_mma
from nbkern.intrinsics.numbers import dot, times
from nbkern.intrinsics.shuffle import warp_total
from nbkern.intrinsics.unroll import recut, regroup, repeat
from nbkern.linalg.pieces import PIECES, RAISED
from nbkern.linalg.strips import strips
from nbkern.linalg.ternary.units import BLOCK, fragments, two_rows

_ZERO, _ONE, _LOWERED = np.array([0, 1, 1 / RAISED], FLOAT32)
_ZEROS = (_ZERO,) * 4
_MMA_CELLS = tuple((row, line) for line in (0, 8) for row in (0, 1))
_bits, _number, _in_pairs = to_bits(FLOAT32), from_bits(FLOAT32), recut(2)


class Method(NamedTuple):
    """A lane reads one row of x in each group of rows, and has a tuple of sums for each group and unit."""

    group: int
    products: int
    """That the tensor cores make for a group."""
    prepare: Function
    """Its bits of a block of x, to an operand."""
    decode: Function
    """Its four words of a unit, to an operand."""
    multiply: Function
    """`(x, weights)` to the block's sums."""
    gather: Function
    """Makes the sums the warp's own."""
    cells: tuple[tuple[int, int], ...]
    """The row in the group and the row in the unit of each sum, from those of the lane's first."""


def _decoder(dtype: np.dtype) -> Function:
    return strips(dtype, FLOAT32, 2, True).decode


_tops = repeat(device(lambda pair: u32(_bits(pair[0]) >> 16 | _bits(pair[1]) & 0xFFFF0000)))
_top = device(lambda x: _number(_bits(x) & 0xFFFF0000))
# Scaled up, the rest is exact for subnormals too. An infinity has none.
_raised_rest = repeat(device(lambda x: _ZERO if x == _top(x) else (x - _top(x)) * RAISED))
_rest = repeat(device(lambda x: x - _top(x)))
_joined = repeat(device(lambda sums: sums[0] + (sums[1] + sums[2]) * _LOWERED))


@device
def _pieces(x: Any) -> Any:
    rest = _raised_rest(x)
    return _tops(_in_pairs((x,))), _tops(_in_pairs((rest,))), _tops(_in_pairs((_rest(rest),)))


@cache
def by_mma(dtype: np.dtype, step: int) -> Method:
    """float32 is three bfloat16 pieces."""
    decode, mma = _decoder(dtype), narrow_mma(BFLOAT16 if dtype == FLOAT32 else dtype, BLOCK, step)
    if dtype == FLOAT32:
        prepare = device(lambda bits: _pieces(decode(bits)))
        each = repeat(device(lambda piece, a: mma(_ZEROS, a, piece)))
        multiply = device(lambda x, a: _joined(regroup(each(x, a))))
    else:
        prepare, multiply = device(lambda bits: bits), device(lambda x, a: mma(_ZEROS, a, x))
    return Method(
        8, PIECES if dtype == FLOAT32 else 1, prepare, fragments, multiply, device(lambda sums: sums), _MMA_CELLS
    )


@cache
def by_pieces_abreast() -> Method:
    """Two rows of float32 leave room among `mma`'s eight for all their pieces, so one product does for three."""
    decode, mma = _decoder(FLOAT32), narrow_mma(BFLOAT16, BLOCK, 16)
    own = repeat(
        device(lambda a, b, c, piece: a if piece == 0 else b if piece == 1 else c if piece == 2 else u32(0)), 3
    )

    @device
    def prepare(bits: Any) -> Any:
        first, second, third = _pieces(decode(bits))
        return own(first, second, third, u32(cuda.threadIdx.x >> 3 & 3))

    multiply = device(lambda x, a: times(mma(_ZEROS, a, x), _LOWERED if cuda.threadIdx.x & 3 else _ONE))
    return Method(2, 1, prepare, fragments, multiply, warp_total(4), _MMA_CELLS)


@cache
def by_arithmetic(dtype: np.dtype) -> Method:
    dots = repeat(dot)
    multiply = device(lambda x, weights: dots(weights, x))
    return Method(1, 0, _decoder(dtype), two_rows, multiply, warp_total(4), ((0, 0), (0, 8)))
