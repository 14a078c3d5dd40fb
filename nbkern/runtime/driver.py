"""The CUDA driver, or its stand-in under the simulator, and its errors."""

import os
import sys
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as bindings

from nbkern.errors import CudaError, OutOfMemoryError
from nbkern.intrinsics.define import SIMULATED
from nbkern.runtime.simulated_driver import SimulatedDriver

cu: Any = SimulatedDriver() if SIMULATED else bindings

DEFAULT_STREAM = 1
"""CU_STREAM_LEGACY, which is also how DLPack and the array interface name it."""

PER_THREAD_STREAM = 2

API_VERSION = 12000
"""The oldest that has every call that nbkern makes."""

initialized = False
inherited = False
"""Whether this is a forked child of a process that had initialized CUDA."""


def _after_fork() -> None:
    global inherited
    inherited = initialized and not SIMULATED


os.register_at_fork(after_in_child=_after_fork)


def usable(exiting: Callable[[], bool] = sys.is_finalizing) -> bool:
    """Whether a destructor may call the driver."""
    return not exiting() and not inherited


def failure(code: int) -> Exception:
    result = bindings.CUresult(code)
    if result == bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return OutOfMemoryError("the CUDA driver is out of memory")
    return CudaError(f"{result.name}: {(cu.cuGetErrorString(result)[1] or b'').decode()}")


def check(returned: tuple[Any, ...]) -> Any:
    """A driver call's first result, if it has one."""
    if returned[0]:
        raise failure(returned[0])
    return returned[1] if len(returned) > 1 else None


def version() -> int:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
    return check(cu.cuDriverGetVersion())


def entry_point(name: str) -> int:
    """A driver function's address, for callers that cannot afford the bindings or the GIL."""
    return int(check(cu.cuGetProcAddress(name.encode(), API_VERSION, 0)))
