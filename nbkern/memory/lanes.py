"""Copies between pageable host memory and the GPU, over several lanes.

The GPU can only reach pinned memory, and one core cannot fill pinned buffers as fast as the bus empties them. So each
lane has a thread, a stream and two pinned buffers: it copies into or out of one while the other is on the bus.
"""

import contextlib
import ctypes
import os
import threading
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np

from nbkern.intrinsics.define import SIMULATED
from nbkern.memory import lane_loop as fields
from nbkern.memory.host_pool import HUGE_PAGE, PinnedMemory, is_pinned
from nbkern.memory.lane_loop import BUFFER_BYTES
from nbkern.runtime.context import current
from nbkern.runtime.devices import Device
from nbkern.runtime.driver import check, cu, entry_point, failure
from nbkern.runtime.native import host_function
from nbkern.runtime.streams import OwnedHandle, Stream, beside_captures, new_event

if SIMULATED:
    from nbkern.runtime.simulator import uninterrupted

DIRECT_BYTES = 1 << 20
"""Up to this size the driver's own staging is as quick."""

MOST_LANES = 12
_MOST_EACH_WAY = 8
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


def _schedule(size: int, fresh: bool, alone: bool) -> tuple[int, int]:
    """How many lanes to use, and the bytes in a chunk. `fresh` means that the host pages are still unmapped.

    `alone` means that nothing is going the other way.
    """
    cores = len(os.sched_getaffinity(0))
    lanes = min(MOST_LANES, cores) if alone or fresh else max(min(_MOST_EACH_WAY, cores // 2), 1)
    share = 1 << max((size // (lanes * _CHUNKS_PER_LANE)).bit_length() - 1, 0)
    # Two lanes that fault on one huge page would each clear a page.
    chunk = min(BUFFER_BYTES, max(HUGE_PAGE if fresh else _SMALLEST_CHUNK, share))
    return min(lanes, -(-size // chunk)), chunk


class _Lane:
    def __init__(self) -> None:
        self.memory, self.stream = PinnedMemory(2 * BUFFER_BYTES), OwnedHandle()
        buffers = self.memory.address, self.memory.address + BUFFER_BYTES
        self.fields = np.array([self.stream.handle, *buffers, int(new_event()), int(new_event()), 0, 0], np.int64)


_run_lane = cache(lambda: host_function(fields.run_lane, 3))


class _Lanes:
    """One direction's lanes, made as they are needed. The first belongs to whichever thread is calling."""

    def __init__(self, device: Device, upload: bool) -> None:
        self.device, self.upload, self.run = device, upload, _run_lane()
        if SIMULATED:
            self.run = uninterrupted(self.run)
        self.lanes: list[_Lane] = []
        self.ready = new_event()
        self.job = np.zeros(fields.JOB_FIELDS, np.int64)
        libc = ctypes.CDLL(None)
        for field, name in _DRIVER.items():
            self.job[field] = entry_point(name)
        for field, name in _LIBC.items():
            self.job[field] = ctypes.cast(libc[name], ctypes.c_void_p).value or 0
        libc.sem_init(ctypes.c_void_p(self.job[fields.SEMAPHORE :].ctypes.data), 0, 0)

    def _serve(self, lane: _Lane) -> None:
        with self.device.errand():
            self.run(self.job.ctypes.data, lane.fields.ctypes.data, 1)

    def copy(self, host: int, device: int, size: int, fresh: bool, alone: bool) -> None:
        count, chunk = _schedule(size, fresh, alone)
        chunks, stream = -(-size // chunk), current().stream.handle
        while len(self.lanes) < count:
            self.lanes.append(_Lane())
            if len(self.lanes) > 1:
                with contextlib.suppress(RuntimeError):  # Python is exiting, and the other lanes have to do it all
                    threading.Thread(target=self._serve, args=self.lanes[-1:], name="nbkern lane", daemon=True).start()
        check(cu.cuEventRecord(self.ready, stream))
        self.job[fields.DONE] = 0
        described = chunks, chunk, size, host, device, self.upload, int(self.ready), stream, count - 1, 0, fresh
        self.job[fields.CHUNKS : fields.FRESH + 1] = described
        # One native call from start to end, so Ctrl-C cannot leave a job half done.
        code = self.run(self.job.ctypes.data, self.lanes[0].fields.ctypes.data, 0)
        if code:
            raise failure(code)


_lanes = cache(_Lanes)
_turns: defaultdict[tuple[Device, bool], Any] = defaultdict(threading.Lock)
os.register_at_fork(after_in_child=_lanes.cache_clear)
os.register_at_fork(after_in_child=_turns.clear)


def _over_lanes(host: int, device: int, size: int, upload: bool, fresh: bool) -> None:
    gpu = current().device
    for at in range(0, size, _LONGEST_JOB):
        with _turns[gpu, upload]:
            alone = not _turns[gpu, not upload].locked()
            _lanes(gpu, upload).copy(host + at, device + at, min(size - at, _LONGEST_JOB), fresh, alone)


class UploadStream(Stream):
    """Has only uploads and their kernels, so one upload can follow another without a pause."""

    reads_host = False
    """Whether a copy from the user's pinned memory may be under way."""

    def release_host(self) -> None:
        """Returns once all the host memory that was uploaded may be reused."""
        if self.reads_host:
            self.reads_host = False
            self.wait()


def upload_bytes(device: int, host: int, size: int) -> None:
    """Later work on the current stream sees the data. Except on an `UploadStream`, the host memory is free at once."""
    stream = current().stream
    pinned = is_pinned(host, size)
    direct = pinned or size <= DIRECT_BYTES
    if direct:
        check(cu.cuMemcpyHtoDAsync(device, host, size, stream.handle))
    if type(stream) is UploadStream:
        stream.reads_host |= pinned
    elif pinned or size > 2 * BUFFER_BYTES:  # the lanes may have to wait for queued work; one thread spinning is enough
        with beside_captures():
            check(cu.cuStreamSynchronize(stream.handle))
    if not direct:
        with beside_captures():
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
