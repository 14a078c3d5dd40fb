"""Elementwise calls whose host arrays are too large to send whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkern.dispatch.call import AnyArray, Call
from nbkern.dispatch.overlap import same_elements, share_memory
from nbkern.memory import pipeline
from nbkern.memory.array import Array
from nbkern.memory.interchange import layout_of
from nbkern.memory.layout import Layout
from nbkern.memory.transfer import host_result, upload
from nbkern.runtime.context import device_info

_SHARE_OF_FREE_MEMORY = 16


def _without_repeats(x: np.ndarray) -> np.ndarray:
    return x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]


def _lands_on_host(call: Call, target: AnyArray | None) -> bool:
    return call.on_host is not False if target is None else isinstance(target, np.ndarray)


def _goes_whole(x: np.ndarray, result: Layout) -> bool:
    """Chunks of a broadcast array would be sent many times over, and those of a transposed one gathered first."""
    in_step = x.shape == result.shape and layout_of(x).order == result.order
    return not in_step and x.nbytes <= max(
        device_info().free_memory // _SHARE_OF_FREE_MEMORY, pipeline.CHUNK_BYTES // 4
    )


def might_stream(operands: Sequence[Any]) -> bool:
    """False is certain, and quick."""
    most, shape = 8 * (len(operands) + 1), None
    for x in operands:
        if (type(x) is np.ndarray or type(x) is Array) and x.shape != shape:
            most, shape = most * x.size, x.shape
    return most >= pipeline.PIPELINED_BYTES


def should_stream(call: Call, operands: Sequence[Any], targets: Sequence[Any], layouts: Sequence[Layout]) -> bool:
    crossing = [_without_repeats(x).nbytes for x in operands if type(x) is np.ndarray]
    crossing += [each.nbytes for each, target in zip(layouts, targets, strict=True) if _lands_on_host(call, target)]
    return sum(crossing) >= pipeline.PIPELINED_BYTES and layouts[0].size > 1 and not call.stream.recording


def stream_through(
    call: Call, run: pipeline.Run, operands: Sequence[Any], outs: Sequence[Any], targets: Sequence[Any],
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
    pipeline.run_in_chunks(run, operands, results, layouts[0].order, fresh)
    return call.finish()
