"""Copies between pageable host memory and the GPU, over several lanes.

The GPU can only reach pinned memory, and one core cannot fill pinned buffers as fast as the bus empties them. So each
lane has a thread, a stream and two pinned buffers: it copies into or out of one while the other is on the bus.
"""

import contextlib
import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.intrinsics.define import SIMULATED
from nbkern.intrinsics.powers import power_within
from nbkern.memory import lane_loop as fields
from nbkern.memory.host_pool import HUGE_PAGE, PinnedMemory, is_pinned
from nbkern.memory.lane_loop import BUFFER_BYTES
from nbkern.runtime.context import current
from nbkern.runtime.devices import Device
from nbkern.runtime.driver import check, cu, entry_point, failure
from nbkern.runtime.native import host_function
from nbkern.runtime.prepared import Prepared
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
    fields.LAUNCH: "cuLaunchKernelEx",
    fields.RECORD: "cuEventRecord",
    fields.WAIT: "cuEventSynchronize",
    fields.STREAM_WAIT: "cuStreamWaitEvent",
}
_LIBC = {fields.MEMCPY: "memcpy", fields.YIELD: "sched_yield", fields.POST: "sem_post", fields.SLEEP: "sem_wait"}


def schedule(size: int, fresh: bool) -> tuple[int, int]:
    """How many lanes to use, and the bytes in a chunk. `fresh` means that the host pages are still unmapped."""
    lanes = min(MOST_LANES, len(os.sched_getaffinity(0)))
    share = power_within(size // (lanes * _CHUNKS_PER_LANE))
    # Two lanes that fault on one huge page would each clear a page.
    chunk = min(BUFFER_BYTES, max(HUGE_PAGE if fresh else _SMALLEST_CHUNK, share))
    return min(lanes, -(-size // chunk)), chunk


class Run(NamedTuple):
    """One array of a job."""

    host: int
    device: int
    """An address, or with a kernel an offset into the lane's scratch memory."""
    unit: int = 1
    """The bytes in each of the units that the job counts in."""
    offset: int = 0
    """Into the lane's buffer."""
    staged: bool = True


class _Lane:
    def __init__(self, device: Device) -> None:
        self.memory, self.stream = PinnedMemory(2 * BUFFER_BYTES), Stream.new(device)
        self.fields = np.zeros(fields.LANE_FIELDS, np.int64)
        buffers = self.memory.address, self.memory.address + BUFFER_BYTES
        self.fields[: fields.TURNS] = self.stream.handle, *buffers, int(new_event()), int(new_event())

    def repeat(self, launch: Prepared, scratch: int) -> None:
        self._launch = launch  # the fields point into it
        self.fields[fields.KERNEL : fields.KERNEL + 4] = *launch.arguments, scratch


class _Team:
    """A GPU's lanes, made as they are needed. The first belongs to whichever thread is calling."""

    def __init__(self, device: Device) -> None:
        self.device, self.run = device, host_function(fields.run_lane, 3)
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

    def grow(self, count: int) -> None:
        while len(self.lanes) < count:
            self.lanes.append(_Lane(self.device))
            if len(self.lanes) > 1:
                with contextlib.suppress(RuntimeError):  # Python is exiting, and the other lanes have to do it all
                    threading.Thread(target=self._serve, args=self.lanes[-1:], name="nbkern lane", daemon=True).start()

    def work(
        self,
        count: int,
        inputs: Sequence[Run],
        outputs: Sequence[Run],
        size: int,
        chunk: int,
        span: int,
        fresh: bool,
        pieces: int = 0,
    ) -> None:
        """On about `count` lanes. `size` and `chunk` are in units. A chunk takes up `span` bytes of a buffer."""
        job, runs, stream = self.job, [*inputs, *outputs], current().stream.handle
        longest = _LONGEST_JOB // span * chunk
        for at in range(0, size, longest):
            check(cu.cuEventRecord(self.ready, stream))
            part, moves = min(size - at, longest), not (inputs and outputs)
            work = -(-part // chunk), chunk, part, len(inputs), len(runs), span
            job[fields.DONE] = 0
            job[fields.CHUNKS : fields.PIECES + 1] = *work, int(self.ready), stream, count - 1, 0, fresh, pieces
            for i, (host, device, unit, *rest) in enumerate(runs):
                first = fields.RUNS + i * fields.RUN_FIELDS
                job[first : first + fields.RUN_FIELDS] = host + at * unit, device + at * unit * moves, unit, *rest
            # One native call from start to end, so Ctrl-C cannot leave a job half done.
            code = self.run(job.ctypes.data, self.lanes[0].fields.ctypes.data, 0)
            if code:
                raise failure(code)


team = cache(_Team)
_turns: defaultdict[Device, Any] = defaultdict(threading.Lock)
turn = _turns.__getitem__
"""The lock to hold while using a GPU's team."""

os.register_at_fork(after_in_child=team.cache_clear)
os.register_at_fork(after_in_child=_turns.clear)


def _over_lanes(inputs: Sequence[Run], outputs: Sequence[Run], size: int, fresh: bool, pieces: int = 0) -> None:
    device, (count, chunk) = current().device, schedule(size, fresh)
    with turn(device):
        team(device).grow(count)
        team(device).work(count, inputs, outputs, size, chunk, chunk, fresh, pieces)


class UploadStream(Stream):
    """Has only uploads and their kernels, so one upload can follow another without a pause."""


def upload_bytes(device: int, host: int, size: int, pieces: int = 0) -> None:
    """Returns once the host memory may be reused. Later work on the current stream sees the data.

    `pieces` is the address of a table of places to gather from, in place of `host`.
    """
    stream = current().stream
    pinned = not pieces and is_pinned(host, size)
    direct = not pieces and (pinned or size <= DIRECT_BYTES)
    if direct:
        check(cu.cuMemcpyHtoDAsync(device, host, size, stream.handle))
    # The lanes may have to wait for queued work, and one thread spinning is enough.
    if pinned or (size > 2 * BUFFER_BYTES and type(stream) is not UploadStream):
        with beside_captures():
            check(cu.cuStreamSynchronize(stream.handle))
    if not direct:
        with beside_captures():
            _over_lanes([Run(host, device)], [], size, False, pieces)


def upload_pieces(device: int, pieces: Sequence[tuple[int, int, int]]) -> None:
    """One upload from many places. Each piece is its start and end from `device`, in order, and its host address."""
    size = pieces[-1][1]
    table = np.array([*pieces, (size, size, 0)], np.int64)
    upload_bytes(device, 0, size, table.ctypes.data)


def download_bytes(host: int, device: int, size: int, fresh: bool = False) -> None:
    """Returns once the data has arrived."""
    stream = current().stream.handle
    with beside_captures():
        direct = size <= DIRECT_BYTES or is_pinned(host, size)
        if direct:
            check(cu.cuMemcpyDtoHAsync(host, device, size, stream))
        check(cu.cuStreamSynchronize(stream))
        if not direct:
            _over_lanes([], [Run(host, device)], size, fresh)
