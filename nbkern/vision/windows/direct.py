"""A thread reads a whole window from memory, for a pack of channels. A team of them shares a large one."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.intrinsics.barriers import take_turn
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import divisor
from nbkern.intrinsics.numbers import only_if, quick_inverse, times, total
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.powers import power_covering, power_within
from nbkern.intrinsics.records import Divisor, Int32, Int64, record_type
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.intrinsics.unroll import flatten, repeat
from nbkern.memory.layout import Layout, Shape, is_channels_last
from nbkern.memory.walk.nest import Nest
from nbkern.runtime.kernel import Kernel, Launch
from nbkern.vision import pixels
from nbkern.vision.addresses import Strides, far, split
from nbkern.vision.pixels import SOURCE, TARGET
from nbkern.vision.windows.axis import Axis, Filter, Windows
from nbkern.vision.windows.rules import rule

THREADS = 256
REGISTERS = 40
LANES = 8
"""Their packs fill a line of the cache. A thread's second pack is in the next line."""
MOST_SIDE = 5
"""Of a window that is unrolled."""
CHUNK = 2, 4
"""The rows and columns that a thread loads at once, of any other."""
SECOND_PACK_TAPS = 16
"""Up to so many, locating a window takes as long as combining it."""
BUSY_THREADS = 1024
LEAST_SHARE, MOST_SHARE = 16, 1024
"""Of a window's pixels, for each member of a team."""


class Variant(NamedTuple):
    kind: Filter
    source: np.dtype
    target: np.dtype
    channels_inner: bool
    starts: tuple[int, ...]
    """Of a thread's packs, from its first channel."""
    together: int
    rows: int
    columns: int
    """The pixels that a thread loads at once."""
    looped: bool
    teamed: bool


class Grid(NamedTuple):
    size: Int32
    """Of teams, whose three inner lengths follow."""
    first: Divisor
    second: Divisor
    third: Divisor
    pack: Int32
    column: Int32
    row: Int32
    image: Int64
    """Where this launch starts."""
    channels: Int32
    teams: Divisor
    """In a block."""
    members_across: Divisor
    members_down: Int32


def plan_direct(windows: Windows, source: Layout, target: Layout, processors: int) -> list[Launch]:
    kind, down, across = windows
    (images, channels, _, _), size, taps = source.shape, source.dtype.itemsize, down.taps * across.taps
    inner = is_channels_last(source)
    together = 1
    starts: Shape = (0,)
    if inner and source.dtype == target.dtype:
        together = pixels.pack_across_channels(source, target)
        starts = tuple(range(0, max(together, min(4, PACK_BYTES // size)), together))
        if len(starts) == 1 and kind.weighted and taps <= SECOND_PACK_TAPS and channels % (2 * LANES * together) == 0:
            starts = 0, LANES * together
    packs = -(-channels // (len(starts) * together))
    lengths = (packs, across.outputs, down.outputs) if inner else (across.outputs, down.outputs, packs)

    team, most = 1, THREADS // (min(LANES, power_within(packs)) if inner else 1)
    idle = processors * BUSY_THREADS / (images * packs * across.outputs * down.outputs)
    while team < most and taps > team * (2 * LEAST_SHARE if team < idle or not inner else MOST_SHARE):
        team *= 2
    members_across = min(team, power_covering(min(across.taps, max(WARP, team // down.taps))))
    side = max(down.taps, across.taps)
    rows, columns = (side, side) if side <= MOST_SIDE and team == 1 and (together > 1 or side < 3) else CHUNK
    variant = Variant(
        kind, source.dtype, target.dtype, inner, starts, together, rows, columns, rows != columns, team > 1
    )

    launches = []
    for piece in Nest((*lengths, images), tuple(map(tuple, np.eye(4, dtype=int).tolist())), (0,) * 4).pieces():
        a, b, c, image = piece.offsets
        teams = min(THREADS // team if variant.looped else THREADS // 2, piece.size + -piece.size % WARP)
        first, second, third = map(divisor, (*piece.lengths, 1, 1)[:3])
        pack, column, row = (a, b, c) if inner else (c, a, b)
        members = divisor(members_across), team // members_across
        grid = Grid(piece.size, first, second, third, pack, column, row, image, channels, divisor(teams), *members)
        fixed = down, across, Strides(*source.strides), Strides(*target.strides), grid
        launches.append(_kernel(variant).configure(-(-piece.size // teams), teams * team, *fixed))
    return launches


def _team_merger(merge: Function, held: np.dtype, count: int) -> Function:
    """Leaves the whole team's values, and the sum of its weights, with its first member."""
    get, put = shared_load(held, 1), shared_store(held, 1)
    size, places = held.itemsize, tuple(range(0, (count + 1) * THREADS * held.itemsize, THREADS * held.itemsize))
    get_all = repeat(device(lambda offset, place: get(u32(place + offset))[0]))
    put_all = repeat(device(lambda offset, value, place: put(place, offset, (value,))), 2)

    @device
    def merge_team(values: Any, weights: Any, teams: Any) -> Any:
        thread, half = i32(cuda.threadIdx.x), i32(cuda.blockDim.x >> 1)
        while half >= teams:
            if half <= thread < 2 * half:
                put_all(places, flatten((values, (weights,))), u32(shared_start() + thread * size))
            cuda.syncthreads()
            if thread < half:
                theirs = get_all(places, u32(shared_start() + (thread + half) * size))
                values, weights = merge(values, theirs[:count]), weights + theirs[count]
            half = i32(half >> 1)
        return values, weights

    return merge_team


@cache
def _kernel(variant: Variant) -> Kernel:
    kind, dtype, result, inner, starts, together, rows, columns, looped, teamed = variant
    held, count, weighted = pixels.held_for(result), len(starts) * together, kind.weighted
    locate, weight, gather, merge, divided = rule(kind, result)
    read, decode = pixels.reader(dtype, held, starts, together, kind.identity)
    write = pixels.writer(result, starts, together)
    finish, merge_team = pixels.finisher(dtype, result, count), _team_merger(merge, held, count)
    statistics, inverse = pixels.statistics_reader(dtype, result), quick_inverse(held)
    early = weighted and not looped  # then the weights are scaled, which are fewer than the results
    zero, nothing = held.type(0), (held.type(kind.identity),) * count
    each_row, each_column = tuple(range(rows)), tuple(range(columns))
    spread, packed, size = starts[-1] >= count, together > 1, dtype.itemsize
    whole = spread or together == count
    weights_of = repeat(device(lambda turn, tap, step, axis, window: weight(i32(tap + turn * step), axis, window)))

    @device
    def fetch(turn: Any, x_weight: Any, y_weight: Any, address: Any, step: Any, stride: Any, left: Any) -> Any:
        wanted = (x_weight != zero) & (y_weight != zero)
        return read(address + turn * step, stride, wanted * left if whole else only_if(left, wanted))

    @device
    def fetch_row(turn: Any, y_weight: Any, x_weights: Any, address: Any, steps: Any, stride: Any, left: Any) -> Any:
        return fetch_columns(each_column, x_weights, y_weight, address + turn * steps[0], steps[1], stride, left)

    fetch_columns, fetch_rows, decode_all = repeat(fetch, 2), repeat(fetch_row, 2), repeat(decode)
    products = repeat(device(lambda y_weight, x_weights: times(x_weights, y_weight)))

    @cuda.jit
    def direct_windows(words: Any, down: Any, across: Any, source: Any, target: Any, grid: Any) -> None:
        member, team = split(cuda.threadIdx.x, grid.teams) if teamed else (i32(0), i32(cuda.threadIdx.x))
        index = i32(cuda.blockIdx.x * grid.teams[0] + team)
        rest, a = split(min(index, i32(grid.size - 1)), grid.first)
        rest, b = split(rest, grid.second)
        image, c = split(rest, grid.third)
        pack, x, y = (a, b, c) if inner else (c, a, b)
        pack, x, y, image = i32(pack + grid.pack), i32(x + grid.column), i32(y + grid.row), u32(image) + grid.image
        channel = i32((pack + (pack & -LANES)) * together if spread else pack * count)
        left = i32(1 << 30 if whole else grid.channels - channel)
        tall, wide = locate(down, y), locate(across, x)
        start = words[SOURCE] + image * source.image + far(channel, size if packed else source.channel)
        start += far(tall[0], source.row) + far(wide[0], source.column)
        row_step, column_step = source.row * down.dilation[0], source.column * across.dilation[0]

        j, first_i = split(member, grid.members_across) if teamed else (i32(0), i32(0))
        j_step, i_step = (grid.members_down, i32(grid.members_across[0])) if teamed else (i32(1), i32(1))
        values, weights, steps = nothing, zero, (row_step * j_step, column_step * i_step)
        take_turn()
        while True:
            y_weights, i = weights_of(each_row, j, j_step, down, tall), first_i
            while True:
                x_weights = weights_of(each_column, i, i_step, across, wide)
                at = start + far(j, row_step) + far(i, column_step)
                bits = fetch_rows(each_row, y_weights, x_weights, at, steps, size if packed else source.channel, left)
                weights, i = weights + total(y_weights) * total(x_weights), i32(i + columns * i_step)
                shares = products(times(y_weights, inverse(weights)) if early else y_weights, x_weights)
                values = gather(values, decode_all(flatten(bits)), flatten(shares))
                if not looped or i >= wide[1]:
                    break
            j = i32(j + rows * j_step)
            if not looped or j >= tall[1]:
                break

        if teamed:
            values, weights = merge_team(values, weights, i32(grid.teams[0]))
        if index < grid.size and member == 0:
            values = values if early else divided(values, weights if weighted else tall[2] * wide[2])
            stride = size if packed else target.channel
            to = words[TARGET] + image * target.image + far(channel, stride)
            to += far(y, target.row) + far(x, target.column)
            write(to, stride, left, finish(values, statistics(words, channel)))

    fixed = [record_type(each, held) for each in (Axis, Axis, Strides, Strides, Grid)]
    shared = teamed * (count + 1) * THREADS * held.itemsize
    return Kernel(direct_windows, pixels.word_count(dtype, result), fixed, THREADS, REGISTERS, shared=shared)
