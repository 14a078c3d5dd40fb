"""The ordering around one piece of work: its stream waits for others before it, and others wait for it after."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from nbkern.runtime import holds
from nbkern.runtime.context import current
from nbkern.runtime.streams import Stream, order
from nbkern.runtime.usage import Memory


def wrong_gpu(subject: str, index: int, in_use: int) -> ValueError:
    return ValueError(
        f"{subject} is on GPU {index}, and this thread is using GPU {in_use}; it takes arrays on that GPU alone "
        f"(see nk.device({index}))"
    )


def off_the_record() -> ValueError:
    return ValueError(
        "while a graph is being recorded, work on another stream would run at once and never be replayed; "
        "launch on nk.current_stream(), and make other libraries' views before or after the recording"
    )


def claim_again(stream: Stream, used: Iterable[tuple[Memory, bool]]) -> None:
    """For when `stream.marks` has changed during a call.

    Another thread may have claimed the memory, and waited for this stream, just before the work was queued.
    """
    for memory, write in used:
        memory.claim(stream, write)


class Access:
    """`use` each piece of memory, queue the work on `stream`, and `release`."""

    __slots__ = ("_lent", "_marks", "_shared", "_used", "operation", "stream")

    def __init__(self, operation: str, stream: Stream | None = None) -> None:
        self.operation = operation
        self.stream = stream = stream or current().stream
        self._marks = stream.marks
        self._used: list[tuple[Memory, bool]] = []
        self._lent: tuple[Memory, ...] = ()
        self._shared: tuple[int, ...] = ()

    def use(self, name: str, memory: Memory, write: bool) -> None:
        stream = self.stream
        self._used.append((memory, write))
        if memory.sole is stream:
            return
        if memory.home.device is not stream.device:
            raise wrong_gpu(f"{self.operation}: {name}", memory.home.device.index, stream.device.index)
        if stream.recording:
            stream.note(memory, write)  # type: ignore[attr-defined]
            return
        if (memory.users != (stream,) or memory.writer is not stream) and (write or stream not in memory.users):
            memory.claim(stream, write)
        for now in memory.sharers:
            self._share_with(now(stream.device.index))
        if memory.lent:
            self._lent += (memory,)

    def use_all(self, name: str, memories: Sequence[Memory], write: bool) -> None:
        stream = self.stream
        for memory in [each for each in memories if each.sole is not stream and not each.is_ready(stream, write)]:
            self.use(name, memory, write)
        self._used += zip(memories, itertools.repeat(write))

    def borrow(self, memory: Any) -> None:
        """`use`, for another library's memory that nbkern sees in this call alone."""
        self._lent += (memory,)
        stream = self.stream
        if (theirs := memory.library(stream.device.index)) != stream.handle:
            self._share_with(theirs)

    def _share_with(self, handle: int) -> None:
        if handle != self.stream.handle and handle not in self._shared:
            order(handle, self.stream.handle)
            self._shared += (handle,)

    def release(self) -> None:
        stream = self.stream
        if stream.marks != self._marks:
            claim_again(stream, self._used)
        for handle in self._shared:
            order(stream.handle, handle)
        if self._lent:
            unprotected = [memory for memory in self._lent if not (memory.protect and memory.protect(stream))]
            if unprotected:
                holds.hold(stream, unprotected)
