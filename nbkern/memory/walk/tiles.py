"""The walk for inputs that run across the output: a block turns a tile of each in shared memory.

The output runs along x and the turned inputs along y, so both are reached in whole runs of memory.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba import cuda, types

from nbkern.intrinsics.bits import i32, low_bits, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.packs import PACK_BYTES, bits_type, load, store
from nbkern.intrinsics.unroll import across, regroup, repeat
from nbkern.memory.walk.access import locator
from nbkern.memory.walk.nest import Nest
from nbkern.memory.walk.operand import Operand
from nbkern.runtime.kernel import Kernel, Launch

THREADS = 256
TILE = 4096
SMALLEST_PLANE = 1024
"""Below this a plane stays in the L1 cache, which does the turning."""

_HEIGHTS = (64, 16, 256, 4, 1024)
_SHARED_BYTES = 48 << 10
_BANKS = 32


def _innermost(strides: Sequence[int]) -> int:
    return min(range(len(strides)), key=lambda axis: abs(strides[axis]) or math.inf)


def crossing_axis(nest: Nest, inputs: int) -> int | None:
    """The axis along which an input runs, if that is not the output's and tiles will pay."""
    axes = (_innermost(strides) for strides in nest.strides[:inputs] if strides[0])
    return next((axis for axis in axes if axis and nest.lengths[0] * nest.lengths[axis] >= SMALLEST_PLANE), None)


def _pitch(height: int) -> int:
    """A tile row's length in shared memory, padded so that a warp's column lands in different banks."""
    return TILE // height + max(1, _BANKS // height)


def _pack_width(operands: Sequence[Operand], phases: Sequence[int], nest: Nest, axis: int) -> int:
    """The widest pack in which all these operands can be reached along `axis`."""
    width = PACK_BYTES // max(operand.itemsize for operand in operands)
    for operand, phase, strides in zip(operands, phases, nest.strides, strict=True):
        others = (phase, *strides[:axis], *strides[axis + 1 :])
        width = math.gcd(width, nest.lengths[axis], *(step // operand.itemsize for step in others))
        width = width if strides[axis] == operand.itemsize else 1
    return width


def plan_tiles(body: Function, nest: Nest, operands: Sequence[Operand], inputs: int, axis: int) -> Launch:
    plane, batch = nest.select((0, axis)), nest.select([a for a in range(1, len(nest.lengths)) if a != axis]).padded()
    columns, rows = plane.lengths
    # A square tile, unless a thin one wastes far less.
    height = min(_HEIGHTS, key=lambda h: -(-rows // h) * -(-columns * h // TILE) * (1 if h == _HEIGHTS[0] else 1.3))
    crossing = [k for k in range(inputs) if nest.strides[k][0] and _innermost(nest.strides[k]) == axis]
    word = max(4, *(operands[k].itemsize for k in crossing))
    turned = tuple(crossing[: _SHARED_BYTES // (word * height * _pitch(height))])
    straight = [
        k
        for k, operand in enumerate(operands)
        if k not in turned and not operand.by_value and (k >= inputs or nest.strides[k][0])
    ]

    def width_of(chosen: Sequence[int], along: int, most: int) -> int:
        part = Nest(nest.lengths, tuple(nest.strides[k] for k in chosen), ())
        phases = [operands[k].phase + nest.offsets[k] for k in chosen]
        return min(most, _pack_width([operands[k] for k in chosen], phases, part, along))

    widths = width_of(straight, 0, TILE // height), width_of(turned, axis, height)
    kinds = tuple(
        (
            operand.itemsize,
            "value" if operand.by_value else "pack" if k in straight else "turn" if k in turned else "repeat",
        )
        for k, operand in enumerate(operands)
    )
    across_x, across_y = -(-columns * height // TILE), -(-rows // height)
    return _kernel(body, kinds, inputs, height, *widths, len(batch.lengths)).configure(
        across_x * across_y * batch.size,
        THREADS,
        plane.strides,
        batch.strides,
        tuple(map(divisor, batch.lengths)),
        divisor(across_x),
        divisor(across_y),
        columns,
        rows,
    )


@cache
def _placer(length: int, width: int) -> Function:
    """`place(at)` is the line of a tile that its pack number `at` is in, and the pack's start along that line.

    A thread's pack in a turn is at `place(thread) + place(turn * THREADS)`. Kept apart, the second is a constant.
    """
    per_line = length // width
    shift = per_line.bit_length() - 1
    return device(lambda at: (u32(at >> shift), u32((at & per_line - 1) * width)))


@cache
def _stager(itemsize: int, slot: int, height: int, width: int) -> Function:
    """`stage(corner, steps, shared, thread, columns, rows)` brings one input's tile into shared memory."""
    start, pitch, place = slot * height * _pitch(height), _pitch(height), _placer(height, width)
    turns, load_pack = tuple(range(TILE // (THREADS * width))), load(itemsize, width)
    nothing = (np.dtype(f"u{itemsize}").type(0),) * width

    @device
    def fetch(turn: Any, first: Any, steps: Any, columns: Any, rows: Any) -> Any:
        x, y = place(turn * THREADS)
        return load_pack(first + x * steps[0] + y * steps[1]) if (i32(x) < columns) & (i32(y) < rows) else nothing

    @device
    def put(turn: Any, pack: Any, shared: Any, first: Any) -> None:
        x, y = place(turn * THREADS)
        for lane in range(width):
            shared[u32(first + (y + lane) * pitch + x)] = pack[lane]

    fetch_all, put_all = repeat(fetch, len(turns)), repeat(put, len(turns), 2)

    @device
    def stage(corner: Any, steps: Any, shared: Any, thread: Any, columns: Any, rows: Any) -> None:
        x, y = place(thread)
        packs = fetch_all(turns, corner + x * steps[0] + y * steps[1], steps, i32(columns - x), i32(rows - y))
        put_all(turns, packs, shared, u32(start + y * pitch + x))

    return stage


@device
def _no_staging(corner: Any, steps: Any, shared: Any, thread: Any, columns: Any, rows: Any) -> None:
    pass


@cache
def _reader(itemsize: int, kind: str, slot: int, height: int, width: int) -> Function:
    """`read(first, steps, shared, staged, x, y)` is an input's pack that lies (x, y) from the thread's first."""
    start, pitch, lanes, narrow = (
        slot * height * _pitch(height),
        _pitch(height),
        tuple(range(width)),
        low_bits(itemsize),
    )
    load_pack, load_one, copies = (
        load(itemsize, width),
        load(itemsize, 1),
        repeat(device(lambda lane, bits: bits), width),
    )
    take = repeat(device(lambda lane, shared, at: narrow(shared[u32(at + lane)])), width)
    return device(
        {
            "turn": lambda first, steps, shared, staged, x, y: take(lanes, shared, staged + start + y * pitch + x),
            "pack": lambda first, steps, shared, staged, x, y: load_pack(first + x * steps[0] + y * steps[1]),
            "repeat": lambda first, steps, shared, staged, x, y: copies(lanes, load_one(first + y * steps[1])[0]),
            "value": lambda first, steps, shared, staged, x, y: copies(lanes, narrow(first)),
        }[kind]
    )


@cache
def _writer(itemsize: int, width: int) -> Function:
    store_pack = store(itemsize, width)
    return device(lambda first, steps, pack, x, y: store_pack(first + x * steps[0] + y * steps[1], pack))


@lru_cache(maxsize=1024)
def _kernel(
    body: Function, kinds: tuple[tuple[int, str], ...], inputs: int, height: int, x_width: int, y_width: int, rank: int
) -> Kernel:
    turned = [k for k, (_, kind) in enumerate(kinds) if kind == "turn"]
    slots = [turned.index(k) if k in turned else 0 for k in range(inputs)]
    word, words_shared = bits_type(max(4, *(kinds[k][0] for k in turned))), len(turned) * height * _pitch(height)
    stagers = (_stager(kinds[k][0], slots[k], height, y_width) if k in turned else _no_staging for k in range(inputs))
    stage = across(tuple(stagers), 2)
    read = across(tuple(_reader(*kinds[k], slots[k], height, x_width) for k in range(inputs)), 2)
    write = across(tuple(_writer(itemsize, x_width) for itemsize, _ in kinds[inputs:]), 3)
    compute, locate, breadth, pitch = repeat(body, x_width), locator(rank), TILE // height, _pitch(height)
    place, turns = _placer(breadth, x_width), tuple(range(TILE // (THREADS * x_width)))
    nothing = tuple((np.dtype(f"u{itemsize}").type(0),) * x_width for itemsize, _ in kinds[:inputs])
    planes_of = repeat(
        device(lambda at, strides, lengths, plane: at + locate(strides, lengths, plane)[0]), len(kinds), 2
    )
    moved = repeat(device(lambda at, steps, x, y: at + x * steps[0] + y * steps[1]), len(kinds), 2)

    @device
    def fetch(turn: Any, firsts: Any, steps: Any, shared: Any, staged: Any, columns: Any, rows: Any) -> Any:
        y, x = place(turn * THREADS)
        inside = (i32(x) < columns) & (i32(y) < rows)
        return x, y, inside, read(firsts[:inputs], steps[:inputs], shared, staged, x, y) if inside else nothing

    @device
    def finish(fetched: Any, firsts: Any, steps: Any) -> None:
        x, y, inside, loaded = fetched
        if inside:
            write(firsts[inputs:], steps[inputs:], regroup(compute(regroup(loaded))), x, y)

    fetch_all, finish_all = repeat(fetch, len(turns)), repeat(finish, len(turns))

    @cuda.jit
    def walk_tiles(
        words: Any, steps: Any, strides: Any, lengths: Any, across_x: Any, across_y: Any, columns: Any, rows: Any
    ) -> None:
        shared = cuda.shared.array(words_shared, word)
        rest, tile_x = divide(cuda.blockIdx.x, across_x)
        plane, tile_y = divide(rest, across_y)
        left, top, thread = u32(tile_x * breadth), u32(tile_y * height), u32(cuda.threadIdx.x)
        corners = moved(planes_of(words, strides, lengths, plane), steps, left, top)
        stage(corners[:inputs], steps[:inputs], shared, thread, i32(columns - left), i32(rows - top))
        cuda.syncthreads()  # a thread reads what others staged
        y, x = place(thread)
        firsts = moved(corners, steps, x, y)
        fetched = fetch_all(turns, firsts, steps, shared, y * pitch + x, i32(columns - left - x), i32(rows - top - y))
        finish_all(fetched, firsts, steps)

    steps, strides = (types.UniTuple(types.UniTuple(types.int64, n), len(kinds)) for n in (2, rank))
    fixed = (steps, strides, types.UniTuple(DIVISOR, rank), DIVISOR, DIVISOR, types.uint32, types.uint32)
    return Kernel(walk_tiles, len(kinds), fixed, THREADS)
