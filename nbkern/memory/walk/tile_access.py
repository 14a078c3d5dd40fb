"""The ways in which a thread reaches its packs of one operand's tile.

A thread takes a pack in each of several turns. It finds its first pack once; the others lie a constant way off.
"""

import enum
from functools import cache
from typing import Any, NamedTuple

from nbkern.intrinsics.bits import low_bits, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.unroll import repeat

THREADS = 256
_BANKS = 32


class Tile(NamedTuple):
    breadth: int
    """Along x, the way that the output runs."""
    height: int
    """Along y, the way that the turned inputs run."""

    @property
    def pitch(self) -> int:
        """A row's length in shared memory, padded so that a warp's column lands in different banks."""
        return self.breadth + max(1, _BANKS // self.height)

    def turns(self, width: int) -> tuple[int, ...]:
        return tuple(range(self.breadth * self.height // (THREADS * width)))


class Route(enum.Enum):
    VALUE = enum.auto()  # a scalar
    REPEAT = enum.auto()  # constant along x
    STRAIGHT = enum.auto()  # reached along x
    TURNED = enum.auto()  # loaded along y into shared memory, and read from there along x


class TilePort(NamedTuple):
    itemsize: int
    route: Route
    gapless: bool
    """Along the way that it is reached. The step is then a constant, which spares most of the address arithmetic."""


@cache
def placers(lines: int, length: int, width: int) -> tuple[Function, Function]:
    """A thread's pack in a turn is at `first(thread) + further(turn)`, each a line of the tile and a place along it.

    A warp stays on a line for as many turns as it can, so that it finds each line only once.
    """
    per_line = length // width
    abreast = max(min(WARP, per_line), THREADS // lines)
    thread_bits, turn_bits = abreast.bit_length() - 1, (per_line // abreast).bit_length() - 1
    first = device(lambda thread: (u32(thread >> thread_bits), u32((thread & abreast - 1) * width)))
    further = device(
        lambda turn: (u32((turn >> turn_bits) * (THREADS >> thread_bits)), u32((turn * abreast & per_line - 1) * width))
    )
    return first, further


@cache
def stager(port: TilePort, slot: int, tile: Tile, width: int) -> Function:
    """`stage(corner, steps, shared, thread, left, top, columns, rows)` brings an input's tile into shared memory."""
    (itemsize, _, gapless), (place, further) = port, placers(tile.breadth, tile.height, width)
    start, pitch = slot * tile.height * tile.pitch, tile.pitch
    turns, load_pack = tile.turns(width), load(itemsize, width, guarded=True)

    @device
    def fetch(turn: Any, first: Any, steps: Any, left: Any, top: Any, columns: Any, rows: Any) -> Any:
        x, y = further(turn)
        inside = (u32(left + x) < columns) & (u32(top + y) < rows)
        return load_pack(first + x * steps[0] + y * (itemsize if gapless else steps[1]), inside)

    @device
    def put(turn: Any, pack: Any, shared: Any, first: Any) -> None:
        x, y = further(turn)
        for lane in range(width):
            shared[first + u32((y + lane) * pitch + x)] = pack[lane]

    fetch_all, put_all = repeat(fetch), repeat(put, 2)

    @device
    def stage(corner: Any, steps: Any, shared: Any, thread: Any, left: Any, top: Any, columns: Any, rows: Any) -> None:
        x, y = place(thread)
        packs = fetch_all(turns, corner + x * steps[0] + y * steps[1], steps, left + x, top + y, columns, rows)
        put_all(turns, packs, shared, u32(start + y * pitch + x))

    return stage


no_staging = device(lambda corner, steps, shared, thread, left, top, columns, rows: None)


@cache
def reader(port: TilePort, slot: int, tile: Tile, width: int) -> Function:
    """`read(first, steps, shared, staged, x, y, inside)` is the pack that lies (x, y) from the thread's first."""
    itemsize, route, gapless = port
    start, pitch, lanes = slot * tile.height * tile.pitch, tile.pitch, tuple(range(width))
    load_pack, load_one = load(itemsize, width, guarded=True), load(itemsize, 1, guarded=True)
    copies, narrow = repeat(device(lambda lane, bits: bits)), low_bits(itemsize)
    take = repeat(device(lambda lane, shared, at: narrow(shared[at + u32(lane)])))

    def value(first: Any, steps: Any, shared: Any, staged: Any, x: Any, y: Any, inside: Any) -> Any:
        return copies(lanes, narrow(first))

    def repeated(first: Any, steps: Any, shared: Any, staged: Any, x: Any, y: Any, inside: Any) -> Any:
        return copies(lanes, load_one(first + y * steps[1], inside)[0])

    def straight(first: Any, steps: Any, shared: Any, staged: Any, x: Any, y: Any, inside: Any) -> Any:
        return load_pack(first + y * steps[1] + x * (itemsize if gapless else steps[0]), inside)

    def turned(first: Any, steps: Any, shared: Any, staged: Any, x: Any, y: Any, inside: Any) -> Any:
        return take(lanes, shared, staged + u32(start + y * pitch) + u32(x))

    return device({Route.VALUE: value, Route.REPEAT: repeated, Route.STRAIGHT: straight, Route.TURNED: turned}[route])


@cache
def writer(port: TilePort, width: int) -> Function:
    (itemsize, _, gapless), store_pack = port, store(port.itemsize, width, guarded=True)

    @device
    def write(first: Any, steps: Any, pack: Any, x: Any, y: Any, inside: Any) -> None:
        store_pack(first + y * steps[1] + x * (itemsize if gapless else steps[0]), pack, inside)

    return write
