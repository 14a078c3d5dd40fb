"""float16, bfloat16 and FP8: from bits to float32, and from float32 to bits, rounding to nearest even."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numba import types

from nbkern.dtypes import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, unsigned
from nbkern.intrinsics.architecture import OLDEST_FP8, architecture
from nbkern.intrinsics.bits import from_bits, low_bits, to_bits, u32
from nbkern.intrinsics.define import Function, Primitive, device, ptx

_float_of, _bits_of = from_bits(FLOAT32), to_bits(FLOAT32)
_u8, _u16 = low_bits(1), low_bits(2)
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_E4M3_SCALE = np.float32(256)


def _rounding(template: str, result: Any, dtype: np.dtype, largest: float = np.inf) -> Primitive:
    def twin(x: Any) -> int:
        if x != x:
            return (1 << 8 * dtype.itemsize - 1) - 1
        return int(np.float32(max(min(x, largest), -largest)).astype(dtype).view(unsigned(dtype.itemsize)))

    return ptx(template, result, (types.float32,), twin)


# The two-element forms run at four times the rate of the single ones.
_PAIR = "{{.reg .f32 zero; mov.f32 zero, 0f00000000; cvt.rn.{}x2.f32 $0, zero, $1;}}"
cvt_f16 = _rounding("cvt.rn.f16.f32 $0, $1;", types.uint16, FLOAT16)
cvt_f16x2 = _rounding(_PAIR.format("f16"), types.uint32, FLOAT16)
cvt_bf16x2 = _rounding(_PAIR.format("bf16"), types.uint32, BFLOAT16)
cvt_e4m3x2 = _rounding(_PAIR.format("satfinite.e4m3"), types.uint16, E4M3, 448)
cvt_e5m2x2 = _rounding(_PAIR.format("satfinite.e5m2"), types.uint16, E5M2, 57344)
decode_float16 = ptx(
    "cvt.f32.f16 $0, $1;", types.float32, (types.uint16,), lambda bits: np.float32(np.uint16(bits).view(FLOAT16))
)


@device
def encode_float16(x: Any) -> Any:
    return _u16(cvt_f16x2(x)) if architecture() >= 80 else cvt_f16(x)


@device
def decode_bfloat16(bits: Any) -> Any:
    return _float_of(bits << 16)


@device
def encode_bfloat16(x: Any) -> Any:
    if architecture() >= 80:
        return _u16(cvt_bf16x2(x))
    bits = _bits_of(x)
    return _u16(u32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if x == x else 0x7FFF)


@cache
def cvt_pair(dtype: np.dtype) -> Primitive:
    """Two floats to the bits of two neighbouring 16-bit ones. It takes compute capability 8.0."""
    name, one = ("f16", cvt_f16x2) if dtype == FLOAT16 else ("bf16", cvt_bf16x2)
    twin = one.twin
    return ptx(
        f"cvt.rn.{name}x2.f32 $0, $2, $1;", types.uint32, (types.float32,) * 2, lambda a, b: twin(a) | twin(b) << 16
    )


@cache
def pair_encoder(dtype: np.dtype) -> Function:
    both, one = cvt_pair(dtype), ENCODERS[dtype]
    return device(
        lambda pair: both(pair[0], pair[1]) if architecture() >= 80 else u32(one(pair[0]) | u32(one(pair[1])) << 16)
    )


@device
def decode_e4m3(bits: Any) -> Any:
    # As float16 it is the same number over 2^8, subnormals included.
    half = (bits & 0x80) << 8 | (bits & 0x7F) << 7
    return decode_float16(0x7FFF if bits & 0x7F == 0x7F else half) * _E4M3_SCALE


@device
def decode_e5m2(bits: Any) -> Any:
    return decode_float16(bits << 8)


@cache
def _encode_fp8(dtype: np.dtype) -> Function:
    info = ml_dtypes.finfo(dtype)
    dropped = 23 - int(info.nmant)
    smallest_normal = _bits_of.twin(info.smallest_normal)
    rebias = smallest_normal - (1 << 23)
    # Adding this pushes a subnormal's last kept bit to the end of a float32, so the adder does the rounding.
    aligner = np.float32(float(info.smallest_subnormal) * 2**23)
    hardware, last_finite, overflow = (
        (cvt_e4m3x2, _bits_of.twin(464), 0x7F) if dtype == E4M3 else (cvt_e5m2x2, _bits_of.twin(61440) - 1, 0x7C)
    )

    @device
    def encode(x: Any) -> Any:
        bits = _bits_of(x)
        size = u32(bits & _MAGNITUDE)
        if architecture() >= OLDEST_FP8:
            code = u32(hardware(_float_of(size)))
        elif size < smallest_normal:
            code = u32(_bits_of(_float_of(size) + aligner) - _bits_of(aligner))
        else:
            code = u32(u32(size - rebias + (1 << dropped - 1) - 1 + (size >> dropped & 1)) >> dropped)
        if size > last_finite:
            code = u32(0x7F if size > _INFINITY else overflow)
        return _u8(code | bits >> 24 & 0x80)

    return encode


DECODERS: dict[np.dtype, Function] = {
    FLOAT16: decode_float16,
    BFLOAT16: decode_bfloat16,
    E4M3: decode_e4m3,
    E5M2: decode_e5m2,
}
ENCODERS: dict[np.dtype, Function] = {
    FLOAT16: encode_float16,
    BFLOAT16: encode_bfloat16,
    E4M3: _encode_fp8(E4M3),
    E5M2: _encode_fp8(E5M2),
}
