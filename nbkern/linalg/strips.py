"""Runs of elements of a matrix, which may cross its edge."""

from functools import cache

import numpy as np

from nbkern.dtypes import computed_as
from nbkern.intrinsics.convert import decoder
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import load
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import repeat


@cache
def strip_reader(itemsize: int, count: int, packed: bool, last: bool = False) -> Function:
    """`f(address, stride, left)` gives the bits of `count` elements, and zero for those after the first `left`.

    `packed` is for rows that are `in_packs`.
    """
    read, places = load(itemsize, count if packed else 1, True, 0, last), tuple(range(count))
    if packed:
        return device(lambda address, stride, left: read(address, left > 0))
    each = repeat(device(lambda i, address, stride, left: read(address + i * stride, i < left)[0]))
    return device(lambda address, stride, left: each(places, address, stride, left))


@cache
def strip_decoder(dtype: np.dtype, to: np.dtype) -> Function:
    decode, convert = decoder(dtype), as_plain(to)
    return repeat(decode if computed_as(dtype) == to else device(lambda bits: convert(decode(bits))))
