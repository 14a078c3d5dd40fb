"""What Numba's simulator lacks: a driver. Device memory is host memory, and all work is done at once."""

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as bindings

_OK = bindings.CUresult.CUDA_SUCCESS
_NO_CONTEXT = bindings.CUresult.CUDA_ERROR_INVALID_CONTEXT
_MEMORY = 4 << 30
_POISON = 0xCD  # so that reading unwritten memory shows
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 7,
    "COMPUTE_CAPABILITY_MINOR": 5,
    "MULTIPROCESSOR_COUNT": 2,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,  # an H100's, whose plans the compile checks repeat
    "MAX_GRID_DIM_X": 2**31 - 1,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 64 << 10,
    "MEMORY_POOLS_SUPPORTED": 1,
}
_NOTHING_TO_DO = (
    "cuInit cuCtxSynchronize cuStreamSynchronize cuStreamWaitEvent cuEventRecord cuEventSynchronize "
    "cuEventQuery cuEventDestroy cuMemPoolSetAttribute cuMemPoolTrimTo cuGraphDestroy cuGraphExecDestroy"
)
_MAKE_HANDLES = "cuEventCreate cuMemPoolCreate"

Work = Callable[[], Any]


class SimulatedDriver:
    """The calls of `cuda.bindings.driver` that nbkern makes."""

    def __init__(self) -> None:
        self._device: dict[int, np.ndarray] = {}
        self._pinned: dict[int, np.ndarray] = {}
        self._callbacks: dict[bytes, Any] = {}
        self._captures: dict[int, list[Work]] = {}
        self._held_back: weakref.WeakValueDictionary[int, Work] = weakref.WeakValueDictionary()
        self._thread = threading.local()
        self._streams: dict[int, int] = {}
        self._handles = handles = itertools.count(16)
        vars(self).update(dict.fromkeys(_NOTHING_TO_DO.split(), lambda *given: (_OK,)))
        vars(self).update(dict.fromkeys(_MAKE_HANDLES.split(), lambda *given: (_OK, next(handles))))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("cu") and not name.startswith("cuuint"):
            raise AttributeError(f"the simulator has no {name}")
        return getattr(bindings, name)

    def cuGetErrorString(self, code: Any) -> tuple[Any, ...]:
        return _OK, b"on the simulator"

    def cuGetProcAddress(self, name: bytes, version: int, flags: int) -> tuple[Any, ...]:
        prototype = ctypes.CFUNCTYPE(
            ctypes.c_int, *[ctypes.c_int64] * 4
        )  # four words cover all; the surplus is ignored
        callback = self._callbacks.setdefault(name, prototype(lambda *given: getattr(self, name.decode())(*given)[0]))
        return _OK, ctypes.cast(callback, ctypes.c_void_p).value

    def cuDriverGetVersion(self) -> tuple[Any, ...]:
        return _OK, 12000

    def cuDeviceGetCount(self) -> tuple[Any, ...]:
        return _OK, 1

    def cuDevicePrimaryCtxRetain(self, device: int) -> tuple[Any, ...]:
        return _OK, device + 1

    def _contexts(self) -> list[int]:
        return vars(self._thread).setdefault("contexts", [])

    def cuCtxGetDevice(self) -> tuple[Any, ...]:
        return (_OK, self._contexts()[-1] - 1) if self._contexts() else (_NO_CONTEXT, None)

    def cuCtxSetCurrent(self, context: int) -> tuple[Any, ...]:
        self._contexts()[-1:] = [context]
        return (_OK,)

    def cuCtxPushCurrent(self, context: int) -> tuple[Any, ...]:
        self._contexts().append(context)
        return (_OK,)

    def cuCtxPopCurrent(self) -> tuple[Any, ...]:
        return _OK, self._contexts().pop()

    def cuDeviceGetName(self, length: int, device: int) -> tuple[Any, ...]:
        return _OK, b"Numba CUDA simulator"

    def cuDeviceGetAttribute(self, attribute: Any, device: int) -> tuple[Any, ...]:
        return _OK, _ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceTotalMem(self, device: int) -> tuple[Any, ...]:
        return _OK, _MEMORY

    def cuMemGetInfo(self) -> tuple[Any, ...]:
        return _OK, _MEMORY - sum(block.size for block in list(self._device.values())), _MEMORY

    def _allocate(self, blocks: dict[int, np.ndarray], size: int) -> tuple[Any, ...]:
        if size > (self.cuMemGetInfo()[1] if blocks is self._device else _MEMORY):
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
        self.submit(stream, lambda: self._device.pop(address))
        return (_OK,)

    def cuMemFreeHost(self, address: int) -> tuple[Any, ...]:
        del self._pinned[address]
        return (_OK,)

    def cuPointerGetAttribute(self, attribute: Any, address: int) -> tuple[Any, ...]:
        if any(0 <= address - start < block.size for start, block in list(self._pinned.items())):
            return _OK, bindings.CUmemorytype.CU_MEMORYTYPE_HOST
        return bindings.CUresult.CUDA_ERROR_INVALID_VALUE, 0

    def cuMemsetD8Async(self, address: int, value: int, size: int, stream: int) -> tuple[Any, ...]:
        self.submit(stream, lambda: ctypes.memset(address, value, size))
        return (_OK,)

    def cuMemcpyHtoDAsync(self, target: int, source: int, size: int, stream: int) -> tuple[Any, ...]:
        self.submit(stream, lambda: ctypes.memmove(target, source, size))
        return (_OK,)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def submit(self, stream: int, work: Work) -> None:
        """Every piece of work comes through here."""
        if (held_back := getattr(self._thread, "held_back", None)) is not None:
            held_back.append(work)
        elif stream in self._captures:
            self._captures[stream].append(work)
        else:
            work()

    def hold_back(self, work: Work) -> list[Work]:
        """The launches that `work` makes. While one is alive, cuLaunchKernelEx takes its `id`."""
        launches: list[Work] = []
        try:
            self._thread.held_back = launches
            work()
        finally:
            self._thread.held_back = None
        self._held_back.update({id(each): each for each in launches})
        return launches

    def cuLaunchKernelEx(self, stream: int, function: int, parameters: int, extra: int) -> tuple[Any, ...]:
        self.submit(stream, self._held_back[function])
        return (_OK,)

    def cuStreamCreate(self, flags: int) -> tuple[Any, ...]:
        self._streams[stream := next(self._handles)] = self._contexts()[-1]
        return _OK, stream

    def cuStreamDestroy(self, stream: int) -> tuple[Any, ...]:
        del self._streams[stream]
        return (_OK,)

    def cuStreamGetCtx(self, stream: int) -> tuple[Any, ...]:
        return _OK, self._streams[stream]

    def cuStreamGetId(self, stream: int) -> tuple[Any, ...]:
        return _OK, stream

    def cuStreamGetFlags(self, stream: int) -> tuple[Any, ...]:
        return _OK, bindings.CUstream_flags.CU_STREAM_NON_BLOCKING

    def cuThreadExchangeStreamCaptureMode(self, mode: Any) -> tuple[Any, ...]:
        return _OK, mode

    def cuStreamIsCapturing(self, stream: int) -> tuple[Any, ...]:
        return _OK, stream in self._captures

    def cuStreamBeginCapture(self, stream: int, mode: Any) -> tuple[Any, ...]:
        self._captures[stream] = []
        return (_OK,)

    def cuStreamEndCapture(self, stream: int) -> tuple[Any, ...]:
        return _OK, self._captures.pop(stream)

    def cuGraphInstantiate(self, graph: list[Work], flags: int) -> tuple[Any, ...]:
        return _OK, graph

    def cuGraphLaunch(self, graph: list[Work], stream: int) -> tuple[Any, ...]:
        for work in graph:
            self.submit(stream, work)
        return (_OK,)
