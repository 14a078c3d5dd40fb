"""Copies many arrays into one in a single launch. Threads walk the result, and look up the part of each place."""

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from numba import cuda, types

from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.packs import PACK_BYTES, load, store
from nbkern.intrinsics.unroll import repeat
from nbkern.memory.layout import Layout, Shape
from nbkern.memory.walk.nest import MOST_ELEMENTS
from nbkern.runtime.kernel import Kernel, Launch

_THREADS = 256
_FEW, _MOST_PARTS = 4, 32
_MOST_AXES = 4
_SMALL_PART = 1 << 20
"""Bytes, that take less time than a launch."""


class _Axis(NamedTuple):
    lengths: tuple[int, ...]
    """One for each part if they are joined along it, or else a single one."""
    strides: tuple[int, ...]
    """Each part's, and then the result's."""
    joined: bool = False


def _axes(parts: Sequence[Layout], axis: int, result: Layout) -> list[_Axis]:
    """As few as possible, from the innermost, which counts bytes."""
    axes = [_Axis((result.dtype.itemsize,), (1,) * (len(parts) + 1))]
    for each in (each for each in reversed(result.order) if each == axis or result.shape[each] > 1):
        inner, arrays = axes[-1], (*parts, result)
        lengths = tuple(part.shape[each] for part in (parts if each == axis else parts[:1]))
        steps = zip(arrays, inner.strides, strict=True)
        if not inner.joined and all(x.shape[each] == 1 or x.strides[each] == n * inner.lengths[0] for x, n in steps):
            axes[-1] = _Axis(tuple(length * inner.lengths[0] for length in lengths), inner.strides, each == axis)
        else:
            axes.append(_Axis(lengths, tuple(x.strides[each] for x in arrays), each == axis))
    return axes


def plan_join(parts: Sequence[Layout], axis: int, result: Layout) -> Launch | None:
    """For the parts' addresses and then the result's. They have one type, and none is empty.

    None if a copy of each part would do better.
    """
    first, *axes = _axes(parts, axis, result)
    aligned_to = *first.lengths, *(x.phase for x in (*parts, result)), *(n for each in axes for n in each.strides)
    unit = math.gcd(PACK_BYTES, *aligned_to)
    if gapless := first.joined or first.lengths[0] > unit:
        axes.insert(0, _Axis(tuple(n // unit for n in first.lengths), (unit,) * len(first.strides), first.joined))
    # Separate copies can turn an array, and realign a single run. But they would each write parts of the same sectors.
    streams = unit == PACK_BYTES or (len(axes) > 1 and (gapless or first.lengths[0] > result.dtype.itemsize))
    if len(axes) > _MOST_AXES or result.nbytes > MOST_ELEMENTS * unit:
        return None
    if not streams and result.nbytes > _SMALL_PART * len(parts):
        return None
    place, joined = next(each for each in enumerate(axes) if each[1].joined)
    before, members = [0, *itertools.accumulate(joined.lengths)], range(len(parts))
    groups = [
        (slice(i, i + _MOST_PARTS), *_group(axes, place, unit, members[i : i + _MOST_PARTS], before[i]))
        for i in members[::_MOST_PARTS]
    ]

    def join(*words: int) -> None:
        addresses = words[:-1]
        for own, launch, padding in groups:
            launch(words[-1], *addresses[own], *padding)

    return join


def _group(axes: Sequence[_Axis], place: int, unit: int, members: range, before: int) -> tuple[Launch, Shape]:
    """The launch for these parts, which lie so far along axis `place`; and the words that stand for absent ones."""
    joined = axes[place]
    slots = _FEW if len(members) <= _FEW else _MOST_PARTS
    *starts, length = itertools.accumulate((joined.lengths[i] for i in members), initial=0)
    rows = [
        (start, -start * joined.strides[i], *(each.strides[i] for each in axes))
        for i, start in zip(members, starts, strict=True)
    ]
    rows += [(MOST_ELEMENTS, *rows[0][1:])] * (slots - len(rows))
    lengths = [length if each.joined else each.lengths[0] for each in axes]
    size, turns = math.prod(lengths), _turns(unit)
    threads = min(_THREADS, -(-size // (turns * WARP)) * WARP)
    launch = _kernel(unit, len(axes), place, slots, set(axes[0].strides) == {unit}).configure(
        -(-size // (threads * turns)),
        threads,
        rows,
        (before * joined.strides[-1], *(each.strides[-1] for each in axes)),
        tuple(map(divisor, lengths)),
        size,
    )
    return launch, (0,) * (slots - len(members))


def _turns(unit: int) -> int:
    return 4 if unit == PACK_BYTES else 8


@cache
def _kernel(unit: int, rank: int, place: int, slots: int, gapless: bool) -> Kernel:
    """A part's row has its start along axis `place`, the offset that this start makes, and its strides."""
    width, turns, numbers = 2 + rank, tuple(range(_turns(unit))), tuple(range(slots))
    word, entries, halvings = min(unit, 4), slots * width, slots.bit_length() - 1
    read, write = load(word, unit // word), store(word, unit // word, guarded=True)

    @device
    def note(slot: Any, address: Any, row: Any, table: Any) -> None:
        for i in range(width):
            table[slot * width + i] = row[i] + address * (i == 1)

    @device
    def locate(index: Any, lengths: Any, strides: Any, first: Any) -> Any:
        """The address, from an origin and strides that lie in a row from `first`; and the place along the join."""
        rest, address, along = u32(index), strides[first], u32(0)
        for axis in range(rank):
            rest, at = divide(rest, lengths[axis]) if axis < rank - 1 else (rest, rest)
            address += at * (unit if gapless and axis == 0 else strides[u32(first + 1 + axis)])
            along = at if axis == place else along
        return address, along

    @device
    def fetch(turn: Any, table: Any, result: Any, lengths: Any, first: Any, size: Any) -> Any:
        wanted = u32(first + turn * cuda.blockDim.x)
        index = wanted if wanted < size else u32(size - 1)
        (to, along), row = locate(index, lengths, result, 0), u32(0)
        for halving in range(halvings):
            further = u32(row + (slots >> 1 + halving) * width)
            row = further if u32(table[further]) <= along else row
        return to, read(locate(index, lengths, table, u32(row + 1))[0]), wanted < size

    note_all, fetch_all = repeat(note, 3), repeat(fetch)
    put_all = repeat(device(lambda fetched, result: write(result + fetched[0], fetched[1], fetched[2])))

    @cuda.jit
    def join_parts(words: Any, rows: Any, result: Any, lengths: Any, size: Any) -> None:
        table = cuda.shared.array(entries, types.int64)
        if cuda.threadIdx.x == 0:
            note_all(numbers, words[1:], rows, table)
        cuda.syncthreads()  # only shared memory can be indexed by a thread's own part
        first = u32(cuda.blockIdx.x * cuda.blockDim.x * len(turns) + cuda.threadIdx.x)
        put_all(fetch_all(turns, table, result, lengths, first, size), words[0])

    rows, result = types.UniTuple(types.UniTuple(types.int64, width), slots), types.UniTuple(types.int64, 1 + rank)
    return Kernel(join_parts, 1 + slots, (rows, result, types.UniTuple(DIVISOR, rank), types.uint32), _THREADS)
