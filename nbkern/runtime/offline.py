"""Planning for a GPU that is not there. Operations choose their kernels as they would on it, and nothing runs.

Device memory is only addresses, so an array of any size is free. A small one reads back as zeros.
"""

import contextlib
import ctypes
import mmap
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from cuda.bindings import driver as bindings

from nbkern.errors import CudaError
from nbkern.intrinsics.define import SIMULATED
from nbkern.runtime import devices
from nbkern.runtime.kernel import Kernel
from nbkern.runtime.simulated_driver import SimulatedDriver


class Model(NamedTuple):
    name: str
    multiprocessors: int
    memory_gib: int
    shared_kib: int
    """In each multiprocessor, as are the threads."""
    threads: int


MODELS = {
    75: Model("T4", 40, 16, 64, 1024),
    80: Model("A100", 108, 80, 164, 2048),
    86: Model("A10", 72, 24, 100, 1536),
    87: Model("Jetson AGX Orin", 16, 64, 164, 1536),
    89: Model("L40S", 142, 48, 100, 1536),
    90: Model("H100", 132, 80, 228, 2048),
    100: Model("B200", 148, 180, 228, 2048),
    103: Model("B300", 148, 270, 228, 2048),
    110: Model("Jetson AGX Thor", 20, 128, 228, 1536),
    120: Model("RTX 5090", 170, 32, 100, 1536),
}
"""A typical GPU of each architecture."""

Step = Kernel | str
"""A piece of work: a kernel, or in words what is done without one."""

_OK = bindings.CUresult.CUDA_SUCCESS
_FIRST_ADDRESS = 1 << 60  # beyond the host's, so that a host array never seems to overlap a device one
_ALIGNMENT = 256
_MOST_CLEARED = 64 << 10
"""A larger download is left as it is, so that its pages stay untouched. Nothing is planned by one."""
_STREAM_IN_CONFIG = struct.Struct("<32xQ")


class OfflineDriver(SimulatedDriver):
    def __init__(self, architecture: int) -> None:
        super().__init__()
        self.model = model = MODELS[architecture]
        self._reserved = 1024 * (architecture >= 80)
        """Of shared memory, for each block."""
        self._attributes = {
            "COMPUTE_CAPABILITY_MAJOR": architecture // 10,
            "COMPUTE_CAPABILITY_MINOR": architecture % 10,
            "MULTIPROCESSOR_COUNT": model.multiprocessors,
            "MAX_THREADS_PER_MULTIPROCESSOR": model.threads,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": model.shared_kib << 10,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": (model.shared_kib << 10) - self._reserved,
            "RESERVED_SHARED_MEMORY_PER_BLOCK": self._reserved,
        }
        self._next_address = _FIRST_ADDRESS
        self._pages: dict[int, mmap.mmap] = {}
        self._kernels: dict[int, Kernel] = {}
        self._steps: list[Step] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[Step]]:
        """The list gains each step that would run, on any stream, those of replayed graphs included."""
        steps = self._steps = []
        try:
            yield steps
        finally:
            self._steps = None

    def queue(self, step: Step, stream: int) -> tuple[Any, ...]:
        self.submit(stream, lambda: None if self._steps is None else self._steps.append(step))
        return (_OK,)

    def load(self, kernel: Kernel) -> Any:
        """A handle like `Kernel`'s own, with nothing compiled."""
        if kernel.shared > (most := self._attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]):
            raise CudaError(f"a kernel needs {kernel.shared:,} bytes of shared memory; {self.model.name} has {most:,}")
        self._kernels[id(kernel)] = kernel
        return ctypes.byref(ctypes.c_char.from_address(id(kernel)))

    def cuLaunchKernelEx(self, config: int, function: int, parameters: int, extra: int) -> tuple[Any, ...]:
        (stream,) = _STREAM_IN_CONFIG.unpack(ctypes.string_at(config, _STREAM_IN_CONFIG.size))
        return self.queue(self._kernels[function], stream)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function: int, threads: int, shared: int) -> tuple[Any, ...]:
        """Registers are left out, since only the assembler knows them."""
        return _OK, min(self.model.threads // threads, (self.model.shared_kib << 10) // max(shared + self._reserved, 1))

    def cuDeviceGetName(self, length: int, device: int) -> tuple[Any, ...]:
        return _OK, self.model.name.encode()

    def cuDeviceGetAttribute(self, attribute: Any, device: int) -> tuple[Any, ...]:
        value = self._attributes.get(attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_"))
        return super().cuDeviceGetAttribute(attribute, device) if value is None else (_OK, value)

    def cuDeviceTotalMem(self, device: int) -> tuple[Any, ...]:
        return _OK, self.model.memory_gib << 30

    def cuMemGetInfo(self) -> tuple[Any, ...]:
        return _OK, self.model.memory_gib << 30, self.model.memory_gib << 30

    def cuMemAllocFromPoolAsync(self, size: int, pool: Any, stream: int) -> tuple[Any, ...]:
        address = self._next_address
        self._next_address += size + -size % _ALIGNMENT
        return _OK, address

    def cuMemFreeAsync(self, address: int, stream: int) -> tuple[Any, ...]:
        return (_OK,)

    def cuMemHostAlloc(self, size: int, flags: int) -> tuple[Any, ...]:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self._pages[address] = pages
        return _OK, address

    def cuMemFreeHost(self, address: int) -> tuple[Any, ...]:
        del self._pages[address]
        return (_OK,)

    def cuPointerGetAttribute(self, attribute: Any, address: int) -> tuple[Any, ...]:
        """All host memory passes for pinned, so that no lane copies it and its pages stay untouched."""
        return _OK, bindings.CUmemorytype.CU_MEMORYTYPE_HOST

    def cuMemsetD8Async(self, address: int, value: int, size: int, stream: int) -> tuple[Any, ...]:
        return self.queue("the driver fills an array", stream)

    def cuMemcpyHtoDAsync(self, target: int, source: int, size: int, stream: int) -> tuple[Any, ...]:
        return self.queue("the driver copies from the host to the GPU", stream)

    def cuMemcpyDtoHAsync(self, target: int, source: int, size: int, stream: int) -> tuple[Any, ...]:
        if size <= _MOST_CLEARED:
            ctypes.memset(target, 0, size)
        return self.queue("the driver copies from the GPU to the host", stream)

    def cuTensorMapEncodeTiled(self, *described: Any) -> tuple[Any, ...]:
        return _OK, bindings.CUtensorMap()

    cuTensorMapEncodeIm2col = cuTensorMapEncodeTiled


def start(architecture: int) -> OfflineDriver:
    """Replaces the driver for the rest of this process, which must not have used a GPU or be on the simulator."""
    if SIMULATED or devices.started:
        raise RuntimeError("planning offline takes a new process, without NUMBA_ENABLE_CUDASIM")
    driver = OfflineDriver(architecture)
    for name, module in list(sys.modules.items()):
        if name.startswith("nbkern.") and vars(module).get("cu") is bindings:
            vars(module)["cu"] = driver
    Kernel._load = lambda self, device: driver.load(self)  # type: ignore[method-assign]
    return driver


def is_offline() -> bool:
    return isinstance(devices.cu, OfflineDriver)
