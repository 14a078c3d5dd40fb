"""Host threads that a transfer shares its work with."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np

from nbkern.memory.lanes import MOST_LANES

SMALLEST_SHARE = 1 << 20

_pool = cache(lambda name, threads: ThreadPoolExecutor(threads, f"nbkern {name}"))
os.register_at_fork(after_in_child=_pool.cache_clear)


@contextlib.contextmanager
def _submitting(pool: ThreadPoolExecutor) -> Iterator[Callable[..., Future[Any]]]:
    """However the block ends, no helper touches the user's arrays after it."""
    unfinished: list[Future[Any]] = []

    def submit(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            future = pool.submit(function, *arguments)
        except RuntimeError:  # Python is exiting, and this thread has to do it all
            future = Future()
            future.set_result(function(*arguments))
        unfinished[:] = *(each for each in unfinished if not each.done()), future
        return future

    try:
        yield submit
    finally:
        wait([each for each in unfinished if not each.cancel()])


def in_order() -> contextlib.AbstractContextManager[Callable[..., Future[Any]]]:
    """Gives a `submit` whose calls run one after another."""
    return _submitting(_pool("downloads", 1))


def rearrange(target: np.ndarray, source: np.ndarray, axes: tuple[int, ...]) -> None:
    """`np.copyto` for arrays of one shape, on several cores. `axes` are outermost in memory first."""
    count = min(target.nbytes // SMALLEST_SHARE, MOST_LANES, len(os.sched_getaffinity(0)))
    if count < 2:
        np.copyto(target, source)
        return
    axis = next((axis for axis in axes if target.shape[axis] >= 4 * count), int(np.argmax(target.shape)))
    shares = list(zip(np.array_split(target, count, axis), np.array_split(source, count, axis), strict=True))
    with _submitting(_pool("copies", MOST_LANES)) as submit:
        others = [submit(np.copyto, *share) for share in shares[1:]]
        np.copyto(*shares[0])
        for each in others:
            each.result()
