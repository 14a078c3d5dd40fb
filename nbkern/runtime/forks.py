"""Locks in a process that may fork."""

import os
from typing import Any


def kept_across_forks(lock: Any) -> Any:
    """A fork waits for it, so that the child never inherits it from a thread that is gone."""
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
