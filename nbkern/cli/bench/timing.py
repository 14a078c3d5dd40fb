"""Clocks, and the hardware's limits as measured by them."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from functools import cache

import nbkern as nk
from nbkern.cli.bench.case import Contender, random_array
from nbkern.runtime.driver import DEFAULT_STREAM, check, cu

Clock = Callable[[Contender, int], float]
"""Seconds for each of so many calls."""

_ROUNDS = 9
_ROUND_SECONDS = 0.01
_LONGEST_ROUND = 8
"""Times that, for a peer that is far behind."""
_FILLER_BYTES = 256 << 20


def _call(contender: Contender, count: int) -> None:
    function = contender.function
    for arguments in itertools.islice(itertools.cycle(contender.arguments), count):
        function(*arguments)


def wall_clock(contender: Contender, count: int) -> float:
    nk.synchronize()
    start = time.perf_counter()
    _call(contender, count)
    nk.synchronize()
    return (time.perf_counter() - start) / count


def device_clock(contender: Contender, count: int) -> float:
    """Between two events. The GPU is held back by other work until every call is queued, so it never waits for one."""
    count = min(count, 200)  # more would fill the driver's queue
    filler, (start, end) = nk.empty(_FILLER_BYTES, "uint8"), (check(cu.cuEventCreate(0)) for _ in range(2))
    for _ in range(4 + count):
        check(cu.cuMemsetD8Async(filler.address, 0, _FILLER_BYTES, DEFAULT_STREAM))
    _call(contender, 1)  # takes the cost of flushing the filler from the cache
    check(cu.cuEventRecord(start, DEFAULT_STREAM))
    _call(contender, count)
    check(cu.cuEventRecord(end, DEFAULT_STREAM))
    check(cu.cuEventSynchronize(end))
    milliseconds = check(cu.cuEventElapsedTime(start, end))
    cu.cuEventDestroy(start)
    cu.cuEventDestroy(end)
    return milliseconds / 1e3 / count


def race(
    contenders: dict[str, Contender], clock: Clock, rounds: int = _ROUNDS, seconds: float = _ROUND_SECONDS
) -> dict[str, float]:
    """Each one's median. They take turns, in a changing order, so that drift in clocks and heat reaches all alike."""
    counts = {name: math.ceil(seconds / wall_clock(each, 2)) for name, each in contenders.items()}
    if clock is device_clock:  # equal runs, since a GPU slows as a run of heavy work goes on
        counts = {name: min(max(counts.values()), _LONGEST_ROUND * own) for name, own in counts.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            times[name].append(clock(contenders[name], counts[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def _alone(function: Callable[[], object], clock: Clock) -> float:
    function()
    return race({"": Contender(function, [()])}, clock)[""]


@cache
def copy_rate() -> float:
    """Bytes read and written per second by the driver's own copy."""
    source, target = random_array([1 << 28], "float32"), nk.empty(1 << 28)
    seconds = _alone(
        lambda: cu.cuMemcpyDtoDAsync(target.address, source.address, source.nbytes, DEFAULT_STREAM), device_clock
    )
    return 2 * source.nbytes / seconds


@cache
def bus_rate() -> float:
    """Bytes per second from pinned memory."""
    host, device = nk.pinned_empty(1 << 26), nk.empty(1 << 26)
    return host.nbytes / _alone(lambda: nk.to_device(host, out=device), wall_clock)


@cache
def product_rate() -> float:
    """bfloat16 operations per second on cuBLAS."""
    a, b = (random_array((4096, 4096), "bfloat16", seed) for seed in range(2))
    return 2 * 4096**3 / _alone(lambda: nk.matmul(a, b.T, backend="cublas"), device_clock)
