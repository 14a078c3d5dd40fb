"""Streams, events, and ordering between streams."""

import ctypes
import struct
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbkern.runtime.driver import PER_THREAD_STREAM, check, cu, usable

if TYPE_CHECKING:
    from nbkern.runtime.devices import Device

_NON_BLOCKING = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

_IN_CONFIG = struct.Struct("<QQI4x")
"""The end of a CUlaunchConfig: the stream, and the address and number of its attributes."""

# A CUlaunchAttribute. A kernel starts while the one before it ends, and waits inside; see `compiler.to_ptx`.
_EARLY_START = (ctypes.c_int64 * 9)(cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1)


class Event:
    """The work that a stream has been given so far."""

    __slots__ = ("handle",)

    def __init__(self, stream: int) -> None:
        self.handle = None
        self.handle = new_event()
        self.move_up(stream)

    def move_up(self, stream: int) -> None:
        check(cu.cuEventRecord(self.handle, stream))

    def precede(self, stream: int) -> None:
        """Work given to `stream` from now on waits for this. The host does not wait."""
        check(cu.cuStreamWaitEvent(stream, self.handle, 0))

    def wait(self) -> None:
        check(cu.cuEventSynchronize(self.handle))

    def passed(self) -> bool:
        return cu.cuEventQuery(self.handle)[0] != cu.CUresult.CUDA_ERROR_NOT_READY

    def __del__(self, usable: Callable[[], bool] = usable) -> None:
        if self.handle and usable():
            cu.cuEventDestroy(self.handle)


class OwnedHandle:
    """A new stream that does not wait for the default one, destroyed with this object. Queued work still runs."""

    handle = 0

    def __init__(self) -> None:
        self.handle = int(check(cu.cuStreamCreate(_NON_BLOCKING)))

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __del__(self, usable: Callable[[], bool] = usable) -> None:
        if self.handle and usable():
            cu.cuStreamDestroy(self.handle)


class Stream:
    """A stream that work has gone to. `keeper` keeps its handle valid.

    A user may close a stream after leaving `with nk.stream(...)`. So the handle is used only while `entries` is
    positive, and after that the event `last` stands for its work until that is done.
    """

    recording = False

    def __init__(self, device: "Device", handle: int, keeper: Any = None, entries: int = 1) -> None:
        self.device, self.keeper, self.entries = device, keeper, entries
        self.move_to(handle)
        self.last: Event | None = None
        self.marks = 0
        """Changes whenever its work is waited for. See `claim_again`."""
        self.dropped = device.dropped
        """Where memory that was allocated on it goes when it cannot be reused at once."""
        self.for_numba: Any = None

    def move_to(self, handle: int) -> None:
        self.handle = handle
        self.in_config = _IN_CONFIG.pack(handle, ctypes.addressof(_EARLY_START), self.device.starts_kernels_early)

    @classmethod
    def new(cls, device: "Device") -> Any:
        keeper = OwnedHandle()
        return cls(device, keeper.handle, keeper)

    def mark(self) -> Event | None:
        """Its work so far. None while another library is capturing it, when that work cannot be reached."""
        self.marks += 1
        if not self.entries:
            return self.last
        return None if capturing(self.handle) else Event(self.handle)

    def leave(self) -> None:
        """Ends one of its `entries`."""
        leaving = self.device.leaving
        if not capturing(self.handle):
            self.last = Event(self.handle)
            leaving.append((self, self.last))
        self.entries -= 1
        with beside_captures():
            while leaving and leaving[0][1].passed():
                stream, last = leaving.popleft()
                stream.last = None if stream.last is last else stream.last

    def precede(self, then: int) -> None:
        if event := self.mark():
            event.precede(then)

    def wait(self) -> None:
        if event := self.mark():
            event.wait()


def new_event() -> Any:
    return check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def order(first: int, then: int) -> None:
    """Work given to `then` from now on waits for the work that `first` has so far. The host does not wait."""
    if first != then:
        Event(first).precede(then)


def capturing(stream: int) -> bool:
    """For the default stream: whether one that it waits for is being captured."""
    return any(cu.cuStreamIsCapturing(stream))


def waits_for_default(stream: int) -> bool:
    """Whether it and the default stream wait for each other by themselves, so that one can stand for the other."""
    return stream <= PER_THREAD_STREAM or not int(check(cu.cuStreamGetFlags(stream))) & _NON_BLOCKING


class beside_captures:
    """By default, a thread that allocates, frees or waits ruins a capture that PyTorch has open on any thread."""

    __slots__ = ("_before",)
    _thread = threading.local()

    def __enter__(self) -> None:
        self._before = None
        if not getattr(self._thread, "inside", False):
            self._before = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
            self._thread.inside = self._before is not None

    def __exit__(self, *raised: Any) -> None:
        if self._before is not None:
            self._thread.inside = False
            cu.cuThreadExchangeStreamCaptureMode(self._before)
