"""A launch that native code can repeat."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbkern.intrinsics.define import SIMULATED
from nbkern.runtime.context import CONFIG_BYTES, current
from nbkern.runtime.driver import cu
from nbkern.runtime.streams import Stream


class Prepared(NamedTuple):
    arguments: tuple[int, int, int]
    """For cuLaunchKernelEx."""
    keeper: Any


def prepare(work: Callable[[], object], stream: Stream) -> list[Prepared]:
    """The launches that `work` would make on `stream`. It must do nothing else on the GPU."""
    state, launches = current(), []

    def note(config: Any, function: Any, parameters: Any, extra: None) -> None:
        packed = np.frombuffer(state.buffer, np.uint8).copy()
        start = packed.ctypes.data
        slots = np.arange(start + CONFIG_BYTES, start + packed.size, 8)
        launches.append(Prepared((start, ctypes.addressof(function._obj), slots.ctypes.data), (packed, slots)))

    submit, depth = state.submit, len(state.choices)
    try:
        state.submit = note
        state.enter(stream, private=True)
        if SIMULATED:
            return [Prepared((stream.handle, id(each), 0), each) for each in cu.hold_back(work)]
        work()
        return launches
    finally:
        state.submit = submit
        state.leave(depth)
