"""Streams that are being captured into a graph, nbkern's or another library's, and the memory that the graph needs."""

import ctypes
import weakref
from collections import deque
from typing import Any

from nbkern.runtime import libraries
from nbkern.runtime.devices import Device
from nbkern.runtime.driver import check, cu
from nbkern.runtime.streams import Stream, beside_captures, order
from nbkern.runtime.usage import ConsumerStream, Memory, lock


class Recording(Stream):
    """Nothing that is given to it runs yet, so it is never a user of any `Memory`: the stream of each replay is."""

    recording = True

    def __init__(self, device: Device, handle: int, keeper: Any = None) -> None:
        super().__init__(device, handle, keeper)
        self.dropped = deque()  # still the graph's, and reused within it
        self.used: dict[Memory, bool] = {}
        """What was allocated elsewhere, and whether it is written."""
        self.born: weakref.WeakSet[Memory] = weakref.WeakSet()

    def note(self, memory: Memory, write: bool) -> None:
        if memory.home is not self:
            self.used[memory] = write or self.used.get(memory, False)

    def adopt(self, memory: Memory) -> None:
        self.born.add(memory)

    def close(self, users: tuple[Stream, ...] = ()) -> None:
        """The graph is gone. `users` may still be replaying it."""
        scratch, self.dropped, self.used = self.dropped, self.device.dropped, {}
        self.dropped.extend([each._replace(users=each.users + users) for each in tuple(scratch)])


_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p
_SEMAPHORE_BYTES = 64


class ForeignRecording(Recording):
    """Its replays are the other library's work, so its memory is shared with that library."""

    def __init__(self, device: Device, handle: int, graph: Any) -> None:
        super().__init__(device, handle)
        self._libraries = (libraries.default_stream, *libraries.in_use())
        # The driver posts it once the graph and its replays are gone, on a thread that must not run Python.
        self._gone = ctypes.c_void_p(_libc.calloc(1, _SEMAPHORE_BYTES))
        _libc.sem_init(self._gone, 0, 0)
        post = cu.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
        token = check(
            cu.cuUserObjectCreate(self._gone.value, post, 1, cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        )
        check(cu.cuGraphRetainUserObject(graph, token, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))

    def note(self, memory: Memory, write: bool) -> None:
        if memory.home is self or memory in self.used:
            return
        with beside_captures():
            for user in memory.pending()[1]:  # a replay waits for the default stream at most
                if user is not self.device.default and type(user) is not ConsumerStream:
                    user.wait()
        if not memory.in_torch:  # PyTorch's graphs look after tensors
            self.used[memory] = write
            memory.share(self._libraries)

    def adopt(self, memory: Memory) -> None:
        super().adopt(memory)
        memory.sharers = self._libraries

    def is_gone(self) -> bool:
        """If so, it lets go of the memory."""
        if _libc.sem_trywait(self._gone):
            return False
        _libc.free(self._gone)
        self.close()
        return True


def foreign_recording(device: Device, handle: int) -> Recording:
    """For a stream that another library is capturing."""
    returned = cu.cuStreamGetCaptureInfo(handle)
    if check(returned) != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return Recording(device, handle)  # it is ruined, and the first launch will say so
    number, graph = int(returned[2]), returned[3]
    with lock:
        recording = device.captures[number] = device.captures.get(number) or ForeignRecording(device, handle, graph)
    order(recording.handle, handle)  # the capture may fork, and nbkern's part of it stays in sequence
    recording.move_to(handle)
    return recording


def close_finished(device: Device) -> None:
    with lock:
        for number, recording in list(device.captures.items()):
            if recording.is_gone():
                del device.captures[number]
