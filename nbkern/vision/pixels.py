"""How vision kernels read pixels, and what they write."""

from functools import cache
from typing import Any

import numpy as np

from nbkern.dtypes import FLOAT32, FLOAT64, HALVES, UINT8
from nbkern.intrinsics.bits import from_bits, halves, low_bits, to_bits, u32
from nbkern.intrinsics.convert import encoder
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.narrow import pair_encoder
from nbkern.intrinsics.numbers import fmax, fmin, quick_inverse
from nbkern.intrinsics.packs import PACK_BYTES, load, store
from nbkern.intrinsics.unroll import recut, repeat
from nbkern.linalg.strips import Strips, joined, strips
from nbkern.memory.layout import Layout
from nbkern.reduce.engine.ports import bits_of
from nbkern.vision.addresses import stepped

SOURCE, TARGET, MEANS, DEVIATIONS = range(4)
"""The words of a launch. It has the last two if it normalizes."""

_MOST_TOGETHER = 8
_WHITE = 255
_WHOLE = np.float32(2**23)
"""From here a float32's last bit is 1, so adding it converts. The converter has an eighth of the adder's rate."""
_WHOLE_BITS = to_bits(FLOAT32).twin(_WHOLE)
_float_of, _bits_of, _byte = from_bits(FLOAT32), to_bits(FLOAT32), low_bits(1)
_from_bytes = repeat(device(lambda bits: _float_of(u32(bits) | _WHOLE_BITS) - _WHOLE))


def word_count(source: np.dtype, target: np.dtype) -> int:
    return MEANS if source == target else DEVIATIONS + 1


def held_for(target: np.dtype) -> np.dtype:
    """Unlike `computed_as`, a float even for bytes."""
    return FLOAT64 if target == FLOAT64 else FLOAT32


def widest(most: int, itemsize: int, *multiples: int) -> int:
    """The most elements, halving from `most`, whose bytes divide all of these."""
    while most > 1 and any(each % (most * itemsize) for each in multiples):
        most //= 2
    return most


def pack_width(itemsize: int, *multiples: int) -> int:
    """The elements in one access. Pairs are left out, so that there are fewer kernels."""
    width = widest(min(PACK_BYTES // itemsize, _MOST_TOGETHER), itemsize, *multiples)
    return 1 if width == 2 and itemsize < 8 else width


def pack_across_channels(source: Layout, target: Layout) -> int:
    """How many channels of a pixel can go in one access, in both arrays."""
    size = source.dtype.itemsize
    steps = [each.strides[axis] for each in (source, target) for axis in (0, 2, 3) if each.shape[axis] > 1]
    neighbours = source.strides[1] == target.strides[1] == size
    return pack_width(size, source.phase, target.phase, source.shape[1] * size, *steps) if neighbours else 1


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
def encoding(dtype: np.dtype, count: int) -> Function:
    """So many values to their bits. Bytes are rounded to nearest, and must be in range."""
    if dtype in HALVES and count % 2 == 0:
        in_pairs, encode = recut(2), repeat(pair_encoder(dtype))
        return device(lambda values: halves(encode(in_pairs((values,)))))
    return repeat(
        device(lambda value: _byte(_bits_of(value + _WHOLE))) if dtype == UINT8 else encoder(dtype, held_for(dtype))
    )


@cache
def finisher(source: np.dtype, target: np.dtype, count: int) -> Function:
    """`finish(values, statistics)` gives the bits. Bytes are clamped, and normalized if they become floats."""
    held, encode = held_for(target), encoding(target, count)
    (black, white), lesser, greater = map(held.type, (0, _WHITE)), fmin(held), fmax(held)
    clamped, normalizes = source == UINT8, source != target

    @device
    def finish(value: Any, statistics: Any) -> Any:
        value = lesser(greater(value, black), white) if clamped else value
        return value * statistics[0] + statistics[1] if normalizes else value

    finish_all = repeat(finish)
    return device(lambda values, statistics: encode(finish_all(values, statistics)))


@cache
def statistics_reader(source: np.dtype, target: np.dtype) -> Function:
    """`read(words, channel)` gives the factor and the term that divide a byte by 255 and normalize it."""
    held = held_for(target)
    size, number, inverse, share = held.itemsize, from_bits(held), quick_inverse(held), held.type(1 / _WHITE)
    read = load(size, 1)

    @device
    def statistics(words: Any, channel: Any) -> Any:
        factor = inverse(number(read(stepped(words[DEVIATIONS], channel, size))[0]))
        return factor * share, -number(read(stepped(words[MEANS], channel, size))[0]) * factor

    return statistics if source != target else device(lambda words, channel: (share, share))
