"""CUDA graphs."""

import threading
from collections.abc import Callable
from typing import Any, Self

from nbkern.errors import CudaError
from nbkern.runtime.access import Access
from nbkern.runtime.context import ThreadState, current
from nbkern.runtime.driver import check, cu, failure, usable
from nbkern.runtime.recording import Recording
from nbkern.runtime.usage import Memory


class Graph:
    """Records the device work of a `with` block without running it. `replay` then runs it, at the cost of one call.

    It keeps every array and workspace in it alive. Write new input into the recorded arrays; each replay overwrites the
    results. Scalars, lists and tuples are recorded by value. A host array or a host result is a `ValueError`.

    >>> x = nk.zeros(1)
    >>> with nk.Graph() as graph:
    ...     y = x + 1
    >>> x[0] = 41
    >>> graph.replay()
    >>> y.item()
    42.0
    """

    _state: ThreadState
    _recording: Recording | None = None
    _executable: Any = None

    def __enter__(self) -> Self:
        state = self._state = current()
        if self._recording:
            raise RuntimeError("Graph: this one has been recorded; make another")
        if state.stream.recording:
            raise RuntimeError("Graph: this thread is recording a graph already")
        recording, device = Recording.new(state.device), state.device
        with device.quiet:
            # In the stricter modes, compiling a kernel or another thread's allocation would ruin the recording.
            check(cu.cuStreamBeginCapture(recording.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            device.open_graphs += 1
        self._recording, self._scratch, self._replaying = recording, Memory(), threading.Lock()
        self._scratch.home = recording
        state.enter(recording, private=True)
        return self

    def __exit__(self, kind: Any, *raised: Any) -> None:
        recording = self._recording
        assert recording
        device = recording.device
        code, graph = cu.cuStreamEndCapture(recording.handle)
        with device.quiet:
            device.open_graphs -= 1
            device.quiet.notify_all()
        self._state.leave()
        try:
            if code and not kind:
                raise CudaError(f"Graph: the block did something that cannot be recorded ({failure(code)})")
            if not kind:
                recording.used.update(dict.fromkeys([*recording.born, self._scratch], True))
                self._used = [[each for each, own in recording.used.items() if own == write] for write in (False, True)]
                with device.errand():
                    self._executable = check(cu.cuGraphInstantiate(graph, 0))
        finally:
            if not code:
                cu.cuGraphDestroy(graph)
            if self._executable is None:
                recording.close()
                self._recording = None

    def replay(self) -> None:
        """Queues the recorded work on the current stream, ordered like any other call."""
        if self._executable is None or self._recording is None:
            raise RuntimeError("Graph.replay: nothing has been recorded; it takes a `with` block that has ended well")
        access = Access("Graph.replay")
        if access.stream.recording:
            raise RuntimeError("Graph.replay: a replay cannot be recorded; make the calls themselves")
        with self._replaying:
            for write, memories in enumerate(self._used):
                access.use_all("the graph", memories, bool(write))
            check(cu.cuGraphLaunch(self._executable, access.stream.handle))
            access.release()

    def __del__(self, usable: Callable[[], bool] = usable) -> None:
        if self._executable is not None and self._recording and usable():
            with self._recording.device.errand():
                cu.cuGraphExecDestroy(self._executable)  # a replay that is queued still runs
            self._used = []
            self._recording.close(self._scratch.pending()[1])
