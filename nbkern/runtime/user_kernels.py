"""Arrays in users' own kernels. Numba tells such an argument the stream, and calls back after the launch."""

import contextlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from nbkern.intrinsics.define import SIMULATED
from nbkern.runtime.access import Access, off_the_record
from nbkern.runtime.context import current
from nbkern.runtime.driver import PER_THREAD_STREAM
from nbkern.runtime.recording import foreign_recording
from nbkern.runtime.scopes import handle_of, stream_for
from nbkern.runtime.streams import Stream, capturing
from nbkern.runtime.usage import Memory, lock

if SIMULATED:
    ArgHint: Any = object
else:
    from numba.cuda import types
    from numba.cuda.args import ArgHint  # type: ignore[no-redef]
    from numba.cuda.np import numpy_support


@lru_cache(maxsize=1024)
def _numba_type(layout: Any, readonly: bool) -> Any:
    axes = range(len(layout.shape))
    order = "C" if layout.follows(axes) else "F" if layout.follows(axes[::-1]) else "A"
    return types.Array(numpy_support.from_dtype(layout.dtype), len(axes), order, readonly=readonly)


class KernelArgument(ArgHint):
    address: int
    layout: Any
    owner: Memory
    readonly: bool
    _hears_of_launches = True

    @property
    def _numba_type_(self) -> Any:
        return _numba_type(self.layout, self.readonly)

    def to_device(self, afterwards: list[Callable[[], None]], stream: Any = None) -> Any:
        """Numba's hook, called as it launches a kernel. It is not for users."""
        if not isinstance(afterwards, list):
            raise TypeError("Array.to_device is for Numba's launches; to copy an array, use nk.to_device(x)")
        afterwards.append(_before_launch(self.owner, not self.readonly, stream))
        layout = self.layout
        strides = SimpleNamespace(strides_in_bytes=layout.strides, is_contiguous_c=True, is_contiguous_f=False)
        return SimpleNamespace(
            ptr=self.address, shape=layout.shape, dtype=layout.dtype, size=layout.size, _layout=strides
        )


def _before_launch(memory: Memory, write: bool, given: Any) -> Callable[[], None]:
    """It returns what to do after the launch."""
    ours, handle = current().stream, handle_of(given)
    if handle == ours.handle:
        stream = ours
    elif ours.recording:
        raise off_the_record()
    elif handle > PER_THREAD_STREAM and capturing(handle):
        stream = foreign_recording(ours.device, handle)
    else:
        stream = stream_for(ours.device, handle)
    access = Access("a kernel", stream)
    if stream is ours or stream is ours.device.default or stream.recording:
        access.use("an argument", memory, write)
        return access.release

    def mark_and_release() -> None:
        with _as_if_entered(stream):
            access.release()

    with _as_if_entered(stream):  # so that waiting for it covers what it waits for, even if the launch fails
        access.use("an argument", memory, write)
    return mark_and_release


@contextlib.contextmanager
def _as_if_entered(stream: Stream) -> Iterator[None]:
    with lock:
        stream.entries += 1
    try:
        yield
    finally:
        with lock:
            stream.leave()
