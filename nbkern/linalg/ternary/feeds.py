"""How a warp's units and rows of x reach its registers: straight from memory, or through a ring in shared memory."""

from typing import Any, NamedTuple

from numba import cuda

from nbkern.dtypes import unsigned
from nbkern.intrinsics.async_copy import await_groups, close_group, copy_pack
from nbkern.intrinsics.barriers import BARRIER_BYTES, announce, create, elected, publish, sync_warp, wait
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import PACK_BYTES, load
from nbkern.intrinsics.shared import shared_load
from nbkern.intrinsics.tensor_copy import load_bytes, prefetch
from nbkern.intrinsics.unroll import flatten, repeat
from nbkern.linalg.ternary.units import BLOCK, RUN, UNIT_BYTES, chunk_at, run_starts, scales_at

WEIGHTS, BETWEEN_BLOCKS, X, BETWEEN_ROWS, LAST_ROW, STRIDE, BLOCKS, ROOM = range(8)
"""A warp's walk along K. It goes `STRIDE` blocks at a step, and has `ROOM` in shared memory."""


class Feed(NamedTuple):
    """Each function takes a state, the present block and the walk."""

    start: Function
    """Has no state yet, and may read the weights, but not x."""
    begin: Function
    take: Function
    """To the lane's words and scales of each unit, and its bits of x for each group of rows."""
    advance: Function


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
        return BLOCK * self.itemsize + (64 if self.itemsize == 2 else 16)

    @property
    def stage_bytes(self) -> int:
        return self.span + 2 * BARRIER_BYTES + self.rows * self.pitch


def _readers(step: Step, read_pack: Function, read_word: Function) -> tuple[Function, Function]:
    size, group = step.itemsize, step.group
    units, groups = tuple(range(step.units)), tuple(range(0, step.rows, group))
    packs, read_packs = run_starts(PACK_BYTES // size), repeat(device(lambda i, at, go: read_pack(at + i * size, go)))

    @device
    def read_unit(unit: Any, at: Any, wanted: Any) -> Any:
        at, g, t = at + unit * UNIT_BYTES, cuda.threadIdx.x >> 2 & 7, cuda.threadIdx.x & 3
        return read_pack(at + chunk_at(g, t), wanted), read_word(at + scales_at(g), wanted)[0]

    @device
    def read_row(first: Any, at: Any, between: Any, last: Any, wanted: Any) -> Any:
        """Rows past the last repeat it, which saves a test."""
        row = min(i32(first + (cuda.threadIdx.x >> 2 & group - 1)), last)
        return flatten(read_packs(packs, at + row * between + (cuda.threadIdx.x & 3) * RUN * size, wanted))

    read_units, read_rows = repeat(read_unit), repeat(read_row)
    return (
        device(lambda at, wanted: read_units(units, at, wanted)),
        device(lambda at, between, last, wanted: read_rows(groups, at, between, last, wanted)),
    )


def direct(step: Step, ahead: int) -> Feed:
    """A step's loads are the end of the step before. Otherwise the assembler puts some off until others are in."""
    read_units, _ = _readers(step, load(4, 4, True, last=True), load(4, 1, True, last=True))
    _, read_rows = _readers(step, load(4, 4, True), load(4, 1, True))
    row_bytes, span = BLOCK * step.itemsize, step.span

    @device
    def fetch(block: Any, walk: Any) -> Any:
        return read_units(walk[WEIGHTS] + block * walk[BETWEEN_BLOCKS], block < walk[BLOCKS])

    @device
    def start(block: Any, walk: Any) -> Any:
        got = fetch(block, walk)
        if ahead and elected():
            for i in range(1, 1 + ahead):
                if block + i * walk[STRIDE] < walk[BLOCKS]:
                    prefetch(walk[WEIGHTS] + (block + i * walk[STRIDE]) * walk[BETWEEN_BLOCKS], span)
        return got

    @device
    def begin(units: Any, block: Any, walk: Any) -> Any:
        return units, read_rows(walk[X] + block * row_bytes, walk[BETWEEN_ROWS], walk[LAST_ROW], block < walk[BLOCKS])

    @device
    def advance(state: Any, block: Any, walk: Any) -> Any:
        block = i32(block + walk[STRIDE])
        return begin(fetch(block, walk), block, walk)

    return Feed(start, begin, device(lambda state, block, walk: state), advance)


def ring(step: Step, stages: int, bulk: bool, eager: int) -> Feed:
    """The state is a stage and the parity of the lap. A stage is the units, their barrier and the rows."""
    span, apart, pitch, row_bytes = step.span, step.stage_bytes, step.pitch, BLOCK * step.itemsize
    pack, word, await_stage = shared_load(unsigned(4), 4), shared_load(unsigned(4), 1), await_groups(stages - 1)
    read_units, read_rows = _readers(step, device(lambda at, _: pack(u32(at))), device(lambda at, _: word(u32(at))))
    rows_at, at_once = span + 2 * BARRIER_BYTES, WARP * PACK_BYTES // row_bytes
    firsts, offsets = tuple(range(0, step.rows, at_once)), tuple(range(0, span, WARP * PACK_BYTES))
    copy_rows = repeat(
        device(lambda row, to, at, between, last: copy_pack(to + row * pitch, at + row * between, row <= last))
    )
    copy_units = repeat(device(lambda offset, to, at, left: copy_pack(to + offset, at + offset, offset < left)))

    @device
    def fill_units(stage: Any, block: Any, walk: Any) -> None:
        to, at = u32(walk[ROOM] + stage * apart), walk[WEIGHTS] + block * walk[BETWEEN_BLOCKS]
        if block < walk[BLOCKS]:
            if bulk:
                if elected():
                    announce(to + span, span)
                    load_bytes(to, at, to + span, span)
            else:
                own = i32((cuda.threadIdx.x & 31) * PACK_BYTES)
                copy_units(offsets, u32(to + own), at + own, i32(span - own))

    @device
    def fill_rows(stage: Any, block: Any, walk: Any) -> None:
        own = u32((cuda.threadIdx.x & 31) * PACK_BYTES)
        row, along = i32(own // u32(row_bytes)), i32(own % u32(row_bytes))
        to, at = (
            u32(walk[ROOM] + stage * apart + rows_at + row * pitch + along),
            walk[X] + row * walk[BETWEEN_ROWS] + along,
        )
        if block < walk[BLOCKS]:
            copy_rows(firsts, to, at + block * row_bytes, walk[BETWEEN_ROWS], i32(walk[LAST_ROW] - row))
        close_group()

    @device
    def start(block: Any, walk: Any) -> Any:
        if bulk:
            if elected():
                for stage in range(stages):
                    create(walk[ROOM] + stage * apart + span, 1)
                publish()
            sync_warp()
        for stage in range(eager):
            fill_units(stage, i32(block + stage * walk[STRIDE]), walk)
        return u32(0), u32(0)

    @device
    def begin(state: Any, block: Any, walk: Any) -> Any:
        for stage in range(stages):
            if stage >= eager:
                fill_units(stage, i32(block + stage * walk[STRIDE]), walk)
            fill_rows(stage, i32(block + stage * walk[STRIDE]), walk)
        return state

    @device
    def take(state: Any, block: Any, walk: Any) -> Any:
        at = u32(walk[ROOM] + state[0] * apart)
        await_stage()
        if bulk:
            wait(at + span, state[1])
        sync_warp()
        return read_units(at, True), read_rows(at + rows_at, pitch, walk[LAST_ROW], True)

    @device
    def advance(state: Any, block: Any, walk: Any) -> Any:
        sync_warp()
        block = i32(block + stages * walk[STRIDE])
        fill_units(state[0], block, walk)
        fill_rows(state[0], block, walk)
        last = state[0] == stages - 1
        return u32(0 if last else state[0] + 1), u32(state[1] ^ u32(last))

    return Feed(start, begin, take, advance)
