"""Global-memory loads and stores of up to 16 bytes. A pack is a tuple of elements, each as its raw bits."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from nbkern.intrinsics.define import Function, typed

PACK_BYTES = 16
_GLOBAL = 1
_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}


def bits_type(itemsize: int) -> Any:
    return getattr(types, f"uint{8 * itemsize}")


def _words(itemsize: int, count: int) -> tuple[ir.VectorType, int]:
    """The vector of registers that carries a pack, and how many elements share a register."""
    size = max(itemsize, min(4, itemsize * count))
    return ir.VectorType(ir.IntType(8 * size), itemsize * count // size), size // itemsize


def _check_alignment(address: int, size: int) -> None:
    if address % size:
        raise RuntimeError(f"misaligned {size}-byte access at {address:#x}")


@cache
def load(itemsize: int, count: int) -> Function:
    """`load(2, 8)(address)` reads eight 16-bit elements in one access, which must be aligned to its size."""
    result, layout = types.UniTuple(bits_type(itemsize), count), f"{count}{_CODES[itemsize]}"

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        vector, per_word = _words(itemsize, count)
        words = builder.load(builder.inttoptr(values[0], vector.as_pointer(_GLOBAL)), align=itemsize * count)
        elements = []
        for i in range(count):
            word = builder.extract_element(words, ir.IntType(32)(i // per_word))
            shifted = builder.lshr(word, word.type(i % per_word * 8 * itemsize))
            elements.append(builder.trunc(shifted, ir.IntType(8 * itemsize)))
        return context.make_tuple(builder, result, elements)

    def twin(address: int) -> tuple[int, ...]:
        _check_alignment(address, itemsize * count)
        return struct.unpack(layout, ctypes.string_at(address, itemsize * count))

    return typed(result, (types.int64,), emit, twin)


@cache
def store(itemsize: int, count: int) -> Function:
    """`store(2, 8)(address, pack)` is the reverse of `load`."""
    layout = f"{count}{_CODES[itemsize]}"

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> None:
        vector, per_word = _words(itemsize, count)
        words = vector(None)
        for w in range(vector.count):
            word = vector.element(0)
            for i in range(per_word):
                element = builder.zext(builder.extract_value(values[1], w * per_word + i), word.type)
                word = builder.or_(word, builder.shl(element, word.type(i * 8 * itemsize)))
            words = builder.insert_element(words, word, ir.IntType(32)(w))
        builder.store(words, builder.inttoptr(values[0], vector.as_pointer(_GLOBAL)), align=itemsize * count)

    def twin(address: int, pack: Sequence[int]) -> None:
        _check_alignment(address, itemsize * count)
        ctypes.memmove(address, struct.pack(layout, *pack), itemsize * count)

    return typed(types.void, (types.int64, types.UniTuple(bits_type(itemsize), count)), emit, twin)
