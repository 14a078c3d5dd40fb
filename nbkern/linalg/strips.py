"""Runs of elements of a matrix, which may cross its edge."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dtypes import computed_as
from nbkern.intrinsics.bits import halves
from nbkern.intrinsics.convert import decoder
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import load
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import flatten, repeat
from nbkern.linalg.problem import A, B


class Strips(NamedTuple):
    """In two steps, so that a kernel can do something else while the bits are on their way."""

    read: Function
    """`(address, stride, left)` to the bits of a strip, whose elements after the first `left` are zero, or a fill."""
    decode: Function
    """The bits of one strip, or of several joined, to values."""


@device
def line_starts(words: Any, a: Any, b: Any, batch: Any, row: Any, column: Any) -> Any:
    """Of a row of `a` and a column of `b`, given each one's strides along the batch, the lines and K."""
    return words[A] + batch * a[0] + row * a[1], words[B] + batch * b[0] + column * b[1]


@cache
def decoding(dtype: np.dtype, to: np.dtype, paired: bool) -> Function:
    """A tuple of bits to values. If `paired`, each item is two 16-bit elements."""
    own, convert = decoder(dtype), as_plain(to)
    decode = repeat(own if computed_as(dtype) == to else device(lambda bits: convert(own(bits))))
    return device(lambda words: decode(halves(words))) if paired else decode


@cache
def strips(dtype: np.dtype, to: np.dtype, count: int, packed: bool, line: bool = False, fill: int = 0) -> Strips:
    """Of `count` elements. `packed` is for rows that are `in_packs`, and `line` and `fill` are `load`'s."""
    size = dtype.itemsize
    if not packed:
        one, places = load(size, 1, True, fill, line=line), tuple(range(count))
        each = repeat(device(lambda i, address, stride, left: one(address + i * stride, i < left)[0]))
        return Strips(
            device(lambda address, stride, left: each(places, address, stride, left)), decoding(dtype, to, False)
        )
    paired = size == 2 and count > 1  # two stay in one register until they are decoded
    pack = load(size << paired, count >> paired, True, fill | fill << 16 * paired, line=line)
    read = device(lambda address, stride, left: pack(address, left > 0))
    return Strips(read, decoding(dtype, to, paired))


def joined(read: Function, starts: tuple[int, ...]) -> Function:
    """A `read` of the strips that start at these places along one line."""
    each = repeat(device(lambda start, address, stride, left: read(address + start * stride, stride, left - start)))
    return device(lambda address, stride, left: flatten(each(starts, address, stride, left)))
