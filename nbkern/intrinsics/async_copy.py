"""Copies of 16 bytes from global to shared memory, which take no registers. A thread waits for its own, in groups."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba import types

from nbkern.intrinsics.block import this_thread
from nbkern.intrinsics.define import Function, instruction
from nbkern.intrinsics.packs import PACK_BYTES, check_alignment

OLDEST_ASYNC_COPY = 80


def _groups() -> list[list[Any]]:
    """The last is still open."""
    return vars(this_thread()).setdefault("copies", [[]])


def _copy_twin(shared: int, address: int, condition: bool) -> None:
    if condition:
        check_alignment(int(shared) | int(address), PACK_BYTES)
        _groups()[-1].append((shared, ctypes.string_at(int(address), PACK_BYTES)))


def _finish(left: int) -> None:
    """The twin writes as late as it may, so that reading too soon shows."""
    while len(_groups()) > left + 1:
        for shared, data in _groups().pop(0):
            this_thread().block.memory[shared : shared + PACK_BYTES] = np.frombuffer(data, np.uint8)


copy_pack = instruction(
    "{.reg .pred go; setp.ne.b32 go, $2, 0; @go cp.async.cg.shared.global [$0], [$1], 16;}",
    (types.uint32, types.int64, types.uint32),
    _copy_twin,
)
"""`(shared, address, condition)`."""

close_group = instruction("cp.async.commit_group;", (), lambda: _groups().append([]))


@cache
def await_groups(left: int) -> Function:
    """Waits until at most `left` groups are on their way."""
    return instruction(f"cp.async.wait_group {left};", (), lambda: _finish(left))
