"""Elementwise work on large host arrays, a chunk at a time.

The caller uploads a chunk and launches its kernel while another thread downloads the chunk before, so both directions
of the bus are busy. Threads that each took a chunk all the way would spend longer handing over the GIL than copying.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from nbkern.memory import helpers
from nbkern.memory.array import Array, allocate
from nbkern.memory.interchange import layout_of
from nbkern.memory.lanes import UploadStream
from nbkern.memory.layout import Shape, dense_layout
from nbkern.memory.transfer import download_into, upload
from nbkern.runtime.context import aside, current, on_device
from nbkern.runtime.streams import Event, Stream

PIPELINED_BYTES = 64 << 20
"""With less than this to cross the bus, whole transfers are as quick."""

CHUNK_BYTES = 32 << 20
"""In the busier direction."""

ONE_WAY_CHUNKS = 2
"""Where there is nothing to overlap, a chunk is this many times larger."""

_CHUNKS_IN_FLIGHT = 2
_ALIGNMENT = 256

Run = Callable[[Sequence[Any], Sequence[Array]], object]
Key = tuple[slice, ...]

_upload_stream, _download_stream = cache(UploadStream.new), cache(Stream.new)


def chunks(shape: Shape, order: Shape, most: int) -> Iterator[Key]:
    """Blocks of at most `most` elements that tile `shape`. Each is one run in the memory `order`."""
    steps, room = list(shape), most
    for axis in reversed(order):
        if shape[axis] > room:
            steps[axis] = room - room % _ALIGNMENT or room  # so that every chunk of an array is aligned alike
        room //= steps[axis]
    for at in itertools.product(*(range(0, shape[axis], steps[axis]) for axis in order)):
        starts = dict(zip(order, at, strict=True))
        yield tuple(slice(starts[axis], starts[axis] + step) for axis, step in enumerate(steps))


def _part(x: Any, key: Key) -> Any:
    if not isinstance(x, Array | np.ndarray) or not x.ndim:
        return x
    return x[tuple(each if length > 1 else slice(None) for each, length in zip(key[-x.ndim :], x.shape, strict=True))]


def _room_for(part: np.ndarray) -> Array:
    wanted = layout_of(part)
    return allocate(dense_layout(wanted.shape, wanted.dtype, wanted.order))


def _land(stream: Stream, computed: Event, parts: list[tuple[np.ndarray, Array]], fresh: bool) -> None:
    with on_device(stream.device), aside(stream):
        computed.precede(stream.handle)
        for host, source in parts:
            download_into(host, source, fresh)


def run_in_chunks(run: Run, operands: Sequence[Any], results: Sequence[Any], order: Shape, fresh: bool) -> None:
    """`run(operands, results)`, where some of each are host arrays. It returns when the results are complete.

    The results have one shape, which is not empty, and the operands broadcast to it. `fresh` means that the results'
    pages are still unmapped.
    """
    up, down = (sum(x.itemsize for x in side if isinstance(x, np.ndarray)) for side in (operands, results))
    most = CHUNK_BYTES * (1 if up and down else ONE_WAY_CHUNKS) // max(up, down, 1)
    users = current().stream
    with aside(_upload_stream(users.device)) as stream:
        users.wait()
        try:
            _overlap(run, operands, results, chunks(results[0].shape, order, max(most, 1)), fresh)
        finally:
            stream.wait()


def _overlap(run: Run, operands: Sequence[Any], results: Sequence[Any], keys: Iterator[Key], fresh: bool) -> None:
    stream = current().stream
    downloads, landing = _download_stream(stream.device), deque[Any]()
    with helpers.in_order() as submit:
        for key in keys:
            inputs = [upload(part) if isinstance(part := _part(x, key), np.ndarray) else part for x in operands]
            parts = [_part(x, key) for x in results]
            outputs = [_room_for(part) if isinstance(part, np.ndarray) else part for part in parts]
            run(inputs, outputs)
            del inputs
            if due := [each for each in zip(parts, outputs, strict=True) if isinstance(each[0], np.ndarray)]:
                landing.append(submit(_land, downloads, Event(stream.handle), due, fresh))
            if len(landing) > _CHUNKS_IN_FLIGHT:
                landing.popleft().result()
        for each in landing:
            each.result()
