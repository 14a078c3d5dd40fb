"""Ordering between streams."""

from typing import Any

from nbkern.runtime.driver import check, cu


def new_stream() -> Any:
    """A stream that does not wait for the default one."""
    return check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def new_event() -> Any:
    return check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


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
