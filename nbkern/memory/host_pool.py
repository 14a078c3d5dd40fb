"""Host memory for large results and for pinned arrays. Fresh pages cost more than the transfer that fills them."""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nbkern.errors import OutOfMemoryError
from nbkern.memory.layout import Layout
from nbkern.runtime.context import current
from nbkern.runtime.driver import check, cu, usable
from nbkern.runtime.streams import beside_captures

HUGE_PAGE = 2 << 20
RAM = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


class Block(NamedTuple):
    address: int
    size: int
    owner: Any


class _Memory:
    """Shows NumPy some bytes at an address, and keeps their owner alive."""

    def __init__(self, address: int, size: int, owner: Any, readonly: bool = False) -> None:
        self.__array_interface__ = {"data": (address, readonly), "shape": (size,), "typestr": "|u1", "version": 3}
        self.owner = owner


def address_of(array: np.ndarray) -> int:
    """A quicker `array.ctypes.data`. NumPy's binary interface puts it right after the object's header."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def numpy_view(address: int, layout: Layout, owner: Any, readonly: bool = False) -> np.ndarray:
    if not layout.size:
        return np.empty(layout.shape, layout.dtype)
    memory = np.asarray(_Memory(address + layout.low, layout.high - layout.low, owner, readonly))
    return np.ndarray(layout.shape, layout.dtype, memory, -layout.low, layout.strides)


class _Lease:
    """Gives a block back when the last view of it is gone."""

    def __init__(self, pool: "HostPool", block: Block) -> None:
        self.pool, self.block = pool, block

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():
            self.pool.give_back(self.block)


class HostPool:
    """Keeps up to `idle_limit` bytes of dropped blocks for reuse, the most recent first."""

    def __init__(self, allocate: Callable[[int], Block], granule: int, idle_limit: int) -> None:
        self._allocate, self._granule, self.idle_limit = allocate, granule, idle_limit
        self._idle: list[Block] = []
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may give a block back in the middle of a method

    @property
    def idle_bytes(self) -> int:
        return sum(block.size for block in tuple(self._idle))

    def empty(self, layout: Layout) -> tuple[np.ndarray, bool]:
        """An array with this dense layout, and whether its pages have never been touched."""
        step = max(self._granule, 1 << max(layout.nbytes.bit_length() - 4, 0))  # sizes within an eighth share blocks
        size = -(-max(layout.nbytes, 1) // step) * step
        with self._lock:
            block = next((each for each in self._idle[::-1] if each.size == size), None)
            fresh = block not in self._idle
            if block and not fresh:
                self._idle.remove(block)
        if block is None or fresh:
            block = self._allocate(size)
        return numpy_view(block.address, layout, _Lease(self, block)), fresh

    def give_back(self, block: Block) -> None:
        with self._lock:
            if block.size <= self.idle_limit:
                self._idle.append(block)
            while self.idle_bytes > self.idle_limit:
                self._idle.pop(0)

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()


def _map_pages(size: int) -> Block:
    try:
        pages = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise OutOfMemoryError(f"cannot allocate {size / 2**20:,.0f} MiB of host memory") from None
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    return Block(start + -start % HUGE_PAGE, size, pages)


class PinnedMemory:
    """Page-locked memory. The system cannot swap it out, so nbkern takes at most half of the RAM."""

    limit = RAM // 2
    _sizes: ClassVar[dict[int, int]] = {}

    def __init__(self, size: int) -> None:
        self.address = 0
        self._device = current().device
        if self.in_use() + size > self.limit:
            pinned.clear()
        if self.in_use() + size > self.limit:
            raise OutOfMemoryError(
                f"cannot pin {size / 2**20:,.0f} MiB of host memory: {self.in_use() / 2**20:,.0f} MiB are pinned "
                f"already, and the limit is {self.limit / 2**20:,.0f} MiB"
            )
        with beside_captures():
            self.address = int(check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE)))
        self._sizes[self.address] = size

    @classmethod
    def in_use(cls) -> int:
        return sum(tuple(cls._sizes.values()))

    def __del__(self, usable: Callable[[], bool] = usable) -> None:
        if self.address and usable():
            del self._sizes[self.address]
            with self._device.errand():
                cu.cuMemFreeHost(self.address)


def _pin_pages(size: int) -> Block:
    memory = PinnedMemory(size)
    return Block(memory.address, size, memory)


def is_pinned(address: int, size: int) -> bool:
    kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return not cu.cuPointerGetAttribute(kind, address)[0] and not cu.cuPointerGetAttribute(kind, address + size - 1)[0]


pageable = HostPool(_map_pages, HUGE_PAGE, min(4 << 30, RAM // 8))
pinned = HostPool(_pin_pages, 64 << 10, min(1 << 30, RAM // 16))
