"""How a warp's units and rows of x reach its registers: straight from memory, or through a ring in shared memory."""

from typing import Any, NamedTuple

from numba import cuda

from nbkern.dtypes import unsigned
from nbkern.intrinsics.barriers import BARRIER_BYTES, announce, create, elected, publish, sync_warp, wait
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import LINE_BYTES, PACK_BYTES, load, prefetch
from nbkern.intrinsics.shared import shared_load
from nbkern.intrinsics.tensor_copy import load_bytes, show_to_engine
from nbkern.intrinsics.unroll import flatten, repeat
from nbkern.linalg.hopper.main_loop import follower
from nbkern.linalg.ternary.units import BLOCK, RUN, UNIT_BYTES, run_starts, unit_reader

WEIGHTS, BETWEEN_BLOCKS, X, BETWEEN_ROWS, LAST_ROW, STRIDE, BLOCKS, ROOM = range(8)
"""A warp's walk along K. It goes `STRIDE` blocks at a step, and has `ROOM` in shared memory."""


class Feed(NamedTuple):
    """All but the last also take the present block and the walk."""

    start: Function
    """Gives a state. It reads weights, but not x."""
    begin: Function
    """That state to the first step's."""
    take: Function
    """A state to a handle for each unit, and the lane's bits of x for each group of rows."""
    advance: Function
    """A state to the next step's."""
    unit: Function
    """A handle to the lane's words and scales."""


class Step(NamedTuple):
    """What a warp takes at a time."""

    units: int
    rows: int
    group: int
    itemsize: int

    @property
    def span(self) -> int:
        return self.units * UNIT_BYTES

    @property
    def pitch(self) -> int:
        """Of rows of x in shared memory. Two neighbours, which are read together, are in different banks."""
        return BLOCK * self.itemsize + 4 * PACK_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.span + self.rows * self.pitch


def _rows_reader(step: Step, read_pack: Function) -> Function:
    (_, rows, group, size), groups = step, tuple(range(0, step.rows, step.group))
    packs, read_packs = run_starts(PACK_BYTES // size), repeat(device(lambda i, at, go: read_pack(at + i * size, go)))

    @device
    def read(first: Any, at: Any, between: Any, last: Any, wanted: Any) -> Any:
        """Rows past the last repeat it, which saves a test."""
        row = min(i32(first + (cuda.threadIdx.x >> 2 & group - 1)), last) if rows > 1 else 0
        return flatten(read_packs(packs, at + row * between + (cuda.threadIdx.x & 3) * RUN * size, wanted))

    read_all = repeat(read)
    return device(lambda at, between, last, wanted: read_all(groups, at, between, last, wanted))


def direct(step: Step, looks_ahead: bool) -> Feed:
    """A step's loads are the end of the step before. Otherwise the assembler puts some off until others are in."""
    read_unit = unit_reader(load(4, 4, True, last=True), load(4, 1, True, last=True))
    read_units = repeat(device(lambda offset, at, wanted: read_unit(at + offset, wanted)))
    read_rows, row_bytes, span = _rows_reader(step, load(4, 4, True)), BLOCK * step.itemsize, step.span
    offsets = tuple(range(0, span, UNIT_BYTES))

    @device
    def start(block: Any, walk: Any) -> Any:
        return read_units(offsets, walk[WEIGHTS] + block * walk[BETWEEN_BLOCKS], block < walk[BLOCKS])

    @device
    def begin(units: Any, block: Any, walk: Any) -> Any:
        rows = read_rows(walk[X] + block * row_bytes, walk[BETWEEN_ROWS], walk[LAST_ROW], block < walk[BLOCKS])
        block = i32(block + walk[STRIDE])
        for first in range(0, span * looks_ahead, WARP * LINE_BYTES):  # after x, which would otherwise queue behind
            own = i32(first + (cuda.threadIdx.x & 31) * LINE_BYTES)
            prefetch(walk[WEIGHTS] + block * walk[BETWEEN_BLOCKS] + own, block < walk[BLOCKS] and own < span)
        return units, rows

    @device
    def advance(state: Any, block: Any, walk: Any) -> Any:
        block = i32(block + walk[STRIDE])
        return begin(start(block, walk), block, walk)

    return Feed(start, begin, device(lambda state, block, walk: state), advance, device(lambda unit: unit))


def ring(step: Step, stages: int, barriers_at: int) -> Feed:
    """Each warp has its own. The copy engine fills a stage with the units and then the rows.

    The last stage is not filled early: so many loads would hold up the end of the kernel before.
    """
    span, apart, pitch, row_bytes, rows = step.span, step.stage_bytes, step.pitch, BLOCK * step.itemsize, step.rows
    pack, word, following = shared_load(unsigned(4), 4), shared_load(unsigned(4), 1), follower(stages)
    read_pack = device(lambda at, _: pack(u32(at)))
    read_unit, read_rows = unit_reader(read_pack, device(lambda at, _: word(u32(at)))), _rows_reader(step, read_pack)
    offsets, places = tuple(range(0, span, UNIT_BYTES)), repeat(device(lambda offset, at: u32(at + offset)))

    @device
    def parts_of(stage: Any, walk: Any) -> Any:
        return u32(walk[ROOM] + stage * apart), u32(walk[ROOM] + barriers_at + stage * BARRIER_BYTES)

    @device
    def fill(stage: Any, block: Any, walk: Any, with_units: Any, with_rows: Any) -> None:
        (to, barrier), count = parts_of(stage, walk), i32(walk[LAST_ROW] + 1 if rows > 1 else 1)
        if block < walk[BLOCKS]:
            if with_units:
                announce(barrier, span + count * row_bytes)
                load_bytes(to, walk[WEIGHTS] + block * walk[BETWEEN_BLOCKS], barrier, span)
            for row in range(rows):
                if with_rows and row < count:
                    at = walk[X] + row * walk[BETWEEN_ROWS] + block * row_bytes
                    load_bytes(to + span + row * pitch, at, barrier, row_bytes)

    @device
    def start(block: Any, walk: Any) -> Any:
        if elected():
            for stage in range(stages):
                create(parts_of(stage, walk)[1], 1)
            publish()
            for stage in range(stages - 1):
                fill(stage, i32(block + stage * walk[STRIDE]), walk, True, False)
        return u32(0), u32(0)

    @device
    def begin(place: Any, block: Any, walk: Any) -> Any:
        if elected():
            for stage in range(stages):
                fill(stage, i32(block + stage * walk[STRIDE]), walk, stage == stages - 1, True)
        sync_warp()
        return place

    @device
    def take(place: Any, block: Any, walk: Any) -> Any:
        at, barrier = parts_of(place[0], walk)
        wait(barrier, place[1])
        return places(offsets, at), read_rows(at + span, pitch, walk[LAST_ROW], True)

    @device
    def advance(place: Any, block: Any, walk: Any) -> Any:
        show_to_engine()
        sync_warp()  # every lane has read the stage
        if elected():
            fill(place[0], i32(block + stages * walk[STRIDE]), walk, True, True)
        return following(place)

    return Feed(start, begin, take, advance, device(lambda at: read_unit(at, True)))
