"""Elementwise work on large host arrays, a chunk at a time.

Each lane takes a chunk all the way: into a pinned buffer, up, through the kernel, down, and into the result. Lanes are
at different stages, so both directions of the bus, the GPU and the host's cores are busy at once.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dtypes import as_dtype
from nbkern.memory import lane_loop, lanes
from nbkern.memory.array import Array
from nbkern.memory.device_pool import Allocation
from nbkern.memory.host_pool import is_pinned, numpy_view
from nbkern.memory.interchange import layout_of
from nbkern.memory.lane_loop import BUFFER_BYTES
from nbkern.memory.layout import Layout, Shape, dense_layout, same_steps
from nbkern.runtime.context import aside, current, on_device
from nbkern.runtime.driver import check, cu
from nbkern.runtime.native import host_function
from nbkern.runtime.streams import beside_captures

PIPELINED_BYTES = 32 << 20
"""With less than this to cross the bus, whole transfers are quicker."""

SMALLEST_CHUNK = 1 << 20
_ALIGNMENT = 256

Run = Callable[[Sequence[Any], Sequence[Array]], object]
Key = tuple[slice, ...]


def chunks(shape: Shape, order: Shape, most: int) -> tuple[int, Iterator[Key]]:
    """How many blocks of at most `most` elements tile `shape`, and their slices. Each is a run in memory `order`."""
    steps, room = list(shape), most
    for axis in reversed(order):
        if shape[axis] > room:
            steps[axis] = room - room % _ALIGNMENT or room  # so that every chunk of an array is aligned alike
        room //= steps[axis]
    starts = [range(0, shape[axis], steps[axis]) for axis in order]
    places = [order.index(axis) for axis in range(len(shape))]

    def key(at: Shape) -> Key:
        return tuple([slice(at[place], at[place] + step) for place, step in zip(places, steps, strict=True)])

    return math.prod(map(len, starts)), map(key, itertools.product(*starts))


def _part(x: Any, key: Key) -> Any:
    if not isinstance(x, Array | np.ndarray) or not x.ndim:
        return x
    return x[tuple([each if length > 1 else slice(None) for each, length in zip(key[-x.ndim :], x.shape, strict=True)])]


class _Stage(NamedTuple):
    """The place of one host array's chunk in a lane."""

    pinned: np.ndarray
    address: int
    device: Array


_copy_run = cache(lambda: host_function(lane_loop.copy_run, 5))
_helpers = cache(lambda: futures.ThreadPoolExecutor(lanes.MOST_LANES, "nbkern pipeline"))
os.register_at_fork(after_in_child=_helpers.cache_clear)


def _is_run(part: np.ndarray, layout: Layout) -> bool:
    return part.dtype == layout.dtype and same_steps(layout.shape, part.strides, layout.strides)


class _Job:
    def __init__(self, run: Run, operands: Sequence[Any], results: Sequence[Any], order: Shape, fresh: bool) -> None:
        self.run, self.operands, self.results, self.fresh = run, operands, results, fresh
        self.device, self.stopped, self.copy_run = current().device, False, _copy_run()
        hosts = [[x for x in side if isinstance(x, np.ndarray)] for side in (operands, results)]
        self.pinned = {id(x) for x in itertools.chain(*hosts) if _lies_in_pinned_memory(x)}
        # A buffer holds a chunk's inputs, and later its results.
        each_element = max(sum(x.itemsize for x in side) for side in hosts)
        room = BUFFER_BYTES - _ALIGNMENT * (max(map(len, hosts)) - 1)
        share = max(results[0].size * each_element // (2 * lanes.usable()), SMALLEST_CHUNK * (1 + fresh))
        count, self.keys = chunks(results[0].shape, order, max(min(room, share) // each_element, 1))
        self.lanes = min(count, lanes.usable())

    def serve(self, lane: lanes.Lane, scratch: Allocation, offset: int) -> None:
        """While the GPU has one buffer's chunk, the host empties and refills the other."""
        stream, stages = lane.stream.handle, cache(lambda *place: _stage(lane, scratch, offset, *place))
        with on_device(self.device), aside(lane.stream):
            try:
                check(cu.cuStreamSynchronize(stream))  # an upload may still be leaving the buffers
                landing = None
                for side in itertools.cycle((0, 1)):
                    key = None if self.stopped else next(self.keys, None)
                    started = None if key is None else self._start(key, lane, side, stages)
                    if landing is not None:
                        check(cu.cuEventSynchronize(lane.events[1 - side]))
                        for part, stage in landing:
                            self._unload(part, stage)
                    if (landing := started) is None:
                        return
            except BaseException:
                self.stopped = True
                raise
            finally:
                cu.cuStreamSynchronize(stream)

    def _start(self, key: Key, lane: lanes.Lane, side: int, stages: Any) -> list[tuple[np.ndarray, _Stage]]:
        stream = lane.stream.handle
        inputs, sent = _split(self.operands, key, side, 0, stages)
        outputs, due = _split(self.results, key, side, 1, stages)
        for whole, part, stage in sent:
            source = stage.address
            if not _is_run(part, stage.device.layout):
                np.copyto(stage.pinned, part)
            elif id(whole) in self.pinned:
                source = part.ctypes.data
            else:
                self.copy_run(lanes.MEMCPY, source, part.ctypes.data, part.nbytes, 0)
            check(cu.cuMemcpyHtoDAsync(stage.device.address, source, part.nbytes, stream))
        self.run(inputs, outputs)
        landing = []
        for whole, part, stage in due:
            direct = id(whole) in self.pinned and _is_run(part, stage.device.layout)
            target = part.ctypes.data if direct else stage.address
            check(cu.cuMemcpyDtoHAsync(target, stage.device.address, part.nbytes, stream))
            if not direct:
                landing.append((part, stage))
        check(cu.cuEventRecord(lane.events[side], stream))
        return landing

    def _unload(self, part: np.ndarray, stage: _Stage) -> None:
        if _is_run(part, stage.device.layout):
            self.copy_run(lanes.MEMCPY, part.ctypes.data, stage.address, part.nbytes, self.fresh)
        else:
            np.copyto(part, stage.pinned)


def _lies_in_pinned_memory(x: np.ndarray) -> bool:
    layout = layout_of(x)
    return is_pinned(x.ctypes.data + layout.low, layout.high - layout.low)


def _split(arrays: Sequence[Any], key: Key, side: int, are_results: int, stages: Any) -> tuple[list[Any], list[Any]]:
    """The chunk of each as the kernel takes it; and for the host ones, the array, its chunk and the stage."""
    parts, staged, at = [], [], 0
    for whole in arrays:
        part = _part(whole, key)
        if isinstance(part, np.ndarray):
            stage = stages(side, are_results, at, part.shape, part.strides, part.dtype)
            staged.append((whole, part, stage))
            at += part.nbytes + -part.nbytes % _ALIGNMENT
            part = stage.device
        parts.append(part)
    return parts, staged


def _stage(
    lane: lanes.Lane, scratch: Allocation, offset: int, side: int, is_result: int, at: int, shape: Shape,
    strides: Shape, dtype: np.dtype,
) -> _Stage:  # fmt: skip
    layout = dense_layout(shape, as_dtype("x", dtype), Layout(shape, strides, dtype, 0).order)
    address = lane.memory.address + side * BUFFER_BYTES + at
    on_gpu = Array(scratch.address + offset + is_result * BUFFER_BYTES + at, layout, scratch)
    return _Stage(numpy_view(address, layout, lane), address, on_gpu)


def run_in_chunks(run: Run, operands: Sequence[Any], results: Sequence[Any], order: Shape, fresh: bool = False) -> None:
    """`run(operands, results)`, where some of each are host arrays. It returns when the results are complete.

    The results have one shape, which is not empty, and the operands broadcast to it. `fresh` means that the results'
    pages are still unmapped.
    """
    job, stream = _Job(run, operands, results, order, fresh), current().stream
    scratch = Allocation(job.lanes * 2 * BUFFER_BYTES, stream)
    with beside_captures():
        check(cu.cuStreamSynchronize(stream.handle))
    with lanes.turn(job.device):
        taken = lanes.lanes_of(job.device, job.lanes)
        shares = [(lane, scratch, i * 2 * BUFFER_BYTES) for i, lane in enumerate(taken)]
        helping: list[futures.Future[None]] = []
        try:
            with contextlib.suppress(RuntimeError):  # Python is exiting, and this thread has to do it all
                helping.extend(_helpers().submit(job.serve, *share) for share in shares[1:])
            job.serve(*shares[0])
        except BaseException:
            job.stopped = True
            raise
        finally:
            _wait_despite_interrupts(helping)
    for each in helping:
        each.result()


def _wait_despite_interrupts(helping: list[futures.Future[None]]) -> None:
    """Each has at most two chunks left, and is still using its lane."""
    try:
        futures.wait(helping)
    except BaseException:
        _wait_despite_interrupts(helping)
        raise
