"""The portable product: tiles of both operands in shared memory, and a square of sums in each thread's registers."""

from functools import lru_cache
from typing import Any

import numpy as np
from numba import cuda

from nbkern.dtypes import FLOAT64
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.numbers import added
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.unroll import flatten, folded, repeat
from nbkern.linalg.epilogue import FRAME, SIDES, STRIDES, Epilogue, alpha_reader, called_off, finisher, frame_of
from nbkern.linalg.problem import WORDS, Gemm, Problem, transposed
from nbkern.linalg.split_k import in_parts
from nbkern.linalg.strips import line_starts, strips
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Kernel

_DEPTH = 16
_RUN = 16
"""Summing this many steps by themselves keeps a long K accurate."""

_SHAPES = (16, 8), (16, 4), (8, 4)
"""The threads along a tile's side, and the sums along a thread's, largest first."""


def plan(problem: Problem, gpu: Device) -> Gemm:
    batch, m, n, k = problem.sides
    for side, square in _SHAPES[problem.summed == FLOAT64 :]:
        down, across = -(-m // (side * square)), -(-n // (side * square))
        if min(m, n) >= 2 * side * square and batch * down * across >= gpu.multiprocessors:
            break
    tiles = batch * down * across
    splits = max(1, min(4 * gpu.multiprocessors // tiles, k // (_DEPTH * _RUN)))

    def launch(part: Problem) -> Gemm:
        kernel = _kernel(part.a.dtype, part.b.dtype, Epilogue.of(part), side, square)
        counts = divisor(across), divisor(down), divisor(splits)
        strides = part.a.strides, transposed(part.b).strides
        return kernel.configure(tiles * splits, side * side, frame_of(part), *strides, *counts)

    return in_parts(problem, splits, launch)


def _mover(dtype: np.dtype, summed: np.dtype, tile: int, threads: int, pitch: int) -> tuple[Function, Function]:
    """A thread's share of an operand's tile: from global memory into registers, and from there into shared memory.

    Neighbouring threads go along whichever axis is closer in memory. Strides are of the batch, the lines and K.
    """
    count, size = tile * _DEPTH // threads, summed.itemsize
    lines_apart, depths_apart = threads // _DEPTH, threads // tile
    (read, decode), turns = strips(dtype, summed, count, False), tuple(range(count))
    write = shared_store(summed, 1)
    write_all = repeat(device(lambda turn, value, at, apart: write(at, turn * apart, (value,))), 2)

    @device
    def first_place(strides: Any) -> Any:
        thread, along_k = u32(cuda.threadIdx.x), abs(strides[2]) < abs(strides[1])
        line = i32(thread // u32(_DEPTH) if along_k else thread % u32(tile))
        return along_k, line, i32(thread % u32(_DEPTH) if along_k else thread // u32(tile))

    @device
    def fetch(corner: Any, strides: Any, lines_left: Any, depth_left: Any) -> Any:
        along_k, line, depth = first_place(strides)
        lines, depths = i32(min(lines_left, tile) - line), i32(max(min(depth_left, _DEPTH), 0) - depth)
        left = (
            u32(lines + lines_apart - 1) // u32(lines_apart)
            if along_k
            else u32(depths + depths_apart - 1) // u32(depths_apart)
        )
        stride = lines_apart * strides[1] if along_k else depths_apart * strides[2]
        return read(corner + line * strides[1] + depth * strides[2], stride, i32(left if min(lines, depths) > 0 else 0))

    @device
    def keep(fetched: Any, shared: Any, strides: Any) -> None:
        along_k, line, depth = first_place(strides)
        apart = lines_apart * size if along_k else depths_apart * pitch
        write_all(turns, decode(fetched), shared + depth * pitch + line * size, apart)

    return fetch, keep


@lru_cache(maxsize=256)
def _kernel(a_type: np.dtype, b_type: np.dtype, epilogue: Epilogue, side: int, square: int) -> Kernel:
    summed, tile, threads = epilogue.summed, side * square, side * side
    size, per_pack = summed.itemsize, PACK_BYTES // summed.itemsize
    pitch = tile * size + PACK_BYTES
    tile_bytes = _DEPTH * pitch
    (fetch_a, keep_a), (fetch_b, keep_b) = (_mover(each, summed, tile, threads, pitch) for each in (a_type, b_type))
    # A thread's lines come in packs, and neighbouring threads have neighbouring packs.
    lines = tuple(i // per_pack * side * per_pack + i % per_pack for i in range(square))
    packs = tuple(line * size for line in lines[::per_pack])
    zeros = ((summed.type(0),) * square,) * square
    read, read_one, write = shared_load(summed, per_pack), shared_load(summed, 1), shared_store(summed, 1)
    read_alpha, finish, depths = alpha_reader(summed), finisher(epilogue), tuple(range(0, tile_bytes, pitch))

    take = repeat(device(lambda offset, at: read(at + offset)))
    add_row = repeat(device(lambda total, y, x: total + x * y), 2)
    add_square = repeat(device(lambda row, x, ys: add_row(row, ys, x)), 2)
    add_tiles = folded(
        device(
            lambda sums, depth, a, b: add_square(sums, flatten(take(packs, a + depth)), flatten(take(packs, b + depth)))
        )
    )
    combine = repeat(added, 2)
    put_row = repeat(device(lambda line, value, at: write(at, line * size, (value,))), 2)

    @device
    def finish_rows(
        line: Any, sums: Any, alpha: Any, words: Any, frame: Any, outer: Any, row: Any, column: Any
    ) -> None:
        """Through shared memory, so that stores are contiguous and the epilogue is in the code once for each line."""
        y, x = u32(cuda.threadIdx.x) // u32(side), u32(cuda.threadIdx.x) % u32(side)
        staged = shared_start() + i32(y) * pitch
        put_row(lines, sums, staged + i32(x) * PACK_BYTES)
        cuda.syncthreads()  # the rows are whole
        place = i32(x)
        while place < tile:
            total = read_one(staged + place * size)[0]
            finish(total, alpha, words, frame, outer, row + i32(y) * per_pack + line, column + place)
            place = i32(place + side)
        cuda.syncthreads()  # nobody still reads them

    finish_all = repeat(finish_rows, 2)

    @cuda.jit
    def tiled_gemm(words: Any, frame: Any, a: Any, b: Any, across: Any, down: Any, splits: Any) -> None:
        if called_off(words):
            return
        (m, n, k), (rest, tile_column) = frame[SIDES], divide(cuda.blockIdx.x, across)
        outer, tile_row = divide(rest, down)
        batch, split = divide(outer, splits)
        row, column, start, stride = tile_row * tile, tile_column * tile, split * _DEPTH, splits[0] * _DEPTH
        a_at, b_at = line_starts(words, a, b, batch, row, column)
        y, x = u32(cuda.threadIdx.x) // u32(side), u32(cuda.threadIdx.x) % u32(side)
        next_a = fetch_a(a_at + start * a[2], a, m - row, k - start)
        next_b = fetch_b(b_at + start * b[2], b, n - column, k - start)
        totals, parts, step = zeros, zeros, u32(0)
        while start < k:
            # One barrier does for two buffers: whoever passed it has finished with the other.
            shared = u32(shared_start() + (step & 1) * 2 * tile_bytes)
            keep_a(next_a, shared, a)
            keep_b(next_b, shared + tile_bytes, b)
            cuda.syncthreads()
            start, step = start + stride, u32(step + 1)
            next_a = fetch_a(a_at + start * a[2], a, m - row, k - start)
            next_b = fetch_b(b_at + start * b[2], b, n - column, k - start)
            parts = add_tiles(parts, depths, shared + i32(y) * PACK_BYTES, shared + tile_bytes + i32(x) * PACK_BYTES)
            if step & _RUN - 1 == 0:
                totals, parts = combine(totals, parts), zeros
        cuda.syncthreads()  # the tiles' room is free
        finish_all(lines, combine(totals, parts), read_alpha(words), words, frame, outer, row, column)

    return Kernel(
        tiled_gemm, WORDS, (FRAME, STRIDES, STRIDES, DIVISOR, DIVISOR, DIVISOR), threads, shared=4 * tile_bytes
    )
