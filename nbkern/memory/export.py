"""An `Array`'s memory, handed to another library.

Neither protocol says when or where the consumer is done. So from then on every call on the memory is ordered with the
consumer's library, and once dropped it waits for the whole GPU.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable
from typing import Any

from nbkern.runtime import libraries
from nbkern.runtime.access import Access, off_the_record
from nbkern.runtime.context import current, on_device
from nbkern.runtime.driver import DEFAULT_STREAM, check, cu
from nbkern.runtime.streams import Stream, waits_for_default
from nbkern.runtime.usage import ConsumerStream, Memory

NO_ORDERING = -1
_consumers: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
_HERE = contextlib.nullcontext()


def at_home(memory: Memory) -> contextlib.AbstractContextManager[None]:
    """Makes its GPU the current one."""
    device = memory.home.device
    return _HERE if device is current().device else on_device(device)


def through_interface(memory: Memory, write: bool) -> int | None:
    """The stream for the CUDA array interface to name: one that stays valid, and ordered with later calls.

    Any library may be asking, and PyTorch ignores the stream, so theirs wait too.
    """
    access = Access("__cuda_array_interface__")
    stream = access.stream
    memory.exported = True
    memory.share((libraries.default_stream, *libraries.in_use()))
    access.use("the Array", memory, write)
    access.release()
    return None if stream.recording else DEFAULT_STREAM


def through_dlpack(memory: Memory, write: bool, stream: Any) -> None:
    """Makes the consumer's `stream` wait for the work on the memory."""
    # Some consumers say 0 for the default stream, which the protocol does not allow.
    handle = DEFAULT_STREAM if stream is None else operator.index(stream) or DEFAULT_STREAM
    if handle < NO_ORDERING:
        raise ValueError(f"__dlpack__: stream is {stream}; it takes a stream's handle, None, or -1")
    memory.exported = True
    if handle != NO_ORDERING:
        consumer, sharers = _consumer(handle)
        Access("__dlpack__", consumer).use("the Array", memory, write)
        memory.share(sharers)


def _consumer(handle: int) -> tuple[Stream, list[libraries.CurrentStream]]:
    """What stands for this stream from now on, and the libraries that are working on it."""
    ours = current().stream
    device = ours.device
    if ours.recording and handle != ours.handle:
        raise off_the_record()
    sharers = [now for now in libraries.in_use() if now(device.index) == handle]
    if handle == ours.handle and ours is not device.default:
        return ours, sharers
    if waits_for_default(handle):
        return device.default, [libraries.default_stream, *sharers]
    alive: Callable[[], Any] = libraries.watch_stream(sharers[0], device.index) if sharers else bool
    number = int(check(cu.cuStreamGetId(handle)))  # unlike a handle, it is never used again
    return _consumers.setdefault(number, ConsumerStream(device, handle, alive)), sharers
