"""Device memory that belongs to another library."""

import sys
from functools import lru_cache
from typing import Any

from nbkern.memory.layout import Layout
from nbkern.runtime.libraries import CurrentStream, torch_stream
from nbkern.runtime.streams import Stream, beside_captures
from nbkern.runtime.usage import Memory


class Borrowed(Memory):
    """`keeper` keeps it alive. A call on it is ordered with the stream that `library` gives at that moment."""

    lent = True

    def __init__(self, keeper: Any, address: int, layout: Layout, library: CurrentStream, stream: Stream) -> None:
        self.keeper, self.address, self.layout = keeper, address, layout
        self.library, self.home = library, stream
        self.sole = None if stream.recording else stream

    @property
    def size(self) -> int:
        return self.layout.high - self.layout.low

    def keep(self) -> None:
        """For use beyond one call, from now on with `Access.use`."""
        self.share((self.library,))
        if self.home.recording:
            self.home = self.home.device.default

    def is_ready(self, stream: Stream, write: bool) -> bool:
        return False  # it has to be held after each launch


@lru_cache(maxsize=64)
def torch_stream_object(index: int, handle: int) -> Any:
    return sys.modules["torch"].cuda.current_stream(index)


class BorrowedTensor(Borrowed):
    in_torch = True
    _protected_on = 0

    def keep(self) -> None:
        self.keeper = self.keeper.detach()  # `tensor.data = ...` must not take the memory away
        super().keep()

    def is_ready(self, stream: Stream, write: bool) -> bool:
        return self._protected_on == stream.handle and Memory.is_ready(self, stream, write)

    def protect(self, stream: Stream) -> bool:
        """PyTorch's current stream has waited for `stream`, and its allocator can be told to wait for that."""
        index = stream.device.index
        if self._protected_on != (handle := torch_stream(index)):
            if not self.keeper.untyped_storage().resizable():  # the memory is a third library's
                return False
            self.keeper.record_stream(torch_stream_object(index, handle))
            self._protected_on = handle
        return True


class BorrowedFromJax(Borrowed):
    def protect(self, stream: Stream) -> bool:
        """JAX refuses to donate an array that is being held, and has no stream to make wait. So the call waits."""
        if not self.sharers:
            with beside_captures():
                stream.wait()
        return not self.sharers
