"""What the threads of a simulated block have in common."""

import threading
from typing import Any

import numpy as np

WARP = 32

_POISON = 0xFF  # NaN in every type


class Sleepers(list[Any]):
    """Simulated threads that wait for the same thing."""

    def sleep(self) -> None:
        self.append(thread := this_thread())
        thread.parent.switch()

    def wake(self) -> None:
        this_thread().ready.extend(self)
        self.clear()


class Meeting(Sleepers):
    """A barrier for so many threads."""

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def wait(self) -> None:
        if len(self) + 1 < self.threads:
            self.sleep()
        else:
            self.wake()


class SimulatedBlock:
    """It adds itself to `cluster`."""

    def __init__(self, threads: int, shared_bytes: int, cluster: list["SimulatedBlock"], meeting: Meeting) -> None:
        self.memory = np.full(shared_bytes, _POISON, np.uint8)
        self.cluster, self.cluster_meeting = cluster, meeting
        self.meeting, self.warps = Meeting(threads), [Meeting(WARP) for _ in range(-(-threads // WARP))]
        self.objects: dict[Any, Any] = {}
        self.unfenced: list[set[int]] = [set() for _ in range(threads)]
        """For each thread, the 16-byte units of `memory` that it has accessed since its last `show_to_engine`."""
        cluster.append(self)

    def let_engine_in(self, address: int, size: int) -> None:
        """Barriers alone do not order the copy engine's accesses after a thread's own."""
        units = set(range(address >> 4, address + size >> 4))
        if not all(map(units.isdisjoint, self.unfenced)):
            raise RuntimeError(f"the copy engine reached shared memory at {address:#x} before a thread's fence")


def this_thread() -> Any:
    """A simulated thread, which is a greenlet with a `thread_id`, a `block` and its cluster's `ready` threads."""
    return vars(threading.current_thread())["running"]


def in_common(name: str, threads: int, make: Any) -> Any:
    """What `make()` gave the first of a group of neighbouring threads to get to this point."""
    thread = this_thread()
    turn = vars(thread)[name] = vars(thread).get(name, 0) + 1
    key, objects = (name, thread.thread_id // threads, turn), thread.block.objects
    return objects[key] if key in objects else objects.setdefault(key, make())


def exchange(value: Any) -> list[Any]:
    """Waits for the simulated warp, and gives each lane's `value`."""
    thread, values = this_thread(), in_common("exchanges", WARP, lambda: [None] * WARP)
    warp, lane = divmod(thread.thread_id, WARP)
    values[lane] = value
    thread.block.warps[warp].wait()
    return values
