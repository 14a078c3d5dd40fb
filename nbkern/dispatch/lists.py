"""Long lists of arrays as arguments. Taken one by one, they would cost the host more than the GPU."""

from collections.abc import Sequence
from typing import Any

from nbkern.dispatch.call import Call
from nbkern.memory.array import Array
from nbkern.memory.layout import Layout
from nbkern.memory.tensor_lists import describe_tensors
from nbkern.runtime.usage import Memory

Described = tuple[tuple[Layout, ...], tuple[int, ...]]
"""Layouts and addresses."""

_NOBODY = Memory()


def at_once(call: Call, name: str, given: Sequence[Any], write: bool = False) -> Described | None:
    """If they are all `Array`s or all plain CUDA tensors, the call uses them. The caller keeps them alive."""
    kinds = set(map(type, given))
    if kinds == {Array}:
        if write and any(x.readonly for x in given):
            return None
        call.use_all(name, [x.owner for x in given], write)
        described: Described | None = tuple([x.layout for x in given]), tuple([x.address for x in given])
    elif described := describe_tensors(given, kinds, call.stream):
        call.array(f"{name}[0]", given[0])  # they all have the first one's stream
    if described and call.on_host is None:
        call.on_host = False
    return described


def placed(layout: Layout, address: int) -> Array:
    """An array that a call is using already."""
    return Array(address, layout, _NOBODY)
