"""Strided copies on the host, shared among its cores."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np

from nbkern.memory.lanes import MOST_LANES

SMALLEST_SHARE = 1 << 20
_CACHE_LINE = 64

_helpers = cache(lambda: ThreadPoolExecutor(MOST_LANES, "nbkern copies"))
os.register_at_fork(after_in_child=_helpers.cache_clear)


def rearrange(target: np.ndarray, source: np.ndarray, axes: tuple[int, ...]) -> None:
    """`np.copyto` for arrays of one shape. `axes` are outermost in memory first."""
    steps = [abs(each.strides[axis]) for each in (target, source) for axis in axes[-1:]]
    effort = max(target.nbytes, target.size * min(max(steps, default=0), _CACHE_LINE) // 4)  # a miss for each element
    count = min(effort // SMALLEST_SHARE, MOST_LANES, len(os.sched_getaffinity(0)))
    if count < 2:
        np.copyto(target, source)
        return
    axis = next((axis for axis in axes if target.shape[axis] >= 4 * count), int(np.argmax(target.shape)))
    own, *shares = zip(np.array_split(target, count, axis), np.array_split(source, count, axis), strict=True)
    others = []
    try:
        for share in shares:
            try:
                others.append(_helpers().submit(np.copyto, *share))
            except RuntimeError:  # Python is exiting, and this thread has to do it all
                np.copyto(*share)
        np.copyto(*own)
    finally:
        wait(others)  # however this ends, no helper touches the user's arrays after it
    for each in others:
        each.result()
