"""`prefetch`."""

import itertools
import threading
import time
import weakref
from collections import namedtuple

import numpy as np
import pytest
from support import holds_only, races

import nbkern as nk
from nbkern.elementwise import prefetch
from nbkern.memory import device_pool
from nbkern.memory.lanes import UploadStream

Pair = namedtuple("Pair", "x y")


def feeders():
    return [thread for thread in threading.enumerate() if thread.name == "nbkern prefetch"]


def counting(size=64, allocate=np.empty):
    """One buffer, refilled for every batch."""
    buffer = allocate(size, "f4")
    for i in itertools.count():
        buffer[:] = i
        yield buffer


def test_containers_keep_their_form():
    x, names = np.arange(6, dtype="i2").reshape(2, 3), np.array(["a.png"])
    batches = [x, (x, [x.T, None]), {"pair": Pair(x, 3), "names": names, "weights": [0.5], "id": np.int64(1)}]
    plain, nested, named = nk.prefetch(batches)
    assert (type(nested), type(nested[1]), type(named["pair"]), nested[1][1]) == (tuple, list, Pair, None)
    assert (named["pair"].y, named["weights"], named["id"]) == (3, [0.5], 1) and named["names"] is names
    for got in plain, nested[0], nested[1][0].T, named["pair"].x:
        assert type(got) is nk.Array
        np.testing.assert_array_equal(got, x, strict=True)
    assert list(nk.prefetch([])) == [] == feeders()


@pytest.mark.parametrize("size", [64, 1 << 20])
@pytest.mark.parametrize(("depth", "allocate"), [(1, np.empty), (3, np.empty), (3, nk.pinned_empty)])
def test_batches_may_be_kept_and_the_source_may_reuse_its_buffer(monkeypatch, stall, size, depth, allocate):
    monkeypatch.setattr(prefetch, "to_device", lambda x: stall(5) or nk.to_device(x))
    kept = list(nk.prefetch(itertools.islice(counting(size, allocate), 7), depth))
    assert len(kept) == 7 and all(holds_only(batch, i) for i, batch in enumerate(kept))


def test_pinned_batches_are_the_sources_again_once_they_are_yielded(monkeypatch, stall):
    monkeypatch.setattr(prefetch, "to_device", lambda x: stall(20) or nk.to_device(x))
    sources = [nk.pinned_empty(64) for _ in range(3)]
    for source in sources:
        source[:] = 1
    for source, batch in zip(sources, nk.prefetch(sources), strict=True):
        source[:] = -1
        assert holds_only(batch, 1)


def test_the_memory_of_batches_goes_round():
    assert len({batch.address for batch in nk.prefetch(itertools.islice(counting(), 40))}) <= 6


@races
def test_a_dropped_batch_is_not_overwritten_while_in_use(stall, value):
    total = nk.zeros(64)
    for batch in nk.prefetch(itertools.islice(counting(), 8), value):
        stall(10)
        total += batch
    assert holds_only(total, 28)


def test_it_runs_ahead_by_depth_and_no_further():
    asked = threading.Semaphore(0)
    with nk.prefetch((asked.release() or each for each in counting()), depth=3) as batches:
        for count in 3, 1:
            assert all(asked.acquire(timeout=30) for _ in range(count))
            assert not asked.acquire(timeout=0.05)
            next(batches)


def test_the_sources_exception_arrives_in_its_turn():
    def source():
        yield np.ones(2)
        raise KeyError("unreadable")

    batches = nk.prefetch(source())
    assert holds_only(next(batches), 1)
    with pytest.raises(KeyError, match="unreadable"):
        next(batches)
    assert list(batches) == [] == feeders()
    with pytest.raises(TypeError, match="complex128"):
        next(nk.prefetch([np.ones(2, complex)]))


@pytest.mark.parametrize("how", ["break", "close", "never started"])
def test_stopping_early_leaks_nothing(monkeypatch, how):
    made = []
    nk.empty_cache()
    monkeypatch.setattr(prefetch, "to_device", lambda x: made.append(weakref.ref(y := nk.to_device(x))) or y)
    source = counting()
    batches, source = nk.prefetch(source), weakref.ref(source)
    if how != "never started":
        next(batches)
    time.sleep(0.02)
    if how == "close":
        batches.close()
    else:
        del batches
    assert not feeders() and source() is None
    assert not any(each() for each in made)
    assert not any(type(stream) is UploadStream and spares for (_, stream), spares in device_pool._spares.items())


def test_a_blocked_source_does_not_block_stopping(monkeypatch):
    monkeypatch.setattr(prefetch, "_PATIENCE_SECONDS", 0.01)
    asked, release = threading.Event(), threading.Event()
    with nk.prefetch(iter(lambda: asked.set() or release.wait(), None)):
        asked.wait()
    (thread,) = feeders()
    release.set()
    thread.join(30)
    assert not feeders()


def test_bad_arguments():
    for batches, depth, error in ([], 0, ValueError), ([], 1.5, TypeError), (3, 2, TypeError):
        with pytest.raises(error, match="prefetch: "):
            nk.prefetch(batches, depth)
    with nk.prefetch(counting()) as batches, nk.Graph(), pytest.raises(ValueError, match="a graph is being recorded"):
        next(batches)
