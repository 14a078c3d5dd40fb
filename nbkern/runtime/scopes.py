"""How users choose a stream and a GPU."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from numba import cuda

from nbkern.intrinsics.define import SIMULATED
from nbkern.runtime import devices
from nbkern.runtime.context import current, on_device
from nbkern.runtime.driver import DEFAULT_STREAM, check, cu
from nbkern.runtime.streams import OwnedHandle, Stream, capturing
from nbkern.runtime.usage import lock

if SIMULATED:
    from nbkern.runtime.simulator import SimulatedStream


def _handle_of(given: Any) -> int:
    if hasattr(given, "__cuda_stream__"):
        return int(given.__cuda_stream__()[1])
    if SIMULATED and isinstance(given, cuda.stream):
        return DEFAULT_STREAM
    # PyTorch and CuPy from before that protocol.
    handle = getattr(given, "cuda_stream", getattr(given, "ptr", None) if hasattr(given, "wait_event") else None)
    if handle is None:
        raise TypeError(f"stream: s is a {type(given).__name__}; it takes a Numba, CuPy, PyTorch or cuda.core stream")
    return handle


class StreamScope:
    """What `stream` returns. It can be entered many times, and by several threads."""

    def __init__(self, given: Any) -> None:
        self._device = current().device
        self._given = OwnedHandle() if given is None else given
        handle = _handle_of(self._given)
        if self._device.count > 1 and handle > 2 and int(check(cu.cuStreamGetCtx(handle))) != int(self._device.context):
            raise ValueError(f"stream: s is not on GPU {self._device.index}, which this thread is using")

    def __enter__(self) -> Any:
        state, handle = current(), _handle_of(self._given)
        device = state.device
        if device is not self._device:
            raise ValueError(f"stream: s is on GPU {self._device.index}, and this thread is using GPU {device.index}")
        if state.choices[-1][1]:  # a Graph records in sequence
            state.enter(*state.choices[-1])
            return current_stream()
        # The default stream waits for the per-thread ones, and they for it, so it stands for them.
        stream = device.default
        with lock:
            if handle > 2:
                stream = device.entered.setdefault(handle, Stream(device, handle, self._given, 0))
                if stream.last and not capturing(handle):
                    stream.last.precede(handle)  # it may be a new stream at the address of a closed one
                stream.entries += 1
        state.enter(stream)
        return current_stream()

    def __exit__(self, *raised: Any) -> None:
        state = current()
        stream, private = state.choices[-1]
        state.leave()
        if not private and stream is not state.device.default:
            with lock:
                stream.leave()


def stream(s: Any = None) -> StreamScope:
    """In this `with` block, the calling thread's work goes to `s`, or to a new stream. It gives `current_stream()`.

    `s` is a Numba, CuPy, PyTorch or cuda.core stream. nbkern orders the work on each array across streams.
    """
    return StreamScope(s)


def current_stream() -> Any:
    """The stream that this thread's work goes to, as a Numba stream: `kernel[blocks, threads, current_stream()]`."""
    stream = current().stream
    if stream.for_numba is None or int(stream.for_numba.handle) != stream.handle:
        stream.for_numba = SimulatedStream(stream.handle) if SIMULATED else cuda.external_stream(stream.handle)
        stream.for_numba.keeper = stream.keeper
    return stream.for_numba


@contextlib.contextmanager
def device(index: int) -> Iterator[None]:
    """In this `with` block, the calling thread works on that GPU."""
    if isinstance(index, bool) or not hasattr(index, "__index__"):
        raise TypeError(f"device: index is a {type(index).__name__}; it takes an integer")
    count = devices.count()
    if not 0 <= index < count:
        raise ValueError(f"device: index is {index}; it takes one from 0 to {count - 1}")
    with on_device(devices.start(operator.index(index))):
        yield
