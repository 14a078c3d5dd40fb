"""Units to a dense matrix. A warp decodes a unit."""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda, types

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.convert import encoder
from nbkern.intrinsics.define import device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.mma import g_and_t
from nbkern.intrinsics.packs import PACK_BYTES, load, store
from nbkern.intrinsics.unroll import recut, repeat
from nbkern.linalg.ternary.units import (
    BLOCK,
    DECODED,
    RUN,
    UNIT_BYTES,
    UNIT_ROWS,
    run_starts,
    scales_of,
    two_rows,
    unit_reader,
    units_down,
)
from nbkern.memory.layout import Layout
from nbkern.runtime.kernel import Kernel, Launch

_WARPS = 4


def expander(into: Layout) -> Launch:
    """For the addresses of the units, and of a matrix with aligned rows that is not empty."""
    (n, k), kernel = into.shape, _kernel(into.dtype)
    down, across = units_down(n), k // BLOCK
    return kernel.configure(-(-down * across // _WARPS), kernel.threads, n, into.strides[0], down, divisor(across))


@cache
def _kernel(dtype: np.dtype) -> Kernel:
    size, encode, read = dtype.itemsize, encoder(dtype, FLOAT32), unit_reader(load(4, 4, True), load(4, 1, True))
    count = PACK_BYTES // size
    starts, in_packs, write = run_starts(count), recut(count), store(size, count, True)
    scaled = repeat(device(lambda value, scale: encode(value * scale)))
    write_row = repeat(device(lambda start, pack, at, inside: write(at + start * size, pack, inside)), 2)

    @device
    def write_half(row: Any, values: Any, scale: Any, at: Any, between: Any, left: Any) -> None:
        write_row(starts, in_packs((scaled(values, scale),)), at + row * between, row < left)

    write_halves = repeat(write_half, 3)

    @cuda.jit
    def expand_ternary(words: Any, n: Any, between: Any, down: Any, across: Any) -> None:
        unit, block = divide(cuda.blockIdx.x * _WARPS + (cuda.threadIdx.x >> 5), across)
        if unit < down:
            (g, t), (codes, scales) = g_and_t(), read(words[0] + (block * down + unit) * UNIT_BYTES, True)
            row = unit * UNIT_ROWS + g
            to = words[1] + row * between + (block * BLOCK + t * RUN) * size
            write_halves((0, 8), two_rows(codes), scales_of(scales, DECODED), to, between, n - row)

    return Kernel(expand_ternary, 2, (*[types.int64] * 3, DIVISOR), 32 * _WARPS)
