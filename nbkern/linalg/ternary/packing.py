"""Between other programs' blocks and units. A thread has rows g and g + 8 of a unit, or of two that share scales."""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda, types

from nbkern.dtypes import INT64, UINT8
from nbkern.intrinsics.bits import i32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divide, divisor
from nbkern.intrinsics.packs import load, store
from nbkern.linalg.ternary.formats import CODE_BYTES, Format
from nbkern.linalg.ternary.units import (
    BLOCK,
    MINUS,
    MOST_UNITS,
    PLUS,
    UNIT_BYTES,
    UNIT_ROWS,
    ZERO,
    chunk_at,
    place_of,
    scales_at,
    units_down,
)
from nbkern.memory.allocation import zeroed
from nbkern.memory.array import Array, allocate
from nbkern.memory.layout import Shape, dense_layout
from nbkern.memory.transfer import download
from nbkern.runtime.kernel import Kernel

FAULTS = PLUS_TWO, INFINITE_SCALE, NAN_SCALE, TWO_SCALES = range(4)
Faults = dict[int, str]
"""Each that was found, and one of its places."""

_THREADS = 64
_BITS_OF_CODES, _CODES_OF_BITS = MINUS | ZERO << 2 | PLUS << 4 | ZERO << 6, 1 << 2 * ZERO | 2 << 2 * PLUS
_INFINITY, _MAGNITUDE = 0x7C00, 0x7FFF
_byte, _half, _word = (load(size, 1) for size in (1, 2, 4))
_put_byte, _put_half, _put_word = (store(size, 1) for size in (1, 2, 4))
_report = store(8, 1, True)


def to_units(blocks: Array, shape: Shape, format: Format) -> tuple[Array, Faults]:
    units = zeroed(dense_layout((units_down(shape[0]) * shape[1] // BLOCK + MOST_UNITS, UNIT_BYTES), UINT8))
    return units, _run(_kernel(_row_to_units, format), units, blocks, shape, format)


def from_units(units: Array, shape: Shape, format: Format) -> tuple[Array, Faults]:
    blocks = allocate(dense_layout((format.size(shape[0] * shape[1]),), UINT8))
    return blocks, _run(_kernel(_row_from_units, format), units, blocks, shape, format)


def _run(kernel: Kernel, units: Array, blocks: Array, shape: Shape, format: Format) -> Faults:
    """It waits for the kernel."""
    (n, k), faults = shape, zeroed(dense_layout((len(FAULTS),), INT64))
    down, across = units_down(n), k // format.weights
    if count := 8 * down * across:
        launch = kernel.configure(-(-count // _THREADS), _THREADS, format.places(n * k), n, down, divisor(across))
        launch(units.address, blocks.address, faults.address)
    found = {fault: divmod(int(each) - 1, across) for fault, each in enumerate(download(faults)) if each}
    return {fault: f"row {row}, from column {each * format.weights}" for fault, (row, each) in found.items()}


def _row_to_units(format: Format) -> Function:
    parts, (byte_shift, slot_shift), has_plus_two = format.parts, format.shifts, format.has_plus_two

    @device
    def move(unit: Any, between: Any, g: Any, half: Any, codes: Any, scale_at: Any) -> Any:
        scale, threes = _byte(scale_at)[0] | _byte(scale_at + 1)[0] << 8, False
        for part in range(parts):
            words = cuda.local.array(16, np.uint32)
            for i in range(16):
                words[i] = _word(unit + chunk_at(g, i >> 2) + 4 * (i & 3))[0]
            for column in range(BLOCK):
                byte = _byte(codes + part * CODE_BYTES + (column >> byte_shift & 31))[0]
                code, (t, word, shift) = i32(byte) >> 2 * (column >> slot_shift & 3) & 3, place_of(half, column)
                words[4 * t + word] |= (_BITS_OF_CODES >> 2 * code & 3) << shift
                threes |= code == 3
            for i in range(16):
                _put_word(unit + chunk_at(g, i >> 2) + 4 * (i & 3), (words[i],))
            _put_half(unit + scales_at(g) + 2 * half, (scale,))
            unit += between
        size = scale & _MAGNITUDE
        return (
            NAN_SCALE
            if size > _INFINITY
            else INFINITE_SCALE
            if size == _INFINITY
            else PLUS_TWO
            if threes and has_plus_two
            else -1
        )

    return move


def _row_from_units(format: Format) -> Function:
    parts, (byte_shift, slot_shift) = format.parts, format.shifts

    @device
    def move(unit: Any, between: Any, g: Any, half: Any, codes: Any, scale_at: Any) -> Any:
        """The scale of a block of zeros does not count."""
        scale, counts, fault = i32(0), False, -1
        for part in range(parts):
            used = False
            for byte in range(CODE_BYTES):
                packed = 0
                for slot in range(4):
                    t, word, shift = place_of(half, byte << byte_shift | slot << slot_shift)
                    bits = i32(_word(unit + chunk_at(g, t) + 4 * word)[0]) >> shift & 3
                    packed, used = packed | (_CODES_OF_BITS >> 2 * bits & 3) << 2 * slot, used or bits != ZERO
                _put_byte(codes + part * CODE_BYTES + byte, (packed,))
            own = i32(_half(unit + scales_at(g) + 2 * half)[0])
            fault = TWO_SCALES if counts and used and own != scale else fault
            scale, counts, unit = scale if counts else own, counts or used, unit + between
        _put_byte(scale_at, (scale & 0xFF,))
        _put_byte(scale_at + 1, (scale >> 8,))
        return fault

    return move


@cache
def _kernel(mover: Function, format: Format) -> Kernel:
    """A mover takes one row's weights that share a scale, and gives a fault or -1."""
    move, parts = mover(format), format.parts

    @cuda.jit
    def ternary_blocks(words: Any, places: Any, n: Any, down: Any, across: Any) -> None:
        (units, blocks, faults), index = words, cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        (unit, block), g = divide(index >> 3, across), index & 7
        at = units + (block * parts * down + unit) * UNIT_BYTES
        for half in range(2):
            row = unit * UNIT_ROWS + 8 * half + g
            if row < n:
                number = row * across[0] + block
                codes, scale = blocks + places[0] + number * places[1], blocks + places[2] + number * places[3]
                fault = move(at, down * UNIT_BYTES, g, half, codes, scale)
                _report(faults + 8 * fault, (number + 1,), fault >= 0)

    return Kernel(ternary_blocks, 3, (types.UniTuple(types.int64, 4), types.int64, types.int64, DIVISOR), _THREADS)
