"""Arithmetic on Numba's own numbers that keeps their type, raises nothing on the simulator, and minds NaN."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.approximate import exp2, log2, reciprocal, root
from nbkern.intrinsics.architecture import architecture
from nbkern.intrinsics.bits import from_bits, to_bits
from nbkern.intrinsics.define import Function, Primitive, device, numba_type, ptx, typed
from nbkern.intrinsics.scalar import as_plain, call_plain
from nbkern.intrinsics.unroll import folded, in_turn, pairwise, regroup, repeat

total = pairwise(device(lambda a, b: a + b))
"""The sum of a tuple of floats."""

added = repeat(device(lambda a, b: a + b), 2)
"""Two tuples, place by place."""

times = repeat(device(lambda value, factor: value * factor))
"""A tuple, and one factor."""

add_scaled = repeat(device(lambda so_far, value, factor: so_far + value * factor), 2)
"""A tuple, plus another times one factor."""

_add_products, _ZERO = folded(device(lambda total, pair: total + pair[0] * pair[1])), np.float32(0)
dot = device(lambda a, b: _add_products(_ZERO, regroup((a, b))))
"""Of two tuples of float32."""

either = ptx(
    "{.reg .pred go; setp.ne.b32 go, $1, 0; selp.f32 $0, $2, $3, go;}",
    types.float32,
    (types.uint32, types.float32, types.float32),
    lambda condition, one, other: one if condition else other,
)
"""Of two float32. A plain conditional becomes a branch if one of them takes some work."""

only_if = ptx(
    "{.reg .pred go; setp.ne.b32 go, $2, 0; selp.b32 $0, $1, 0, go;}",
    types.int32,
    (types.int32, types.uint32),
    lambda value, condition: value if condition else 0,
)
"""A number, or else 0. Of a plain conditional, NVVM makes branches around the loads that depend on it."""

last_marked = in_turn(device(lambda a, b: b if b[0] else a))
"""Of a tuple of `(mark, value)`, the last whose mark is true, or else the first."""


@cache
def library(name: str, dtype: np.dtype) -> Primitive:
    """The function of `math` that has this name, in `dtype`."""
    held, function, twin = numba_type(dtype), getattr(math, name), getattr(np, name)

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        return call_plain(context, builder, function, [dtype] * twin.nin, values, held)

    return typed(held, (held,) * twin.nin, emit, lambda *given: twin(*map(dtype.type, given)))


def _instruction(name: str, dtype: np.dtype, twin: Function) -> Primitive:
    held = numba_type(dtype)
    return ptx(f"{name}.f{8 * dtype.itemsize} $0, $1, $2;", held, (held, held), lambda a, b: dtype.type(twin(a, b)))


@cache
def fmin(dtype: np.dtype) -> Primitive:
    """The lesser of two floats, or the one that is not NaN."""
    return _instruction("min", dtype, np.fmin)


@cache
def fmax(dtype: np.dtype) -> Primitive:
    return _instruction("max", dtype, np.fmax)


@cache
def rounded_product(dtype: np.dtype) -> Primitive:
    """It is never fused with an addition, so every use sees the same bits."""
    return _instruction("mul.rn", dtype, np.multiply)


def _clamped(x: Any, limit: Any) -> Any:
    return -limit if x < -limit else limit if x > limit else x


max_nan = _instruction("max.NaN", FLOAT32, np.maximum)
clamp_nan = _instruction("min.NaN.xorsign.abs", FLOAT32, _clamped)


@cache
def maximum(dtype: np.dtype) -> Function:
    """The greater of two numbers, or NaN if either is."""
    portable = device(lambda a, b: a if a > b or a != a else b)
    if dtype != FLOAT32:
        return portable
    return device(lambda a, b: max_nan(a, b) if architecture() >= 80 else portable(a, b))


@cache
def finite(dtype: np.dtype) -> Function:
    """Infinity becomes the largest finite value of its sign. NaN stays."""
    largest, portable = np.finfo(dtype).max, device(_clamped)
    if dtype != FLOAT32:
        return device(lambda x: portable(x, largest))
    return device(lambda x: clamp_nan(x, largest) if architecture() >= 86 else portable(x, largest))


@cache
def quick_exp(dtype: np.dtype) -> Function:
    """In float32, two instructions. The error grows with the argument, so it suits terms beside exp(0)."""
    factor = np.float32(math.log2(math.e))
    return device(lambda x: exp2(x * factor)) if dtype == FLOAT32 else library("exp", dtype)


_LN_2 = np.float32(math.log(2))
quick_log = device(lambda x: log2(x) * _LN_2)
"""Of a float32, in two instructions."""


@cache
def quick_inverse(dtype: np.dtype) -> Function:
    return reciprocal if dtype == FLOAT32 else device(lambda x: 1 / x)


@cache
def quick_sqrt(dtype: np.dtype) -> Function:
    return root if dtype == FLOAT32 else library("sqrt", dtype)


@cache
def binade(dtype: np.dtype) -> tuple[Function, Function]:
    """The power of two at or below a magnitude, but never so large that its inverse is subnormal; and that inverse."""
    bits, number, lesser = to_bits(dtype), from_bits(dtype), fmin(dtype)
    highest = as_plain(dtype).twin(1 / np.finfo(dtype).smallest_normal)
    exponent, twice_one = bits.twin(np.inf), 2 * bits.twin(1)
    return device(lambda x: number(bits(lesser(x, highest)) & exponent)), device(lambda x: number(twice_one - bits(x)))
