"""How users choose a stream and a GPU."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from numba import cuda

from nbkern.intrinsics.define import SIMULATED
from nbkern.runtime import devices
from nbkern.runtime.context import current, local, on_device
from nbkern.runtime.devices import Device
from nbkern.runtime.driver import DEFAULT_STREAM, PER_THREAD_STREAM, check, cu
from nbkern.runtime.streams import OwnedHandle, Stream, capturing
from nbkern.runtime.usage import lock

if SIMULATED:
    from nbkern.runtime.simulator import SimulatedStream


def handle_of(given: Any) -> int:
    if hasattr(given, "__cuda_stream__"):
        return int(given.__cuda_stream__()[1]) or DEFAULT_STREAM
    if SIMULATED and isinstance(given, cuda.stream):
        return DEFAULT_STREAM
    # PyTorch and CuPy from before that protocol.
    handle = getattr(given, "cuda_stream", getattr(given, "ptr", None) if hasattr(given, "wait_event") else None)
    if handle is None:
        raise TypeError(f"stream: s is a {type(given).__name__}; it takes a Numba, CuPy, PyTorch or cuda.core stream")
    return handle or DEFAULT_STREAM


def stream_for(device: Device, handle: int) -> Stream:
    if handle <= PER_THREAD_STREAM:  # the default stream waits for those, and they for it, so it stands for them
        return device.default
    with lock:
        stream = device.entered.get(handle) or device.entered.setdefault(handle, Stream(device, handle, entries=0))
        if stream.last and not stream.entries and not capturing(handle):
            stream.last.precede(handle)  # it may be a new stream at the address of a closed one
    return stream


class StreamScope:
    """What `stream` returns. It can be entered many times, and by several threads."""

    def __init__(self, given: Any) -> None:
        self._device = current().device
        self._given = OwnedHandle() if given is None else getattr(given, "_nbkern_keeper", None) or given
        handle = handle_of(self._given)
        if (
            self._device.count > 1
            and handle > PER_THREAD_STREAM
            and int(check(cu.cuStreamGetCtx(handle))) != int(self._device.context)
        ):
            raise ValueError(f"stream: s is not on GPU {self._device.index}, which this thread is using")

    def __enter__(self) -> Any:
        state = current()
        device, (stream, private) = state.device, state.choices[-1]
        if device is not self._device:
            raise ValueError(f"stream: s is on GPU {self._device.index}, and this thread is using GPU {device.index}")
        if not private:  # a Graph records in sequence
            with lock:
                stream = stream_for(device, handle_of(self._given))
                if stream is not device.default:
                    stream.entries += 1
                    if stream.keeper is not self._given:
                        stream.keeper, stream.for_numba = self._given, None
        vars(local).setdefault("scopes", []).append(state)  # the block may move to another GPU
        state.enter(stream, private)
        return current_stream()

    def __exit__(self, *raised: Any) -> None:
        state = local.scopes.pop()
        stream, private = state.choices[-1]
        state.leave()
        if not private and stream is not state.device.default:
            with lock, state.device.errand():
                stream.leave()


def stream(s: Any = None) -> StreamScope:
    """In this `with` block, the calling thread's work goes to `s`, or to a new stream. It gives `current_stream()`.

    `s` is a Numba, CuPy, PyTorch or `cuda.core` stream. nbkern orders the work on each array across streams.

    >>> with nk.stream():
    ...     x = nk.zeros(1) + 2
    >>> x.item()
    2.0
    """
    return StreamScope(s)


def current_stream() -> Any:
    """The stream that this thread's work goes to, as a Numba stream: `kernel[blocks, threads, current_stream()]`.

    >>> nk.current_stream().synchronize()
    """
    stream = current().stream
    if stream.for_numba is None or int(stream.for_numba.handle) != stream.handle:
        stream.for_numba = SimulatedStream(stream.handle) if SIMULATED else cuda.external_stream(stream.handle)
        stream.for_numba._nbkern_keeper = stream.keeper
    return stream.for_numba


@contextlib.contextmanager
def device(index: int) -> Iterator[None]:
    """In this `with` block, the calling thread works on that GPU.

    >>> with nk.device(0):
    ...     nk.zeros(1).device
    0
    """
    if isinstance(index, bool) or not hasattr(index, "__index__"):
        raise TypeError(f"device: index is a {type(index).__name__}; it takes an integer")
    count = devices.count()
    if not 0 <= index < count:
        raise ValueError(f"device: index is {index}; it takes one from 0 to {count - 1}")
    with on_device(devices.start(operator.index(index))):
        yield
