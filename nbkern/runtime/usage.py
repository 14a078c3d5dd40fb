"""Which streams have work queued on a piece of device memory, so that work on other streams can wait for it."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

from nbkern.runtime.devices import Device
from nbkern.runtime.driver import check, cu
from nbkern.runtime.forks import kept_across_forks
from nbkern.runtime.libraries import CurrentStream
from nbkern.runtime.streams import Event, Stream

_MOST_IDLE_READERS = 8

lock = kept_across_forks(threading.RLock())


class Memory:
    """What an `Array` and all its views lie in."""

    home: Stream
    """The stream that it was made on."""
    sole: Stream | None = None
    """The one stream that is using it, if it is shared with no other stream or library. The rest is then unset."""
    writer: Stream | None = None
    users: tuple[Stream, ...] = ()
    """The writer, and the readers, which have waited for it."""
    sharers: tuple[CurrentStream, ...] = ()
    """The libraries whose current streams every call on it is ordered with, before and after."""
    exported = False
    """Whether it has ever been handed to another library, and so may be in use on any stream."""
    in_torch = False
    lent = False
    """Whether it is another library's, which must not reuse it too soon."""
    protect: Any = None
    """For lent memory, after work is queued on a stream: a method that sees to that, or says False to have it held."""

    def is_ready(self, stream: Stream, write: bool) -> bool:
        """Whether a launch on `stream` needs nothing before it or after it."""
        users = self.users
        if not (stream is self.writer and len(users) == 1 if write else stream in users):
            return False
        for now in self.sharers:  # noqa: SIM110  # all() takes three times as long
            if now(stream.device.index) != stream.handle:
                return False
        return True

    def claim(self, stream: Stream, write: bool) -> None:
        """Makes `stream` wait for the last write, and before a write for the reads as well."""
        lost = any(
            type(each) is ConsumerStream and not each.alive() for each in self.pending()[1] if each is not stream
        )
        # First, because a thread that is recording may need the lock to finish.
        with stream.device.between_graphs() if lost else contextlib.nullcontext(), lock:
            writer, users = self.pending()
            # Other threads now come here, and so wait for the lock.
            self.sole, self.users = None, ()
            try:
                for other in users if write else () if writer is None or stream in users else (writer,):
                    if other is not stream:
                        other.precede(stream.handle)
                if write:
                    writer, users = stream, (stream,)
                elif stream not in users:
                    users = (*_busy(users), stream)
            finally:
                self._set(writer, users)

    def hand_to(self, stream: Stream) -> None:
        """From now on it is as if made on `stream`. The caller has seen to the earlier work."""
        with lock:
            self.home = stream
            self._set(stream, (stream,))

    def share(self, libraries: Sequence[CurrentStream]) -> None:
        if new := [each for each in libraries if each not in self.sharers]:
            with lock:
                self.sharers += tuple(new)
                self._set(*self.pending())

    def pending(self) -> tuple[Stream | None, tuple[Stream, ...]]:
        return (self.sole, (self.sole,)) if self.sole else (self.writer, self.users)

    def _set(self, writer: Stream | None, users: tuple[Stream, ...]) -> None:
        if users == (writer,) and not self.sharers:
            self.sole, self.writer, self.users = writer, None, ()
        else:
            self.sole, self.writer, self.users = None, writer if writer in users else None, users


def _busy(users: tuple[Stream, ...]) -> Sequence[Stream]:
    """A program that makes a stream for each step would otherwise collect them all."""
    if len(users) <= _MOST_IDLE_READERS:
        return users
    return [each for each in users if each.entries or each.mark()]


class ConsumerStream(Stream):
    """One that a DLPack consumer named. Its handle is valid for as long as `alive` gives something true."""

    def __init__(self, device: Device, handle: int, alive: Callable[[], Any]) -> None:
        super().__init__(device, handle)
        self.alive = alive

    def mark(self) -> Event | None:
        if _held := self.alive():
            return super().mark()
        with self.device.between_graphs():  # the only way left to follow it
            check(cu.cuCtxSynchronize())
        return None
