"""How the weights lie on the GPU, and how a warp decodes them.

A unit is 16 rows of one block: 512 bytes of codes, then the scales of rows 0 and 8, 1 and 9, and so on. The units of a
block follow each other down the rows, and the blocks along K.

With g and t as `divmod(lane, 4)`, a lane has a chunk of four words, for rows g and g + 8, at the 8 columns from each
32i + 8t. Its word p has pair p of each such run, one weight in each half. A weight is the top two bits of 2, 0 or -2,
which are the same in float16 and bfloat16, so a shift and a mask decode a pair.
"""

from typing import Any

import numpy as np

from nbkern.intrinsics.bits import halves, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.mma import g_and_t
from nbkern.intrinsics.narrow import decode_bfloat16, decode_float16
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.unroll import recut, repeat

BLOCK = 128
UNIT_ROWS = 16
RUN = 8
_CODE_BYTES = UNIT_ROWS * BLOCK // 4
UNIT_BYTES = _CODE_BYTES + 2 * UNIT_ROWS
MOST_UNITS = 12
"""That a warp reads down the rows at once. The last may lie past the end, so that many spare ones follow."""

TERNARY = np.dtype([("ternary", "u1")])
"""Marks the layout that stands for the weights in a product."""

DECODED = np.float32(0.5)
"""What a decoded 2 is worth."""

PLUS, ZERO, MINUS = 0b01, 0b00, 0b11


def units_down(rows: int) -> int:
    return -(-rows // UNIT_ROWS)


@device
def chunk_at(g: Any, t: Any) -> Any:
    """Chunks change places, so that the same t of all eight g is in different banks of shared memory."""
    return u32((4 * g + (t ^ g >> 1)) * PACK_BYTES)


@device
def scales_at(g: Any) -> Any:
    return u32(_CODE_BYTES + 4 * g)


def unit_reader(read_pack: Function, read_word: Function) -> Function:
    """`f(a unit's address, wanted)` to the lane's chunk and its scales, given guarded loads."""

    @device
    def read(at: Any, wanted: Any) -> Any:
        g, t = g_and_t()
        return read_pack(at + chunk_at(g, t), wanted), read_word(at + scales_at(g), wanted)[0]

    return read


def run_starts(count: int) -> tuple[int, ...]:
    """The columns, from a lane's first, at which its runs start if they are cut to this length."""
    return tuple(start + i for start in range(0, BLOCK, 4 * RUN) for i in range(0, RUN, count))


@device
def place_of(half: Any, column: Any) -> Any:
    """The lane's t, the word, and the shift of a weight in row `g + 8 * half`."""
    return column >> 3 & 3, column >> 1 & 3, 16 * (column & 1) + 14 - 4 * (column >> 5) - 2 * half


_pairs = repeat(device(lambda place, words: u32(words[place[0]] << place[1] & 0xC000C000)))


def _decoder(places: list[tuple[int, int, int]]) -> Function:
    """Four words to the pairs at each (half, run i, word)."""
    shifts = tuple((word, 4 * i + 2 * half) for half, i, word in places)
    return device(lambda words: _pairs(shifts, words))


fragments = _decoder([(half, i, word) for i in range(4) for word in range(4) for half in range(2)])
"""Four words to `narrow_mma`'s a.

With a lane's own chunk, K is in the order in which 16-byte loads of x bring it. With word t of each chunk of its
g, K is in plain order.
"""

_in_rows, _as_numbers = recut(BLOCK // 4), repeat(decode_bfloat16)
_row_pairs = _decoder([(half, i, word) for half in range(2) for i in range(4) for word in range(4)])
two_rows = device(lambda words: _in_rows((_as_numbers(halves(_row_pairs(words))),)))
"""A lane's own chunk to its 32 numbers of each of its rows, in order."""

_scaled = repeat(device(lambda bits, factor: decode_float16(bits) * factor))
scales_of = device(lambda word, factor: _scaled(halves((word,)), factor))
"""Of rows g and g + 8."""

_add_scaled = repeat(device(lambda total, part, half, scales: total + part * scales[half]), 3)


def scaled_adder(count: int, neighbours: int) -> Function:
    """`f(totals, a block's sums, scales)`, where so many `neighbours` among the sums are of the same row."""
    rows = tuple(i // neighbours % 2 for i in range(count))
    return device(lambda totals, parts, scales: _add_scaled(totals, parts, rows, scales))
