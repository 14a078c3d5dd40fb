"""Device memory, from the driver's stream-ordered pool.

A block that is dropped goes one of three ways:

- Used on its own stream alone, it is a spare for the next request of its size there. Going through the driver would
  cost the host 2 microseconds, and open a gap of most of another between the kernels on either side.
- Used on other streams, it goes back to the driver behind their work.
- Seen by another library, it may be in use on any stream, and waits until the whole GPU has been waited for.

Destructors run at any moment, so they only move blocks between lists. The next request to the driver does the rest.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from nbkern.errors import OutOfMemoryError
from nbkern.runtime import holds
from nbkern.runtime.context import aside, current, device_info, finish_everything
from nbkern.runtime.devices import Device
from nbkern.runtime.driver import check, cu
from nbkern.runtime.forks import kept_across_forks
from nbkern.runtime.recording import close_finished
from nbkern.runtime.streams import Event, Stream, beside_captures
from nbkern.runtime.usage import Memory

MOST_SPARE_SIZES = 64
MOST_QUARANTINED = 256
_SHARE_OF_MEMORY = 32
"""Each of the three ways holds back about this share of the GPU's memory at most."""

_spares: dict[tuple[int, Stream], list[int]] = {}
"""Addresses by size and stream. Only atomic operations touch it."""

_tidying = kept_across_forks(threading.RLock())


class Dropped(NamedTuple):
    address: int
    size: int
    users: tuple[Stream, ...]
    exported: bool = False


class Allocation(Memory):
    """A block that may be reused, behind the work queued on it, when nothing refers to it."""

    address = 0

    def __init__(self, size: int, stream: Stream | None = None) -> None:
        self.size = size
        self.home = self.sole = stream = stream or current().stream
        try:
            self.address = _spares[size, stream].pop()
        except (KeyError, IndexError):
            if stream.recording:
                self.sole = None
                self.address, self.size = _for_graph(size, stream) if size else (0, 0)
                stream.adopt(self)  # type: ignore[attr-defined]
            elif size:
                self.address = _from_driver(size, stream)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting() or not self.address:
            return
        if self.sole is self.home and not self.exported:
            key = self.size, self.home
            spares = _spares.setdefault(key, [])
            spares.append(self.address)
            if _spares.get(key) is not spares:  # another thread has just taken the list away
                _evict(key, spares)
        else:
            self.home.dropped.append(Dropped(self.address, self.size, self.pending()[1], self.exported))


def _drain(items: Any) -> Iterator[Any]:
    for _ in range(len(items)):
        try:
            yield items.pop()
        except IndexError:
            return


def _evict(key: tuple[int, Stream], spares: list[int]) -> None:
    size, stream = key
    stream.device.dropped.extend([Dropped(address, size, (stream,)) for address in _drain(spares)])


class _Returns:
    """One GPU's dropped blocks, on their way back to the driver."""

    def __init__(self, device: Device) -> None:
        self.device, self.limit = device, device.memory // _SHARE_OF_MEMORY
        self.quarantined: list[Dropped] = []
        self.quarantined_bytes = self.bytes_since_checkpoint = 0
        self.checkpoint: Event | None = None

    def tidy(self, stream: Stream, all_spares: bool) -> None:
        """Frees what can be, where `stream` can have it soonest."""
        close_finished(self.device)
        own = [(key, spares) for key, spares in list(_spares.items()) if key[1].device is self.device]
        # Spares serve only their own size. Once they are many or large, the driver can do more with them.
        if all_spares or len(own) > MOST_SPARE_SIZES or sum(key[0] * len(each) for key, each in own) > self.limit:
            for key, _ in own:
                _evict(key, _spares.pop(key, []))
        waited: dict[Stream, bool] = {}
        for block in list(_drain(self.device.dropped)):
            if block.exported:
                self.quarantined.append(block)
                self.quarantined_bytes += block.size
            elif block.users in ((), (stream,)):
                check(cu.cuMemFreeAsync(block.address, stream.handle))
            elif all(waited.get(user) or waited.setdefault(user, self._wait_for(user)) for user in block.users):
                check(cu.cuMemFreeAsync(block.address, self.device.janitor.handle))
                self.bytes_since_checkpoint += block.size
            else:
                self.device.dropped.append(block)
        if self.bytes_since_checkpoint > self.limit:
            # The driver grows its pool rather than wait for another stream, without end if the host runs far ahead.
            if self.checkpoint:
                self.checkpoint.precede(stream.handle)
            self.checkpoint, self.bytes_since_checkpoint = self.device.janitor.mark(), 0

    def _wait_for(self, user: Stream) -> bool:
        event = user.mark()
        if event:
            event.precede(self.device.janitor.handle)
        return event is not None or not user.entries

    @property
    def quarantine_is_full(self) -> bool:
        return self.quarantined_bytes > 2 * self.limit or len(self.quarantined) > MOST_QUARANTINED


_returns = cache(_Returns)


def _tidy(stream: Stream, all_spares: bool = False) -> _Returns:
    with _tidying, beside_captures():
        returns = _returns(stream.device)
        returns.tidy(stream, all_spares)
    return returns


def settle(all_spares: bool = False) -> None:
    """Waits for the GPU, and frees what was waiting for that."""
    errands = current().device.errands
    with _tidying:
        returns = _tidy(errands, all_spares) if all_spares or errands.dropped else _returns(errands.device)
        waiting, returns.quarantined, returns.quarantined_bytes = returns.quarantined, [], 0
    finished = False
    try:
        finished = finish_everything()
    finally:
        errands.dropped.extend([Dropped(each.address, each.size, ()) for each in waiting] if finished else waiting)
    holds.let_go()


def trim() -> None:
    """Gives the system all the memory that no array is using."""
    for _ in range(2):  # the second frees what the first found to be finished
        settle(all_spares=True)
    with beside_captures():
        check(cu.cuMemPoolTrimTo(current().device.pool, 0))


def relieve_quarantine(stream: Stream) -> None:
    if _returns(stream.device).quarantine_is_full and not stream.device.open_graphs:
        settle()
        _tidy(stream)


def forget_spares(stream: Stream) -> None:
    """For a stream that will not allocate again."""
    for key in [key for key in list(_spares) if key[1] is stream]:
        _evict(key, _spares.pop(key, []))


def take_spares(sizes: Iterable[int], stream: Stream) -> list[Allocation]:
    """Blocks of these sizes, as far as `stream` has them to spare."""
    return [Allocation(size, stream) for size in sizes if _spares.get((size, stream))]


def _from_driver(size: int, stream: Stream) -> int:
    device = stream.device
    _tidy(stream)
    if not current().choices[-1][1]:  # not on an errand, which may be beside a capture
        relieve_quarantine(stream)
    for remedy in trim, _collect_and_trim, trim:  # a failed request can leave the pool holding all the rest
        if size <= device.memory:
            with beside_captures():
                returned = cu.cuMemAllocFromPoolAsync(size, device.pool, stream.handle)
            if returned[0] != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                return int(check(returned))
        remedy()
    raise OutOfMemoryError(
        f"cannot allocate {size / 2**20:,.1f} MiB on {device.name}: "
        f"{device_info().free_memory / 2**20:,.0f} of its {device.memory / 2**20:,.0f} MiB are free"
    )


def _collect_and_trim() -> None:
    gc.collect()  # arrays in reference cycles, such as those of a traceback
    trim()


def _for_graph(size: int, recording: Stream) -> tuple[int, int]:
    """Ordinary memory, which stays put between replays. What the recording has dropped so far is used again."""
    fits = [each for each in tuple(recording.dropped) if size <= each.size <= 2 * size and not each.exported]
    if fits:
        recording.dropped.remove(block := min(fits, key=lambda each: each.size))
        return block.address, block.size
    with aside() as errands:
        address = _from_driver(size, errands)
        errands.wait()
    return address, size
