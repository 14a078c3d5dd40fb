"""Beside the real PyTorch, CuPy, JAX and Numba, on their streams and in their graphs."""

import contextlib
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda
from support import filled, holds_only, races, run_python

import nbkern as nk
from nbkern.reference.accuracy import check
from nbkern.runtime.context import current

pytestmark = pytest.mark.gpu


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")
        self.new_stream, self.use = self.module.cuda.Stream, self.module.cuda.stream
        self.current = self.module.cuda.current_stream

    def full(self, value):
        return self.module.full((64,), float(value), device="cuda")

    def from_interface(self, x):
        return self.module.as_tensor(x, device="cuda")


class CuPy:
    def __init__(self):
        self.module = pytest.importorskip("cupy")
        self.current, self.from_interface = self.module.cuda.get_current_stream, self.module.asarray

    def new_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def use(self, stream):
        return stream

    def full(self, value):
        return self.module.full(64, value, "f4")


@pytest.fixture(params=[Torch, CuPy], ids=["torch", "cupy"])
def library(request, stall):
    made = request.param()

    def stall_theirs():
        with nk.stream(made.current()):
            stall()

    made.stall, made.side = stall_theirs, made.new_stream()
    return made


@pytest.fixture
def torch():
    """Another library's garbage may free memory as it is collected, which ruins a capture."""
    gc.collect()
    nk.empty_cache()  # lets go of the arrays that collected graphs held, which makes more garbage
    gc.collect()
    return pytest.importorskip("torch")


def on(library, theirs):
    return library.use(library.side) if theirs == "side" else contextlib.nullcontext()


def on_ours(library, ours):
    return {"default": contextlib.nullcontext, "new": nk.stream, "same": lambda: nk.stream(library.current())}[ours]()


streams = pytest.mark.parametrize(
    ("theirs", "ours"), [("side", "default"), ("default", "new"), ("side", "new"), ("side", "same")]
)


@streams
@pytest.mark.parametrize("wrap", [lambda x: x, nk.asarray], ids=["direct", "asarray"])
@races
def test_their_arrays_are_ordered_both_ways(library, stall, theirs, ours, wrap, value):
    x, out = library.full(0), library.full(0)
    given, target = wrap(x), wrap(out)
    nk.add(given, 1, out=target)
    nk.synchronize()
    with on(library, theirs), on_ours(library, ours):
        library.stall()
        x += value
        nk.add(given, 1, out=target)
        assert out.tolist() == [value + 1] * 64
        stall()
        nk.add(given, 2, out=target)
        x -= 100
        assert out.tolist() == [value + 2] * 64


@pytest.mark.parametrize(("born", "used"), [("default", "default"), ("side", "default"), ("default", "side")])
@pytest.mark.parametrize("ours", ["default", "new"])
@races
def test_their_allocator_waits(library, stall, born, used, ours, value):
    with on(library, born):
        x = library.full(value)
    nk.synchronize()
    with on(library, used), on_ours(library, ours):
        stall()
        y = nk.add(x, 1)
    del x
    with on(library, born):
        others = [library.full(-1) for _ in range(20)]
    assert holds_only(y, value + 1) and others[0].tolist() == [-1] * 64


@races
def test_a_tensor_over_cupys_memory_is_held(torch, stall, value):
    cupy = CuPy()
    x = torch.from_dlpack(cupy.full(value))
    with torch.cuda.stream(torch.cuda.Stream()), nk.stream():
        stall()
        y = nk.add(x, 1)
    del x
    others = [cupy.full(-1) for _ in range(20)]
    assert holds_only(y, value + 1) and others


@streams
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
@races
def test_they_read_and_write_an_array(library, stall, theirs, ours, protocol, value):
    x = filled(0)
    with on(library, theirs), on_ours(library, ours):
        stall()
        x += value
        shared = library.module.from_dlpack(x) if protocol == "dlpack" else library.from_interface(x)
        assert shared.tolist() == [value] * 64
        library.stall()
        shared += 10
        assert holds_only(x + 0, value + 10)
        stall()
        x += 10
        assert shared.tolist() == [value + 20] * 64
        library.stall()
        shared += 10
        del shared
        assert holds_only(x, value + 30)


@races
def test_our_allocator_waits(library, value):
    x = filled(value)
    shared = library.module.from_dlpack(x)
    nk.synchronize()
    with library.use(library.side):
        library.stall()
        y = shared + 1
        del x, shared
        others = [nk.zeros(size) for size in (64, 63, 64)]
        assert y.tolist() == [value + 1] * 64 and holds_only(others[0], 0)


@cuda.jit
def increment(x, by):
    x[cuda.grid(1)] += by


@pytest.mark.parametrize("bound", [False, True])
@races
def test_numbas_arrays(stall, bound, value):
    side = cuda.stream()
    x = cuda.to_device(np.zeros(64, "f4"), stream=side if bound else 0)
    with nk.stream(side):
        stall()
    increment[1, 64, side](x, value)
    with nk.stream():
        nk.add(x, 1, out=x)
        stall()
        nk.add(x, 1, out=x)
    assert x.copy_to_host().tolist() == [value + 2] * 64


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.mark.parametrize("ours", [contextlib.nullcontext, nk.stream])
@races
def test_jax_arrays_in(jax, stall, ours, value):
    slowly = jax.jit(lambda a, value: jax.lax.fori_loop(0, 8, lambda i, a: a @ a, a)[0, :64] + value)
    with ours():
        x = slowly(jax.numpy.zeros((4096, 4096)), value)
        assert holds_only(nk.add(x, 1), value + 1)
        stall()
        y = nk.add(x, 2)
        x.delete()
        del x
        others = [jax.numpy.full(64, -1.0) for _ in range(20)]
        assert holds_only(y, value + 2) and others


@races
def test_a_jax_array_is_donated_after_a_call(jax, stall, value):
    x = jax.numpy.full(64, float(value))
    stall()
    y = nk.add(x, 1)
    assert jax.jit(jax.numpy.negative, donate_argnums=0)(x).tolist() == [-value] * 64 and holds_only(y, value + 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_jax_arrays_are_never_written(jax, dtype):
    for x in jax.numpy.ones(64, dtype), jax.numpy.ones((), dtype):
        assert nk.relu(x).dtype.name == dtype
        for out in x, nk.asarray(x):
            with pytest.raises(ValueError, match="add: out is read-only"):
                nk.add(x, x, out=out)


@races
def test_jax_reads_an_array(jax, stall, value):
    x = filled(0)
    with nk.stream():
        stall()
        x += value
    assert (jax.numpy.from_dlpack(x) + 1).tolist() == [value + 1] * 64


@pytest.mark.parametrize("kind", ["torch", "cupy", "numba", "jax"])
def test_their_arrays_in_our_graph(stall, kind):
    host = np.ones(64, "f4")
    module = cuda if kind == "numba" else pytest.importorskip("jax.numpy" if kind == "jax" else kind)
    x = module.tensor(host).cuda() if kind == "torch" else (cuda.to_device if kind == "numba" else module.asarray)(host)
    with nk.Graph() as graph:
        y = nk.add(x, 1)
    for value in [1] if kind == "jax" else [2, 3, 4]:
        if kind != "jax":
            stall()
            increment[1, 64](x, 1)
        with nk.stream():
            graph.replay()
            assert holds_only(y, value + 1)


def test_inside_a_torch_graph(torch, stall):
    random = np.random.default_rng(0)
    x, out = torch.zeros(130, 264, device="cuda"), torch.zeros(130, 130, device="cuda")
    weights, counter, graph = nk.to_device(random.standard_normal(x.shape, "f4")), filled(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
        y = nk.fuse(lambda x: x * 0.375)(x * 2)
        product = nk.linear(nk.add(y, nk.zeros(1)), weights, activation="relu")
        nk.copy(torch.from_dlpack(product) + 1, out=out)
        increment[1, 64, nk.current_stream()](counter, 10)
        with pytest.raises(ValueError, match="a graph is being recorded"):
            nk.to_host(y)
    want = np.asarray(weights, float)
    del y, product, weights
    assert holds_only(counter, 0)
    for replays in 1, 2, 3:
        nk.empty_cache()
        others = [nk.zeros(size) for size in (130 * 264, 130 * 130, 130 * 264, 130 * 264)]
        x.normal_()
        stall()
        graph.replay()
        with nk.stream():
            assert holds_only(counter, 11 * replays)
        check(nk.to_host(out), np.maximum(0.75 * nk.to_host(x) @ want.T, 0) + 1)
        assert all(holds_only(each, 0) for each in others)
    del graph
    gc.collect()
    for _ in range(500):  # the driver reports it from another thread
        nk.empty_cache()
        time.sleep(0.01 * bool(current().device.captures))
    assert not current().device.captures


def test_our_garbage_may_be_collected_inside_a_torch_graph(torch):
    x, theirs = filled(1), torch.cuda.CUDAGraph()
    with nk.Graph() as ours:
        y = x + 1
    ours.replay()
    with nk.stream() as side:
        z = y * 2
    batches = nk.prefetch([np.ones(9, "f4")] * 5)
    garbage = [ours, y, z, side, next(batches), batches, nk.pinned_empty(9), nk.to_host(nk.zeros(1 << 22))]
    garbage += [nk.TernaryWeight.quantize(nk.zeros((1, 128))), garbage]
    del ours, y, z, side, batches
    with torch.cuda.graph(theirs):
        x += 1
        del garbage
        gc.collect()
        x += 1
    theirs.replay()
    assert holds_only(x, 3)


@pytest.mark.spawns
def test_torch_may_arrive_after_the_first_call(torch):
    code = """
        import nbkern as nk
        x = nk.zeros(4) + 1
        import torch
        x += 1
        assert not torch.cuda.is_initialized()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x += 1
        assert float(x[0]) == 2
        graph.replay()
        assert float(x[0]) == 3
    """
    assert run_python(code=code).stderr == ""


def test_a_view_outlives_the_tensors_data(torch):
    x = torch.ones(64, device="cuda")
    view = nk.asarray(x)
    x.data = x.data.double()
    others = [torch.zeros(64, device="cuda") for _ in range(20)]
    assert holds_only(view, 1) and others


def test_a_torch_graph_that_forks(torch):
    x, graph, side = filled(1), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            y = x + 1
        z = y * 3
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert holds_only(z, 6)


def test_other_threads_work_during_a_torch_graph(torch):
    def elsewhere():
        nk.to_device(nk.pinned_empty(12345))
        assert nk.add(np.ones(3), 1).all() and nk.matmul(np.ones((3, 5)), np.ones(5)).all()
        large = nk.relu(np.ones(1 << 24, "f4"))
        return holds_only(nk.fuse(lambda x: x + 0.875)(next(nk.prefetch([large]))), 1.875)

    x, graph = filled(1), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        y = x + 1
        assert pool.submit(elsewhere).result()
        y += 1
    graph.replay()
    assert holds_only(y, 3)


def test_inside_a_cupy_graph():
    library, x = CuPy(), filled(1)
    theirs = library.full(5)
    nk.synchronize()
    with library.new_stream() as side, nk.stream(side):
        side.begin_capture()
        y = nk.add(x * 2, theirs)
        graph = side.end_capture()
        x += 1
        graph.launch()
        assert holds_only(y, 9)
    with side:
        side.begin_capture()
        increment[1, 64, cuda.external_stream(side.ptr)](y, 1)
        side.end_capture().launch()
        assert holds_only(y, 10)


@pytest.mark.parametrize(("born", "used"), [("default", "default"), ("side", "default"), ("default", "side")])
@races
def test_lists_of_tensors_are_ordered_and_protected(torch, stall, born, used, value):
    library = Torch()
    library.side = library.new_stream()
    with on(library, born):
        tensors, out = [library.full(0) for _ in range(3)], [library.full(0).half() for _ in range(3)]
    nk.synchronize()
    with on(library, used):
        with nk.stream(library.current()):
            stall()
        tensors[2] += value
        with nk.stream():
            stall()
            nk.cast_many(tensors, "float16", out=out)
            joined = nk.concatenate(tensors)
        del tensors
        with on(library, born):
            others = [library.full(-1) for _ in range(20)]
        assert out[2].tolist() == [value] * 64
    assert nk.to_host(joined).tolist() == [0] * 128 + [value] * 64 and others


def test_a_list_may_have_any_tensors(torch):
    plain = torch.full((2, 2), 3.0, device="cuda")
    for other in plain.T, torch.nn.Parameter(plain), plain.cpu(), torch.from_dlpack(nk.to_device(plain)):
        assert float(nk.global_norm([plain, other])) == pytest.approx(72**0.5)
    for other in plain.to_sparse(), plain.to("meta"), torch._neg_view(plain), plain.to(torch.complex64):
        with pytest.raises(TypeError, match=r"global_norm: arrays\[1\]"):
            nk.global_norm([plain, other])


def test_calls_on_tensors_again_and_again(torch):
    """From the second, they go straight to their launches."""
    for value in 1, 2, 3:
        x, out = torch.full((8, 8), float(value), device="cuda"), torch.empty(8, 8, device="cuda")
        assert nk.add(x, 1, out=out) is out and out.eq(value + 1).all()
        assert nk.add(out, out.T, out=out) is out and out.eq(2 * value + 2).all()
        assert type(nk.add(np.ones(8, "f4"), x)) is np.ndarray
        for got, want in (nk.add(x, x), 2), (nk.sum(x, 0), 8), (nk.linear(x, x, x[0]), 8 * value + 1):
            assert type(got) is nk.Array and holds_only(got, want * value)
        with pytest.raises(TypeError, match="add: b is a"):
            nk.add(x, x.to_sparse())
        with pytest.raises(ValueError, match="add: out overlaps itself"):
            nk.add(x, 1, out=out[:1].expand(8, 8))
