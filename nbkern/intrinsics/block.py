"""What the threads of a simulated block have in common."""

import threading
from typing import Any

import numpy as np

WARP = 32
PATIENCE_SECONDS = 60
"""How long a simulated thread waits for the others."""

_POISON = 0xFF  # NaN in every type


class SimulatedBlock:
    """It adds itself to `cluster`."""

    def __init__(self, threads: int, shared_bytes: int, cluster: list["SimulatedBlock"], meeting: Any) -> None:
        self.memory = np.full(shared_bytes, _POISON, np.uint8)
        self.cluster, self.cluster_meeting = cluster, meeting
        self.warps = [threading.Barrier(WARP, timeout=PATIENCE_SECONDS) for _ in range(-(-threads // WARP))]
        self.objects: dict[Any, Any] = {}
        cluster.append(self)


def this_thread() -> Any:
    """A simulated thread, which has a `thread_id` and a `block`."""
    return threading.current_thread()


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
