"""Copies between pageable host memory and the GPU, over several lanes.

The GPU can only reach pinned memory, and one core cannot fill pinned buffers as fast as the bus empties them. So each
lane has a thread, a stream and two pinned buffers: it copies into or out of one while the other is on the bus.
"""

import contextlib
import ctypes
import os
import threading
from functools import cache

import numpy as np

from nbkern.intrinsics.define import SIMULATED
from nbkern.memory import lane_loop as fields
from nbkern.memory.host_pool import HUGE_PAGE, PinnedMemory, is_pinned
from nbkern.memory.lane_loop import BUFFER_BYTES
from nbkern.runtime.context import current
from nbkern.runtime.devices import Device
from nbkern.runtime.driver import check, cu, entry_point, failure
from nbkern.runtime.native import host_function
from nbkern.runtime.streams import Stream, beside_captures, new_event

if SIMULATED:
    from nbkern.runtime.simulator import uninterrupted

DIRECT_BYTES = 1 << 20
"""Up to this size the driver's own staging is as quick."""

MOST_LANES = 12
_SMALLEST_CHUNK = 512 << 10
_CHUNKS_PER_LANE = 2
_LONGEST_JOB = 1 << 30
"""Ctrl-C is noticed between jobs."""

_DRIVER = {
    fields.COPY_UP: "cuMemcpyHtoDAsync",
    fields.COPY_DOWN: "cuMemcpyDtoHAsync",
    fields.RECORD: "cuEventRecord",
    fields.WAIT: "cuEventSynchronize",
    fields.STREAM_WAIT: "cuStreamWaitEvent",
}
_LIBC = {fields.MEMCPY: "memcpy", fields.YIELD: "sched_yield", fields.POST: "sem_post", fields.SLEEP: "sem_wait"}
_libc = ctypes.CDLL(None)
MEMCPY = ctypes.cast(_libc.memcpy, ctypes.c_void_p).value


def usable() -> int:
    return min(MOST_LANES, len(os.sched_getaffinity(0)))


def _schedule(size: int, fresh: bool) -> tuple[int, int]:
    """How many lanes to use, and the bytes in a chunk. `fresh` means that the host pages are still unmapped."""
    lanes = usable()
    share = 1 << max((size // (lanes * _CHUNKS_PER_LANE)).bit_length() - 1, 0)
    # Two lanes that fault on one huge page would each clear a page.
    chunk = min(BUFFER_BYTES, max(HUGE_PAGE if fresh else _SMALLEST_CHUNK, share))
    return min(lanes, -(-size // chunk)), chunk


class Lane:
    def __init__(self, device: Device) -> None:
        self.memory, self.stream = PinnedMemory(2 * BUFFER_BYTES), Stream.new(device)
        self.events = new_event(), new_event()
        buffers = self.memory.address, self.memory.address + BUFFER_BYTES
        self.fields = np.array([self.stream.handle, *buffers, *map(int, self.events), 0, 0], np.int64)


class _Copier:
    """Runs the lanes in native code. The first belongs to whichever thread is calling."""

    def __init__(self, device: Device) -> None:
        self.device, self.run = device, host_function(fields.run_lane, 3)
        if SIMULATED:
            self.run = uninterrupted(self.run)
        self.ready, self.helpers = new_event(), 0
        self.job = np.zeros(fields.JOB_FIELDS, np.int64)
        for field, name in _DRIVER.items():
            self.job[field] = entry_point(name)
        for field, name in _LIBC.items():
            self.job[field] = ctypes.cast(_libc[name], ctypes.c_void_p).value or 0
        _libc.sem_init(ctypes.c_void_p(self.job[fields.SEMAPHORE :].ctypes.data), 0, 0)

    def _serve(self, lane: Lane) -> None:
        with self.device.errand():
            self.run(self.job.ctypes.data, lane.fields.ctypes.data, 1)

    def copy(self, lanes: list[Lane], chunk: int, host: int, device: int, size: int, upload: bool, fresh: bool) -> None:
        with contextlib.suppress(RuntimeError):  # Python is exiting, and this thread has to do it all
            for lane in lanes[1 + self.helpers :]:
                self.helpers += 1  # first, so that Ctrl-C cannot give a lane two threads
                threading.Thread(target=self._serve, args=(lane,), name="nbkern lane", daemon=True).start()
        stream = current().stream.handle
        check(cu.cuEventRecord(self.ready, stream))
        self.job[fields.DONE] = 0
        described = -(-size // chunk), chunk, size, host, device, upload, int(self.ready), stream, len(lanes) - 1, 0
        self.job[fields.CHUNKS : fields.FRESH + 1] = *described, fresh
        # One native call from start to end, so Ctrl-C cannot leave a job half done.
        code = self.run(self.job.ctypes.data, lanes[0].fields.ctypes.data, 0)
        if code:
            raise failure(code)


_copier = cache(_Copier)
_lanes: dict[Device, tuple[threading.Lock, list[Lane]]] = {}
os.register_at_fork(after_in_child=_copier.cache_clear)
os.register_at_fork(after_in_child=_lanes.clear)


def lanes_of(device: Device, count: int) -> list[Lane]:
    """They are made as they are needed."""
    lanes = _lanes[device][1]
    lanes.extend(Lane(device) for _ in range(count - len(lanes)))
    return lanes[:count]


def turn(device: Device) -> threading.Lock:
    """To be held while its lanes are in use."""
    return _lanes.setdefault(device, (threading.Lock(), []))[0]


def _over_lanes(host: int, device: int, size: int, upload: bool, fresh: bool) -> None:
    gpu = current().device
    for at in range(0, size, _LONGEST_JOB):
        count, chunk = _schedule(part := min(size - at, _LONGEST_JOB), fresh)
        with turn(gpu):
            _copier(gpu).copy(lanes_of(gpu, count), chunk, host + at, device + at, part, upload, fresh)


def upload_bytes(device: int, host: int, size: int) -> None:
    """Returns once the host memory may be reused. Later work on the current stream sees the data."""
    stream = current().stream.handle
    with beside_captures():
        pinned = is_pinned(host, size)
        if pinned or size <= DIRECT_BYTES:
            check(cu.cuMemcpyHtoDAsync(device, host, size, stream))
            if pinned:
                check(cu.cuStreamSynchronize(stream))
            return
        if size > 2 * BUFFER_BYTES:  # it may have to wait for queued work, and one thread spinning is enough
            check(cu.cuStreamSynchronize(stream))
        _over_lanes(host, device, size, True, False)


def download_bytes(host: int, device: int, size: int, fresh: bool = False) -> None:
    """Returns once the data has arrived."""
    stream = current().stream.handle
    with beside_captures():
        direct = size <= DIRECT_BYTES or is_pinned(host, size)
        if direct:
            check(cu.cuMemcpyDtoHAsync(host, device, size, stream))
        check(cu.cuStreamSynchronize(stream))
        if not direct:
            _over_lanes(host, device, size, False, fresh)
