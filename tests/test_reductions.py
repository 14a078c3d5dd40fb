"""The reduction engine in every regime, and what is particular to sums and maxima."""

import numpy as np
import pytest
from conftest import SIMULATED
from support import LAYOUTS, Placed, bits, filled, holds_only, noise, races

import nbkern as nk
from nbkern.dtypes import BY_NAME
from nbkern.memory.walk import nest
from nbkern.reduce.engine import geometry, plan
from nbkern.reduce.single import Reduction
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check
from nbkern.runtime.context import current

TOTALS = "sum", "mean", "max", "argmax"
LINEWISE = "softmax", "layer_norm", "rms_norm", "cross_entropy", "mse_grad"


def forget_plans():
    plan.plan.cache_clear()
    Reduction._remembered.cache_clear()


@pytest.fixture
def small_teams(monkeypatch):
    """So that a few thousand elements are streamed, cut into parts, and take several launches."""
    limits = {
        "THREADS": 64,
        "RESIDENT_THREADS": 64,
        "TURNS": (1, 2),
        "FEW_TILES": 2,
        "MOST_TILES": 3,
    }
    for name, value in limits.items():
        monkeypatch.setattr(geometry, name, value)
    monkeypatch.setattr(current().device, "resident_threads", 32)
    monkeypatch.setattr(nest, "MOST_ELEMENTS", 128)
    forget_plans()
    yield
    forget_plans()


def verify(name, values, axis, layout="plain", out_layout=None):
    """One operation along `axis`, with its arrays among guard bytes."""
    keywords, others = {"axis": axis}, []
    if name.endswith("norm"):
        keywords, others = {}, [noise(values.shape[-1], values.dtype.name, i) for i in range(1 + (name[0] == "l"))]
    elif name == "mse_grad":
        keywords, others = {}, [noise(values.shape, values.dtype.name, 1)]
    elif name == "cross_entropy":
        shape, classes = values.shape[:1] + values.shape[2:], values.shape[1]
        labels = np.resize([classes - 1, 0, *np.random.default_rng(0).integers(classes, size=99), -100], shape)
        keywords, others = {"return_grad": True, "reduction": "none"}, [labels]
    x, function = Placed(values, layout), getattr(nk, name)
    want, others = getattr(reference, name)(values, *others, **keywords), [nk.to_device(each) for each in others]
    got = function(x.array, *others, **keywords)
    want, got = (each if isinstance(each, tuple) else (each,) for each in (want, got))
    outs = [Placed(np.zeros(each.shape, each.dtype), out_layout or layout) for each in got]
    function(x.array, *others, **keywords, out=tuple(each.array for each in outs) if outs[1:] else outs[0].array)
    for result, out, wanted in zip(got, outs, want, strict=True):
        check(result, wanted)
        check(out.array, wanted)
        out.assert_untouched(outside_only=True)
    x.assert_untouched()


@pytest.mark.parametrize("seed", range(27 if SIMULATED else 90))
def test_random_shapes(seed, small_teams):
    random, name = np.random.default_rng(seed), (*TOTALS, *LINEWISE)[seed % 9]
    shape = [int(random.choice([1, 2, 3, 4, 8])) for _ in range(random.integers(1, 3))]
    shape.insert(long := random.integers(len(shape) + 1), int(random.integers(1, 3000 // np.prod(shape))))
    shape[long] += -shape[long] % random.choice([1, 8])
    axis = int(random.choice([long, long, random.integers(len(shape))]))
    if name in TOTALS and random.random() < 0.4:
        axis = None if name == "argmax" else tuple(np.flatnonzero(random.random(len(shape)) < 0.7).tolist())
    values = noise(shape, random.choice(["float32", "bfloat16", "float64"]), seed, mean=1)
    verify(name, values, axis, *random.choice([*LAYOUTS, "plain", "offset"], 2))


@pytest.mark.parametrize("name", ["sum", "argmax", "softmax", "layer_norm", "cross_entropy"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 603), 1), ((2, 1801), 1), ((1, 4401), 1), ((150, 16), 0), ((300, 3), 0)],
    ids=["ragged", "streamed", "in parts", "across", "narrow"],
)
def test_each_regime(name, shape, axis, small_teams):
    values = noise(shape, "float16", mean=1)
    if axis == 0 and name in ("layer_norm", "cross_entropy"):
        return verify(name, values.T.copy(), 1, "fortran")
    verify(name, values, axis)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sum", "argmax", *LINEWISE])
@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        ("float32", (1, 3_000_001), 1),
        ("float32", (300_000, 10), 1),
        ("bfloat16", (701, 5123), 1),
        ("float16", (300, 4096), 1),
        ("bfloat16", (140, 50257), 1),
        ("bfloat16", (70, 128_000), 1),
        ("float32", (5, 20_001, 24), 1),
    ],
    ids=str,
)
def test_full_sizes(name, dtype, shape, axis):
    verify(name, noise(shape, dtype, mean=1), axis)


@pytest.mark.parametrize("axes", [(0, 2, 3), (0, 1), (1, 3), (0, 3), ()])
@pytest.mark.parametrize("layout", ["plain", "fortran", "reversed"])
def test_tuples_of_axes(axes, layout):
    verify("mean", noise((3, 4, 2, 18), mean=1), axes, layout)


def test_results_keep_their_axis_order():
    x = nk.zeros((2, 4, 3, 5), channels_last=True)
    assert nk.sum(x, 2).strides == (80, 4, 16)
    assert nk.softmax(x, 1).strides == x.strides


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8", "uint64", "bool"])
def test_argmax_takes_the_first_of_equals(dtype):
    values = np.random.default_rng(0).integers(0, 2, (5, 150)).astype(BY_NAME[dtype])
    values[1], values[2, :-1] = 0, 0
    for axis in 0, 1, None:
        got = nk.argmax(values, axis, keepdims=True)
        assert got.dtype == np.int64
        check(got, reference.argmax(values, axis, keepdims=True))
    assert nk.argmax(values.T[::-1]) == reference.argmax(values.T[::-1])


def test_the_first_nan_is_the_greatest():
    values = np.full((4, 301), -np.inf, "f4")
    values[1, [5, 200, 300]], values[2, [299, 300]], values[3, 0] = (np.inf, np.nan, np.nan), np.inf, np.nan
    check(nk.argmax(values, 1), [0, 200, 299, 0])
    check(nk.max(values, 1), [-np.inf, np.nan, np.inf, np.nan])


def test_axes_are_checked_on_every_call():
    x = nk.zeros((2, 2))
    assert nk.sum(x, (0, 1)).shape == nk.sum(x, (np.array(0), np.int8(1))).shape == ()
    for axes in (0, 1.0), (False, True), ([0],):
        with pytest.raises(TypeError, match="sum: axis is"):
            nk.sum(x, axes)


def test_argmax_takes_one_axis():
    with pytest.raises(TypeError, match=r"argmax: axis is \(0, 1\)"):
        nk.argmax(np.ones((2, 2)), (0, 1))


def test_integers_are_exact():
    assert nk.sum(np.array([2**62, 2**61, 1])) == 2**62 + 2**61 + 1
    assert nk.max(np.full(5, -(2**63))) == -(2**63)
    assert nk.max(np.full(5, -128, "i1")) == -128
    assert nk.sum(np.full(300, 255, "u1")) == 76500
    assert nk.max([False, True]).dtype == bool


def test_nothing_to_reduce():
    empty = np.ones((3, 0), "f2")
    check(nk.sum(empty, 1), np.zeros(3))
    check(nk.mean(empty), np.nan)
    assert nk.max(empty, 0).shape == nk.softmax(empty).shape[1:] == nk.layer_norm(empty).shape[1:] == (0,)
    for function in nk.max, nk.argmax:
        with pytest.raises(ValueError, match=r"max: x has shape \(3, 0\)"):
            function(empty, 1)


def test_sums_of_halves_are_float32():
    x = np.random.default_rng(0).random((2, 3000 if SIMULATED else 50_000)).astype("f2")
    check(nk.mean(x, 1), reference.mean(x, 1))
    assert nk.sum(np.full(4, 60000, "f2")) == 240000


def test_types_that_are_refused():
    with pytest.raises(TypeError, match="sum: x has type float8_e5m2"):
        nk.sum(nk.zeros(3, "float8_e5m2"))
    with pytest.raises(TypeError, match="softmax: x has type int64"):
        nk.softmax([1, 2])


def test_parts_are_merged_in_a_fixed_order():
    x = nk.to_device(noise(20_000 if SIMULATED else 20_000_000))
    assert len({int(bits(nk.sum(x))) for _ in range(2 if SIMULATED else 50)}) == 1


def test_a_workspace_belongs_to_its_graph(small_teams):
    x = filled(1, 3000)
    with nk.Graph() as graph:
        total = nk.sum(x)
    for value in 2, 3:
        x[...] = value
        graph.replay()
        assert float(nk.sum(x + 1)) == 3000 * (value + 1)
        assert float(total) == 3000 * value


@races
def test_a_reduction_waits_for_another_stream(stall, value):
    x = filled(0)
    with nk.stream():
        stall()
        x[...] = value
    assert holds_only(nk.mean(x), value)


@pytest.mark.huge
def test_huge_lines():
    x = nk.empty(2**32 + 77, "bfloat16")
    x[...], x[-5] = 0.1, 2
    tenth = float(x[0])
    check(nk.sum(x), tenth * (x.size - 1) + 2)
    check(nk.mean(x[: 2**32].reshape(-1, 8), 0), np.full(8, tenth))
    assert int(nk.argmax(x)) == x.size - 5
    check(nk.cross_entropy(x, x.size - 5), np.log1p((x.size - 1) * np.exp(tenth - 2)))


@pytest.mark.huge
def test_huge_numbers_of_lines():
    x = nk.zeros((2**31 + 9, 2), "uint8")
    x[-1, 1] = 7
    greatest = nk.max(x, 1)
    assert int(greatest[-1]) == int(nk.sum(greatest)) == 7
