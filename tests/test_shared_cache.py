"""Eight processes fill one empty cache, and one of them is killed as it writes."""

import os
import time

import pytest
from support import run_python

from nbkern.runtime import cache

pytestmark = pytest.mark.spawns

CROWD = """
    import multiprocessing, os, resource, signal
    import numpy as np, nbkern as nk
    from nbkern.runtime import cache, formula, kernel, native

    def bytes_alone(cached):
        for i in range(20):
            content = np.random.default_rng(i).bytes(200_000)
            assert cached(f"{i}.bin", lambda: content) == content

    def kernels(cached):
        formula.cached = kernel.cached = native.cached = cached
        x = np.arange(12, dtype="f4").reshape(3, 4)
        assert np.array_equal(nk.add(x, x), 2 * x)
        assert np.array_equal(nk.fuse(lambda x: x * x + 1)(x), x * x + 1)
        assert np.array_equal(nk.max(x, 1), x.max(1))
        assert nk.to_host(nk.to_device(np.ones(1 << 20))).all()

    def member(doomed):
        # All eight miss the first file before any of them writes it.
        waiting = [everyone.wait]
        def cached(name, build):
            def then_wait():
                content = build()
                while waiting:
                    waiting.pop()(200)
                if doomed:  # the system signals when a file reaches the limit
                    signal.signal(signal.SIGXFSZ, lambda *given: os.kill(os.getpid(), signal.SIGKILL))
                    resource.setrlimit(resource.RLIMIT_FSIZE, (WRITTEN, WRITTEN))
                return content
            return cache.cached(name, then_wait)
        work(cached)

    def latecomer():
        work(lambda name, build: cache.cached(name, lambda: exit(f"{name} is not in the cache")))

    def run(*processes):
        for each in processes:
            each.start()
        for each in processes:
            each.join()
        print(*(each.exitcode for each in processes))

    work, WRITTEN = globals()[os.environ["WORK"]], int(os.environ["WRITTEN"])
    forking = multiprocessing.get_context("fork")
    everyone = forking.Barrier(8)
    run(*(forking.Process(target=member, args=(i == 0,)) for i in range(8)))
    run(forking.Process(target=latecomer))
"""
WRITTEN = 20


@pytest.mark.parametrize("work", ["bytes_alone", pytest.param("kernels", marks=pytest.mark.gpu)])
def test_eight_processes_and_one_is_killed(tmp_path, monkeypatch, work):
    done = run_python(code=CROWD, NBKERN_CACHE_DIR=tmp_path, WORK=work, WRITTEN=WRITTEN)
    assert done.stdout.splitlines() == ["-9 0 0 0 0 0 0 0", "0"], done.stderr
    (torn,) = tmp_path.glob("*.partial")
    assert torn.stat().st_size == WRITTEN

    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path))
    cache.cached("soon after", bytes)
    files, yesterday = set(tmp_path.iterdir()), time.time() - 24 * 3600
    assert torn in files  # for all that anyone knows, it is still being written
    for path in files:
        os.utime(path, (yesterday, yesterday))
    cache.cached("a day later", bytes)
    assert set(tmp_path.iterdir()) == files - {torn} | {tmp_path / "a day later"}
