"""The warps of a block share some columns, take steps along K in turn, and add their sums in order."""

from functools import lru_cache
from typing import Any

import numpy as np
from numba import cuda

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.unroll import repeat
from nbkern.linalg.epilogue import FRAME, SIDES, STRIDES, Epilogue, alpha_reader, finisher
from nbkern.linalg.few_rows.methods import by_arithmetic, by_mma
from nbkern.linalg.few_rows.share import Operand, Share, reader
from nbkern.linalg.problem import WORDS
from nbkern.linalg.strips import line_starts, strips
from nbkern.runtime.kernel import Kernel

MOST_WARPS = 8
_REGISTERS = {8: 128, 16: 168}
"""For float32 pieces, by the rows: the most with which a scheduler holds four warps, and three."""

_ZERO, _LARGEST = np.float32(0), np.finfo(FLOAT32).max


def _plain_sum(x_type: np.dtype, weight_type: np.dtype) -> Function:
    """One thread's, over runs of K that are `span` long and `stride` apart."""
    (read_x, decode_x), (read_weight, decode_weight) = (
        strips(each, FLOAT32, 1, False) for each in (x_type, weight_type)
    )

    @device
    def plain_sum(x_at: Any, weights_at: Any, a: Any, b: Any, start: Any, span: Any, stride: Any, k: Any) -> Any:
        total = _ZERO
        while start < k:
            part = _ZERO
            for i in range(start, min(start + span, k)):
                part += (
                    decode_x(read_x(x_at + i * a[2], 0, 1))[0]
                    * decode_weight(read_weight(weights_at + i * b[2], 0, 1))[0]
                )
            total, start = total + part, start + stride
        return total

    return plain_sum


@lru_cache(maxsize=256)
def kernel(x: Operand, weights: Operand, share: Share, rows: int, on_mma: bool, epilogue: Epilogue) -> Kernel:
    x_rows, add, gather, cells = by_mma(share, rows, x.dtype, weights.dtype) if on_mma else by_arithmetic(share, rows)
    lanes, lines, run, step, width = share.lanes, share.lines, share.run, share.step, share.width
    read_weights, decode_weights = reader(weights, share, tuple(range(lines)), True)
    read_x, decode_x = reader(x, share, x_rows, False)
    zeros, warp_bytes = ((_ZERO,) * len(cells),) * len(x_rows), 4 * rows * width
    read, write = shared_load(FLOAT32, 1), shared_store(FLOAT32, 1)
    read_alpha, finish = alpha_reader(FLOAT32), finisher(epilogue)
    in_pieces, plain_sum = on_mma and FLOAT32 in (x.dtype, weights.dtype), _plain_sum(x.dtype, weights.dtype)
    add_rows, gather_all = repeat(add, 2), repeat(gather)
    put = repeat(device(lambda cell, value, at: write(at, 4 * (cell[0] * width + cell[1]), (value,))), 2)
    put_all = repeat(device(lambda row, sums, at: put(cells, sums, at + 4 * row * width)), 2)

    @cuda.jit
    def few_rows(words: Any, frame: Any, a: Any, b: Any, across: Any, splits: Any) -> None:
        (m, n, k), (outer, tile) = frame[SIDES], divide(cuda.blockIdx.x, across)
        batch, split = divide(outer, splits)
        thread, warps = i32(cuda.threadIdx.x), i32(cuda.blockDim.x >> 5)
        warp, g, t = thread >> 5, i32(u32(thread & 31) // u32(lanes)), thread & lanes - 1
        column, row, start = tile * width + g * lines, g if on_mma else 0, (split * warps + warp) * step
        (x_at, weights_at), span = line_starts(words, a, b, batch, row, column), warps * step
        columns_left, sums = i32(min(n - column, lines)), zeros
        while start < k:
            first, left = start + t * run, i32(min(k - start, step) - t * run)
            fetched = read_weights(weights_at + first * b[2], b, columns_left, left)
            xs = decode_x(read_x(x_at + first * a[2], a, i32(m - row), left))
            sums = add_rows(sums, xs, decode_weights(fetched))
            start += splits[0] * span
        sums = gather_all(sums)
        if on_mma or t == 0:
            put_all(x_rows, sums, shared_start() + warp * warp_bytes + 4 * (2 * t * width + g * lines))
        cuda.syncthreads()  # every warp's sums are there
        alpha, cell = read_alpha(words), thread
        while cell < m * width:
            total = _ZERO
            for other in range(warps):
                total += read(shared_start() + other * warp_bytes + 4 * cell)[0]
            row, column = i32(u32(cell) // u32(width)), tile * width + (cell & width - 1)
            if in_pieces and not abs(total) <= _LARGEST and column < n:  # pieces make NaN of infinity, and can overflow
                x_at, weights_at = line_starts(words, a, b, batch, row, column)
                total = plain_sum(x_at, weights_at, a, b, split * span, span, splits[0] * span, k)
            finish(total, alpha, words, frame, outer, row, column)
            cell = i32(cell + cuda.blockDim.x)

    fixed, registers = (
        (FRAME, STRIDES, STRIDES, DIVISOR, DIVISOR),
        _REGISTERS[rows] if in_pieces else None,
    )
    return Kernel(few_rows, WORDS, fixed, MOST_WARPS * WARP, registers, shared=MOST_WARPS * warp_bytes)
