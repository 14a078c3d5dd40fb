"""An `Array`'s memory, handed to another library."""

import contextlib
import operator
from typing import Any

from nbkern.runtime import libraries
from nbkern.runtime.access import Access
from nbkern.runtime.context import current, on_device
from nbkern.runtime.driver import DEFAULT_STREAM
from nbkern.runtime.streams import Stream, waits_for_default
from nbkern.runtime.usage import Memory, UnknownStream

NO_ORDERING = -1


def at_home(memory: Memory) -> contextlib.AbstractContextManager[None]:
    """Makes its GPU the current one."""
    device = memory.home.device
    return contextlib.nullcontext() if device is current().device else on_device(device)


def through_interface(memory: Memory, write: bool) -> int | None:
    """The stream for the CUDA array interface to name.

    It does not say who is asking or for how long, and PyTorch ignores the stream. So from now on every call on the
    memory is ordered with every library.
    """
    access = Access("__cuda_array_interface__")
    stream = access.stream
    # With the stream as the holder, it stays valid for as long as the memory does.
    memory.share(stream, (libraries.default_stream, *libraries.in_use(stream.device.index)))
    access.use("the Array", memory, write)
    access.release()
    return None if stream.recording else stream.handle


class Lease:
    """Until a DLPack consumer lets go of this, every call on the memory is ordered with that consumer's library."""

    _sharers: Any = None

    def __init__(self, keeper: Any, memory: Memory, write: bool, stream: Any) -> None:
        self._keeper = keeper
        sharers: list[libraries.CurrentStream] = []
        # Numba says 0 for the default stream, which the protocol does not allow.
        handle = DEFAULT_STREAM if stream is None else operator.index(stream) or DEFAULT_STREAM
        if handle < NO_ORDERING:
            raise ValueError(f"__dlpack__: stream is {stream}; it takes a stream's handle, None, or -1")
        if handle != NO_ORDERING:
            consumer, sharers = _consumer(handle)
            Access("__dlpack__", consumer).use("the Array", memory, write)
        memory.share(id(self), sharers)
        self._sharers = memory.sharers

    def __del__(self) -> None:
        if self._sharers:
            del self._sharers[id(self)]


def _consumer(handle: int) -> tuple[Stream, list[libraries.CurrentStream]]:
    """What stands for this stream from now on, and the libraries that are working on it."""
    ours = current().stream
    device = ours.device
    if ours.recording and handle != ours.handle:
        raise ValueError(
            "while a graph is being recorded, work on another stream would run at once and never be replayed; "
            "launch on nk.current_stream(), and make other libraries' views before or after the recording"
        )
    keepers = {now: keeper for now, keeper in libraries.in_use(device.index).items() if now(device.index) == handle}
    if ours.recording or (handle == ours.handle and ours is not device.default):
        return ours, list(keepers)
    if waits_for_default(handle):
        return device.default, [libraries.default_stream, *keepers]
    return Stream(device, handle, keepers) if keepers else UnknownStream(device, handle), list(keepers)
