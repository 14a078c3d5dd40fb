"""Recording and replay."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import SIMULATED
from numba import cuda
from support import filled, holds_only, pool_bytes, races

import nbkern as nk
from nbkern.reference.accuracy import check
from nbkern.runtime.driver import cu

SIDE = 8 if SIMULATED else 520


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_recording_runs_nothing_and_each_replay_runs_it_all():
    x, total = filled(1), filled(0)
    with nk.Graph() as graph:
        doubled = x * 2 + nk.zeros(64)
        total += doubled
    assert holds_only(total, 0)
    for value, sum_so_far in (3, 6), (5, 16):
        nk.to_device(np.full(64, value, "f4"), out=x)
        graph.replay()
        assert holds_only(doubled, 2 * value) and holds_only(total, sum_so_far)


def test_a_first_call_compiles_inside():
    x = filled(3)
    with nk.Graph() as graph:
        y = nk.fuse(lambda x: x * x + 0.625)(x)
    graph.replay()
    assert holds_only(y, 9.625)


def test_one_of_two_graphs_with_products_is_dropped():
    a, b = nk.to_device(noise(SIDE, 3 * SIDE + 1)), nk.to_device(noise(SIDE, 3 * SIDE + 1, seed=1))
    graphs, results = [nk.Graph(), nk.Graph()], []
    for graph in graphs:
        with graph:
            results.append(nk.linear(a, b, b[:, 0], activation="relu"))
    graphs[0].replay()
    del graphs[0], results[0], graph
    nk.empty_cache()
    others = [nk.zeros(size) for size in (SIDE * SIDE, 1 << 23)]
    nk.to_device(x := noise(*a.shape, seed=2), out=a)
    graphs[0].replay()
    check(nk.to_host(results[0]), np.maximum(x @ np.asarray(b, float).T + np.asarray(b[:, 0]), 0))
    assert all(holds_only(each, 0) for each in others)


def test_a_graph_holds_its_memory_until_it_is_dropped():
    size = 1 << (11 if SIMULATED else 26)
    nk.empty_cache()

    def in_use():
        nk.empty_cache()
        return -nk.device_info().free_memory if SIMULATED else pool_bytes()

    gc.collect()
    before, x = in_use(), filled(1, size)
    with nk.Graph() as graph:
        y = x
        for _ in range(6):
            y = y + 1
        kept = y[:4] * 1
    alive = weakref.ref(x.owner)
    del x, y
    assert 3 * 4 * size <= in_use() - before < 4 * 4 * size  # the input, and two temporaries that take turns
    others = [nk.zeros(size) for _ in range(3)]
    graph.replay()
    assert all(holds_only(each, 0) for each in others) and alive()
    del graph, others
    assert alive() is None and in_use() - before < 4096
    assert holds_only(kept, 7)


@races
def test_a_replay_is_ordered_like_any_call(stall, value):
    x = filled(0)
    with nk.Graph() as graph:
        y = (x + 1) * 2
    with nk.stream():
        stall()
        x += value
    with nk.stream():
        graph.replay()
    x[...] = -5
    assert holds_only(y, 2 * value + 2)


@races
def test_dropping_a_graph_waits_for_its_replay(stall, value):
    x = filled(value)
    with nk.Graph() as graph:
        y = (x + 1) * 2
    with nk.stream():
        stall()
        graph.replay()
    del graph, x
    others = [nk.zeros(size) for size in (64, 63, 64, 64)]
    assert holds_only(y, 2 * value + 2) and all(holds_only(each, 0) for each in others)


def test_an_input_made_inside_is_no_temporary():
    x = filled(1)
    with nk.Graph() as graph:
        y = (x + 1) * 2
        late = nk.empty(64)
        y = y + late
    late[...] = 100
    graph.replay()
    assert holds_only(y, 104)


def test_lists_and_scalars_are_recorded_by_value():
    x, offsets = filled(1, 3), [1.0, 2.0, 3.0]
    with nk.Graph() as graph:
        y = nk.multiply(nk.add(x, offsets), np.float32(2)) + 1 + 1
        z = nk.bias_add(x[None], (5, 6, 7))
    offsets[0] = 100
    for _ in range(2):
        graph.replay()
        assert nk.to_host(y).tolist() == [6, 8, 10] and nk.to_host(z).tolist() == [[6, 7, 8]]


HOST = np.ones(64, "f4")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nk.add(x, HOST),
        lambda x: nk.relu(x, out=HOST),
        lambda x: nk.to_device(HOST),
        lambda x: nk.to_device(HOST, out=x),
        lambda x: nk.matmul(x, x, alpha=HOST[:1]),
        lambda x: nk.add([1.0], x),
        lambda x: nk.add(1, 2),
        lambda x: x.__setitem__(..., HOST),
        lambda x: float(x[0]),
        np.asarray,
        nk.to_host,
    ],
)
def test_host_arrays_are_refused_and_the_stream_stays_usable(call):
    x, graph = filled(2), nk.Graph()
    with pytest.raises(ValueError, match="on the host, and a graph is being recorded"), graph:
        x += 1
        call(x)
    assert holds_only(x + 1, 3)
    with pytest.raises(RuntimeError, match="nothing has been recorded"):
        graph.replay()
    with graph:
        x += 1
    graph.replay()
    assert holds_only(x, 3)


def test_misuse():
    with nk.Graph() as empty:
        pass
    empty.replay()
    with pytest.raises(RuntimeError, match="has been recorded"), empty:
        pass
    with nk.Graph():
        with pytest.raises(RuntimeError, match="recording a graph already"), nk.Graph():
            pass
        with pytest.raises(RuntimeError, match="a replay cannot be recorded"):
            empty.replay()


@pytest.mark.gpu
def test_a_ruined_recording():
    x = filled(1)
    with pytest.raises(nk.CudaError, match="cannot be recorded"), nk.Graph():
        x += 1
        cu.cuStreamSynchronize(nk.current_stream().handle)
    assert holds_only(x + 1, 2)
    nk.synchronize()


def test_everything_else_goes_on_during_a_recording():
    def elsewhere():
        nk.pinned_empty(1 << 20)
        assert holds_only(filled(2, 1 << 19)[:9] + 1, 3)
        with nk.Graph() as other:
            y = x * 4
        other.replay()
        nk.synchronize()
        nk.empty_cache()
        return holds_only(y, 4)

    x = filled(1)
    with nk.Graph() as graph, ThreadPoolExecutor(1) as pool:
        y = x + 1
        assert pool.submit(elsewhere).result()
        nk.synchronize()
        nk.empty_cache()
        with pytest.raises(nk.OutOfMemoryError):
            nk.empty(nk.device_info().total_memory + 1, "uint8")
        with nk.stream():
            y += 1
    graph.replay()
    assert holds_only(y, 3)


@cuda.jit
def square(x, out):
    i = cuda.grid(1)
    if i < len(x):
        out[i] = x[i] * x[i]


@pytest.mark.parametrize("where", ["current", "default", "own", "left"])
@races
def test_a_users_kernel_between_two_calls(stall, where, value):
    x = filled(value)
    with nk.stream() as left:
        stall(120)
    with nk.stream():
        stall()
        y, z = x + 1, nk.empty(64)
        square[2, 32, {"current": nk.current_stream(), "default": 0, "own": cuda.stream(), "left": left}[where]](y, z)
        del y
        others = [nk.zeros(size) for size in (64, 63, 64)]
        assert holds_only(z - 1, (value + 1) ** 2 - 1) and holds_only(others[0], 0)


@races
def test_a_launch_that_fails_after_numbas_hook(stall, value):
    x = filled(0)
    with nk.stream() as other:
        pass
    with nk.stream():
        stall()
        x += value
    x.to_device([], other)
    assert holds_only(x, value)


def test_a_users_kernel_in_a_graph():
    x, outside = filled(0), filled(0)
    with nk.Graph() as graph:
        z = nk.empty(64)
        square[2, 32, nk.current_stream()](x + 1, z)
        square.forall(64, stream=nk.current_stream())(z, outside)
        z = z - 1
        with pytest.raises(ValueError, match=r"launch on nk.current_stream\(\)"):
            square[2, 32](x, outside)
    assert holds_only(outside, 0)
    for value in 1, 2:
        x[...] = value
        graph.replay()
        assert holds_only(z, (value + 1) ** 2 - 1) and holds_only(outside, (value + 1) ** 4)


@cuda.jit
def gather(scalar, matrix, out):
    out[0] = scalar[()] + matrix[2, 1] + 100 * matrix.shape[0]


def test_a_users_kernel_takes_any_number_of_axes():
    x, out = nk.to_device(np.arange(12.0).reshape(3, 4)), nk.zeros(1, "float64")
    for matrix, want in (x, 316), (x.T, 413), (x[:, 1:], 317):
        gather[1, 1](x[1, 3], matrix, out)
        assert out.item() == want


@pytest.mark.parametrize("key", [np.s_[::2, 1], np.s_[::-1, 0], np.s_[2], np.s_[:0, 0]])
@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.gpu), "float64", "int32"])
def test_a_users_kernel_takes_views(key, dtype):
    values = np.arange(24).reshape(6, 4).astype(dtype)
    out = nk.zeros(values.shape, dtype)
    square[1, 32](nk.to_device(values)[key], out[key])
    np.testing.assert_array_equal(np.asarray(out[key], float), (values[key] ** 2).astype(float))
