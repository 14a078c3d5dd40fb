"""Streams that fall behind: on a GPU behind a spinning kernel, on the simulator behind a stand-in for one."""

import ctypes
import threading

from numba import cuda

import nbkern as nk
from nbkern.memory.host_pool import is_pinned
from nbkern.runtime.driver import DEFAULT_STREAM, cu


@cuda.jit
def _spin(milliseconds):
    for _ in range(5 * milliseconds):
        cuda.nanosleep(100_000)


def on_gpu():
    def stall(milliseconds=60):
        _spin[1, 1, nk.current_stream()](milliseconds)

    yield stall
    nk.synchronize()


class _Step:
    def __init__(self, work, after):
        self.work, self.after, self.done = work, after, False

    def force(self):
        unfinished = [self]
        while unfinished:
            step = unfinished[-1]
            step.after = [each for each in step.after if not each.done]
            unfinished += step.after
            if not step.after and not unfinished.pop().done:
                step.done = True
                step.work, work = None, step.work
                work()


class _LateDriver:
    """Work behind a stall runs as late as the driver's rules allow, and all other work at once."""

    def __init__(self):
        self.lock, self.last, self.freed = threading.RLock(), {}, []
        self.real_submit = cu.submit

    def pending(self, *handles):
        return [step for step in map(self.last.get, handles) if step and not step.done]

    def stall(self, milliseconds=None):
        with self.lock:
            stream = nk.current_stream().handle
            self.last[stream] = _Step(lambda: None, self.pending(stream))

    def submit(self, stream, work, *events):
        with self.lock:
            if after := self.pending(stream or DEFAULT_STREAM, *events):
                self.last[stream] = _Step(work, after)
            else:
                self.real_submit(stream, work)

    def cuEventRecord(self, event, stream, *unused):
        self.last[event] = self.last.get(stream)
        return (0,)

    def cuStreamWaitEvent(self, stream, event, *unused):
        self.submit(stream, lambda: None, event)
        return (0,)

    def cuEventQuery(self, event):
        return (cu.CUresult.CUDA_ERROR_NOT_READY if self.pending(event) else 0,)

    def cuEventSynchronize(self, handle, *unused):
        with self.lock:
            _Step(lambda: None, self.pending(handle)).force()
        return (0,)

    cuStreamSynchronize = cuEventSynchronize

    def cuCtxSynchronize(self):
        with self.lock:
            _Step(lambda: None, self.pending(*list(self.last))).force()
        return (0,)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        taken = source if is_pinned(source, size) else ctypes.string_at(source, size)
        self.submit(stream, lambda: ctypes.memmove(target, taken, size))
        return (0,)

    def cuMemFreeAsync(self, address, stream):
        def overwrite():
            self.freed.append(cu._device.pop(address))
            self.freed[-1][:] = 0xEE

        self.submit(stream, overwrite)
        return (0,)


def on_simulator(monkeypatch):
    driver = _LateDriver()
    for name in "submit", *(each for each in vars(_LateDriver) if each.startswith("cu")):
        monkeypatch.setattr(cu, name, getattr(driver, name))
    yield driver.stall
    nk.synchronize()
