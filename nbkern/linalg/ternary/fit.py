"""The least-squares fit of one scale and 128 codes to a block of weights.

If the c largest magnitudes are to be non-zero, the best scale is their mean, and the squared error falls by their sum
squared, over c. So the fit sorts the magnitudes and tries every c.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import cuda, types

from nbkern.dtypes import FLOAT16, FLOAT32, FLOAT64, UINT8
from nbkern.intrinsics.convert import encoder
from nbkern.intrinsics.define import device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.narrow import decode_float16
from nbkern.intrinsics.packs import store
from nbkern.intrinsics.scalar import as_plain
from nbkern.linalg.strips import strips
from nbkern.linalg.ternary.formats import CODE_BYTES, FORMATS, PLAIN
from nbkern.linalg.ternary.units import BLOCK
from nbkern.memory.array import Array, allocate
from nbkern.memory.layout import dense_layout
from nbkern.runtime.kernel import Kernel

_THREADS = 64
_BLOCK_BYTES = FORMATS[PLAIN].size(BLOCK)
_put_byte, _put_half = store(1, 1), store(2, 1)


def fitted(w: Array) -> Array:
    """Blocks in the plain format. A block that is not finite gets NaN for its scale."""
    count = w.size // BLOCK
    blocks = allocate(dense_layout((count * _BLOCK_BYTES,), UINT8))
    if count:
        launch = _kernel(w.dtype).configure(
            -(-count // _THREADS), _THREADS, w.strides, divisor(w.shape[1] // BLOCK), count
        )
        launch(w.address, blocks.address)
    return blocks


@device
def _sort_downwards(values: Any) -> None:
    """Shell's sort."""
    for gap in (57, 23, 10, 4, 1):
        for start in range(gap, BLOCK):
            value, place = values[start], start
            while place >= gap and values[place - gap] < value:
                values[place], place = values[place - gap], place - gap
            values[place] = value


@cache
def _kernel(dtype: np.dtype) -> Kernel:
    held = FLOAT64 if dtype == FLOAT64 else FLOAT32
    (read, decode), encode, plain = strips(dtype, held, 1, False), encoder(FLOAT16, held), as_plain(held)
    number, (zero, infinity, nan) = held.type, np.array([0, math.inf, math.nan], held)

    @cuda.jit
    def fit_ternary(words: Any, strides: Any, across: Any, count: Any) -> None:
        index = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        if index >= count:
            return
        row, block = divide(index, across)
        at, to = words[0] + row * strides[0] + block * BLOCK * strides[1], words[1] + index * _BLOCK_BYTES
        sizes, finite = cuda.local.array(BLOCK, number), True
        for column in range(BLOCK):
            sizes[column] = abs(decode(read(at + column * strides[1], 0, 1))[0])
            finite &= sizes[column] < infinity
        _sort_downwards(sizes)
        whole, best, scale = zero, zero, zero
        for last in range(BLOCK):
            whole += sizes[last]
            mean = whole / plain(last + 1)
            if whole * mean > best:
                best, scale = whole * mean, mean
        bits = encode(scale if finite else nan)
        _put_half(to + CODE_BYTES, (bits,))
        rounded = plain(decode_float16(bits))
        for byte in range(CODE_BYTES):
            packed = 0
            for slot in range(4):
                weight = decode(read(at + (4 * byte + slot) * strides[1], 0, 1))[0]
                code = (2 if weight > zero else 0) if abs(weight + weight) > rounded > zero else 1
                packed |= code << 2 * slot
            _put_byte(to + byte, (packed,))

    return Kernel(fit_ternary, 2, (types.UniTuple(types.int64, 2), DIVISOR, types.int64), _THREADS)
