"""Conversions between element types."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from nbkern.dtypes import BFLOAT16, E4M3, FLOAT16, FLOAT32, FLOAT64, FP8, Kind, as_dtype, computed_as, is_float
from nbkern.elementwise.engine import Body, Map
from nbkern.intrinsics.bits import low_bits
from nbkern.intrinsics.convert import decoder, encoder
from nbkern.intrinsics.define import Function, device
from nbkern.memory.array import Array, allocate
from nbkern.memory.layout import dense_like
from nbkern.memory.walk.copy import unchanged


def _finite_range(dtype: np.dtype) -> tuple[Any, Any]:
    if is_float(dtype):
        return -float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _clamp(source: np.dtype, target: np.dtype) -> Function:
    """Clamps a decoded value to what is finite in both types, so that the bounds are exact."""
    held = computed_as(source)
    if held.kind == "f" and target.kind in "iu" and target.itemsize >= 4:
        return device(lambda x: x)  # this conversion saturates by itself
    (held_low, held_high), (low, high) = _finite_range(held), _finite_range(target)
    exact = int if held.kind in "iu" else float
    low, high = held.type(exact(max(low, held_low))), held.type(exact(min(high, held_high)))
    return device(lambda x: low if x < low else high if x > high else x)


def _nan_carrier(source: np.dtype, target: np.dtype) -> Function:
    """A NaN's bits, which the GPU's conversions discard, as NumPy and ml_dtypes convert them."""
    had, has = int(ml_dtypes.finfo(source).nmant), int(ml_dtypes.finfo(target).nmant)
    sign_from, sign_to = 8 * source.itemsize - 1, 8 * target.itemsize - 1
    exponent, quiet = (1 << sign_to) - (1 << has), 0b111 if target == E4M3 else 1 << has - 1
    keeps = source not in FP8 and (target in (FLOAT32, FLOAT64) or (target == FLOAT16 and source != BFLOAT16))
    stays_signalling = keeps and (FLOAT16 in (source, target) or source == BFLOAT16 != target == FLOAT32)
    kept, always = (1 << had) - 1 if keeps else 0, 0 if stays_signalling else quiet
    up, down, narrow = max(has - had, 0), max(had - has, 0), low_bits(target.itemsize)

    @device
    def carry(bits: Any) -> Any:
        fraction = (bits & kept) >> down << up | always
        return narrow(narrow(bits >> sign_from) << sign_to | exponent | max(fraction, 1))

    return carry


@cache
def _converter(source: np.dtype, target: np.dtype, saturate: bool) -> Function:
    """A walk's body."""
    if source == target and not (saturate and is_float(source)):
        return unchanged
    decode, encode = decoder(source), encoder(target, computed_as(source))
    if saturate and "b" not in (source.kind, target.kind):
        unclamped, clamp = encode, _clamp(source, target)
        encode = device(lambda value: unclamped(clamp(value)))
    if not (is_float(source) and is_float(target)):
        return device(lambda bits: (encode(decode(bits[0])),))
    carry = _nan_carrier(source, target)

    @device
    def convert(bits: Any) -> Any:
        value = decode(bits[0])
        return (encode(value) if value == value else carry(bits[0]),)

    return convert


@cache
def caster(operation: str, target: np.dtype, saturate: bool = False) -> Map:
    def specialize(kinds: Sequence[Kind]) -> Body:
        source = np.dtype(kinds[0])
        if kinds[0] is int and target.kind in "iu" and not saturate:
            source = target  # so that the engine refuses a literal that does not fit
        elif kinds[0] is int and is_float(target):
            source = FLOAT64  # which takes an integer of any size
        return Body(_converter(source, target, saturate), (source,), (target,))

    return Map(operation, ("x",), specialize)


def converted(x: Array, dtype: np.dtype) -> Array:
    """`x` itself if it has this type, or else a cast, as a step of another operation."""
    if x.dtype == dtype:
        return x
    result = allocate(dense_like(x.layout, dtype))
    caster("cast", dtype).run([x], [result])
    return result


def cast(x: Any, dtype: Any, *, saturate: bool = False, out: Any = None) -> Any:
    """`x` as `dtype`, rounded once to nearest even.

    Between floats the bits are those of NumPy and `ml_dtypes`, NaN included. (`ml_dtypes` before 0.7 rounds float64
    twice, and can differ beside a tie.) A float becomes an integer by dropping its fraction, and NaN becomes 0.

    With `saturate`, whatever is beyond the type's range, infinity included, becomes its largest finite value. Without
    it, overflow gives infinity, NaN in `float8_e4m3fn`, and an unspecified integer.

    >>> nk.cast([1.06, 1000.0], "float8_e4m3fn", saturate=True).tolist()
    [1.0, 448.0]
    """
    return caster("cast", as_dtype("cast: dtype", dtype), bool(saturate)).apply((x,), out)
