"""Keeps other libraries' arrays alive until the work on them is done, so that their allocators cannot reuse them."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from nbkern.runtime.streams import Event, Stream, beside_captures

_POLL_SECONDS = 0.005
_IDLE_POLLS = 20
_SHARE_OF_MEMORY = 16


class _Batch:
    """The arrays of some calls in a row on one stream. They share an event, as a new one costs more than a launch."""

    def __init__(self, stream: Stream) -> None:
        self.device, self.done = stream.device, Event(stream.handle)
        self.held: dict[int, Any] = {}
        """By address."""


class _Holds:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.growing: dict[Stream, _Batch] = {}
        self.batches: list[_Batch] = []
        """The oldest first."""
        self.most_bytes = 0
        """An array in two batches may count twice."""
        self.watched = False

    def add(self, stream: Stream, lent: Sequence[Any]) -> None:
        with self.lock:
            batch = self.growing.get(stream)
            if batch:
                batch.done.move_up(stream.handle)
            else:
                batch = self.growing[stream] = _Batch(stream)
                self.batches.append(batch)
                if not self.watched and threading.main_thread().is_alive():
                    threading.Thread(target=self._watch, name="nbkern holds", daemon=False).start()
                    self.watched = True
            held = batch.held
            for memory in lent:
                if memory.address not in held:
                    self.most_bytes += memory.size
                held[memory.address] = memory
        if self.most_bytes > stream.device.memory // _SHARE_OF_MEMORY:
            self._catch_up(batch, stream.device.memory // _SHARE_OF_MEMORY)

    def _catch_up(self, newest: _Batch, limit: int) -> None:
        """A loop that drops its arrays would otherwise fill the GPU as the host runs ahead."""
        while True:
            with newest.device.errand():
                self.let_go()
                oldest = next(iter(self.batches), newest)
                if self.most_bytes <= limit or oldest is newest:
                    return
                oldest.done.wait()

    def let_go(self) -> None:
        if not self.batches:
            return
        with self.lock, beside_captures():
            self.growing.clear()
            finished = [batch for batch in self.batches if batch.done.passed()]
            self.batches = [batch for batch in self.batches if batch not in finished]
            sizes = {address: memory.size for batch in self.batches for address, memory in batch.held.items()}
            self.most_bytes = sum(sizes.values())
        for batch in finished:  # outside the lock, as it runs the other library's code
            with batch.device.errand():
                batch.held.clear()

    def _watch(self) -> None:
        """Ends by itself when idle and at exit, so it is never stopped in the middle of a driver call."""
        idle = 0
        beside_captures().__enter__()  # for good: a collection may run other libraries' destructors at any step
        with contextlib.suppress(Exception):  # a failed GPU is the next call's to report
            while threading.main_thread().is_alive():
                time.sleep(_POLL_SECONDS)
                with self.lock:
                    device = self.batches[0].device if self.batches else None
                    idle = 0 if device else idle + 1
                    if idle > _IDLE_POLLS:
                        self.watched = False
                        return
                if device:
                    with device.errand():
                        self.let_go()
        self.watched = False


_holds = _Holds()
hold, let_go = _holds.add, _holds.let_go
os.register_at_fork(after_in_child=_holds.__init__)  # type: ignore[misc]
