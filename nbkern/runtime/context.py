"""What each thread is working on: its GPU and its stream."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbkern.errors import CudaError
from nbkern.intrinsics.define import SIMULATED
from nbkern.runtime import devices, libraries
from nbkern.runtime.devices import Device
from nbkern.runtime.driver import check, cu, entry_point
from nbkern.runtime.recording import foreign_recording
from nbkern.runtime.streams import Stream, beside_captures, capturing

CONFIG_BYTES = 56  # sizeof(CUlaunchConfig)
PARAMETER_SLOTS = 512


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU, as `device_info` describes it. Memory is in bytes."""

    index: int
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    total_memory: int
    free_memory: int
    simulated: bool


def _always() -> bool:
    return True


class ThreadState:
    """A thread's stream on one GPU, and the buffer that it packs launches into."""

    __slots__ = (
        "buffer",
        "choices",
        "config",
        "device",
        "may_be_stale",
        "parameters",
        "stream",
        "submit",
        "torch_stream",
    )

    def __init__(self, device: Device) -> None:
        self.device, self.stream = device, device.default
        self.choices: list[tuple[Stream, bool]] = [(device.default, False)]
        """The nested `with` blocks: each one's stream, and whether it is nbkern's alone."""
        self.torch_stream: Callable[[], int] | None = None
        self.may_be_stale: Callable[[], Any] = _always
        self.submit: Any = ctypes.CFUNCTYPE(ctypes.c_int)(entry_point("cuLaunchKernelEx"))
        self.submit.argtypes = None  # type: ignore[assignment]  # the arguments are ctypes objects already
        self.buffer: Any = ctypes.create_string_buffer(CONFIG_BYTES + 8 * PARAMETER_SLOTS)
        start = ctypes.addressof(self.buffer)
        slots = (ctypes.c_void_p * PARAMETER_SLOTS)(*range(start + CONFIG_BYTES, start + len(self.buffer), 8))
        self.config, self.parameters = ctypes.byref(self.buffer), ctypes.byref(slots)  # the quickest for ctypes to pass

    def enter(self, stream: Stream, private: bool = False) -> None:
        self.choices.append((stream, private))
        self.update()

    def leave(self, depth: int = -1) -> None:
        """Leaves the innermost block, or all but `depth` of them, which is right wherever Ctrl-C struck."""
        del self.choices[depth:]
        self.update()

    @property
    def capturing(self) -> bool:
        """Whether a graph is being recorded, though this thread may have stepped aside from it."""
        handles = {self.torch_stream() if self.torch_stream else 0, *(stream.handle for stream, _ in self.choices)}
        return any(map(capturing, handles - {0}))

    def update(self) -> None:
        """Work goes to the chosen stream, unless another library is capturing a graph, which nothing announces."""
        device, (chosen, private) = self.device, self.choices[-1]
        self.stream, self.may_be_stale = chosen, _always if device.count > 1 else bool
        if private:
            return
        self.torch_stream = self.torch_stream or libraries.torch_probe(device.index)
        if self.torch_stream and (handle := self.torch_stream()) and capturing(handle):
            self.stream = foreign_recording(device, handle)
        elif chosen is not device.default and capturing(chosen.handle):
            self.stream = foreign_recording(device, chosen.handle)
        if self.stream is not device.default or device.count > 1:
            self.may_be_stale = _always
        else:  # every call asks, so it is native code
            self.may_be_stale = self.torch_stream or libraries.torch_arrival()


local: Any = threading.local()
"""`local.state` is what `current` last gave this thread."""

_first_choice: list[int] = []


def current() -> ThreadState:
    try:
        state = local.state
    except AttributeError:
        return _find_state()
    if state.may_be_stale():
        if state.device.count > 1 and cu.cuCtxGetDevice()[1] != state.device.index:
            return _find_state()
        state.update()
    return state


def _find_state() -> ThreadState:
    """For the thread's current GPU. A thread that has none gets the one that nbkern was first used on."""
    devices.count()
    unset, index = cu.cuCtxGetDevice()
    if not _first_choice:
        _first_choice.append(0 if unset else int(index))
    device = devices.start(_first_choice[0] if unset else int(index))
    check(cu.cuCtxSetCurrent(device.context))
    return _use(device)


def _use(device: Device) -> ThreadState:
    states = vars(local).setdefault("states", {})
    local.state = states[device] = states.get(device) or ThreadState(device)
    local.state.update()
    return local.state


os.register_at_fork(after_in_child=lambda: vars(local).clear())


@contextlib.contextmanager
def on_device(device: Device) -> Iterator[None]:
    outer = vars(local).get("state")
    check(cu.cuCtxPushCurrent(device.context))
    try:
        _use(device)
        yield
    finally:
        cu.cuCtxPopCurrent()
        vars(local).update(state=outer) if outer else vars(local).pop("state", None)


@contextlib.contextmanager
def aside(stream: Stream | None = None) -> Iterator[Stream]:
    """For nbkern's own errands, on a stream of its own. They run at once, even while a graph is being recorded."""
    state = current()
    depth = len(state.choices)
    with beside_captures():
        try:
            state.enter(stream or state.device.errands, private=True)
            yield state.stream
        finally:
            state.leave(depth)


def finish_everything() -> bool:
    """Waits for the whole GPU. While a graph is recorded it can wait only for nbkern's streams, and says False."""
    state = current()
    device = state.device
    with device.quiet:
        if not (device.open_graphs or state.capturing):
            check(cu.cuCtxSynchronize())
            return True
    with beside_captures():
        for stream in device.default, device.errands, *(each() for each in device.entered.valuerefs()), device.janitor:
            if stream:
                stream.wait()
    return False


def is_available() -> bool:
    """Whether nbkern can run here: on a GPU, or on the simulator.

    >>> nk.is_available()
    True
    """
    try:
        current()
    except CudaError:
        return False
    return True


def device_info() -> DeviceInfo:
    """The `DeviceInfo` of the calling thread's GPU.

    >>> nk.device_info().compute_capability >= (7, 5)
    True
    """
    device = current().device
    with beside_captures():
        free = check(cu.cuMemGetInfo())
    return DeviceInfo(
        device.index, device.name, device.capability, device.multiprocessors, device.memory, free, SIMULATED
    )
