"""Global-memory loads and stores of up to 16 bytes. A pack is a tuple of elements, each as its raw bits."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from nbkern.intrinsics.define import Function, instruction, typed

PACK_BYTES = 16
LINE_BYTES, SECTOR_BYTES = 128, 32
"""Of the caches."""
GLOBAL = 1
"""The address space."""
_ARBITRARY = 0x55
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


def _guarded(
    builder: ir.IRBuilder,
    vector: ir.VectorType,
    address: Any,
    condition: Any,
    stored: Any = None,
    fill: int | None = None,
    hint: str = "",
) -> Any:
    """One predicated instruction. Around a branch, NVVM would compute each address anew inside it."""
    count, bits = vector.count, vector.element.width
    register, letter = (vector.element, "rl"[bits // 64]) if bits >= 32 else (ir.IntType(16), "h")
    form, names = f"global{hint}{f'.v{count}' * (count > 1)}.b{bits}", ", ".join(f"${i}" for i in range(count))
    operands = f"{{{names}}}", f"[${count}]"
    access = f"st.{form} {operands[1]}, {operands[0]}" if stored else f"ld.{form} {operands[0]}, {operands[1]}"
    filling = "" if fill is None else "".join(f"mov.b{register.width} ${i}, {fill}; " for i in range(count))
    text = f"{{.reg .pred go; setp.ne.b32 go, ${count + 1}, 0; {filling}@go {access};}}"
    constraints = ",".join([letter if stored else "=" + letter] * count + ["l", "r", "~{memory}"])
    places = [ir.IntType(32)(i) for i in range(count)]
    given = [builder.zext(builder.extract_element(stored, i), register) for i in places] if stored else []
    given += [address, builder.zext(condition, ir.IntType(32))]
    result = ir.VoidType() if stored else ir.LiteralStructType([register] * count) if count > 1 else register
    returned = builder.asm(ir.FunctionType(result, [each.type for each in given]), text, constraints, given, True)
    words = vector(None)
    for i, place in enumerate(() if stored else places):
        word = builder.extract_value(returned, i) if count > 1 else returned
        words = builder.insert_element(words, builder.trunc(word, vector.element), place)
    return words


@cache
def load(
    itemsize: int, count: int, guarded: bool = False, fill: int | None = None, last: bool = False, line: bool = False
) -> Function:
    """`load(2, 8)(address)` reads eight 16-bit elements in one access, which must be aligned to its size.

    A guarded one also takes a condition. Where that is false it reads nothing, and each element is the bits
    `fill`, or else arbitrary. `last` tells the cache that nothing will read it again soon, and `line`
    that the rest of its 128 bytes will be wanted.
    """
    result, layout = types.UniTuple(bits_type(itemsize), count), f"{count}{_CODES[itemsize]}"

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        vector, per_word = _words(itemsize, count)
        if guarded:
            word = None if fill is None else sum(fill << 8 * itemsize * i for i in range(per_word))
            words = _guarded(builder, vector, values[0], values[1], fill=word, hint=".cs" * last + ".L2::128B" * line)
        else:
            words = builder.load(builder.inttoptr(values[0], vector.as_pointer(GLOBAL)), align=itemsize * count)
        elements = []
        for i in range(count):
            word = builder.extract_element(words, ir.IntType(32)(i // per_word))
            shifted = builder.lshr(word, word.type(i % per_word * 8 * itemsize))
            elements.append(builder.trunc(shifted, ir.IntType(8 * itemsize)))
        return context.make_tuple(builder, result, elements)

    def twin(address: int, condition: bool = True) -> tuple[int, ...]:
        if not condition:
            return (_ARBITRARY if fill is None else fill,) * count
        _check_alignment(address, itemsize * count)
        return struct.unpack(layout, ctypes.string_at(int(address), itemsize * count))

    return typed(result, (types.int64, *[types.boolean] * guarded), emit, twin)


@cache
def store(itemsize: int, count: int, guarded: bool = False, last: bool = False) -> Function:
    """`store(2, 8)(address, pack)` is the reverse of `load`."""
    pack_type, layout = types.UniTuple(bits_type(itemsize), count), f"{count}{_CODES[itemsize]}"

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> None:
        vector, per_word = _words(itemsize, count)
        words = vector(None)
        for w in range(vector.count):
            word = vector.element(0)
            for i in range(per_word):
                element = builder.zext(builder.extract_value(values[1], w * per_word + i), word.type)
                word = builder.or_(word, builder.shl(element, word.type(i * 8 * itemsize)))
            words = builder.insert_element(words, word, ir.IntType(32)(w))
        if guarded:
            _guarded(builder, vector, values[0], values[2], words, hint=".cs" * last)
        else:
            builder.store(words, builder.inttoptr(values[0], vector.as_pointer(GLOBAL)), align=itemsize * count)

    def twin(address: int, pack: Sequence[int], condition: bool = True) -> None:
        if condition:
            _check_alignment(address, itemsize * count)
            ctypes.memmove(int(address), struct.pack(layout, *pack), itemsize * count)

    return typed(types.void, (types.int64, pack_type, *[types.boolean] * guarded), emit, twin)


prefetch = instruction(
    "{.reg .pred go; setp.ne.b32 go, $1, 0; @go prefetch.global.L2 [$0];}",
    (types.int64, types.uint32),
    lambda address, condition: None,
)
"""Starts bringing the line with this address into the L2 cache, if the condition holds."""
