"""Threads at the start, forks, exits, several GPUs, and memory over time."""

import pytest
from conftest import SIMULATED
from support import run_python

import nbkern as nk

pytestmark = pytest.mark.spawns


def test_threads_make_their_first_call_at_once():
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, nbkern as nk
        together = threading.Barrier(4)
        def work(n):
            together.wait()
            x = nk.to_device(np.full((4, 4), n, "f4"))
            assert np.array_equal(x @ x, np.full((4, 4), 4 * n * n))
            assert (nk.to_host(nk.to_device(np.full(1 << 19, n))) == n).all()
            return all(np.array_equal(nk.relu(x + i), np.full((4, 4), n + i)) for i in range(20))
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4)))
    """
    assert run_python(code=code).stderr == ""


def test_fork():
    code = """
        import os, sys, numpy as np, nbkern as nk
        def in_child(*calls):
            if not os.fork():
                for call in calls:
                    try:
                        print(call())
                    except nk.CudaError as error:
                        print(error)
                globals().pop("kept", None)
                nk.empty_cache()
                sys.exit()
            assert os.wait()[1] == 0
        def round_trip():
            return nk.to_host(nk.to_device(np.ones(1 << 20))).sum()
        in_child(round_trip)
        with nk.Graph() as graph:
            y = nk.zeros(2) + 1
        kept = nk.to_device(np.ones(1 << 20)), nk.pinned_empty(3), nk.stream(), nk.prefetch([np.ones(2)] * 5)
        in_child(round_trip, lambda: float(kept[0][0] + 1), graph.replay)
        graph.replay()
        print(nk.to_host(y + next(kept[3])).tolist())
    """
    done = run_python(code=code, PYTHONWARNINGS="ignore::DeprecationWarning")  # about forking with threads
    before, *after, parent = done.stdout.splitlines()
    assert (before, parent, done.stderr) == ("1048576.0", "[2.0, 2.0]", "")
    assert after == [before, "2.0", "None"] if SIMULATED else ["'spawn'" in each for each in after] == [True] * 3


def test_exit_is_silent_with_work_in_flight():
    code = """
        import atexit, itertools, threading, numpy as np, nbkern as nk
        from numba import cuda
        size = 300 if nk.device_info().simulated else 1 << 24
        def late():  # no kernel on the simulator, which needs threads that an exiting Python may refuse
            x = nk.to_host(nk.to_device(np.full(1 << 23, 2.0)))
            print((x if size == 300 else nk.relu(x)).min(), flush=True)
        atexit.register(late)
        threading.Thread(target=lambda: (threading.main_thread().join(), late())).start()
        x, theirs = nk.zeros(size), cuda.to_device(np.ones(4, "f4"))
        batches = nk.prefetch(itertools.repeat(np.ones(1 << 21)))
        with nk.Graph() as graph:
            y = x + 1
        with nk.stream():
            kept = next(batches), x.__dlpack__(), nk.pinned_empty(5), nk.relu(theirs)
            for _ in range(1 if size < 1000 else 900):
                graph.replay()
            nk.relu(theirs)
    """
    done = run_python(code=code)
    assert (done.stdout, done.stderr) == ("2.0\n" * 2, "")


@pytest.mark.skipif(not SIMULATED, reason="the stand-in driver plays both")
def test_two_gpus():
    """On the simulator, whose driver is told that there are two."""
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, pytest, nbkern as nk
        from nbkern.runtime.driver import cu
        cu.cuDeviceGetCount = lambda: (0, 2)
        with nk.device(1):
            there = nk.to_device(np.ones(1 << 20, "f4"))[:4]
            assert nk.device_info().index == (there + 1).device == next(nk.prefetch([np.ones(2)])).device == 1
            assert ThreadPoolExecutor(1).submit(nk.empty, 1).result().device == 0
            with nk.Graph() as graph:
                there += 1
            with nk.stream() as far:
                pass
        with pytest.raises(ValueError, match="stream: s is not on GPU 0"):
            nk.stream(far)
        here = nk.zeros(4)
        assert here.device == 0 and nk.to_host(here + 1).all()
        for call in lambda: nk.add(here, there), lambda: nk.relu(here, out=there), lambda: here @ there, graph.replay:
            with pytest.raises(ValueError, match="is on GPU 1, and this thread is using GPU 0"):
                call()
        with nk.stream():
            cu.cuCtxSetCurrent(2)  # as torch.cuda.set_device(1) does
        graph.replay()
        with pytest.raises(ValueError, match="add: b is on GPU 0, and this thread is using GPU 1"):
            nk.add(there, here)
        with nk.device(0):
            assert nk.current_stream().handle == 1
            assert np.asarray(there).tolist() == [2] * 4
        assert (there * 2).device == 1
        nk.empty_cache()
    """
    assert run_python(code=code, NUMBA_ENABLE_CUDASIM=1).stderr == ""


def test_device_takes_the_index_of_a_gpu():
    with nk.device(0):
        assert nk.empty(1).device == nk.device_info().index == 0
    for index, error in (-1, ValueError), (99, ValueError), ("0", TypeError):
        with pytest.raises(error, match="device: index is"), nk.device(index):
            pass


@pytest.mark.skipif(not SIMULATED, reason="the stand-in driver plays it")
def test_a_full_gpu():
    code = """
        import numpy as np, pytest, nbkern as nk
        from nbkern.runtime import simulated_driver
        simulated_driver._MEMORY = 64 << 20
        third = nk.device_info().free_memory // 3 * 11 // 10
        spare, exported, cycle = nk.empty(third, "uint8"), nk.empty(third // 2, "uint8"), []
        cycle += [cycle, nk.empty(third // 2, "uint8")]
        exported.__dlpack__()
        with pytest.raises(nk.OutOfMemoryError, match=r"cannot allocate [\\d,.]+ MiB on .*: [\\d,]+ of its"):
            nk.empty(third + 1, "uint8")
        assert float(nk.zeros(1) + 1) == 1
        del spare, exported, cycle
        nk.empty(third * 12 // 5, "uint8")
    """
    run_python(code=code, NUMBA_ENABLE_CUDASIM=1)


@pytest.mark.alone
def test_an_array_larger_than_the_free_memory():
    code = """
        import numpy as np, pytest, nbkern as nk
        x = np.linspace(-4, 4, 1 << 28, dtype="f4")
        want = nk.gelu(x[::1001])
        nk.gelu(x[: 1 << 24])
        for _ in range(2):  # the second time, the pool has to give back what the first left in it
            nk.empty(nk.device_info().total_memory // 2 + _, "uint8").__dlpack__()
        nk.empty_cache()
        held = nk.empty(nk.device_info().free_memory - (400 << 20), "uint8")
        with pytest.raises(nk.OutOfMemoryError, match="cannot allocate 1,024.0 MiB"):
            nk.to_device(x)
        assert np.array_equal(nk.gelu(x)[::1001], want)
        assert np.array_equal(nk.gelu(x, out=x)[::1001], want)
    """
    run_python(code=code)


@pytest.mark.gpu
def test_memory_stays_flat():
    code = """
        import os, numpy as np, nbkern as nk
        from numba import cuda
        from nbkern.memory.host_pool import PinnedMemory
        from nbkern.runtime.context import current
        from nbkern.runtime.driver import cu
        random, host, side = np.random.default_rng(0), np.ones(1 << 24, "f4"), nk.stream()
        weights, theirs = nk.zeros((512, 512)), cuda.to_device(host[:512])
        def step(i):
            rows, columns = random.integers(1, 513, 2).tolist()
            x = nk.to_device(host[: rows * columns].reshape(rows, columns))
            with side if i % 50 else nk.stream():
                y = nk.gelu(nk.add(x, theirs[:columns]))
            nk.to_host(nk.linear(y, weights[:rows, :columns]))
            if i % 20 == 0:
                y.__dlpack__()
                with nk.Graph() as graph:
                    x += y * 2
                graph.replay()
                nk.pinned_empty(rows * columns)
            if i % 200 == 0:
                nk.relu(host[: random.integers(1 << 22, 1 << 24)])
        def measure():
            reserved = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
            return int(cu.cuMemPoolGetAttribute(current().device.pool, reserved)[1]), PinnedMemory.in_use(), resident
        for quarter in range(4):
            for i in range(5000):  # five calls each
                step(i)
            print(*(each >> 20 for each in measure()))
    """
    lines = run_python(code=code).stdout.splitlines()
    print(*lines, sep="\n")
    halfway, end = ([int(each) for each in line.split()] for line in lines[1::2])
    assert all(after <= before + 64 for before, after in zip(halfway, end, strict=True)), lines
