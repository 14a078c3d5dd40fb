"""Merges the states of a team's threads: by shuffles within a warp, and through shared memory between warps.

The threads of `beside` teams alternate, and take up `span` threads in all. That is a power of two up to a warp, or else
the whole block.
"""

from functools import cache
from typing import Any

from numba import cuda

from nbkern.intrinsics.bits import from_bits, to_bits, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import bits_type
from nbkern.intrinsics.shuffle import WARP, nested, shuffle_index, shuffle_xor
from nbkern.intrinsics.unroll import across, repeat
from nbkern.reduce.engine.fold import Fold

_WARP_BITS = 5


@cache
def converger(fold: Fold, lines: int, room: int, everyone: bool) -> Function:
    """`converge(states, beside, span)`, for a state of each of `lines` lines, and at most `room` warps times teams.

    The team's first thread gets the whole, and with `everyone` the others get the same bits.
    """
    merge, nothing = repeat(fold.merge, 2), (fold.identity,) * lines
    swap, spread = nested(shuffle_xor, 2), nested(shuffle_index, 2)
    fields, crowded = len(fold.state), room > WARP
    rows = tuple(tuple(range(line * fields, (line + 1) * fields)) for line in range(lines))
    shape, cell = (lines * fields, room), bits_type(max(each.itemsize for each in fold.state))
    as_bits, as_state = across(tuple(map(to_bits, fold.state))), across(tuple(map(from_bits, fold.state)))

    @device
    def put_field(row: Any, bits: Any, shared: Any, at: Any) -> None:
        shared[row, at] = bits

    put_fields, get_fields = repeat(put_field, 2), repeat(device(lambda row, shared, at: shared[row, at]))
    put = repeat(device(lambda own, state, shared, at: put_fields(own, as_bits(state), shared, at)), 2)
    get = repeat(device(lambda own, shared, at: as_state(get_fields(own, shared, at))))

    @device
    def within_warp(states: Any, beside: Any, span: Any) -> Any:
        mask = u32(beside)
        while mask < span:
            states = merge(states, swap(states, mask))
            mask = u32(mask << 1)
        return states

    @device
    def converge(states: Any, beside: Any, span: Any) -> Any:
        thread = u32(cuda.threadIdx.x)
        lane = u32(thread & WARP - 1)
        states = within_warp(states, beside, min(span, u32(WARP)))
        first = u32(lane & u32(beside - 1 - span))
        if span > WARP:
            shared = cuda.shared.array(shape, cell)
            warp = u32(thread >> _WARP_BITS)
            if lane < beside:
                put(rows, states, shared, u32(warp * beside + lane))
            cuda.syncthreads()  # every warp's states are there
            first = u32(lane & u32(beside - 1))
            if everyone or warp == 0:
                count, at = u32((span >> _WARP_BITS) * beside), u32(lane + WARP)
                states = get(rows, shared, lane) if lane < count else nothing
                while crowded and at < count:
                    states = merge(states, get(rows, shared, at))
                    at = u32(at + WARP)
                states = within_warp(states, beside, min(count, u32(WARP)))
        return spread(states, first) if everyone else states

    return converge
