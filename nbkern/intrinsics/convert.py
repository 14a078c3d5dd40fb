"""Conversions between stored bits and values, for every element type."""

import math
from functools import cache
from typing import Any

import numpy as np

from nbkern.dtypes import FLOAT32, FLOAT64, INT32
from nbkern.intrinsics.bits import from_bits, to_bits
from nbkern.intrinsics.define import Function, Primitive, device, numba_type, ptx
from nbkern.intrinsics.narrow import DECODERS, ENCODERS

_bits_of = to_bits(FLOAT32)


def decoder(dtype: np.dtype) -> Function:
    """Bits to a value. Types narrower than float32 become float32."""
    return DECODERS.get(dtype) or from_bits(dtype)


@cache
def encoder(dtype: np.dtype, source: np.dtype) -> Function:
    """A value of type `source` to the bits of `dtype`, rounded once."""
    if dtype in ENCODERS:
        if np.can_cast(source, FLOAT32):
            return ENCODERS[dtype]
        return _chain(round_to_odd(source if source.itemsize == 8 else FLOAT64), ENCODERS[dtype])
    if source.kind == "f" and dtype.kind in "iu":
        return _chain(truncate(dtype if dtype.itemsize >= 4 else INT32, source), to_bits(dtype))
    return to_bits(dtype)


def _chain(first: Function, second: Function) -> Function:
    return device(lambda value: second(first(value)))


def _suffix(dtype: np.dtype) -> str:
    return f"{dtype.kind.replace('i', 's')}{8 * dtype.itemsize}"


@cache
def truncate(dtype: np.dtype, source: np.dtype) -> Primitive:
    """A float to a 32- or 64-bit integer, toward zero. Values out of range saturate, and NaN gives 0."""
    limits = np.iinfo(dtype)

    def twin(x: Any) -> Any:
        return dtype.type(0 if x != x else math.trunc(max(min(float(x), limits.max), limits.min)))

    to, of = _suffix(dtype), _suffix(source)
    template = f"{{.reg .pred ok; setp.num.{of} ok, $1, $1; cvt.rzi.{to}.{of} $0, $1; selp.{to} $0, $0, 0, ok;}}"
    return ptx(template, numba_type(dtype), (numba_type(source),), twin)


@cache
def round_to_odd(source: np.dtype) -> Function:
    """A 64-bit number to float32, with the last bit set if any was lost, so that a second rounding is exact."""

    def directed(mode: str, away: float) -> Function:
        def twin(x: Any) -> Any:
            exact, nearest = source.type(x).item(), np.float32(x)
            beyond = float(nearest) > exact if away < 0 else float(nearest) < exact
            return np.nextafter(nearest, np.float32(away)) if beyond else nearest

        return ptx(f"cvt.{mode}.f32.{_suffix(source)} $0, $1;", numba_type(FLOAT32), (numba_type(source),), twin)

    down, up = directed("rm", -math.inf), directed("rp", math.inf)

    @device
    def odd(x: Any) -> Any:
        below = down(x)
        return below if _bits_of(below) & 1 else up(x)

    return odd
