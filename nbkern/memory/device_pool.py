"""Device memory, from the driver's stream-ordered pool.

A block that is dropped is first kept for the next request of its size on its stream. Going through the driver would
cost the host 2 microseconds, and open a gap of most of another between the kernels on either side.
"""

import contextlib
import sys
from collections.abc import Callable

from nbkern.errors import OutOfMemoryError
from nbkern.runtime.context import current, device_info, started, synchronize
from nbkern.runtime.driver import check, cu

MOST_SPARE_SIZES = 64
MOST_SPARES_OF_A_SIZE = 8

_spares: dict[tuple[int, int], list[int]] = {}
"""Addresses by size and stream. Only atomic operations touch it, as `__del__` can run anywhere."""


class Allocation:
    """A block that may be reused, behind the work queued so far, when nothing refers to it."""

    __slots__ = ("address", "key")

    def __init__(self, size: int) -> None:
        self.address = 0
        self.key = size, current().stream
        try:
            self.address = _spares[self.key].pop()
        except (KeyError, IndexError):
            self.address = _from_driver(*self.key) if size else 0

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting() or not self.address:
            return
        spares = _spares.setdefault(self.key, [])
        spares.append(self.address)
        if len(spares) > MOST_SPARES_OF_A_SIZE or _spares.get(self.key) is not spares:
            _release(spares, self.key[1])


def _release(spares: list[int], stream: int) -> None:
    if started():
        current()  # the collector may run on a thread that has no context yet
        with contextlib.suppress(IndexError):
            while True:
                cu.cuMemFreeAsync(spares.pop(), stream)


def _release_spares() -> None:
    for key in list(_spares):
        _release(_spares.pop(key, []), key[1])


def _from_driver(size: int, stream: int) -> int:
    device = current().device
    # Spares serve only their own size. Once they are many or large, the driver can do more with them.
    spare_bytes = sum(key[0] * len(spares) for key, spares in list(_spares.items()))
    if len(_spares) > MOST_SPARE_SIZES or spare_bytes > device.memory // 32:
        _release_spares()
    for _ in range(2):
        if size <= device.memory:
            returned = cu.cuMemAllocFromPoolAsync(size, device.pool, stream)
            if returned[0] != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                return int(check(returned))
        trim()
    raise OutOfMemoryError(
        f"cannot allocate {size / 2**20:,.0f} MiB on {device.name}: "
        f"{device_info().free_memory / 2**20:,.0f} of its {device.memory / 2**20:,.0f} MiB are free"
    )


def trim() -> None:
    """Gives the system all the memory that no array is using."""
    current()
    _release_spares()
    synchronize()  # frees take effect in stream order
    check(cu.cuMemPoolTrimTo(current().device.pool, 0))
