"""The multi-tensor engine, through the operations on lists."""

import numpy as np
import pytest
from conftest import SIMULATED
from support import LAYOUTS, Placed, bits, filled, holds_only, noise, races

import nbkern as nk
from nbkern.dtypes import BY_NAME
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check
from nbkern.runtime.kernel import Kernel

SIZES = (
    [(0,), (), (3, 5), (8200,)] if SIMULATED else [(0,), (), (3, 5), (8192,), (8200,), (100_003,), (2, 0), (64, 1024)]
)


def mixed():
    return [noise(shape, ("float32", "bfloat16")[i % 2], i) for i, shape in enumerate(SIZES)]


@pytest.mark.parametrize("dtype", ["float16", "float64", "float8_e4m3fn"])
def test_cast_many(dtype):
    arrays = mixed()
    got = nk.cast_many(map(nk.to_device, arrays), dtype, scale=0.5)
    assert [type(each) for each in got] == [nk.Array] * len(arrays)
    for result, source in zip(got, arrays, strict=True):
        np.testing.assert_array_equal(bits(result), bits(np.asarray(source.astype("f4") / 2).astype(BY_NAME[dtype])))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("on_device", [True, False], ids=["device", "host"])
def test_layouts(layout, on_device):
    values = noise((6, 12))
    source, out = Placed(values, layout, on_device), Placed(np.zeros((6, 12), "f2"), layout, on_device)
    assert nk.cast_many([values], "float16", out=[out.array])[0] is out.array
    (new,) = nk.cast_many([source.array], "float16")
    assert type(new) is type(source.array)
    for each in new, out.array:
        np.testing.assert_array_equal(each, values.astype("f2"))
    check(nk.global_norm([source.array]), reference.global_norm([values]))
    source.assert_untouched()
    out.assert_untouched(outside_only=True)


def test_outs_may_overlap_inputs():
    a, b, scale = filled(2), filled(3), nk.to_device(np.float32(10))
    nk.cast_many([a, b, scale], "float32", scale=scale, out=[b, a, scale])
    assert holds_only(a, 30) and holds_only(b, 20) and holds_only(scale, 100)
    x = nk.to_device(np.arange(600, dtype="f4"))
    nk.cast_many([x[:-1]], "float32", out=[x[1:]])
    np.testing.assert_array_equal(x[1:], np.arange(599))


@pytest.mark.parametrize("flag", [lambda: nk.zeros((), "bool"), lambda: nk.zeros(1), lambda: np.zeros((), "i4")])
def test_found_inf_is_about_results_and_stays_set(flag):
    found, x = flag(), filled(65519)
    nk.cast_many([x], "float16", found_inf=found)
    assert not found
    for scale in 1.001, 1:
        assert len(nk.cast_many([x], "float16", scale=scale, found_inf=found)) == 1
        assert found.item() == 1


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_one_element_that_is_not_finite(value):
    arrays = [nk.to_device(each) for each in mixed()]
    arrays[3][-1] = value
    found = nk.any_nonfinite(arrays)
    assert (found.shape, found.dtype, bool(found)) == ((), bool, True)
    check(nk.global_norm(arrays[3:]), abs(value))
    assert not nk.any_nonfinite([arrays[3][:-1], nk.to_device([1e300])], out=found)


def test_global_norm():
    got = nk.global_norm([nk.to_device(each) for each in mixed()])
    assert (got.shape, got.dtype) == ((), "f4")
    check(got, reference.global_norm(mixed()))
    for arrays in [noise(9, spread=1e30)], [noise(9, spread=1e-30)], [noise(9, "float64"), noise(9, "float16")]:
        check(nk.global_norm(arrays), reference.global_norm(arrays))


def test_no_elements():
    for arrays in [], [nk.empty((0, 3))]:
        assert float(nk.global_norm(arrays)) == 0
        assert not nk.any_nonfinite(arrays)
        assert [each.shape for each in nk.cast_many(arrays, "float16")] == [each.shape for each in arrays]


def test_in_a_graph():
    arrays, found = [filled(1), filled(1, 7)[1:]], nk.zeros((), "bool")
    with nk.Graph() as graph:
        norm = nk.global_norm(arrays)
        halves = nk.cast_many(arrays, "float16", scale=1 / norm, found_inf=found)
        wrong = nk.any_nonfinite(halves)
    for value in 0, 3:
        arrays[0][...], arrays[1][...] = value, 0
        graph.replay()
        assert bool(wrong) == (value == 0)
    assert holds_only(halves[0], 1 / 8) and bool(found)


@races
def test_lists_wait_for_other_streams(stall, value):
    x, out = filled(0), filled(0)
    with nk.stream():
        stall()
        x[...] = value
    with nk.stream():
        nk.cast_many([x], "float32", out=[out])
    assert holds_only(out, value)


@pytest.mark.gpu
def test_thousands_of_arrays_take_one_launch(monkeypatch):
    configure, launches = Kernel.configure, []

    def counting(kernel, *grid):
        launch = configure(kernel, *grid)
        return lambda *words: (launches.append(kernel), launch(*words))

    ends = np.random.default_rng(0).integers(0, 3000, 5000).cumsum()
    values = noise(ends[-1])
    whole, out = nk.to_device(values), nk.zeros(values.shape, "float16")
    sources, targets = ([x[a:b] for a, b in zip([0, *ends], ends, strict=False)] for x in (whole, out))
    monkeypatch.setattr(Kernel, "configure", counting)
    nk.cast_many(sources, "float16", out=targets)
    assert len(launches) == 1
    np.testing.assert_array_equal(out, values.astype("f2"))
    check(nk.global_norm(sources), reference.global_norm([values]))


def test_bad_input():
    x, out = filled(1), nk.zeros(64, "float16")
    for exception, words, arrays, keywords in [
        (TypeError, "arrays is a.*; it takes a list", x, {}),
        (TypeError, r"arrays\[1\] has type int32", [x, nk.zeros(3, "int32")], {}),
        (TypeError, r"arrays\[1\] is None", [x, None], {}),
        (ValueError, "out has 1 arrays", [x, x], {"out": [out]}),
        (ValueError, r"out\[1\] has shape \(3,\)", [x, x], {"out": [out, nk.zeros(3, "float16")]}),
        (TypeError, r"out\[1\] has type float32", [x, x], {"out": [out, filled(0)]}),
        (ValueError, r"out\[0\] and out\[1\] share memory", [x, x], {"out": [out, out[::-1]]}),
        (ValueError, r"found_inf has shape \(2,\)", [x], {"out": [out], "found_inf": nk.zeros(2)}),
        (ValueError, r"out\[0\] and out\[1\] share memory", [x, x], {"out": [np.zeros(64, "f2")] * 2}),
        (ValueError, r"found_inf and arrays\[0\] share", [x], {"found_inf": x[5]}),
        (ValueError, r"found_inf and out\[0\] share", [x], {"out": [out], "found_inf": out[5]}),
        (TypeError, "scale is None; it takes a number", [x], {"out": [out], "scale": None}),
        (TypeError, "found_inf is a bool", [x], {"out": [out], "found_inf": False}),
    ]:
        with pytest.raises(exception, match=f"cast_many: {words}"):
            nk.cast_many(arrays, "float16", **keywords)
    assert holds_only(out, 0)
    with pytest.raises(TypeError, match="cast_many: dtype is int8"):
        nk.cast_many([x], "int8")
