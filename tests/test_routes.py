"""The inputs that broke other libraries, on every route. test_operations.py has some of them for the records' calls."""

import inspect
import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
from conftest import SIMULATED
from routes import (
    NAMED,
    ROUTES,
    blank,
    each_route,
    forget_all_plans,
    on_the_host,
    overlapping,
    positive,
    same_bits,
    takes_nan,
    uploaded,
    with_nan,
)
from support import ROOT

import nbkern as nk
from nbkern.runtime.context import current
from nbkern.runtime.kernel import Kernel

STALL = 30


def plain(route):
    return route.plain


def new(route):
    return route.plain and not route.recorded


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are launched by plans made from now on."""
    names, configure = [], Kernel.configure

    def announcing(kernel, *grid):
        launch = configure(kernel, *grid)
        return lambda *words: (names.append(kernel.function.py_func.__name__), launch(*words))[1]

    monkeypatch.setattr(Kernel, "configure", announcing)
    return names


def test_every_operation_has_a_route():
    computes_nothing = {
        "asarray", "current_stream", "device", "device_info", "empty", "empty_cache", "is_available", "pinned_empty",
        "read_image", "stream", "synchronize", "zeros",
    }  # fmt: skip
    functions = {name for name in (*nk.__all__, "sum", "max") if inspect.isfunction(getattr(nk, name))}
    assert functions - {route.operation for route in ROUTES} == computes_nothing
    assert len(NAMED) == len(ROUTES)


def test_every_kernel_has_a_route():
    sources = (path.read_text() for path in (ROOT / "nbkern").rglob("*.py") if "cli" not in path.parts[-3:])
    kernels = {name for source in sources for name in re.findall(r"@cuda.jit\s+def (\w+)\(\s*words", source)}
    planned_for_good = {"walk_rows", "walk_tiles"}  # so `launched` would miss them
    assert kernels - planned_for_good == {name for route in ROUTES for name in route.launches.split()}


@each_route(lambda route: not route.recorded)
def test_it_is_taken_and_right(route, launched):
    arrays = route.draw()
    route.verify(route(uploaded(arrays)), route.expected(arrays))
    if current().device.has_wgmma:
        assert set(route.launches.split()) <= set(launched)


@each_route(new, slice(0, None, 3))
def test_arrays_that_start_one_element_in(route):
    """There is NaN all around them."""
    arrays = route.draw()
    inputs = [nk.to_device(x, out=blank(x, x.itemsize, 64)[1]) for x in arrays]
    likes = route(uploaded(arrays))
    blocks, outs = zip(*(blank(each, each.itemsize, 64) for each in likes), strict=True)
    route(inputs, outs)
    route.verify(outs, route.expected(arrays))
    for block, out in zip(on_the_host(blocks), outs, strict=True):
        assert (block[: out.itemsize] == 0xFF).all() and (block[-64:] == 0xFF).all()
    same_bits(inputs, arrays)


@each_route(lambda route: new(route) and takes_nan(route), slice(1, None, 2))
def test_nan_reaches_what_depends_on_it(route):
    arrays = with_nan(route.draw())
    route.verify(route(uploaded(arrays)), route.expected(arrays))


@each_route(lambda route: new(route) or (route.recorded and route.operands[1:]), slice(1, None, 4))
def test_out_may_overlap_each_input(route):
    arrays = route.draw()
    want, likes = route.expected(arrays), route(uploaded(arrays))
    largest = max(range(len(likes)), key=lambda i: likes[i].size)
    for i in range(route.recorded, len(arrays)):
        inputs, outs = uploaded(arrays), [blank(each)[1] for each in likes]
        inputs[i], outs[largest] = overlapping(arrays[i], likes[largest])
        route(inputs, outs)
        route.verify(outs, want)


@each_route(lambda route: route.plain and route.batched)
def test_no_items_take_no_launch(route, launched):
    none = route.with_items(0)
    inputs, shapes = uploaded(none.draw()), [(0, *each.shape[1:]) for each in route.expected(route.draw())]
    launched.clear()
    assert [each.shape for each in none(inputs)] == shapes
    assert not launched


NEED_ELEMENTS = {
    "max", "argmax", "contrastive_loss", "interpolate", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "normalize",
    "preprocess", "roi_align", "conv2d", "patch_embed",
}  # fmt: skip
"""Along some axes: there is no greatest of nothing, and an image has pixels."""


@each_route(lambda route: route.plain and route.small and "ternary" not in route.name, slice(0, None, 2))
def test_any_other_axis_may_be_empty(route):
    for length in sorted({n for each in route.operands for n in each.shape} - {route.items}):
        empty = route.resized({length: 0})
        arrays = empty.draw()
        try:
            got = empty(uploaded(arrays))
        except ValueError as error:
            assert route.operation in NEED_ELEMENTS and str(error).startswith(route.operation)
        else:
            with warnings.catch_warnings(action="ignore"):  # NumPy's, of the mean of nothing
                empty.verify(got, empty.expected(arrays))


@each_route(new, slice(1, None, 3))
def test_a_graph_keeps_its_workspaces_and_follows_its_inputs(route):
    arrays = route.draw()
    inputs = [blank(each)[1] for each in arrays]
    with nk.Graph() as graph:
        got = route(inputs)
    forget_all_plans()
    nk.empty_cache()
    others = [nk.to_device(np.full(1 << size, 0xFF, np.uint8)) for size in range(4, 21, 2)]
    for values in [with_nan(arrays), arrays] if takes_nan(route) and not SIMULATED else [arrays]:
        for each, recorded in zip(values, inputs, strict=True):
            nk.to_device(each, out=recorded)
        graph.replay()
    route.verify(got, route.expected(arrays))
    assert all((each == 0xFF).all() for each in on_the_host(others))


class Rehearsal:
    """A call that has been made once. The first loads kernels, and that waits for the GPU and hides a race."""

    def __init__(self, route):
        self.arrays = route.draw()
        self.sources = uploaded(self.arrays)
        self.results = on_the_host(route(self.sources))
        if not SIMULATED:
            for i, each in enumerate(uploaded(self.arrays)):
                self.fill(i, each)
        nk.synchronize()

    def fill(self, i, array):
        """An upload may wait for its stream on a GPU, and a kernel is slow on the simulator."""
        nk.to_device((self.arrays if SIMULATED else self.sources)[i], out=array)


@each_route(plain, slice(0, None, 4))
def test_each_input_is_waited_for(route, stall):
    rehearsal, writer, reader = Rehearsal(route), nk.stream(), nk.stream()
    for i, values in enumerate(rehearsal.arrays):
        inputs = list(rehearsal.sources)
        inputs[i] = nk.to_device(np.zeros_like(values))
        nk.synchronize()
        with writer:
            stall(STALL)
            rehearsal.fill(i, inputs[i])
        with reader:
            got = route(inputs)
        same_bits(got, rehearsal.results)


@each_route(plain, slice(2, None, 4))
def test_inputs_may_be_dropped_or_overwritten_at_once(route, stall):
    rehearsal, worker = Rehearsal(route), nk.stream()
    inputs, junk = uploaded(rehearsal.arrays), [np.zeros_like(each) for each in rehearsal.arrays]
    outs = [blank(each)[1] for each in rehearsal.results]
    nk.synchronize()
    with worker:
        stall(STALL)
        route(inputs, outs)
    first = inputs[0]
    del inputs
    successors = uploaded(junk)
    nk.to_device(junk[0], out=first)
    same_bits(outs, rehearsal.results)
    same_bits(successors, junk)


@pytest.mark.gpu
@each_route(plain)
def test_tensors_that_are_being_written_on_a_side_stream(route, stall):
    """Most are bfloat16, which PyTorch's array interface cannot describe."""
    torch = pytest.importorskip("torch")

    def tensor(x):
        return torch.from_numpy(x.view(f"i{x.itemsize}")).cuda()

    def typed(tensors, likes):
        return [each.view(getattr(torch, like.dtype.name)) for each, like in zip(tensors, likes, strict=True)]

    rehearsal, side = Rehearsal(route), torch.cuda.Stream()
    sources = [tensor(each) for each in rehearsal.arrays]
    for delay in 0, STALL:
        inputs, outs = ([tensor(np.zeros_like(x)) for x in each] for each in (rehearsal.arrays, rehearsal.results))
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            with nk.stream(side):
                stall(delay)
            for each, source in zip(inputs, sources, strict=True):
                each.copy_(source)
            route(typed(inputs, rehearsal.arrays), typed(outs, rehearsal.results))
            same_bits([each.cpu().numpy() for each in outs], rehearsal.results)


LONG_SUMS = {
    "mean": {5: 200_000},
    "rms_norm: aligned": {4096: 200_000},
    "layer_norm: in parts": {},
    "cross_entropy": {6: 50_001},
    "mse_grad": {6: 50_001},
    "sigmoid_focal_loss: summed": {6: 50_001},
    "global_norm: many blocks": {50_001: 500_001},
    "adaptive_avg_pool2d": {3: 1, 9: 900, 11: 1100},
    "interpolate: antialiased": {5: 1, 90: 900, 70: 700},
    "linear: cuBLAS, ReLU": {200: 20_000},
    "matmul: tiled, parts of K": {513: 50_000},
    "matmul: few rows, parts of K": {9001: 50_000},
    "linear: Hopper, parts of K": {8200: 50_000},
    "patch_embed: by rows": {3: 64},
}


@pytest.mark.gpu
@each_route(lambda route: route.name in LONG_SUMS)
def test_long_sums_of_float16(route):
    """Of positive terms. A float16 sum would stop growing at 2,048, or overflow."""
    long = replace(route.resized(LONG_SUMS[route.name]), dtype="float16", values=positive)
    arrays = long.draw()
    long.verify(long(uploaded(arrays)), long.expected(arrays))
