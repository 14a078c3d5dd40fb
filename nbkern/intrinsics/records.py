"""Named tuples of numbers, which a kernel takes as a parameter or reads from a table. Each number has 8 bytes."""

import ctypes
import itertools
import struct
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Annotated, Any, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types

from nbkern.intrinsics.define import Function, numba_type, typed
from nbkern.intrinsics.division import DIVISOR
from nbkern.intrinsics.packs import GLOBAL

Int32 = Annotated[int, types.int32]
Int64 = Annotated[int, types.int64]
Float32 = Annotated[float, types.float32]
Divisor = Annotated[tuple[int, int, int], DIVISOR]

_SLOTS = {"int32": "i4x", "uint32": "I4x", "int64": "q", "float32": "f4x", "float64": "d"}


def leaves(nested: Iterable[Any]) -> list[Any]:
    found = []
    for each in nested:
        if hasattr(each, "__len__"):
            found += leaves(each)
        else:
            found.append(each)
    return found


@cache
def packer(kind: Any) -> struct.Struct:
    """For the `leaves` of a value of this type, or of these types."""
    return struct.Struct("<" + "".join(_SLOTS[each.name] for each in leaves(kind)))


@cache
def record_type(record: Any, held: np.dtype) -> Any:
    """Its fields are annotated with the types above, with other records, or with `float` for the type `held`."""

    def type_of(hint: Any) -> Any:
        if hint is float:
            return numba_type(held)
        return record_type(hint, held) if hasattr(hint, "_fields") else hint.__metadata__[0]

    return types.BaseTuple.from_types(list(map(type_of, get_type_hints(record, include_extras=True).values())), record)


def _assemble(kind: Any, leaf: Function, join: Function) -> Any:
    if not isinstance(kind, types.BaseTuple):
        return leaf(kind)
    return join(kind, [_assemble(each, leaf, join) for each in kind])


@cache
def record_reader(kind: Any) -> Function:
    """`read(address)`. Only the fields that are used get loaded."""

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        offsets = itertools.count(0, 8)

        def load(each: Any) -> Any:
            address = builder.add(values[0], values[0].type(next(offsets)))
            return builder.load(builder.inttoptr(address, context.get_value_type(each).as_pointer(GLOBAL)), align=8)

        return _assemble(kind, load, lambda each, fields: context.make_tuple(builder, each, fields))

    def twin(address: int) -> Any:
        numbers = iter(packer(kind).unpack(ctypes.string_at(int(address), packer(kind).size)))

        def join(each: Any, fields: list[Any]) -> Any:
            return each.instance_class(*fields) if isinstance(each, types.BaseNamedTuple) else tuple(fields)

        return _assemble(kind, lambda each: next(numbers), join)

    return typed(kind, (types.int64,), emit, twin)
