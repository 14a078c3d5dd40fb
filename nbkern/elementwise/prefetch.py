"""Uploads that run ahead of the work on them."""

import operator
import queue
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from nbkern.elementwise.copy import to_device
from nbkern.memory.array import Array
from nbkern.memory.device_pool import Allocation, forget_spares, relieve_quarantine, take_spares
from nbkern.memory.lanes import UploadStream
from nbkern.runtime.access import wrong_gpu
from nbkern.runtime.context import aside, current, on_device
from nbkern.runtime.devices import Device
from nbkern.runtime.driver import usable
from nbkern.runtime.streams import Event, beside_captures
from nbkern.runtime.usage import lock

_PATIENCE_SECONDS = 2
"""A source that is blocked cannot be stopped. Its thread then ends by itself, as soon as the source returns."""

_LARGE_BATCH_BYTES, _HEAD_START_SECONDS = 16 << 20, 50e-6
"""When uploads are what the loop waits for, the next one is started before the loop competes for the GIL again."""


def _uploaded(batch: Any, made: list[Array]) -> Any:
    if isinstance(batch, Mapping):
        return {key: _uploaded(value, made) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        items = [_uploaded(each, made) for each in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items) if isinstance(batch, tuple) else items
    is_array = any(hasattr(type(batch), name) for name in ("__array__", "__dlpack__", "__cuda_array_interface__"))
    if not is_array or isinstance(batch, np.generic) or (isinstance(batch, np.ndarray) and batch.dtype.kind in "OSUT"):
        return batch
    made.append(to_device(batch))
    return made[-1]


class _Feeder:
    """The thread's side. It does not refer to the `Prefetcher`, so that dropping that stops it."""

    def __init__(self, source: Iterator[Any], device: Device, depth: int) -> None:
        self.stopped, self.stream = False, UploadStream.new(device)
        self.permits: queue.SimpleQueue[tuple[Event | None, list[Allocation]]] = queue.SimpleQueue()
        """One for each upload: the work that has to finish first, as the host may be far ahead of the GPU, and the
        memory of earlier batches that is free after it."""
        self.ready: queue.SimpleQueue[tuple[Any, list[Array], Event] | BaseException] = queue.SimpleQueue()
        """Each batch, its arrays, and their upload."""
        for _ in range(depth):
            self.permits.put((None, []))
        self.thread = threading.Thread(target=self._feed, args=(source,), name="nbkern prefetch", daemon=True)

    def _feed(self, source: Iterator[Any]) -> None:
        stream = self.stream
        try:
            with on_device(stream.device), beside_captures():
                try:
                    while self._feed_one(source, stream):
                        pass
                finally:
                    with lock:
                        stream.leave()
        except BaseException as error:
            self.ready.put(error)

    def _feed_one(self, source: Iterator[Any], stream: UploadStream) -> bool:
        earlier, spares = self.permits.get()
        batch = None if self.stopped else next(source)
        if self.stopped:
            return False
        made: list[Array] = []
        with aside(stream):
            if earlier:
                earlier.wait()
            while spares:
                spares.pop().hand_to(stream)
            self.ready.put((_uploaded(batch, made), made, Event(stream.handle)))
        return True

    def stop(self) -> None:
        self.stopped = True
        self.permits.put((None, []))
        if usable() and self.thread is not threading.current_thread():
            self.thread.join(_PATIENCE_SECONDS)
        self.ready, waited_on = queue.SimpleQueue(), self.ready
        waited_on.put(StopIteration())
        del waited_on
        forget_spares(self.stream)


class Prefetcher:
    """What `prefetch` returns: an iterator, which stops its thread when it ends, is closed or is dropped."""

    def __init__(self, source: Iterator[Any], depth: int) -> None:
        self._feeder = _Feeder(source, current().device, depth)
        self._feeder.thread.start()
        self._stop = weakref.finalize(self, self._feeder.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        stream, device = current().stream, self._feeder.stream.device
        if stream.recording:
            raise ValueError("prefetch: a graph is being recorded, and cannot hold transfers; take the batch before")
        if stream.device is not device:
            raise wrong_gpu("prefetch: the batch", device.index, stream.device.index)
        if not self._stop.alive:
            raise StopIteration
        starved = self._feeder.ready.empty()
        ready = self._feeder.ready.get()
        if isinstance(ready, BaseException):
            self.close()
            try:
                raise ready
            finally:
                del ready  # it would be in a cycle with this frame
        batch, arrays, uploaded = ready
        if starved and sum(array.nbytes for array in arrays) >= _LARGE_BATCH_BYTES:
            time.sleep(_HEAD_START_SECONDS)
        spares = take_spares([array.nbytes for array in arrays], stream)
        self._feeder.permits.put((Event(stream.handle), spares))
        relieve_quarantine(stream)
        uploaded.precede(stream.handle)
        for array in arrays:
            array.owner.hand_to(stream)  # or its first use would wait for the uploads after it too
        return batch

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: Any) -> None:
        self.close()


def prefetch(batches: Iterable[Any], depth: int = 2) -> Prefetcher:
    """Yields device copies of host batches, uploading up to `depth` of them ahead of the GPU's work on them.

    - A batch is an array, or nested tuples, named tuples, lists and mappings; a mapping becomes a dict. Numbers,
      strings, NumPy arrays of strings or objects, and anything else that is not an array are passed on as they are.
    - `batches` is read on another thread. It may refill one buffer, and you may keep the copies. Its exception is
      raised in the loop, after the batches before it.
    - The thread ends when the source does, or when the iterator is dropped, closed with `close()`, or left as a `with`
      block. Batches that were read ahead are then discarded. A source that is blocked keeps the thread until it
      returns.

    >>> batches = ({"x": np.full(4, i, "f4"), "name": f"batch {i}"} for i in range(2))
    >>> [(batch["name"], nk.sum(batch["x"]).item()) for batch in nk.prefetch(batches)]
    [('batch 0', 0.0), ('batch 1', 4.0)]
    """
    if isinstance(depth, bool) or not hasattr(depth, "__index__"):
        raise TypeError(f"prefetch: depth is a {type(depth).__name__}; it takes an integer")
    if depth < 1:
        raise ValueError(f"prefetch: depth is {depth}; it takes 1 or more")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"prefetch: batches is a {type(batches).__name__}; it takes an iterable")
    return Prefetcher(iter(batches), operator.index(depth))
