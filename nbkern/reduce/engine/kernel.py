"""The reduction kernel."""

from functools import lru_cache
from typing import Any, NamedTuple

from numba import cuda, types

from nbkern.dtypes import computed_as
from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide
from nbkern.intrinsics.unaligned import MARGIN
from nbkern.intrinsics.unroll import across, flatten, regroup, repeat
from nbkern.memory.walk.access import locator
from nbkern.reduce.engine.fold import Fold, merger
from nbkern.reduce.engine.ports import Port, element_reader, reader, tile_reader, writer
from nbkern.reduce.engine.team import converger
from nbkern.runtime.kernel import Kernel

REGISTERS = 64
"""Left to itself the assembler takes more than a fold with a summary needs, and fewer lines are then in flight."""


class Variant(NamedTuple):
    """All that a kernel is compiled for, besides its fold and its ports."""

    along: bool
    """Whether packs lie along a line. Otherwise they lie across lines, and a thread has a state for each."""
    width: int
    turns: int
    """How many packs a thread loads at once."""
    ragged: bool
    """Whether a line may have elements before its first pack or after its last."""
    streamed: bool
    """Whether a line is too long for its team's registers, so that emitting reads it again."""
    threads: int
    """At most."""


def _gatherer(fold: Fold, along: bool) -> Function:
    """`gather(tile, lines, settings)` is a state for each line."""
    gather = repeat(fold.gather, 2)
    if along:
        return device(lambda tile, lines, settings: gather((flatten(tile),), lines, settings))
    return device(lambda tile, lines, settings: gather(regroup(tile), lines, settings))


def _emitter(fold: Fold, ports: tuple[Port, ...], width: int, along: bool) -> Function:
    """`emit(tile, places, lines, settings)` writes a tile's outputs. The last port and place are theirs."""
    assert fold.emit
    read, write = element_reader(ports[:-1], width, along), writer(ports[-1], width, fold.emitted)
    compute, spread = repeat(fold.emit, 3), repeat(device(lambda lane, lines: lines))
    skips = fold.sides > 0  # then a branch costs less than guarding and filling each load
    lanes = tuple(range(width if along else 1))

    @device
    def emit_pack(pack: Any, places: Any, lines: Any, settings: Any) -> None:
        valid, offset, _ = pack[0][0]
        if valid or not skips:
            valid |= skips  # a constant inside the branch
            outputs = compute(pack, read(places[:-1], offset, valid), flatten(spread(lanes, lines)), settings)
            write(places[-1], outputs, offset, valid)

    return repeat(emit_pack)


@lru_cache(maxsize=1024)
def kernel(fold: Fold, ports: tuple[Port, ...], variant: Variant, rank: int) -> Kernel:
    """`ports` are those of the origins, and then of the fold's arrays.

    For each of these, `steps` has its offset, step and gap, and `strides` its strides along the `lengths` of the lines.
    """
    along, width, turns, ragged, streamed, threads = variant
    run, count = (width, 1) if along else (1, width)
    inputs, sides, results, lead = fold.columns
    arrays, kept = len(ports) - 1, fold.results
    folds, late, early = bool(fold.identity), bool(fold.summary), bool(fold.emit) and not fold.summary
    singly = tuple(port._replace(together=1, unaligned=False) for port in ports)
    lead_bits = ports[lead].dtype.itemsize.bit_length() - 1
    margin = MARGIN // 2 * any(port.unaligned for port in ports)  # in elements, at each end of a line
    prepare, locate = fold.prepare, locator(rank)

    @device
    def place(address: Any, steps: Any, strides: Any, lengths: Any, slot: Any) -> Any:
        return address + steps[0] + locate(strides, lengths, slot)[0], steps[1], steps[2]

    place_all, read_lines = repeat(place, 3), across(tuple(reader(port, count) for port in ports[:inputs]))
    read = tile_reader(ports[inputs:sides], width, along, turns)
    read_edge = tile_reader(singly[inputs:sides], 1, True, 1)
    read_again = tile_reader(tuple(port._replace(last=True) for port in ports[inputs:sides]), width, along, turns)
    gather, merge, nothing = _gatherer(fold, along), repeat(merger(fold), 2), (fold.identity,) * count
    converge: Any = converger(fold, count, WARP if along else threads, late) if folds else None
    finish = repeat(fold.finish, 2)
    write_results = across(tuple(writer(port, count, computed_as(port.dtype)) for port in ports[results:]), 2)
    summed_up = repeat(device(lambda line, finished: line + finished[kept:]), 2)
    emit: Any = None
    emit_edge: Any = None
    if fold.emit:
        output = ports[lead]._replace(last=late and streamed)
        emit = _emitter(fold, (*ports[sides:lead], output), width, along)
        emit_edge = _emitter(fold, singly[sides:results], 1, True)

    @cuda.jit
    def fold_lines(
        words: Any, steps: Any, strides: Any, lengths: Any, slots: Any, length: Any, part: Any, beside: Any, team: Any,
        per_block: Any, columns: Any,
    ) -> None:  # fmt: skip
        settings = prepare(words[arrays:])
        rest, lane = (u32(cuda.threadIdx.x), u32(0)) if along else divide(cuda.threadIdx.x, beside)
        teams = u32(1) if along else beside[0]
        group, member = divide(rest, team)
        slot = u32(cuda.blockIdx.x * per_block + group * teams + lane)  # a line, or a pack of them
        active = slot < slots and (along or rank == 1 or locate(strides[0], lengths, slot)[1] < columns)
        places = place_all((0, *words[:arrays]), steps, strides, lengths, slot)
        lines = regroup(read_lines(places[:inputs], 0, active))
        size = u32(min(length - places[0][0], part) if active else 0)
        head, limit = u32(0), size
        if ragged:
            head = min(u32((-(places[lead][0] >> lead_bits) - margin & run - 1) + margin), size)
            limit = u32(head + (max(size - head - margin, 0) & -run))
        first, stride = u32(head + member * run), u32(team[0] * run)
        sources, targets = places[inputs:sides], places[sides:results]

        if ragged:  # the elements outside the packs are fewer than the team
            outside = u32(member if member < head else member - head + limit)
            edge = read_edge(sources, outside, stride, size)
        states, offset = nothing, first
        if streamed:
            while offset < limit:
                tile = read(sources, offset, stride, limit)
                if folds:
                    states = merge(states, gather(tile, lines, settings))
                if early:
                    emit(tile, targets, lines, settings)
                offset = u32(offset + stride * turns)
        else:
            tile = read(sources, first, stride, limit)
            if folds:
                states = gather(tile, lines, settings)
            if early:
                emit(tile, targets, lines, settings)

        if folds:
            if ragged and outside < size:
                states = merge(states, gather(edge, lines, settings))
            finished = finish(converge(states, teams, u32(teams * team[0])), lines, settings)
            write_results(places[results:], regroup(finished)[:kept], 0, active and member == 0)
            summed = summed_up(lines, finished)
        if late:
            if streamed:
                while offset > first:  # backwards, since the end is the likeliest to be in the cache
                    offset = u32(offset - stride * turns)
                    emit(read_again(sources, offset, stride, limit), targets, summed, settings)
            else:
                emit(tile, targets, summed, settings)
            if ragged and outside < size:
                emit_edge(edge, targets, summed, settings)
        if early and ragged and outside < size:
            emit_edge(edge, targets, lines, settings)

    steps, strides = (types.UniTuple(types.UniTuple(types.int64, n), len(ports)) for n in (3, rank))
    lines = types.UniTuple(DIVISOR, rank), types.uint32, types.int64, types.int64
    fixed = steps, strides, *lines, DIVISOR, DIVISOR, types.uint32, types.uint32
    return Kernel(fold_lines, arrays + fold.words, fixed, threads, REGISTERS if late else None)
