"""Elementwise work on host arrays that the lanes take all the way, piece by piece: up, through the kernel and down.

Lanes are at different stages, so both directions of the bus, the GPU and the host's cores are busy at once. All pieces
are alike, so each lane repeats one launch, and Python has no part in it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nbkern.memory import lanes
from nbkern.memory.array import Array
from nbkern.memory.device_pool import Allocation
from nbkern.memory.host_pool import is_pinned
from nbkern.memory.lane_loop import BUFFER_BYTES, MOST_ARRAYS
from nbkern.memory.layout import Shape, dense_layout
from nbkern.runtime.context import current
from nbkern.runtime.prepared import prepare
from nbkern.runtime.streams import beside_captures

_ALIGNMENT = 256
_PIECE_BYTES = 1 << 20

Run = Callable[[Sequence[Any], Sequence[Array]], object]


def as_rows(operands: Sequence[Any], results: Sequence[Any], order: Shape) -> tuple[list[Any], list[Any]] | None:
    """The same call on views whose first axis can be cut into pieces that are all alike, if there are such views.

    The host arrays must be whole runs of one layout, and the device ones the same for every row.
    """
    if not all(type(x) is np.ndarray for x in results):
        return None
    rank, shape = len(order), tuple(results[0].shape[axis] for axis in order)
    turned = [
        x[(None,) * (rank - x.ndim) + (...,)].transpose(order) if isinstance(x, Array | np.ndarray) else x
        for x in (*operands, *results)
    ]
    hosts, devices = [x for x in turned if type(x) is np.ndarray], [x for x in turned if type(x) is Array]
    merged = next((axis for axis in range(rank) if any(x.shape[axis] > 1 for x in devices)), rank)
    runs = all(x.shape == shape and x.flags.c_contiguous and x.dtype.isnative for x in hosts)
    row_bytes = math.prod(shape[merged:]) * sum(x.itemsize for x in hosts)
    if not runs or not len(results) < len(hosts) <= MOST_ARRAYS or row_bytes > BUFFER_BYTES - MOST_ARRAYS * _ALIGNMENT:
        return None
    rows = [
        x.reshape(-1, *shape[merged:]) if type(x) is np.ndarray else x[(0,) * merged] if type(x) is Array else x
        for x in turned
    ]
    return rows[: len(operands)], rows[len(operands) :]


def _runs(arrays: Sequence[Any], step: int, device: int) -> list[lanes.Run]:
    runs, offset = [], 0
    for x in arrays:
        if type(x) is np.ndarray:
            address, row = x.ctypes.data, x.nbytes // len(x)
            runs.append(lanes.Run(address, device + offset, row, offset, not is_pinned(address, x.nbytes)))
            offset += step * row + -step * row % _ALIGNMENT
    return runs


def run_on_lanes(run: Run, operands: Sequence[Any], results: Sequence[np.ndarray], fresh: bool) -> int:
    """`run(operands, results)` on what `as_rows` gave, for all but the last few rows. It returns how many it did."""
    total = len(results[0])
    # A lane's buffer holds a piece's inputs, and later its results.
    row = max(sum(x.nbytes for x in side if type(x) is np.ndarray) for side in (operands, results)) // total
    count, span = lanes.schedule(total * row, fresh)
    padding = _ALIGNMENT * (max(sum(type(x) is np.ndarray for x in side) for side in (operands, results)) - 1)
    span = span if fresh else min(span, _PIECE_BYTES)
    span = span if row + padding <= span else BUFFER_BYTES
    step = total // math.ceil(total / ((span - padding) // row))  # as even as can be, so that little is left over
    step = step - step % 64 if step >= 1024 else step  # whole cache lines
    stream = current().stream
    scratch = Allocation(lanes.MOST_LANES * 2 * span, stream)
    inputs, outputs = _runs(operands, step, 0), _runs(results, step, span)

    def launch_in(start: int) -> None:
        places = iter(inputs + outputs)
        pieces: list[Any] = [
            Array(start + next(places).device, dense_layout((step, *x.shape[1:]), x.dtype), scratch)
            if type(x) is np.ndarray
            else x
            for x in (*operands, *results)
        ]
        run(pieces[: len(operands)], pieces[len(operands) :])

    with beside_captures():
        stream.wait()  # one thread spinning is enough
        with lanes.turn(stream.device):
            team = lanes.team(stream.device)
            team.grow(count)
            starts = [scratch.address + i * 2 * span for i in range(len(team.lanes))]
            launches = [
                prepare(partial(launch_in, at), lane.stream) for at, lane in zip(starts, team.lanes, strict=True)
            ]
            if any(len(each) != 1 for each in launches):
                return 0
            for lane, start, (launch,) in zip(team.lanes, starts, launches, strict=True):
                lane.repeat(launch, start)
            team.work(count, inputs, outputs, total - total % step, step, span, fresh)
    return total - total % step
