"""How threads are laid over lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.packs import PACK_BYTES, SECTOR_BYTES
from nbkern.intrinsics.powers import power_covering
from nbkern.memory.layout import Shape
from nbkern.memory.walk.nest import Nest, simplest_nest
from nbkern.reduce.engine.fold import Fold
from nbkern.reduce.engine.kernel import Variant
from nbkern.reduce.engine.ports import INDEX, Port, bits_of
from nbkern.runtime.context import current

THREADS = 256
RESIDENT_THREADS = 512
"""The largest team that keeps its line in registers."""
MOST_THREADS = 1024
LONG_LINE = 192 << 10
"""From so many bytes, a line that is read twice gets the most threads, so that fewer lines compete for the L2 cache."""
BYTES_IN_FLIGHT = 64
"""For each thread."""
MOST_ELEMENTS = 32
TURNS = 1, 2, 3, 4, 5, 6, 8, 12, 16
MOST_LINES = 8
"""For each thread, across lines."""
RAGGED_PACKS = 4
"""Times the width: with fewer packs, a team has too few threads for the elements outside them."""

MOST_TILES = 64
"""For each thread. It merges them one after another, and a longer run of roundings would show."""
FEW_TILES = 4
"""So many take less time than a second launch."""
WORTHWHILE_TILES = 12
"""Across lines, a part has many states to merge and to store, which fewer tiles would not repay."""
WAVES = 4
"""With fewer, the last blocks leave the GPU idle for a noticeable share of the time."""


class Operand(NamedTuple):
    """An array, as lines. All but `dtype` is in bytes."""

    dtype: np.dtype
    phase: int
    """Its address modulo 16."""
    offset: int
    """From its address to the start of its first line."""
    step: int
    """Along a line."""
    strides: Shape
    """Between lines."""


class Geometry(NamedTuple):
    variant: Variant
    beside: int
    """How many teams alternate in a warp, for neighbouring lines."""
    team: int
    nest: Nest
    """Of the lines."""

    @property
    def tile(self) -> int:
        """How much of a line its team loads at once."""
        return self.team * self.variant.turns * (self.variant.width if self.variant.along else 1)

    @property
    def slots(self) -> int:
        """How many teams there are."""
        return self.nest.size // (1 if self.variant.along else self.variant.width)


def _turns_within(room: float) -> int:
    return max((each for each in TURNS if each <= room), default=1)


def _starts(operand: Operand, nest: Nest, i: int, along: bool) -> list[int]:
    """Every pack of an operand starts at a sum of multiples of these, in elements, or a whole pack further on."""
    first = operand.phase + operand.offset + nest.offsets[i]
    others = nest.strides[i] if along else (operand.step, *nest.strides[i][1:])
    return [each // operand.dtype.itemsize for each in (first, *others)]


def _widest(lead: Operand, nest: Nest, i: int, along: bool, length: int) -> tuple[int, bool]:
    """The width of the packs, and whether lines are ragged."""
    size = lead.dtype.itemsize
    if (lead.step if along else nest.strides[i][0]) != size:
        return 1, False
    width = PACK_BYTES // size if along else min(PACK_BYTES // size, MOST_LINES)
    multiples = [*_starts(lead, nest, i, along), length if along else nest.lengths[0]]
    while any(each % width for each in multiples):
        if along and length >= RAGGED_PACKS * width * width:
            return width, True
        width //= 2
    return width, False


def arrange(fold: Fold, shape: Shape, length: int, part: int, operands: Sequence[Operand]) -> Geometry:
    """For lines of `length`, of which each team takes `part`."""
    first, sides, _, lead = fold.columns
    nest = simplest_nest(shape, [each.strides for each in operands], first)
    along = nest.size == 1 or (length > 1 and not 0 < nest.strides[first][0] < abs(operands[first].step))
    # States are few, and their number follows the data's size, so one variant serves them all.
    width, ragged = (1, False) if fold.of_states else _widest(operands[lead], nest, lead, along, length)
    sizes = [each.dtype.itemsize for each in operands[first:sides]]
    room = min(BYTES_IN_FLIGHT // (width * sum(sizes)), MOST_ELEMENTS // width)
    packs, size = max(1, part // width if along else part), part * sizes[0]
    beside, fewest, threads = 1, 1, THREADS
    if not along:
        beside = min(WARP, power_covering(nest.lengths[0] // width))
    elif ragged:
        fewest = 2 * width
    elif fold.emit or size > SECTOR_BYTES:
        # About two packs or more for each.
        fewest = min(power_covering(packs + 2) // 4, SECTOR_BYTES // (width * sizes[0]))
    if along and (fold.summary or fold.of_states):
        threads = MOST_THREADS if size >= LONG_LINE and not ragged and not fold.of_states else RESIDENT_THREADS

    def span_for(turns: float) -> int:
        span = beside * max(fewest, -(-packs // _turns_within(turns)))
        return power_covering(span) if span <= WARP else -(-span // WARP) * WARP

    # Where a thread has much to do besides its elements, a few more for each are worth a much smaller team.
    span, smaller = span_for(room), span_for(room * (1.25 if along else 1.5))
    if (fold.sides if along else fold.summary) and smaller <= 0.8 * span and span <= threads:
        span = smaller
    streamed, team = span > threads or fold.of_states, min(span, threads) // beside
    turns = _turns_within(room) if streamed else next(each for each in TURNS if each * team >= packs)
    return Geometry(Variant(along, width, turns, ragged, streamed, threads), beside, team, nest)


def part_length(fold: Fold, whole: Geometry, length: int, processors: int) -> int:
    """How much of a line one team should take."""
    tiles, share = -(-length // whole.tile), whole.slots * whole.team / (processors * current().device.resident_threads)
    if tiles <= FEW_TILES:
        return length
    if fold.of_states or (fold.summary and share * WAVES >= 1):  # parts would cost it a second read from memory
        parts = 1
    elif whole.variant.along:
        parts = int(WAVES / share)
    else:
        parts = max(int(1 / share), min(int(WAVES / share), tiles // WORTHWHILE_TILES))
    return min(-(-tiles // max(parts, 1)), MOST_TILES) * whole.tile


def ports(fold: Fold, geometry: Geometry, operands: Sequence[Operand]) -> tuple[Port, ...]:
    (along, width, _, ragged, _, _), nest = geometry.variant, geometry.nest
    first, sides, results, lead = fold.columns
    led = _starts(operands[lead], nest, lead, along)

    def port(i: int, operand: Operand) -> Port:
        size, of_elements = operand.dtype.itemsize, first <= i < results
        unit_step = along and of_elements and operand.step == size
        fill = bits_of(fold.padding[i - first], operand.dtype) if first <= i < sides else 0
        if not (unit_step or (not along and nest.strides[i][0] == size)) or width == 1 or operand.dtype == INDEX:
            return Port(operand.dtype, 1, unit_step, fill=fill)
        together, starts = min(width, PACK_BYTES // size), _starts(operand, nest, i, along)
        while any((own - theirs * ragged) % together for own, theirs in zip(starts, led, strict=True)):
            together //= 2
        if ragged and sides <= i < lead and (size, width, together) == (2, 8, 1) and geometry.team >= WARP:
            return Port(operand.dtype, width, True, True, unaligned=True)
        return Port(operand.dtype, together, unit_step, True, fill)

    return tuple(port(*each) for each in enumerate(operands))
