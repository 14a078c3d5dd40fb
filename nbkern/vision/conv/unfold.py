"""Copies windows of images into a matrix, with zeros for the padding. A thread fills one pack of several rows."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from numba import cuda, types

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.barriers import take_turn
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import device
from nbkern.intrinsics.division import divide, divisor
from nbkern.intrinsics.packs import PACK_BYTES, load, store
from nbkern.intrinsics.records import Divisor, Int32, Int64, record_type
from nbkern.intrinsics.unroll import flatten, folded, repeat
from nbkern.memory.layout import Layout
from nbkern.runtime.context import current
from nbkern.runtime.kernel import Kernel, Launch
from nbkern.vision.addresses import far, split
from nbkern.vision.pixels import SOURCE, TARGET, widest

THREADS = 256
MOST_ROWS = 8
"""For a thread. They share the work of locating its elements."""
_ROW_DIGITS, _COLUMN_DIGITS = 5, 3
_NOWHERE = 1 << 30


class Digit(NamedTuple):
    """Of the index of a row or a column, and what one more of it adds to the address and to the place in the image."""

    length: int
    step: int
    down: int = 0
    across: int = 0


class _Digit(NamedTuple):
    """The same for the kernel."""

    length: Divisor
    step: Int64
    down: Int32
    across: Int32


class _Grid(NamedTuple):
    packs: Divisor
    rows: Int32
    rows_apart: Int32
    start: Int64
    top: Int32
    left: Int32
    height: Int32
    width: Int32


def _merged(digits: Sequence[Digit]) -> list[Digit]:
    """The last first, and as few as possible."""
    merged = [Digit(1, 0)]
    for digit in (each for each in reversed(digits) if each.length > 1):
        inner = merged[-1]
        if inner.length == 1:
            merged[-1] = digit
        elif digit[1:] == tuple(inner.length * each for each in inner[1:]):
            merged[-1] = inner._replace(length=inner.length * digit.length)
        else:
            merged.append(digit)
    return merged


def unfolding(
    images: Layout,
    corner: tuple[int, int],
    rows: Sequence[Digit],
    columns: Sequence[Digit],
    pitch: int,
    processors: int,
) -> Launch:
    """The first element is the pixel at `corner`. Rows are `pitch` bytes apart, and end in zeros."""
    size, start = images.dtype.itemsize, corner[0] * images.strides[2] + corner[1] * images.strides[3]
    count, packs = math.prod(each.length for each in rows), pitch // PACK_BYTES
    down, along = _merged(rows), _merged(columns)
    steps = images.phase + start, along[0].length * size, *(each.step for each in (*down, *along[1:]))
    together = widest(PACK_BYTES // size, size, *steps) if along[0][1:] == (size, 0, 0) else 1
    busy = processors * current().device.resident_threads
    rows_apart = -(-count // min(max(count * packs // busy, 1), MOST_ROWS))
    grid = _Grid(divisor(packs), count, rows_apart, start, *corner, *images.shape[2:])
    digits = (
        tuple(_Digit(divisor(each.length), *each[1:]) for each in [*own, *[Digit(1, 0)] * most][:most])
        for own, most in ((down, _ROW_DIGITS), (along, _COLUMN_DIGITS))
    )
    unit = min(together * size, 4)
    kernel = _kernel(unit, together * size // unit, together)
    return kernel.configure(-(-rows_apart * packs // THREADS), THREADS, *digits, grid)


@device
def _add_digit(place: Any, digit: Any) -> Any:
    rest, value = divide(place[0], digit.length)
    y, x = i32(place[2] + value * digit.down), i32(place[3] + value * digit.across)
    return rest, place[1] + far(value, digit.step), y, x


_locate = folded(_add_digit)


@cache
def _kernel(unit: int, units: int, together: int) -> Kernel:
    """A load takes so many `units` of bytes, which are `together` elements."""
    read, write = load(unit, units, True, 0), store(unit, PACK_BYTES // unit)
    per_pack = PACK_BYTES // (unit * units) * together
    firsts = tuple(range(0, per_pack, together))

    @device
    def locate_column(first: Any, pack: Any, digits: Any, grid: Any) -> Any:
        index = u32(pack * per_pack + first)
        beyond, offset, y, x = _locate((index, grid.start, grid.top, grid.left), digits)
        return offset, i32(y if beyond == 0 else _NOWHERE), x

    @device
    def fetch(column: Any, at: Any, y: Any, x: Any, grid: Any) -> Any:
        return read(at + column[0], (u32(y + column[1]) < u32(grid.height)) & (u32(x + column[2]) < u32(grid.width)))

    locate_columns, fetch_all = repeat(locate_column), repeat(fetch)

    @cuda.jit
    def unfold(words: Any, row_digits: Any, column_digits: Any, grid: Any) -> None:
        row, pack = split(cuda.blockIdx.x * THREADS + cuda.threadIdx.x, grid.packs)
        columns, wanted = locate_columns(firsts, pack, column_digits, grid), row < grid.rows_apart
        take_turn()
        while wanted and row < grid.rows:
            _, at, y, x = _locate((u32(row), words[SOURCE], i32(0), i32(0)), row_digits)
            write(
                words[TARGET] + far(row * grid.packs[0] + pack, PACK_BYTES), flatten(fetch_all(columns, at, y, x, grid))
            )
            row = i32(row + grid.rows_apart)

    digits = (types.UniTuple(record_type(_Digit, FLOAT32), most) for most in (_ROW_DIGITS, _COLUMN_DIGITS))
    return Kernel(unfold, 2, (*digits, record_type(_Grid, FLOAT32)), THREADS)
