"""Softmax and the norms, where plain formulas fail."""

import numpy as np
import pytest
from support import bits, noise

import nbkern as nk
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

each_norm = pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])


def verify(name, *args, **keywords):
    check(getattr(nk, name)(*args, **keywords), getattr(reference, name)(*args, **keywords))


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_softmax_of_large_and_masked_logits(dtype):
    x = noise((6, 150), dtype, spread=4)
    x[0] += 1e4
    x[1] -= 1e4
    x[2, ::2], x[3, :-1], x[4, 0] = -np.inf, -np.inf, np.finfo(dtype).min
    for row, got in zip(x, nk.softmax(x), strict=True):
        check(got, reference.softmax(row))
    assert not nk.softmax(x)[2, ::2].any()


def test_softmax_limits():
    inf, nan = np.inf, np.nan
    got = nk.softmax(
        np.array([[inf, 0, -inf], [inf, inf, 3e38], [-inf, -inf, -inf], [0, nan, inf], [3e38, -3e38, 0]], "f4")
    )
    np.testing.assert_array_equal(got, [[1, 0, 0], [0.5, 0.5, 0], [nan] * 3, [nan] * 3, [1, 0, 0]])


def test_equal_logits_get_equal_bits():
    x = noise(1203)
    x[::3] = 0.7
    assert len(set(bits(nk.softmax(x))[::3])) == 1


@pytest.mark.parametrize(
    ("dtype", "mean", "spread"),
    [
        ("float32", 1e4, 1e-2),
        ("float32", -1e7, 1),
        ("float32", 1e30, 1e24),
        ("float16", 1e3, 1),
        ("float64", 1e12, 1e-2),
    ],
)
def test_a_mean_that_dwarfs_the_spread(dtype, mean, spread):
    verify("layer_norm", noise((2, 777), dtype, mean=mean, spread=spread))


@pytest.mark.parametrize("value", [1.1, 12345678, -3e30])
def test_a_line_that_is_constant_but_for_one_bit(value):
    x = np.full(1003, value, "f4")
    x[500] = np.nextafter(x[500], np.float32(0))
    verify("layer_norm", x)


@each_norm
@pytest.mark.parametrize("place", [0, 4, -1])
def test_one_outlier(name, place):
    x = noise((2, 1001))
    x[:, place] = 1e4
    verify(name, x)


@each_norm
@pytest.mark.parametrize(
    ("dtype", "spread", "eps"),
    [
        ("float32", 5e37, 1e-5),
        ("bfloat16", 1e25, 1e-5),
        ("float32", 1e-30, 0),
        ("float32", 1e-30, 1e-5),
        ("float32", 1e-25, 1e-50),
        ("float16", 1e4, 1e-5),
    ],
)
def test_squares_neither_overflow_nor_vanish(name, dtype, spread, eps):
    verify(name, noise((2, 100), dtype, spread=spread), eps=eps)


@each_norm
def test_float64_has_its_whole_range(name):
    x = noise((2, 50), "float64")
    for scale in 2.0**1000, 2.0**-1000:
        check(getattr(nk, name)(x * scale, eps=0), getattr(reference, name)(x, eps=0))


@pytest.mark.parametrize("length", [1, 7, 300])
def test_constant_rows_become_the_bias(length):
    x, bias = np.array([[0], [0.1], [-12345.678], [1e30], [1e-30]], "f4").repeat(length, 1), noise(length)
    np.testing.assert_array_equal(nk.layer_norm(x, None, bias), np.broadcast_to(bias, x.shape))


@each_norm
def test_limits_and_nan_stay_in_their_rows(name):
    x = noise((3, 16))
    x[0, 3], x[1, 5] = -np.inf, np.nan
    verify(name, x)


@each_norm
@pytest.mark.parametrize("length", [64, 1203])
def test_weights_do_not_promote(name, length):
    x, weight = noise((3, length), "bfloat16"), noise(2 * length + 1, "float64")
    for each in weight[:length], weight[1::2].astype("f4"), nk.to_device(weight, "float16")[1 : length + 1]:
        assert getattr(nk, name)(x, each).dtype == x.dtype
        verify(name, x, each)


def test_out_may_be_the_weight():
    x, weight = noise((3, 40)), noise(40)
    out = nk.to_device(np.stack([weight] * 3))
    check(nk.rms_norm(nk.to_device(x), out[0], out=out), reference.rms_norm(x, weight))


@pytest.mark.huge
def test_huge_rms_norm():
    x = nk.zeros((2**23 + 16, 256), "bfloat16")
    x[-1] = 1
    normed = nk.rms_norm(x, out=x)
    assert (nk.to_host(normed[-1]) == 1).all()
    assert float(nk.sum(normed)) == 256


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax"])
def test_defaults_are_those_of_torch(name):
    torch = pytest.importorskip("torch")
    x = noise((3, 20), "float64", spread=0.01)
    more = {"softmax": [-1], "layer_norm": [(20,)], "rms_norm": [(20,), None, 1e-6]}[name]
    check(getattr(nk, name)(x), getattr(torch.nn.functional, name)(torch.from_numpy(x), *more))
