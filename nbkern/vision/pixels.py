"""How vision kernels read pixels, and what they write."""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from nbkern.dtypes import FLOAT32, FLOAT64, UINT8
from nbkern.intrinsics.bits import from_bits, i32, low_bits, to_bits, u32
from nbkern.intrinsics.convert import encoder
from nbkern.intrinsics.define import Function, device, ptx
from nbkern.intrinsics.division import divide
from nbkern.intrinsics.numbers import fmax, fmin, quick_inverse
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.unroll import recut, repeat
from nbkern.linalg.strips import Strips, joined, strips
from nbkern.memory.layout import Layout
from nbkern.reduce.engine.ports import bits_of

SOURCE, TARGET, MEANS, DEVIATIONS = range(4)
"""The words of a launch. It has the last two if it normalizes."""

_WHITE = 255
_WHOLE = np.float32(2**23)
"""From here a float32's last bit is 1, so adding it converts. The converter has an eighth of the adder's rate."""
_WHOLE_BITS = to_bits(FLOAT32).twin(_WHOLE)
_float_of, _bits_of, _byte = from_bits(FLOAT32), to_bits(FLOAT32), low_bits(1)
_from_bytes = repeat(device(lambda bits: _float_of(u32(bits) | _WHOLE_BITS) - _WHOLE))

stepped = ptx(
    "mad.wide.s32 $0, $2, $3, $1;",
    types.int64,
    (types.int64, types.int32, types.int32),
    lambda address, count, stride: int(address) + int(count) * int(stride),
)
"""`address + count * stride`, in one instruction."""


@device
def split(index: Any, by: Any) -> Any:
    """`divide`, with signed results."""
    quotient, remainder = divide(index, by)
    return i32(quotient), i32(remainder)


def held_for(target: np.dtype) -> np.dtype:
    return FLOAT64 if target == FLOAT64 else FLOAT32


def widest(most: int, itemsize: int, *multiples: int) -> int:
    """The most elements, halving from `most`, whose bytes divide all of these."""
    while most > 1 and any(each % (most * itemsize) for each in multiples):
        most //= 2
    return most


def pack_across_channels(source: Layout, target: Layout, most: int) -> int:
    """How many channels of a pixel can go in one access, in both arrays."""
    size = source.dtype.itemsize
    steps = [each.strides[axis] for each in (source, target) for axis in (0, 2, 3) if each.shape[axis] > 1]
    neighbours = source.strides[1] == target.strides[1] == size
    return widest(most, size, source.phase, target.phase, source.shape[1] * size, *steps) if neighbours else 1


@cache
def reader(dtype: np.dtype, held: np.dtype, starts: tuple[int, ...], together: int, padding: float) -> Strips:
    """Of `together` elements at each of `starts`. Those past the end are `padding`."""
    read, decode = strips(dtype, held, together, True, fill=bits_of(padding, dtype))
    return Strips(joined(read, starts), _from_bytes if (dtype, held) == (UINT8, FLOAT32) else decode)


@cache
def writer(dtype: np.dtype, starts: tuple[int, ...], together: int) -> Function:
    """`write(address, stride, left, bits)` is the reverse."""
    put, in_packs = store(dtype.itemsize, together, True), recut(together)
    each = repeat(device(lambda start, pack, at, stride, left: put(at + start * stride, pack, start < left)), 2)
    return device(lambda address, stride, left, bits: each(starts, in_packs((bits,)), address, stride, left))


@cache
def finisher(source: np.dtype, target: np.dtype, overshoots: bool) -> Function:
    """`finish(values, channel, words)` gives the bits. From bytes to floats it divides by 255 and normalizes."""
    held = held_for(target)
    (black, white), lesser, greater = map(held.type, (0, _WHITE)), fmin(held), fmax(held)
    clamp = device((lambda value: lesser(greater(value, black), white)) if overshoots else (lambda value: value))
    encode = device(lambda value: _byte(_bits_of(clamp(value) + _WHOLE))) if target == UINT8 else encoder(target, held)
    if source == target:
        encode_all = repeat(encode)
        return device(lambda values, channel, words: encode_all(values))
    size, number, inverse = held.itemsize, from_bits(held), quick_inverse(held)
    read, normalized = load(size, 1), repeat(device(lambda value, mean, factor: encode((clamp(value) - mean) * factor)))

    @device
    def finish(values: Any, channel: Any, words: Any) -> Any:
        (mean,), (deviation,) = (
            read(stepped(words[MEANS], channel, size)),
            read(stepped(words[DEVIATIONS], channel, size)),
        )
        return normalized(values, number(mean) * white, inverse(number(deviation) * white))

    return finish
