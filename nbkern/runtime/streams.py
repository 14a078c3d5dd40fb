"""Ordering between streams."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from nbkern.runtime.context import current
from nbkern.runtime.driver import check, cu


def new_stream() -> Any:
    """A stream that does not wait for the default one."""
    return check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def new_event() -> Any:
    return check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


_side_stream = cache(new_stream)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """For nbkern's own errands, which should neither wait for the user's work nor become part of it."""
    state = current()
    users, state.stream = state.stream, int(_side_stream())
    try:
        yield
    finally:
        state.stream = users


def order(first: int, then: int) -> None:
    """Work given to `then` from now on waits for the work that `first` has so far. The host does not wait."""
    if first == then:
        return
    event = new_event()
    try:
        check(cu.cuEventRecord(event, first))
        check(cu.cuStreamWaitEvent(then, event, 0))
    finally:
        cu.cuEventDestroy(event)
