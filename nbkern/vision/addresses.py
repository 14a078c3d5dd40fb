"""Index arithmetic in few instructions. Vision kernels have little else to do for each pixel."""

from functools import cache
from typing import Any, NamedTuple

from numba import types

from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device, ptx
from nbkern.intrinsics.division import divide
from nbkern.intrinsics.records import Int64
from nbkern.intrinsics.unroll import flatten


class Strides(NamedTuple):
    image: Int64
    channel: Int64
    row: Int64
    column: Int64


stepped = device(lambda address, count, stride: address + i32(count) * i32(stride))
"""Of 32-bit numbers."""

far = device(lambda count, stride: u32(count) * stride)
"""A count that is not negative, times a 64-bit stride. A signed one takes twice the instructions."""

_ahead = ptx("add.s64 $0, $1, $2;", types.int64, (types.int64,) * 2, lambda address, stride: address + stride)


@cache
def progression(count: int) -> Function:
    """`(address, stride)` to so many addresses. Each is one addition from the last, which NVVM would undo."""
    if count == 1:
        return device(lambda address, stride: (address,))
    rest = progression(count - 1)
    return device(lambda address, stride: flatten(((address,), rest(_ahead(address, stride), stride))))


@device
def split(index: Any, by: Any) -> Any:
    """`divide`, with signed results."""
    quotient, remainder = divide(index, by)
    return i32(quotient), i32(remainder)
