"""Prefetches the next wave's part of arrays that tiles go through in order, a little with each step.

Otherwise all the blocks would wait for memory at once as a tile starts, and leave it idle for the taps that follow.
"""

from typing import Any

from numba import types

from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.tensor_copy import prefetch_bytes
from nbkern.intrinsics.unroll import repeat
from nbkern.linalg.problem import RESIDUAL, A, B

WORDS = A, B, RESIDUAL
SHARES = types.UniTuple(types.UniTuple(types.int64, 2), len(WORDS))
SHARES_AT = 2
"""In a kernel's `given`."""

MOST_BYTES = 20 << 20
"""For a wave. More would push each other out of the L2 cache."""


def shares(sizes: dict[int, int], tiles: int, steps: int, at_once: int) -> tuple[tuple[int, int], ...]:
    """For each word, the bytes for a step and for all, given the latter."""
    wanted = sum(sizes.values()) * at_once <= MOST_BYTES * tiles
    whole = (sizes.get(word, 0) * wanted // PACK_BYTES * PACK_BYTES for word in WORDS)
    return tuple((-(-size // (tiles * steps * PACK_BYTES)) * PACK_BYTES, size) for size in whole)


def prefetcher(words: tuple[int, ...]) -> Function:
    """`f(steps before this one in all the tiles, words, given)`."""
    places = tuple((word, WORDS.index(word)) for word in words)

    @device
    def prefetch(place: Any, done: Any, addresses: Any, given: Any) -> None:
        share, size = given[SHARES_AT][place[1]]
        start = u32(done) * share
        if start < size:
            prefetch_bytes(addresses[place[0]] + start, min(share, size - start))

    prefetch_all = repeat(prefetch)
    return device(lambda done, addresses, given: prefetch_all(places, done, addresses, given))
