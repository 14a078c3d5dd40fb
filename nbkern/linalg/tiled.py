"""The portable product: tiles of both operands in shared memory, and a square of results in each thread."""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda, types

from nbkern.dispatch.scalars import float_word
from nbkern.dtypes import computed_as
from nbkern.intrinsics.bits import from_bits, u32
from nbkern.intrinsics.convert import decoder, encoder
from nbkern.intrinsics.define import device, numba_type
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.unroll import repeat
from nbkern.linalg.problem import Gemm, Problem
from nbkern.runtime.kernel import Kernel

SQUARE = 4
DEPTH = 16
_DEPTH_BITS = 4


def plan(problem: Problem) -> Gemm:
    (batch, m, n), k = problem.c.shape, problem.a.shape[2]
    side = 16 if min(m, n) >= 128 else 8
    down, across = -(-m // (side * SQUARE)), -(-n // (side * SQUARE))
    # Each operand as (between batches, along its own side of the tile, along k).
    a, b = problem.a.strides, (problem.b.strides[0], problem.b.strides[2], problem.b.strides[1])
    launch = _kernel(problem.a.dtype, problem.c.dtype, side).configure(
        batch * down * across,
        side * side,
        a,
        b,
        problem.c.strides,
        m,
        n,
        k,
        divisor(across),
        divisor(down),
        problem.relu,
    )
    summed = computed_as(problem.a.dtype)
    word = float_word(summed)
    return lambda a, b, c, bias, alpha, beta: launch(a, b, c, bias, word(alpha), word(beta))


@cache
def _kernel(operand: np.dtype, result: np.dtype, side: int) -> Kernel:
    summed, tile, threads = computed_as(operand), side * SQUARE, side * side
    zero, scale, held, result_size = summed.type(0), from_bits(summed), numba_type(summed), result.itemsize
    load_operand, decode_operand = load(operand.itemsize, 1), decoder(operand)
    load_result, decode_result = load(result_size, 1), decoder(result)
    store_result, encode_result = store(result_size, 1), encoder(result, summed)
    lines, cells, tile_shape = tuple(range(SQUARE)), tuple(range(SQUARE * SQUARE)), (DEPTH, tile + 1)
    zeros = (zero,) * len(cells)

    @device
    def stage(shared: Any, corner: Any, strides: Any, lines_left: Any, depth_left: Any) -> None:
        for turn in range(tile * DEPTH // threads):
            # Neighbouring threads go along whichever axis is closer in memory.
            at = u32(cuda.threadIdx.x + turn * threads)
            along_k = abs(strides[2]) < abs(strides[1])
            line, depth = (at // u32(DEPTH), at % u32(DEPTH)) if along_k else (at % u32(tile), at // u32(tile))
            value = zero
            if u32(line) < lines_left and u32(depth) < depth_left:
                value = decode_operand(load_operand(corner + line * strides[1] + depth * strides[2])[0])
            shared[depth, line] = value

    @device
    def finish(
        cell: Any, total: Any, words: Any, c: Any, corner: Any, row: Any, column: Any, m: Any, n: Any, relu: Any
    ) -> None:
        row, column = row + (cell >> 2) * side, column + (cell & 3) * side
        if row < m and column < n:
            at, value, beta = corner + row * c[1] + column * c[2], scale(words[4]) * total, scale(words[5])
            if beta != zero:
                value += beta * decode_result(load_result(at)[0])
            if words[3]:
                value += decode_result(load_result(words[3] + column * result_size)[0])
            store_result(at, (encode_result(zero if relu and value <= zero else value),))

    take = repeat(device(lambda line, shared, depth, first: shared[depth, u32(first + line * side)]))
    accumulate = repeat(device(lambda cell, total, x, y: total + x[cell >> 2] * y[cell & 3]), 2)
    combine, finish_all = repeat(device(lambda total, part: total + part), 2), repeat(finish, 2)

    @cuda.jit
    def gemm(words: Any, a: Any, b: Any, c: Any, m: Any, n: Any, k: Any, across: Any, down: Any, relu: Any) -> None:
        a_tile = cuda.shared.array(tile_shape, held)
        b_tile = cuda.shared.array(tile_shape, held)
        rest, tile_column = divide(cuda.blockIdx.x, across)
        batch, tile_row = divide(rest, down)
        row, column = tile_row * tile, tile_column * tile
        y, x = u32(u32(cuda.threadIdx.x) // u32(side)), u32(u32(cuda.threadIdx.x) % u32(side))
        totals = zeros
        for step in range((k + DEPTH - 1) >> _DEPTH_BITS):
            start = step * DEPTH
            stage(a_tile, words[0] + batch * a[0] + row * a[1] + start * a[2], a, m - row, k - start)
            stage(b_tile, words[1] + batch * b[0] + column * b[1] + start * b[2], b, n - column, k - start)
            cuda.syncthreads()  # the tiles are whole
            parts = zeros  # summing each tile on its own keeps a long k accurate
            for depth in range(DEPTH):
                parts = accumulate(cells, parts, take(lines, a_tile, depth, y), take(lines, b_tile, depth, x))
            totals = combine(totals, parts)
            cuda.syncthreads()  # nobody still reads them
        finish_all(cells, totals, words, c, words[2] + batch * c[0], row + y, column + x, m, n, relu)

    strides = types.UniTuple(types.int64, 3)
    return Kernel(gemm, 6, (*[strides] * 3, *[types.int64] * 3, DIVISOR, DIVISOR, types.uint32), threads)
