"""Elementwise calls on large host arrays, which go through the GPU a part at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbkern.dispatch.call import AnyArray, Call
from nbkern.dispatch.overlap import same_elements, share_memory
from nbkern.memory.array import Array, allocate
from nbkern.memory.interchange import layout_of
from nbkern.memory.layout import Layout, Shape, dense_like
from nbkern.memory.pipeline import Compute, as_rows, element_bytes, run_on_lanes
from nbkern.memory.transfer import download_into, host_result, upload, uploaded
from nbkern.runtime.context import device_info

STREAMED_BYTES = 32 << 20
"""With less than this to cross the bus, whole transfers are as quick."""

CHUNK_BYTES = 4 << 20, 256 << 20
"""The least and the most, for what the lanes cannot take all the way. Each chunk costs them a start and a stop."""

_SHARE_OF_FREE_MEMORY = 16
_ALIGNMENT = 256

Key = tuple[slice, ...]


def _without_repeats(x: np.ndarray) -> np.ndarray:
    return x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]


def _lands_on_host(call: Call, target: AnyArray | None) -> bool:
    return call.on_host is not False if target is None else isinstance(target, np.ndarray)


def might_stream(operands: Sequence[Any]) -> bool:
    """False is certain, and quick."""
    most, shape = 8 * (len(operands) + 1), None
    for x in operands:
        if (type(x) is np.ndarray or type(x) is Array) and x.shape != shape:
            most, shape = most * x.size, x.shape
    return most >= STREAMED_BYTES


def should_stream(call: Call, operands: Sequence[Any], targets: Sequence[Any], layouts: Sequence[Layout]) -> bool:
    crossing = [_without_repeats(x).nbytes for x in operands if type(x) is np.ndarray]
    crossing += [each.nbytes for each, target in zip(layouts, targets, strict=True) if _lands_on_host(call, target)]
    return sum(crossing) >= STREAMED_BYTES and layouts[0].size > 1 and not call.stream.recording


def _room() -> int:
    return max(device_info().free_memory // _SHARE_OF_FREE_MEMORY, CHUNK_BYTES[0])


def _goes_whole(x: np.ndarray, result: Layout) -> bool:
    """Parts of a broadcast array would be sent many times over, and those of a transposed one gathered first."""
    x = x[(None,) * (len(result.shape) - x.ndim) + (...,)]
    ours, theirs = ([axis for axis in each.order if x.shape[axis] > 1] for each in (layout_of(x), result))
    in_step = x.shape == result.shape and ours == theirs
    return not in_step and (x.nbytes <= CHUNK_BYTES[0] or x.nbytes <= _room())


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


def _run_whole(run: Compute, operands: Sequence[Any], results: Sequence[Any], fresh: bool) -> None:
    outputs = [allocate(dense_like(layout_of(x))) if type(x) is np.ndarray else x for x in results]
    run(uploaded(operands), outputs)
    for result, output in zip(results, outputs, strict=True):
        if result is not output:
            download_into(result, output, fresh)


def run_rest(run: Compute, operands: Sequence[Any], results: Sequence[Any], done: int, fresh: bool) -> None:
    """The rows that `run_on_lanes` has left."""
    if done < len(results[0]):
        rest = [[x[done:] if type(x) is np.ndarray else x for x in side] for side in (operands, results)]
        _run_whole(run, rest[0], rest[1], fresh)


def _run_in_parts(run: Compute, operands: Sequence[Any], results: Sequence[Any], order: Shape, fresh: bool) -> None:
    rows = as_rows(operands, results, order)
    if rows and (done := run_on_lanes(run, *rows, fresh)):
        run_rest(run, *rows, done, fresh)
        return
    for key in chunks(
        results[0].shape, order, max(min(_room(), CHUNK_BYTES[1]) // max(element_bytes(operands, results), 1), 1)
    ):
        _run_whole(run, [_part(x, key) for x in operands], [_part(x, key) for x in results], fresh)


def stream_through(
    call: Call, run: Compute, operands: Sequence[Any], outs: Sequence[Any], targets: Sequence[Any],
    layouts: Sequence[Layout],
) -> list[Any]:  # fmt: skip
    """The rest of `call`."""
    operands = [_without_repeats(x) if type(x) is np.ndarray else x for x in operands]
    operands = [upload(x) if type(x) is np.ndarray and _goes_whole(x, layouts[0]) else x for x in operands]
    on_host, on_device = [x for x in operands if type(x) is np.ndarray], [x for x in operands if type(x) is Array]
    results: list[Any] = []
    fresh = False
    for out, target, layout in zip(outs, targets, layouts, strict=True):
        if not _lands_on_host(call, target):
            results.append(call.result(out, target, layout, reads_in_step=on_device))
            continue
        result = target
        if target is None or any(share_memory(target, x) and not same_elements(target, x) for x in on_host):
            result, fresh = host_result(layout)
        call.deliver(result, result if target is None else target, result if target is None else out)
        results.append(result)
    _run_in_parts(run, operands, results, layouts[0].order, fresh)
    return call.finish()
