"""Moves between raw bits and the number types that Numba has."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nbkern.dtypes import unsigned
from nbkern.intrinsics.define import Function, Primitive, converting, device, numba_type, typed
from nbkern.intrinsics.packs import bits_type
from nbkern.intrinsics.unroll import flatten, repeat


@cache
def low_bits(itemsize: int) -> Function:
    """The low bytes of an integer, unsigned. It also undoes Numba's widening, so that arithmetic stays 32-bit."""
    mask = (1 << 8 * itemsize) - 1
    return converting(bits_type(itemsize), lambda value: int(value) & mask)


u32 = low_bits(4)
i32 = converting(types.int32, lambda value: (int(value) + 2**31) % 2**32 - 2**31)

_u16 = low_bits(2)
_split = repeat(device(lambda word: (_u16(word), _u16(word >> 16))))
halves = device(lambda words: flatten(_split(words)))
"""The 16-bit elements in a tuple of 32-bit words."""


@cache
def from_bits(dtype: np.dtype) -> Function:
    raw, mask = unsigned(dtype.itemsize).type, (1 << 8 * dtype.itemsize) - 1

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        if dtype.kind == "b":
            return builder.icmp_unsigned("!=", values[0], values[0].type(0))
        return builder.bitcast(values[0], context.get_value_type(numba_type(dtype)))

    def twin(bits: int) -> Any:
        return np.bool_(bits & mask) if dtype.kind == "b" else raw(bits & mask).view(dtype)

    return typed(numba_type(dtype), (bits_type(dtype.itemsize),), emit, twin)


@cache
def to_bits(dtype: np.dtype) -> Primitive:
    """Converts a number to `dtype`, as C does, and gives its bits."""
    raw, mask = unsigned(dtype.itemsize), (1 << 8 * dtype.itemsize) - 1

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        return (builder.zext if dtype.kind == "b" else builder.bitcast)(values[0], ir.IntType(8 * dtype.itemsize))

    def twin(value: Any) -> int:
        return int(value) & mask if dtype.kind in "iu" else int(dtype.type(value).view(raw))

    return typed(bits_type(dtype.itemsize), (numba_type(dtype),), emit, twin)
