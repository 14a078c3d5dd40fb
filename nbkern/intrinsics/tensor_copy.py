"""Hopper's copy engine (TMA), which moves a box of a batch of matrices between global and shared memory.

Coordinates are along a row, down the rows and through the batch. What lies outside the matrix loads as zero and is not
stored. In shared memory the box is swizzled. Of channels-last images, the rows of a box are one tap of so many windows.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nbkern.intrinsics.barriers import simulated_barrier
from nbkern.intrinsics.block import this_thread
from nbkern.intrinsics.define import Function, device, instruction, typed

MAP_BYTES = 128
WIDEST_BOX = 128
"""Bytes. A box is 32, 64 or 128 wide."""

_PLACE = (types.int32,) * 3
_LOAD = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
_GATHER = "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
_TAP = (types.uint32, types.int64, types.uint32, *(types.int32,) * 4, types.uint16, types.uint16)


class TensorMap(NamedTuple):
    """What the simulator has in place of the driver's encoding."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    width: int
    rows: int

    def window(self, x: int, y: int, z: int) -> np.ndarray:
        """The bytes of a box that are inside the matrix."""
        rows = min(self.rows, self.shape[1] - y) if z < self.shape[0] else 0
        width = min(self.width, (self.shape[2] - x) * self.itemsize)
        if min(rows, width) <= 0:
            return np.empty((0, 0), np.uint8)
        start, pitch = self.address + z * self.strides[0] + y * self.strides[1] + x * self.itemsize, self.strides[1]
        memory = (ctypes.c_uint8 * ((rows - 1) * pitch + width)).from_address(start)
        return np.ndarray((rows, width), np.uint8, memoryview(memory), 0, (pitch, 1))

    def box(self, x: int, y: int, z: int) -> np.ndarray:
        box, inside = np.zeros((self.rows, self.width), np.uint8), self.window(x, y, z)
        box[: len(inside), : inside.shape[1]] = inside
        return box


class WindowMap(NamedTuple):
    """The same for `(N, H, W, C)` images. Windows start from `lower` to `upper` past the last pixel, `steps` apart."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    lower: tuple[int, int]
    upper: tuple[int, int]
    steps: tuple[int, int]
    width: int
    rows: int

    def box(self, channel: int, x: int, y: int, image: int, across: int, down: int) -> np.ndarray:
        box, (images, height, width, channels) = np.zeros((self.rows, self.width), np.uint8), self.shape
        size = min(self.width, (channels - channel) * self.itemsize)
        for row in box:
            if image < images and 0 <= y + down < height and 0 <= x + across < width and size > 0:
                offset = np.dot((image, y + down, x + across, channel), (*self.strides, self.itemsize))
                row[:size] = np.frombuffer(ctypes.string_at(self.address + int(offset), size), np.uint8)
            x += self.steps[1]
            if x >= width + self.upper[1]:
                x, y = self.lower[1], y + self.steps[0]
            if y >= height + self.upper[0]:
                y, image = self.lower[0], image + 1
        return box


def _places(shared: int, of: TensorMap | WindowMap) -> np.ndarray:
    if shared % (8 * of.width):
        raise RuntimeError(f"misaligned box at {shared:#x}")
    return swizzled(shared + np.arange(of.rows * of.width).reshape(of.rows, -1), of.width)


def swizzled(address: Any, width: Any) -> Any:
    """Where a byte of a box really is. Its row shuffles the 16-byte units, so that a column lies in all banks."""
    return address ^ (address >> 3 & width - 16)


swizzle = device(swizzled)
"""The same, for kernels."""


def _multicast_twin(shared: int, source: Any, barrier: int, *given: int) -> None:
    *place, blocks = map(int, given)
    box, own = source.box(*place), this_thread().block
    for block in [each for rank, each in enumerate(own.cluster) if blocks >> rank & 1] or [own]:
        block.let_engine_in(shared, box.size)
        block.memory[_places(shared, source)] = box
        simulated_barrier(barrier, block).count(0, -box.size)


def _load_bytes_twin(shared: int, address: int, barrier: int, size: int) -> None:
    this_thread().block.let_engine_in(shared, size)
    this_thread().block.memory[shared : shared + size] = np.frombuffer(ctypes.string_at(int(address), size), np.uint8)
    simulated_barrier(barrier).count(0, -size)


def _store_twin(shared: int, target: TensorMap, x: int, y: int, z: int) -> None:
    this_thread().block.let_engine_in(shared, target.rows * target.width)
    vars(this_thread()).setdefault("stores", []).append((shared, target, x, y, z))


def _finish_stores(left: int) -> None:
    """The twin reads shared memory as late as it may, so that reusing it too soon shows."""
    thread = this_thread()
    while len(vars(thread).get("stores", ())) > left:
        shared, target, *place = thread.stores.pop(0)
        inside = target.window(*place)
        inside[...] = thread.block.memory[_places(shared, target)][: len(inside), : inside.shape[1]]


map_at = typed(
    types.int64,
    (types.int64, types.int64),
    lambda context, builder, values: builder.add(values[0], builder.mul(values[1], values[1].type(MAP_BYTES))),
    lambda maps, index: maps[index],
)
"""One of a kernel's tensor maps."""


@cache
def load_box(blocks: int, of_windows: bool = False) -> Function:
    """`f(shared, map, barrier, *place)` loads into so many blocks of a cluster. Bytes count at the barrier on arrival.

    The place of a box of windows is the channel, column, row and image of the first, and the tap's column and row.
    """
    mask, many = (1 << blocks) - 1 if blocks > 1 else 0, ".multicast::cluster" * (blocks > 1)
    text = (
        f"{_GATHER}{many} [$0], [$1, {{$3, $4, $5, $6}}], [$2], {{$7, $8}}"
        if of_windows
        else f"{_LOAD}{many} [$0], [$1, {{$3, $4, $5}}], [$2]"
    )
    return instruction(
        f"{{.reg .b16 all; mov.b16 all, {mask}; {text}, all;}}" if mask else text + ";",
        _TAP if of_windows else (*_TAP[:3], *_PLACE),
        lambda *given: _multicast_twin(*given, mask),
    )


load_bytes = instruction(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $3, [$2];",
    (types.uint32, types.int64, types.uint32, types.uint32),
    _load_bytes_twin,
)
"""`(shared, address, barrier, size)` copies a plain run of bytes. Addresses and size are multiples of 16."""

prefetch_bytes = instruction(
    "cp.async.bulk.prefetch.L2.global [$0], $1;", (types.int64, types.uint32), lambda *run: None
)
"""`(address, size)` starts bringing such a run into the L2 cache."""

store_box = instruction(
    "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$1, {$2, $3, $4}], [$0]; cp.async.bulk.commit_group;",
    (types.uint32, types.int64, *_PLACE),
    _store_twin,
)

show_to_engine = instruction(
    "fence.proxy.async.shared::cta;", (), lambda: this_thread().block.unfenced[this_thread().thread_id].clear()
)
"""Follows a thread's ordinary stores to shared memory that the engine will read, and its loads from any that the engine
will overwrite. A barrier does not wait for such a load on the engine's behalf."""


def _hand_twin() -> None:
    for each in this_thread().block.unfenced:
        each.clear()


hand_to_engine = instruction("fence.proxy.async.shared::cta;", (), _hand_twin)
"""The same, by the thread that starts the copy, for others whose loads it has waited for at a barrier."""


@cache
def await_stores(left: int) -> Function:
    """Waits until at most `left` of this thread's stores have yet to read their boxes."""
    return instruction(f"cp.async.bulk.wait_group.read {left};", (), lambda: _finish_stores(left))
