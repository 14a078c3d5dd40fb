"""Four threads on their own streams, for as many seconds as NBKERN_SOAK_SECONDS says. `-s` shows its figures."""

import contextlib
import ctypes
import itertools
import mmap
import operator
import os
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from conftest import SIMULATED
from ledger import Ledger
from routes import NAMED, ROUTES, forget_all_plans, uploaded

import nbkern as nk
from nbkern.memory import lanes
from nbkern.memory.host_pool import PinnedMemory, pageable
from nbkern.runtime.context import current
from nbkern.runtime.driver import cu
from nbkern.runtime.kernel import Kernel

SECONDS = float(os.environ.get("NBKERN_SOAK_SECONDS") or 1.5)
THREADS, ROUNDS = 4, max(4, int(SECONDS / 3))
MOST_ITEMS, MOST_ELEMENTS = (8, 100) if SIMULATED else (400, 1 << 17)
LARGE = 1 << 19 if SIMULATED else 9 << 20
"""Elements that go through the lanes: in transfers, and on a GPU in an elementwise call as well."""
MIB = 1 << 20

ALWAYS = ("add", "softmax", "cross_entropy", "max_pool2d", "linear", "any_nonfinite")
LONG_SECONDS = 10
"""From here up every other route takes part too, if its kernels are in the cache, as they are after test_routes.py."""


class NotCompiled(Exception):
    """A compile would stop all four threads for seconds, and take host memory."""


def refuse(*given):
    raise NotCompiled


class Job:
    """A route on any number of its items, with one set of arrays on the device that all threads read."""

    def __init__(self, route):
        most = min(MOST_ITEMS, MOST_ELEMENTS * route.items // route.draw()[0].size)
        self.usual, self.route = route.items, route.with_items(max(most, route.items)) if route.batched else route
        self.cut = [route.batched and route.has_items(each.shape) for each in route.operands]
        self.arrays = self.route.draw()
        self.shared, self.want = uploaded(self.arrays), self.route.expected(self.arrays)
        self.refused = set()

    def start(self, items, way):
        """Queues the work, and gives what checks it."""
        route, whole = self.route, self.shared if way in ("shared", "graph") else self.arrays
        inputs = [x[:items] if cut else x for x, cut in zip(whole, self.cut, strict=True)]
        if way == "graph" and route.plain:
            with nk.Graph() as graph:
                got = route(inputs)
            graph.replay()
        else:
            got = route(inputs if way == "shared" or (way == "host" and route.plain) else uploaded(inputs))
        if way == "exported" and route.plain:
            got[0].__dlpack__()
        return lambda: route.verify(got, [each[:items] if route.batched else each for each in self.want])


class Worker:
    """Its results are checked a few calls later, and often by another thread, on another stream."""

    def __init__(self, seed, jobs, unchecked):
        self.random, self.stream = np.random.default_rng(seed), nk.stream()
        self.jobs, self.unchecked, self.calls, self.counts = jobs, unchecked, Counter(), itertools.count(seed)
        self.host = self.random.standard_normal(LARGE, np.float32)
        with self.stream:
            self.param, self.grad = nk.zeros(9), nk.to_device(np.full(9, -1, "f4"))
            self.optimizer, self.steps = nk.SGD([self.param], 1), 0

    def call(self):
        job = self.jobs[self.random.integers(len(self.jobs))]
        varied = job.route.batched and self.random.random() < 0.8
        items = int(self.random.integers(job.usual, job.route.items + 1)) if varied else job.usual
        way = self.random.choice(["shared", "uploaded", "host", "graph", "exported"], p=[0.4, 0.25, 0.15, 0.1, 0.1])
        if items not in job.refused:
            try:
                self.unchecked.append(job.start(items, way))
                self.calls[job.route.name, items] += 1
            except NotCompiled:
                job.refused.add(items)

    def train(self):
        self.optimizer.step([self.grad])
        self.steps += 1
        assert nk.to_host(self.param).tolist() == [self.steps] * 9

    def transfer(self):
        x = self.host[: LARGE - 4096 * self.random.integers(32)]
        pinned = nk.pinned_empty(x.shape)
        for batch in nk.prefetch([x, x]):
            assert np.array_equal(nk.to_host(batch, out=pinned), x)
        assert np.array_equal(nk.to_host(nk.to_device(pinned)), x)
        if not SIMULATED:
            with contextlib.suppress(NotCompiled):
                assert np.array_equal(nk.add(x, x), x + x)

    def run(self, seconds):
        end = time.monotonic() + seconds
        with self.stream:
            for count in self.counts:
                self.call()
                if len(self.unchecked) > 2 * THREADS:
                    self.unchecked.popleft()()
                if count % 50 == THREADS:
                    self.train()
                if count % 500 == THREADS - 1:
                    self.transfer()
                if time.monotonic() > end:
                    return


class Sample(NamedTuple):
    """In MiB. The host's leaves out the pool of large results, which has its own limit."""

    device: float
    pinned: float
    host: float


MOST_GROWTH = Sample(256, 128, 48)


def measure(ledger):
    nk.synchronize()
    reserved = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    device = sum(ledger.live.values()) if SIMULATED else cu.cuMemPoolGetAttribute(current().device.pool, reserved)[1]
    pageable.clear()
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return Sample(*(round(int(each) / MIB, 2) for each in (device, PinnedMemory.in_use(), resident)))


def growth(samples):
    """Over the second half. A leak shows in most rounds, as a late load does not, and it lasts, as a peak does not."""
    quarters, rounds = np.array_split(samples, 4), np.diff(samples[len(samples) // 2 - 1 :], axis=0)
    steady, lasting = len(rounds) * np.median(rounds, 0), quarters[3].min(0) - quarters[1].max(0)
    return Sample(*np.minimum(steady, lasting).tolist())


def soak(routes, monkeypatch, ledger):
    """A sample after each round, and how often each call was made."""
    jobs, unchecked, samples = [Job(each) for each in routes], deque(), []
    workers = [Worker(seed, jobs, unchecked) for seed in range(THREADS)]
    unchecked += [job.start(job.usual, "shared") for job in jobs[: len(ALWAYS)]]
    workers[0].train()
    workers[0].transfer()
    monkeypatch.setattr(Kernel, "ptx", refuse)
    with ThreadPoolExecutor(THREADS) as threads:
        for i in range(ROUNDS):
            running = [threads.submit(worker.run, SECONDS / ROUNDS) for worker in workers]
            if i < ROUNDS / 4:  # after that the plan caches fill, and turn over by themselves
                time.sleep(SECONDS / ROUNDS / 2)
                forget_all_plans()
            for each in running:
                each.result()
            samples.append(measure(ledger))
    while unchecked:
        unchecked.pop()()
    return samples, sum((worker.calls for worker in workers), Counter())


@pytest.mark.timeout(2 * SECONDS + 300)
def test_four_threads_stay_right_and_memory_stays_flat(monkeypatch):
    routes = [NAMED[name] for name in ALWAYS]
    if SECONDS >= LONG_SECONDS:
        usable = (each for each in ROUTES if each.runs_here and not each.limits and (each.small or not SIMULATED))
        routes += [each for each in usable if each not in routes]
    for route in routes:
        route.prepare()
    ledger, pinned = Ledger(monkeypatch), PinnedMemory.in_use()
    samples, calls = soak(routes, monkeypatch, ledger)
    print(f"\n{calls.total():,} calls, of {len(calls):,} shapes on {len({name for name, _ in calls})} routes")
    print(*samples[:: -(-ROUNDS // 20)], sep="\n")
    assert calls.total() >= THREADS
    grown = growth(samples)
    assert all(map(operator.le, grown, MOST_GROWTH)), grown
    assert not ledger.leaked()
    assert PinnedMemory.in_use() <= pinned + lanes.MOST_LANES * 2 * lanes.BUFFER_BYTES
