"""Work on host arrays that the lanes take all the way, piece by piece: up, through the kernel and down.

Lanes are at different stages, so both directions of the bus, the GPU and the host's cores are busy at once. All pieces
are alike, so each lane repeats one launch, and Python has no part in it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nbkern.errors import OutOfMemoryError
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

Compute = Callable[[Sequence[Any], Sequence[Array]], object]


def element_bytes(operands: Sequence[Any], results: Sequence[Any]) -> int:
    """What crosses the bus for each element, in the busier direction."""
    return max(sum(x.itemsize for x in side if type(x) is np.ndarray) for side in (operands, results))


def _row_bytes(operands: Sequence[Any], results: Sequence[Any]) -> int:
    """The same for each row. A lane's buffer holds a piece's inputs, and later its results."""
    return max(sum(x.nbytes // len(x) for x in side if type(x) is np.ndarray) for side in (operands, results))


def fits_a_lane(operands: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether the host arrays are whole runs of short enough rows."""
    hosts = [x for x in (*operands, *results) if type(x) is np.ndarray]
    runs = all(x.flags.c_contiguous and x.dtype.isnative for x in hosts) and len(results) < len(hosts) <= MOST_ARRAYS
    return runs and _row_bytes(operands, results) <= BUFFER_BYTES - MOST_ARRAYS * _ALIGNMENT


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
    if not all(x.shape == shape and x.flags.c_contiguous for x in hosts):
        return None
    rows = [
        x.reshape(-1, *shape[merged:]) if type(x) is np.ndarray else x[(0,) * merged] if type(x) is Array else x
        for x in turned
    ]
    sides = rows[: len(operands)], rows[len(operands) :]
    return sides if fits_a_lane(*sides) else None


def _runs(arrays: Sequence[Any], step: int, device: int) -> list[lanes.Run]:
    runs, offset = [], 0
    for x in arrays:
        if type(x) is np.ndarray:
            address, row = x.ctypes.data, x.nbytes // len(x)
            runs.append(lanes.Run(address, device + offset, row, offset, not is_pinned(address, x.nbytes)))
            offset += step * row + -step * row % _ALIGNMENT
    return runs


def run_on_lanes(run: Compute, operands: Sequence[Any], results: Sequence[np.ndarray], fresh: bool) -> int:
    """`run(operands, results)` on what `fits_a_lane`, for all but the last few rows, or none. It says how many."""
    total, row = len(results[0]), _row_bytes(operands, results)
    count, span = lanes.schedule(total * row, fresh)
    padding = _ALIGNMENT * (max(sum(type(x) is np.ndarray for x in side) for side in (operands, results)) - 1)
    span = span if fresh else min(span, _PIECE_BYTES)
    span = span if row + padding <= span else BUFFER_BYTES
    step = total // math.ceil(total / ((span - padding) // row))  # as even as can be, so that little is left over
    step = step - step % 64 if step >= 1024 else step  # whole cache lines
    stream = current().stream
    nowhere = Allocation(0, stream)
    inputs, outputs = _runs(operands, step, 0), _runs(results, step, span)

    def launch_in(start: int) -> None:
        places = iter(inputs + outputs)
        pieces: list[Any] = [
            Array(start + next(places).device, dense_layout((step, *x.shape[1:]), x.dtype), nowhere)
            if type(x) is np.ndarray
            else x
            for x in (*operands, *results)
        ]
        run(pieces[: len(operands)], pieces[len(operands) :])

    with beside_captures():
        stream.wait()  # one thread spinning is enough
        if len(prepare(partial(launch_in, 0), stream)) != 1:  # this compiles, so it is outside the lock
            return 0
        with lanes.turn(stream.device):
            team = lanes.team(stream.device)
            team.grow(count)
            try:
                scratch = Allocation(len(team.lanes) * 2 * span, stream)
            except OutOfMemoryError:
                return 0
            for i, lane in enumerate(team.lanes):  # any of them may wake
                start = scratch.address + i * 2 * span
                lane.repeat(prepare(partial(launch_in, start), lane.stream)[0], start)
            team.work(count, inputs, outputs, total - total % step, step, span, fresh)
    return total - total % step
