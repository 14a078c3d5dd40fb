"""Merges the states of a team's threads: by shuffles within a warp, and through shared memory between warps.

The threads of `beside` teams alternate, and take up `span` threads in all. That is a power of two up to a warp, or else
the whole block.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from nbkern.intrinsics.bits import from_bits, to_bits, u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import bits_type
from nbkern.intrinsics.shuffle import nested, shuffle_index, shuffle_xor
from nbkern.intrinsics.unroll import across, repeat
from nbkern.reduce.engine.fold import Fold

_WARP_BITS = 5
_joined = repeat(device(lambda basis, rest: basis + rest), 2)


@cache
def converger(fold: Fold, lines: int, room: int, everyone: bool) -> Function:
    """`converge(states, beside, span)`, for a state of each of `lines` lines, and at most `room` warps times teams.

    The team's first thread gets the whole, and with `everyone` the others get the same bits.
    """
    fields, shape = fold.basis.fields if fold.basis else 0, (lines * len(fold.state), room)
    rows, cell = np.arange(shape[0]).reshape(lines, -1), bits_type(max(each.itemsize for each in fold.state))
    combine = _round(fold.combine, fold.identity[fields:], rows[:, fields:], room, everyone)
    if not fold.basis:
        return device(lambda states, beside, span: combine(states, cuda.shared.array(shape, cell), beside, span))
    agree = _round(fold.basis.agree, fold.identity[:fields], rows[:, :fields], room, True)
    proposed, rebase = repeat(device(lambda state: state[:fields])), repeat(fold.basis.rebase, 2)

    @device
    def converge(states: Any, beside: Any, span: Any) -> Any:
        shared = cuda.shared.array(shape, cell)
        bases = agree(proposed(states), shared, beside, span)
        return _joined(bases, combine(rebase(states, bases), shared, beside, span))

    return converge


@device
def _put_field(row: Any, bits: Any, shared: Any, at: Any) -> None:
    shared[row, at] = bits


_put_fields, _get_fields = repeat(_put_field, 2), repeat(device(lambda row, shared, at: shared[row, at]))
_swap, _spread = nested(shuffle_xor, 2), nested(shuffle_index, 2)


def _round(combine: Function, identity: tuple[Any, ...], own_rows: np.ndarray, room: int, everyone: bool) -> Function:
    """`own_rows` are those of the shared array, for each line and field."""
    rows, crowded = tuple(map(tuple, own_rows.tolist())), room > WARP
    merge, nothing, dtypes = repeat(combine, 2), (identity,) * len(rows), [each.dtype for each in identity]
    as_bits, as_state = across(tuple(map(to_bits, dtypes))), across(tuple(map(from_bits, dtypes)))
    put = repeat(device(lambda own, state, shared, at: _put_fields(own, as_bits(state), shared, at)), 2)
    get = repeat(device(lambda own, shared, at: as_state(_get_fields(own, shared, at))))

    @device
    def within_warp(states: Any, beside: Any, span: Any) -> Any:
        mask = u32(beside)
        while mask < span:
            states = merge(states, _swap(states, mask))
            mask = u32(mask << 1)
        return states

    @device
    def merge_team(states: Any, shared: Any, beside: Any, span: Any) -> Any:
        thread = u32(cuda.threadIdx.x)
        lane = u32(thread & WARP - 1)
        states = within_warp(states, beside, min(span, u32(WARP)))
        first = u32(lane & u32(beside - 1 - span))
        if span > WARP:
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
        return _spread(states, first) if everyone else states

    return merge_team
