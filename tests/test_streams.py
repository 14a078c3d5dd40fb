"""nbkern's arrays across streams and threads. A race is forced by stalling the stream that must go first."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import SIMULATED
from numba import cuda
from support import filled, holds_only, races

import nbkern as nk
from nbkern.memory import device_pool
from nbkern.runtime import streams
from nbkern.runtime.context import current
from nbkern.runtime.driver import cu

READERS = {
    "add": lambda x: x + 0,
    "view": lambda x: nk.relu(x[::2]),
    "matmul": lambda x: nk.matmul(x.reshape(-1, 1), np.ones((1, 1), "f4")),
    "second operand": lambda x: nk.bias_add(nk.zeros((1, x.size)), x),
    "copy": nk.copy,
    "reshape": lambda x: x.reshape(8, 8).T.reshape(-1),
    "concatenate": lambda x: nk.concatenate([x, x]),
    "to_host": nk.to_host,
}
WRITERS = {
    "out": lambda x, value: nk.add(nk.zeros(x.shape), value, out=x),
    "assignment": lambda x, value: x.__setitem__(..., value),
    "upload": lambda x, value: nk.to_device(np.full(x.shape, value, "f4"), out=x),
}


def handle():
    return int(nk.current_stream().__cuda_stream__()[1])


def overwrite_free_memory():
    """Whatever the pool hands out, at once or by way of the driver, is written to."""
    return [nk.zeros(size) for size in (64, 64, 64, 61, 62, 63, 64)]


def test_blocks_nest_and_belong_to_their_thread():
    default = handle()
    with nk.stream() as outer, ThreadPoolExecutor(1) as other:
        assert outer is nk.current_stream() and handle() != default
        assert other.submit(handle).result() == default
        with pytest.raises(KeyError), nk.stream() as inner:
            assert inner is nk.current_stream() is not outer
            raise KeyError
        assert nk.current_stream() is outer
    assert handle() == default
    with nk.stream(outer):
        assert handle() == int(outer.handle)


def test_a_scope_can_be_entered_again():
    scope = nk.stream()
    with scope as first, scope as second:
        assert first is second


@pytest.mark.parametrize("s", [3, "side", np.zeros(1)])
def test_what_is_not_a_stream(s):
    with pytest.raises(TypeError, match="stream: s is a .*; it takes a Numba, CuPy, PyTorch or cuda.core stream"):
        nk.stream(s)


def test_numbas_streams():
    for s in cuda.stream(), cuda.default_stream(), cuda.legacy_default_stream(), cuda.per_thread_default_stream():
        with nk.stream(s):
            y = filled(1) + 1
        assert holds_only(y, 2)


@pytest.mark.parametrize("read", READERS)
@races
def test_a_read_waits_for_a_write(stall, read, value):
    x, source = filled(0), filled(value)
    with nk.stream():
        stall()
        nk.copy(source, out=x)
    assert holds_only(READERS[read](x), value)


def test_without_the_fence_that_test_fails(stall, monkeypatch):
    monkeypatch.setattr(streams.Event, "precede", lambda event, stream: None)
    with pytest.raises(AssertionError):
        for _ in range(10):
            test_a_read_waits_for_a_write(stall=stall, read="add")


@pytest.mark.parametrize("write", WRITERS)
@races
def test_a_write_waits_for_every_read(stall, write, value):
    x, seen = filled(value), []
    for _ in range(3):
        with nk.stream():
            stall()
            seen.append(x + 0)
    WRITERS[write](x, -1)
    assert all(holds_only(each, value) for each in seen[::-1]) and holds_only(x, -1)


@races
def test_a_stream_waits_for_the_default_one(stall, value):
    x = filled(0)
    stall()
    x += value
    with nk.stream():
        assert holds_only(x * 2, 2 * value)


@races
def test_streams_that_only_read_do_not_wait_for_each_other(stall, value):
    weights = filled(value)
    with nk.stream():
        stall()
        slow = weights * 3
        stalled = streams.Event(handle())
    with nk.stream():
        assert holds_only(weights * 2, 2 * value)
    assert not SIMULATED or not stalled.passed()  # a GPU may always run streams in turn
    assert holds_only(slow, 3 * value)


@pytest.mark.parametrize("use", ["read", "write"])
@races
def test_memory_is_not_reused_while_another_stream_needs_it(stall, use, value):
    x = filled(value)
    with nk.stream():
        stall()
        result = x + 0 if use == "read" else x.__setitem__(..., 7)
    del x
    others = overwrite_free_memory()
    nk.synchronize()
    assert holds_only(result, value) if use == "read" else all(holds_only(each, 0) for each in others)


@races
def test_an_array_goes_from_thread_to_thread(stall, value):
    leave = threading.Event()

    def produce(results):
        with nk.stream():
            x = filled(0)
            stall()
            results.append(x + value)
            made.set()
            leave.wait()

    results, made = [], threading.Event()
    producer = threading.Thread(target=produce, args=(results,))
    producer.start()
    try:
        made.wait()
        assert holds_only(results[0], value)
    finally:
        leave.set()
        producer.join()


def test_a_claim_between_the_check_and_the_launch(stall, monkeypatch):
    """Two threads write halves of one array, and the second slips in while the first is about to launch."""
    add = nk.elementwise.arithmetic._add
    with nk.stream():
        x, source = filled(0), filled(1, 32)
        nk.add(source, 0, out=x[:32])
        key = x[:32].layout, source.layout, int
        launch, *rest = add._shortcuts[key]

        def late_launch(*words):
            with ThreadPoolExecutor(1) as other:
                other.submit(x[32:].__setitem__, ..., 5).result()
            stall()
            launch(*words)

        monkeypatch.setitem(add._shortcuts, key, (late_launch, *rest))
        nk.add(source, 4, out=x[:32])
    assert holds_only(x, 5)


def test_threads_on_their_own_streams():
    weights, totals = filled(2, 8), nk.zeros((4, 8))

    def work(n):
        with nk.stream():
            for i in range(10 if SIMULATED else 500):
                totals[n] += weights * filled(n, 8 + i % 5)[:8]
                if i % 100 == 7:
                    nk.empty_cache() if n % 2 else nk.synchronize()
        return i + 1

    with ThreadPoolExecutor(4) as pool:
        steps = max(pool.map(work, range(4)))
    np.testing.assert_array_equal(totals, np.tile(2 * steps * np.arange(4)[:, None], 8))


@races
def test_an_array_in_a_reference_cycle(stall, value):
    """The collector finalizes the array and all that only it refers to, in any order."""
    cycle = [filled(value)]
    cycle.append(cycle)
    with nk.stream():
        stall()
        cycle[0][...] = 7
    del cycle
    gc.collect()
    others = overwrite_free_memory()
    nk.synchronize()
    assert all(holds_only(each, 0) for each in others)


def test_a_stream_for_each_step_is_not_remembered():
    weights = filled(1, 2)
    for _ in range(40):
        with nk.stream():
            assert holds_only(weights, 1)
    assert len(weights.owner.users) <= 10


def test_memory_that_crosses_streams_comes_back(monkeypatch):
    nk.empty_cache()
    returns, side = device_pool._returns(current().device), nk.stream()
    monkeypatch.setattr(returns, "limit", 1 << 20)
    for _ in range(50):
        x, exported = nk.empty(1 << 17), nk.empty(1 << 17)
        exported.__dlpack__()
        with side:
            x[:1].copy_to_host()
        assert len(current().device.dropped) + len(returns.quarantined) < 10


@pytest.mark.gpu
@races
def test_a_stream_may_be_closed_after_its_block(stall, value):
    from cuda.core import Device

    Device().set_current()
    x, s = filled(0), Device().create_stream()
    with nk.stream(s):
        stall()
        x += value
        nk.empty(64)
    s.close()
    assert holds_only(x, value)
    nk.empty_cache()
    assert not cu.cuCtxSynchronize()[0]
