"""What Numba's simulator lacks: a driver. Device memory is host memory, and all work is done at once."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as bindings
from numba import cuda

_OK = bindings.CUresult.CUDA_SUCCESS
_MEMORY = 4 << 30
_POISON = 0xCD  # so that reading unwritten memory shows
_ATTRIBUTES = {"COMPUTE_CAPABILITY_MAJOR": 7, "COMPUTE_CAPABILITY_MINOR": 5, "MULTIPROCESSOR_COUNT": 2}
_NOTHING_TO_DO = (
    "cuInit cuCtxSetCurrent cuCtxSynchronize cuStreamSynchronize cuStreamWaitEvent cuEventRecord cuEventSynchronize "
    "cuEventDestroy cuMemPoolSetAttribute cuMemPoolTrimTo"
)
_MAKE_HANDLES = "cuDevicePrimaryCtxRetain cuStreamCreate cuEventCreate cuMemPoolCreate"

launch_lock = threading.Lock()
"""Two launches at once crash the simulator."""


class SimulatedDriver:
    """The calls of `cuda.bindings.driver` that nbkern makes."""

    def __init__(self) -> None:
        self._device: dict[int, np.ndarray] = {}
        self._pinned: dict[int, np.ndarray] = {}
        self._callbacks: list[Any] = []
        handles = itertools.count(16)
        vars(self).update(dict.fromkeys(_NOTHING_TO_DO.split(), lambda *given: (_OK,)))
        vars(self).update(dict.fromkeys(_MAKE_HANDLES.split(), lambda *given: (_OK, next(handles))))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("cu") and name != "cuuint64_t":
            raise AttributeError(f"the simulator has no {name}")
        return getattr(bindings, name)

    def cuGetErrorString(self, code: Any) -> tuple[Any, ...]:
        return _OK, b"on the simulator"

    def cuGetProcAddress(self, name: bytes, version: int, flags: int) -> tuple[Any, ...]:
        function = getattr(self, name.decode())
        # Four words cover every call that is made by address; the surplus is ignored.
        self._callbacks.append(
            ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)(lambda *given: function(*given)[0])
        )
        return _OK, ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    def cuDriverGetVersion(self) -> tuple[Any, ...]:
        return _OK, 0

    def cuDeviceGetCount(self) -> tuple[Any, ...]:
        return _OK, 1

    def cuCtxGetDevice(self) -> tuple[Any, ...]:
        return _OK, 0

    def cuDeviceGetName(self, length: int, device: int) -> tuple[Any, ...]:
        return _OK, b"Numba CUDA simulator"

    def cuDeviceGetAttribute(self, attribute: Any, device: int) -> tuple[Any, ...]:
        return _OK, _ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceTotalMem(self, device: int) -> tuple[Any, ...]:
        return _OK, _MEMORY

    def cuMemGetInfo(self) -> tuple[Any, ...]:
        return _OK, _MEMORY - sum(block.size for block in list(self._device.values())), _MEMORY

    def _allocate(self, blocks: dict[int, np.ndarray], size: int) -> tuple[Any, ...]:
        if size > _MEMORY:
            return bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY, 0
        block = np.full(size + 256, _POISON, np.uint8)
        skip = -block.ctypes.data % 256
        blocks[block.ctypes.data + skip] = block[skip : skip + size]
        return _OK, block.ctypes.data + skip

    def cuMemAllocFromPoolAsync(self, size: int, pool: Any, stream: int) -> tuple[Any, ...]:
        return self._allocate(self._device, size)

    def cuMemHostAlloc(self, size: int, flags: int) -> tuple[Any, ...]:
        return self._allocate(self._pinned, size)

    def cuMemFreeAsync(self, address: int, stream: int) -> tuple[Any, ...]:
        del self._device[address]
        return (_OK,)

    def cuMemFreeHost(self, address: int) -> tuple[Any, ...]:
        del self._pinned[address]
        return (_OK,)

    def cuPointerGetAttribute(self, attribute: Any, address: int) -> tuple[Any, ...]:
        if any(0 <= address - start < block.size for start, block in list(self._pinned.items())):
            return _OK, bindings.CUmemorytype.CU_MEMORYTYPE_HOST
        return bindings.CUresult.CUDA_ERROR_INVALID_VALUE, 0

    def cuMemsetD8Async(self, address: int, value: int, size: int, stream: int) -> tuple[Any, ...]:
        ctypes.memset(address, value, size)
        return (_OK,)

    def cuMemcpyHtoDAsync(self, target: int, source: int, size: int, stream: int) -> tuple[Any, ...]:
        ctypes.memmove(target, source, size)
        return (_OK,)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync


def simulate(kernel: Callable[..., None], blocks: int, threads: int, arguments: Sequence[Any]) -> None:
    def quietly() -> None:
        with np.errstate(all="ignore"):  # a GPU overflows in silence
            kernel(*arguments)

    with launch_lock:
        cuda.jit(quietly)[blocks, threads]()


def in_kernel() -> bool:
    """Whether the caller is a thread of a simulated kernel."""
    return hasattr(threading.current_thread(), "threadIdx")
