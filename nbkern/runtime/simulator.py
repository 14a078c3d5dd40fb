"""Kernels on Numba's simulator, users' own included."""

import copy
import random
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from greenlet import greenlet
from numba import cuda
from numba.cuda.simulator import kernel as numba_simulator
from numba.cuda.simulator.kernel import BlockManager, BlockThread, FakeCUDAKernel
from numba.cuda.simulator.kernelapi import Dim3, FakeCUDAModule

from nbkern.intrinsics.block import Meeting, SimulatedBlock
from nbkern.runtime.driver import DEFAULT_STREAM, cu
from nbkern.runtime.forks import kept_across_forks

_configure, _run = FakeCUDAKernel.__getitem__, FakeCUDAKernel.__call__
_chance = random.Random(0)
_launching = kept_across_forks(threading.Lock())
"""Two launches at once crash the simulator."""


def in_kernel() -> bool:
    """Whether the caller is a thread of a simulated kernel."""
    return hasattr(threading.current_thread(), "threadIdx")


class SimulatedStream(cuda.stream):
    """The simulator's own streams have no handles."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _configured(kernel: Any, configuration: Sequence[Any]) -> Any:
    kernel = _configure(copy.copy(kernel), configuration)
    kernel.stream = getattr(configuration[2], "handle", 0) if len(configuration) > 2 else 0
    return kernel


def _launch(kernel: Any, *arguments: Any) -> Any:
    if kernel._device or in_kernel():
        return _run(kernel, *arguments)
    stream = SimulatedStream(kernel.stream or DEFAULT_STREAM)
    afterwards: list[Callable[[], None]] = []
    for each in _arrays(arguments):  # as Numba does on a GPU
        each.to_device(afterwards, stream)

    def work() -> None:
        with _launching:
            _run(kernel, *arguments)

    cu.submit(stream.handle, work)
    for each in afterwards:
        each()
    return None


def _arrays(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for each in arguments:
        if isinstance(each, tuple):
            yield from _arrays(each)
        elif hasattr(each, "_hears_of_launches"):
            yield each


# The simulator ignores streams, so without this a user's kernel would run while a Graph records, and never again.
FakeCUDAKernel.__getitem__, FakeCUDAKernel.__call__ = _configured, _launch
# This replaces `cuda` in a module while one of its kernels runs, and another thread may be defining one there.
FakeCUDAModule.jit = staticmethod(cuda.jit)


class _Block(BlockManager):
    """For nbkern's kernels, in which all threads reach every barrier. Numba's own starves them by polling."""

    def run(self, place: tuple[int, ...], *arguments: Any) -> None:
        """The first block of a cluster runs all of it."""
        if place[0] % self._f.cluster:
            return
        host = BlockThread(partial(self._take_turns, place[0], arguments), self, place, (0, 0, 0), False)
        host.start()
        host.join()
        if host.exception:
            raise host.exception[0].with_traceback(host.exception[1])

    def _take_turns(self, first: int, arguments: tuple[Any, ...]) -> None:
        """Each thread runs until it has to wait. The next is drawn at random, so that a missing barrier shows."""
        size, work, host = self._block_dim[0], partial(self._f, *arguments), vars(threading.current_thread())
        cluster: list[SimulatedBlock] = []
        ready: list[Any] = []
        meeting = Meeting(size * self._f.cluster)
        for index in range(first, first + self._f.cluster):
            block = SimulatedBlock(size, self._f.shared, cluster, meeting)
            common = {"blockIdx": Dim3(index, 0, 0), "syncthreads": block.meeting.wait}
            for i in range(size):
                for_numba = {"threadIdx": Dim3(i, 0, 0), "thread_id": i, **common}
                ready.append(thread := greenlet(work))
                vars(thread).update(thread_id=i, block=block, ready=ready, for_numba=for_numba)
        threads = ready.copy()
        try:
            while ready:
                thread = ready.pop(int(_chance.random() * len(ready)))
                host.update(thread.for_numba, running=thread)
                thread.switch()
            if unfinished := sum(not thread.dead for thread in threads):
                raise RuntimeError(f"{unfinished} threads wait for ever at a barrier")
        finally:
            for thread in threads:  # until it has unwound, Numba leaves this launch's `cuda` in its module
                thread.throw()


numba_simulator.BlockManager = lambda f, *rest: (_Block if f.__module__ == __name__ else BlockManager)(f, *rest)


def simulate(kernel: Any, blocks: int, threads: int, handle: int, arguments: Sequence[Any]) -> None:
    def quietly() -> None:
        with np.errstate(all="ignore"):  # a GPU overflows in silence
            kernel.function(*arguments)

    vars(quietly).update(shared=kernel.shared, cluster=kernel.cluster)
    cuda.jit(quietly)[blocks, threads, SimulatedStream(handle)]()


def uninterrupted(native: Callable[..., int]) -> Callable[..., int]:
    """For native code that calls the stand-in driver, which is Python and would swallow Ctrl-C, and the call too."""

    def run(*arguments: int) -> int:
        if threading.current_thread() is not threading.main_thread():
            return native(*arguments)
        caught: list[int] = []
        before = signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
        try:
            return native(*arguments)
        finally:
            signal.signal(signal.SIGINT, before)
            if caught:
                signal.raise_signal(signal.SIGINT)

    return run
