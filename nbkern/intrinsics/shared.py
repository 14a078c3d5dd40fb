"""A block's dynamic shared memory, by address. An access must be aligned to its whole size."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nbkern.intrinsics.block import this_thread
from nbkern.intrinsics.define import Function, numba_type, typed

SHARED_ALIGNMENT = 1024
_SPACE = 3


def _emit_start(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
    memory = builder.module.globals.get("nbkern_shared")
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), 0), "nbkern_shared", _SPACE)
        memory.linkage, memory.align = "external", SHARED_ALIGNMENT
    return builder.ptrtoint(memory, ir.IntType(32))


shared_start = typed(types.uint32, (), _emit_start, lambda: 0)
"""The address of the bytes that a `Kernel` asks for with `shared`."""


def _vector(context: Any, dtype: np.dtype, count: int) -> ir.VectorType:
    return ir.VectorType(context.get_value_type(numba_type(dtype)), count)


def _view(address: int, dtype: np.dtype, count: int) -> np.ndarray:
    if address % (dtype.itemsize * count):
        raise RuntimeError(f"misaligned access to shared memory at {address:#x}")
    thread = this_thread()
    thread.block.unfenced[thread.thread_id].add(int(address) >> 4)
    return np.ndarray(count, dtype, thread.block.memory, address)


@cache
def shared_load(dtype: np.dtype, count: int) -> Function:
    result = types.UniTuple(numba_type(dtype), count)

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        pointer = builder.inttoptr(values[0], _vector(context, dtype, count).as_pointer(_SPACE))
        vector = builder.load(pointer, align=dtype.itemsize * count)
        elements = [builder.extract_element(vector, ir.IntType(32)(i)) for i in range(count)]
        return context.make_tuple(builder, result, elements)

    return typed(result, (types.uint32,), emit, lambda address: tuple(_view(address, dtype, count)))


@cache
def shared_store(dtype: np.dtype, count: int) -> Function:
    """`f(address, offset, values)`. A constant offset becomes part of the instruction, and takes no register."""

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> None:
        place = builder.gep(builder.inttoptr(values[0], ir.IntType(8).as_pointer(_SPACE)), [values[1]])
        vector = _vector(context, dtype, count)(None)
        for i in range(count):
            vector = builder.insert_element(vector, builder.extract_value(values[2], i), ir.IntType(32)(i))
        builder.store(vector, builder.bitcast(place, vector.type.as_pointer(_SPACE)), align=dtype.itemsize * count)

    def twin(address: int, offset: int, values: Sequence[Any]) -> None:
        _view(address + offset, dtype, count)[:] = values

    return typed(types.void, (types.uint32, types.int32, types.UniTuple(numba_type(dtype), count)), emit, twin)
