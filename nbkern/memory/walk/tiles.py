"""The walk for inputs that run across the output: a block turns a tile of each in shared memory.

The output runs along x and the turned inputs along y, so both are reached in whole runs of memory.

Two blocks that each write part of one 32-byte sector lose a quarter of the bandwidth. So where the output's rows are
not aligned, tiles overlap by a halo of one sector, and each row is shared out between them at a sector's edge.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from numba import cuda, types

from nbkern.dtypes import unsigned
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.packs import PACK_BYTES, SECTOR_BYTES, bits_type
from nbkern.intrinsics.unroll import across, regroup, repeat
from nbkern.memory.walk.access import locator
from nbkern.memory.walk.nest import Nest
from nbkern.memory.walk.operand import Operand
from nbkern.memory.walk.tile_access import (
    THREADS,
    Route,
    Tile,
    TilePort,
    no_staging,
    placers,
    reader,
    stager,
    writer,
)
from nbkern.runtime.kernel import Kernel, Launch

_SQUARE, _BROAD = Tile(64, 64), Tile(128, 32)
_SPANNING = tuple(Tile(side, 4096 // side) for side in (4, 8, 16, 32, 128, 256, 512, 1024))
"""One of these is used only if it spans a whole short axis. Cutting that would leave blocks scraps of lines."""
_SHARED_BYTES = 48 << 10


def _innermost(strides: Sequence[int]) -> int:
    return min(range(len(strides)), key=lambda axis: abs(strides[axis]) or math.inf)


def crossing_axes(nest: Nest, inputs: int) -> list[int]:
    """The axes along which inputs run, other than the output's."""
    return [axis for strides in nest.strides[:inputs] if strides[0] and (axis := _innermost(strides))]


def _alignment(nest: Nest, operands: Sequence[Operand], k: int, axis: int, most: int) -> int:
    """How many elements, up to `most`, every run of operand `k` along `axis` is aligned to. 1 if they have gaps."""
    size, strides = operands[k].itemsize, nest.strides[k]
    others = operands[k].phase + nest.offsets[k], *strides[:axis], *strides[axis + 1 :]
    return math.gcd(most, *(step // size for step in others)) if strides[axis] == size else 1


def _choose_tile(nest: Nest, operands: Sequence[Operand], inputs: int, axis: int) -> tuple[Tile, int]:
    """The tile and its halo."""
    columns, rows, size = nest.lengths[0], nest.lengths[axis], operands[inputs].itemsize

    sector = SECTOR_BYTES // size
    ragged = nest.strides[inputs][0] == size and _alignment(nest, operands, inputs, 0, sector) < sector

    def count(tile: Tile) -> int:
        return -(-columns // tile.breadth) * -(-rows // tile.height)

    def spans(tile: Tile) -> bool:
        narrow = tile.breadth < _SQUARE.breadth
        return columns <= tile.breadth <= _BROAD.breadth or (
            rows <= tile.height <= _BROAD.breadth and not (ragged and narrow)
        )

    tile = min((_SQUARE, *filter(spans, _SPANNING)), key=lambda each: count(each) * (1.05 if each is _SQUARE else 1))
    if tile not in (_SQUARE, _BROAD) or not ragged or columns <= 2 * _BROAD.breadth:
        return tile, 0
    return tile if 8 * sector <= _SQUARE.breadth else _BROAD, sector  # a broad tile wastes less on a long halo


def plan_tiles(body: Function, nest: Nest, operands: Sequence[Operand], inputs: int, axis: int) -> Launch:
    tile, halo = _choose_tile(nest, operands, inputs, axis)
    crossing = [k for k in range(inputs) if nest.strides[k][0] and _innermost(nest.strides[k]) == axis]
    word = max(4, *(operands[k].itemsize for k in crossing))
    turned = crossing[: _SHARED_BYTES // (word * tile.height * tile.pitch)]

    def route(k: int) -> Route:
        if k < inputs and not nest.strides[k][0]:
            return Route.VALUE if operands[k].by_value else Route.REPEAT
        return Route.TURNED if k in turned else Route.STRAIGHT

    def width(of: Route, along: int, side: int) -> int:
        chosen = [k for k in range(len(operands)) if route(k) is of]
        aligned = (_alignment(nest, operands, k, along, PACK_BYTES // operands[k].itemsize) for k in chosen)
        return math.gcd(side, nest.lengths[along], *aligned)

    ports = tuple(
        TilePort(each.itemsize, route(k), nest.strides[k][axis if k in turned else 0] == each.itemsize)
        for k, each in enumerate(operands)
    )
    widths = width(Route.STRAIGHT, 0, tile.breadth), width(Route.TURNED, axis, tile.height)
    plane, batch = nest.select((0, axis)), nest.select([a for a in range(1, len(nest.lengths)) if a != axis]).padded()
    columns, rows = plane.lengths
    across_x, across_y = -(-(columns + halo) // (tile.breadth - halo)), -(-rows // tile.height)
    counts = tuple(map(divisor, batch.lengths)), divisor(across_x), divisor(across_y)
    return _kernel(body, ports, inputs, tile, halo, *widths, len(batch.lengths)).configure(
        across_x * across_y * batch.size, THREADS, plane.strides, batch.strides, *counts, columns, rows
    )


@lru_cache(maxsize=1024)
def _kernel(
    body: Function, ports: tuple[TilePort, ...], inputs: int, tile: Tile, halo: int, x_width: int,
    y_width: int, rank: int,
) -> Kernel:  # fmt: skip
    turned = [k for k, port in enumerate(ports) if port.route is Route.TURNED]
    slots = [turned.index(k) if k in turned else 0 for k in range(inputs)]
    word, words_shared = (
        bits_type(max(4, *(ports[k].itemsize for k in turned))),
        len(turned) * tile.height * tile.pitch + halo,
    )
    stagers = (stager(ports[k], slots[k], tile, y_width) if k in turned else no_staging for k in range(inputs))
    stage = across(tuple(stagers), 2)
    read = across(tuple(reader(ports[k], slots[k], tile, x_width) for k in range(inputs)), 2)
    write = across(tuple(writer(port, x_width) for port in ports[inputs:]), 3)
    compute, locate, (place, further) = (
        repeat(body),
        locator(rank),
        placers(tile.height, tile.breadth, x_width),
    )
    turns, nothing = tile.turns(x_width), tuple((unsigned(p.itemsize).type(0),) * x_width for p in ports[inputs:])
    owned, height, pitch, size_bits = (
        tile.breadth - halo,
        tile.height,
        tile.pitch,
        ports[inputs].itemsize.bit_length() - 1,
    )
    in_plane = repeat(device(lambda at, strides, lengths, n: at + locate(strides, lengths, n)[0]), 2)
    moved = repeat(device(lambda at, steps, x, y: at + x * steps[0] + y * steps[1]), 2)

    @device
    def fetch(turn: Any, firsts: Any, steps: Any, shared: Any, staged: Any, at: Any, sides: Any, edge: Any) -> Any:
        y, x = further(turn)
        skew = u32(halo - (u32(edge + y * steps[inputs][1]) >> size_bits & halo - 1) if halo else 0)
        inside = (u32(at[0] + skew + x) < sides[0]) & (u32(at[1] + y) < sides[1]) & (not halo or u32(at[2] + x) < owned)
        return x + skew, y, inside, read(firsts[:inputs], steps[:inputs], shared, staged, x + skew, y, inside)

    @device
    def finish(fetched: Any, firsts: Any, steps: Any) -> None:
        x, y, inside, loaded = fetched
        # A body with a loop might never finish on arbitrary values.
        results = regroup(compute(regroup(loaded))) if inside else nothing
        write(firsts[inputs:], steps[inputs:], results, x, y, inside)

    fetch_all, finish_all = repeat(fetch), repeat(finish)

    @cuda.jit
    def walk_tiles(
        words: Any, steps: Any, strides: Any, lengths: Any, across_x: Any, across_y: Any, columns: Any, rows: Any
    ) -> None:
        shared = cuda.shared.array(words_shared, word)
        rest, tile_x = divide(cuda.blockIdx.x, across_x)
        plane, tile_y = divide(rest, across_y)
        left, top, thread = i32(tile_x * owned - halo), i32(tile_y * height), u32(cuda.threadIdx.x)
        corners = moved(in_plane(words, strides, lengths, plane), steps, left, top)
        stage(corners[:inputs], steps[:inputs], shared, thread, left, top, columns, rows)
        cuda.syncthreads()  # a thread reads what others staged
        y, x = place(thread)
        firsts, at, edge = (
            moved(corners, steps, x, y),
            (left + x, top + y, i32(x)),
            corners[inputs] + y * steps[inputs][1],
        )
        finish_all(
            fetch_all(turns, firsts, steps, shared, u32(y * pitch + x), at, (columns, rows), edge), firsts, steps
        )

    steps, strides = (types.UniTuple(types.UniTuple(types.int64, n), len(ports)) for n in (2, rank))
    fixed = (steps, strides, types.UniTuple(DIVISOR, rank), DIVISOR, DIVISOR, types.uint32, types.uint32)
    return Kernel(walk_tiles, len(ports), fixed, THREADS)
