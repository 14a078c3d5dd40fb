"""GPUs, each started on first need."""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from nbkern.errors import CudaError, NoDeviceError
from nbkern.intrinsics.architecture import EARLY_START, HOPPER, OLDEST
from nbkern.runtime import driver
from nbkern.runtime.driver import DEFAULT_STREAM, check, cu
from nbkern.runtime.forks import kept_across_forks
from nbkern.runtime.streams import Event, Stream, beside_captures

_EARLY_START_IN_GRAPHS = 12030
"""The first driver that can record such launches."""


class Device:
    """A GPU's primary context, which PyTorch, CuPy and Numba share."""

    def __init__(self, index: int) -> None:
        self.index, self.count = index, count()
        self.name: str = check(cu.cuDeviceGetName(256, index)).split(b"\0")[0].decode()
        self.capability = (self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR"))
        self.architecture = 10 * self.capability[0] + self.capability[1]
        if self.architecture < OLDEST:
            reason = f"{self.name} has compute capability {self.architecture / 10}, below {OLDEST / 10}"
            raise NoDeviceError(_no_gpu(reason))
        if not self._attribute("MEMORY_POOLS_SUPPORTED"):
            raise NoDeviceError(_no_gpu(f"{self.name} lacks stream-ordered memory pools, as some virtual GPUs do"))
        self.assumed = min(self.architecture, int(os.environ.get("NBKERN_ARCHITECTURE") or self.architecture))
        """The architecture whose features kernels may use."""
        self.starts_kernels_early = self.assumed >= EARLY_START and driver.version() >= _EARLY_START_IN_GRAPHS
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.resident_threads = self._attribute("MAX_THREADS_PER_MULTIPROCESSOR")
        """Of a multiprocessor."""
        self.most_blocks = self._attribute("MAX_GRID_DIM_X")
        self.most_shared = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        """Bytes, for a block."""
        self.memory: int = check(cu.cuDeviceTotalMem(index))
        self.context = check(cu.cuDevicePrimaryCtxRetain(index))
        self.dropped: deque[Any] = deque()
        self.default = Stream(self, DEFAULT_STREAM)
        self.entered: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        """The streams that users have chosen, by handle."""
        self.leaving: deque[tuple[Stream, Event]] = deque()
        """Streams with unfinished work, so that the garbage collector cannot destroy their events while in use."""
        self.captures: dict[int, Any] = {}
        """Other libraries' graphs that have nbkern's work in them, by the capture's number."""
        self.open_graphs = 0
        self.quiet = threading.Condition()
        """Guards `open_graphs`: waiting for the whole GPU would ruin their recordings."""
        with self.errand():
            self.pool = self._new_pool()
            self.errands: Stream = Stream.new(self)
            """For nbkern's own work, which should neither wait for the user's nor become part of it."""
            self.janitor: Stream = Stream.new(self)
            """Waits for the users of dropped memory, and then frees it."""

    @property
    def has_wgmma(self) -> bool:
        return self.architecture <= self.assumed == HOPPER

    def _attribute(self, name: str) -> int:
        return check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_" + name), self.index))

    def _new_pool(self) -> Any:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self.index
        pool = check(cu.cuMemPoolCreate(properties))
        # By default the pool gives its memory back at every synchronization.
        keep = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(cu.cuMemPoolSetAttribute(pool, keep, cu.cuuint64_t(2**64 - 1)))
        return pool

    @contextlib.contextmanager
    def between_graphs(self) -> Iterator[None]:
        with self.quiet:
            self.quiet.wait_for(lambda: not self.open_graphs)
            yield

    @contextlib.contextmanager
    def errand(self) -> Iterator[None]:
        """For driver calls on any thread at any time, as from `__del__`."""
        check(cu.cuCtxPushCurrent(self.context))
        try:
            with beside_captures():
                yield
        finally:
            cu.cuCtxPopCurrent()


def _no_gpu(reason: str) -> str:
    return f"no usable GPU was found ({reason}). Set NUMBA_ENABLE_CUDASIM=1 to run on Numba's simulator instead."


def count() -> int:
    if driver.inherited:
        raise CudaError("CUDA does not survive a fork: start this process with multiprocessing's 'spawn' method")
    try:
        check(cu.cuInit(0))
    except RuntimeError as error:  # the bindings raise it when there is no driver at all
        reason = str(error) if isinstance(error, CudaError) else "the NVIDIA driver, libcuda.so.1, did not load"
        raise NoDeviceError(_no_gpu(reason)) from None
    driver.initialized = True
    if (found := driver.version()) < driver.API_VERSION:
        raise NoDeviceError(_no_gpu(f"the driver is for CUDA {found // 1000}, below {driver.API_VERSION // 1000}"))
    return check(cu.cuDeviceGetCount())


started: dict[int, Device] = {}
_starting = kept_across_forks(threading.RLock())


def start(index: int) -> Device:
    with _starting:
        if index not in started:
            started[index] = Device(index)
    return started[index]
