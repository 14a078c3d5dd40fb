"""The GPU in use, started on first need, and what each thread keeps for it."""

import ctypes
import os
import threading
from dataclasses import dataclass
from typing import Any

from nbkern.errors import CudaError, NoDeviceError
from nbkern.intrinsics.architecture import OLDEST
from nbkern.intrinsics.define import SIMULATED
from nbkern.runtime.driver import DEFAULT_STREAM, check, cu

CONFIG_BYTES = 56  # sizeof(CUlaunchConfig)
PARAMETER_SLOTS = 512


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU. Memory is in bytes."""

    index: int
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    total_memory: int
    free_memory: int
    simulated: bool


class Device:
    """A GPU's primary context, which PyTorch, CuPy and Numba share."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.count: int = check(cu.cuDeviceGetCount())
        self.name: str = check(cu.cuDeviceGetName(256, index)).split(b"\0")[0].decode()
        self.capability = (self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR"))
        self.architecture = 10 * self.capability[0] + self.capability[1]
        if self.architecture < OLDEST:
            raise CudaError(f"{self.name} has compute capability {self.architecture / 10}, below {OLDEST / 10}")
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.memory: int = check(cu.cuDeviceTotalMem(index))
        self.context = check(cu.cuDevicePrimaryCtxRetain(index))
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
        self.pool = check(cu.cuMemPoolCreate(properties))
        # By default the pool gives its memory back at every synchronization.
        keep = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(cu.cuMemPoolSetAttribute(self.pool, keep, cu.cuuint64_t(2**64 - 1)))

    def _attribute(self, name: str) -> int:
        return check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_" + name), self.index))


class ThreadState:
    """A thread's device and stream, and the buffer that it packs launches into."""

    __slots__ = ("buffer", "config", "device", "parameters", "stream")

    def __init__(self, device: Device) -> None:
        check(cu.cuCtxSetCurrent(device.context))
        self.device = device
        self.stream = DEFAULT_STREAM
        self.buffer = ctypes.create_string_buffer(CONFIG_BYTES + 8 * PARAMETER_SLOTS)
        start = ctypes.addressof(self.buffer)
        self.config = ctypes.c_void_p(start)
        self.parameters = (ctypes.c_void_p * PARAMETER_SLOTS)(*range(start + CONFIG_BYTES, start + len(self.buffer), 8))


_device: Device | None = None
_inherited = False
_starting = threading.RLock()
_local: Any = threading.local()


def _start() -> Device:
    try:
        check(cu.cuInit(0))
        unset, index = cu.cuCtxGetDevice()
        return Device(0 if unset else int(index))
    except RuntimeError as error:  # the bindings raise it when there is no driver at all
        reason = str(error) if isinstance(error, CudaError) else "the NVIDIA driver, libcuda.so.1, did not load"
        raise NoDeviceError(
            f"no usable GPU was found ({reason}). Set NUMBA_ENABLE_CUDASIM=1 to run on Numba's simulator instead."
        ) from None


def current() -> ThreadState:
    global _device
    try:
        return _local.state
    except AttributeError:
        pass
    if _inherited:
        raise CudaError("CUDA does not survive a fork: start this process with multiprocessing's 'spawn' method")
    with _starting:
        _device = _device or _start()
    _local.state = ThreadState(_device)
    return _local.state


def started() -> bool:
    """Whether this process has a context of its own."""
    return _device is not None and not _inherited


def _after_fork() -> None:
    global _inherited, _local, _starting
    _inherited, _local, _starting = _device is not None and not SIMULATED, threading.local(), threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def is_available() -> bool:
    """Whether nbkern can run here: on a GPU, or on the simulator."""
    try:
        current()
    except CudaError:
        return False
    return True


def device_info() -> DeviceInfo:
    """The GPU's name, compute capability, multiprocessors and memory."""
    device = current().device
    free = check(cu.cuMemGetInfo())
    return DeviceInfo(
        device.index, device.name, device.capability, device.multiprocessors, device.memory, free, SIMULATED
    )


def synchronize() -> None:
    """Waits for all work on the GPU."""
    current()
    check(cu.cuCtxSynchronize())
