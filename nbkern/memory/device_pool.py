"""Device memory, from the driver's stream-ordered pool."""

import sys
from collections.abc import Callable

from nbkern.errors import OutOfMemoryError
from nbkern.runtime.context import current, device_info, started, synchronize
from nbkern.runtime.driver import check, cu

_LARGEST = 1 << 62


class Allocation:
    """A block that goes back to the pool, behind the work queued so far, when nothing refers to it."""

    __slots__ = ("address",)

    def __init__(self, size: int) -> None:
        self.address = 0
        if size:
            state = current()
            code, address = cu.cuMemAllocFromPoolAsync(min(size, _LARGEST), state.device.pool, state.stream)
            self.address = int(_after_trimming(size) if code else address)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.address and not exiting() and started():
            cu.cuMemFreeAsync(self.address, current().stream)


def _after_trimming(size: int) -> int:
    trim()
    state, info = current(), device_info()
    if size <= info.total_memory:
        returned = cu.cuMemAllocFromPoolAsync(size, state.device.pool, state.stream)
        if returned[0] != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return check(returned)
        trim()
    raise OutOfMemoryError(
        f"cannot allocate {size / 2**20:,.0f} MiB on {info.name}: "
        f"{info.free_memory / 2**20:,.0f} of its {info.total_memory / 2**20:,.0f} MiB are free"
    )


def trim() -> None:
    synchronize()  # frees take effect in stream order
    check(cu.cuMemPoolTrimTo(current().device.pool, 0))
