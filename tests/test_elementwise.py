"""Types, places and numbers particular to the elementwise operations."""

import enum
import itertools

import numpy as np
import pytest

import nbkern as nk
from nbkern.dtypes import BFLOAT16
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

TYPES = ["bool", "uint8", "int16", "int64", "float16", "float32"]


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(TYPES, 2)))
def test_arrays_promote_as_in_numpy(first, second):
    a, b = np.array([0, 1, 100]).astype(first), np.array([7, 1, 120]).astype(second)
    np.testing.assert_array_equal(nk.multiply(a, b), a * b, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32"])
@pytest.mark.parametrize("scalar", [True, 3, 0.5, np.int16(3), np.float64(0.5), np.array(2, "f4"), [1, 2, 3]], ids=repr)
def test_scalars_promote_as_in_numpy(dtype, scalar):
    x = np.array([0, 1, 100]).astype(dtype)
    np.testing.assert_array_equal(nk.add(x, scalar), x + scalar, strict=True)


@pytest.mark.parametrize(
    ("other", "want"), [("float16", "float32"), ("int8", "bfloat16"), ("int16", "float32"), ("float64", "float64")]
)
def test_bfloat16_promotes_like_float16(other, want):
    assert nk.add(np.ones(2, BFLOAT16), np.ones(2, other)).dtype.name == want


def test_scalars_keep_their_precision_and_range():
    np.testing.assert_array_equal(nk.multiply(np.float16([2**-10]), 2.0**20), [1024])
    np.testing.assert_array_equal(nk.add(np.float32([0]), -1e300), [-np.inf])
    np.testing.assert_array_equal(nk.add(np.float64([0]), 0.1), [0.1])
    np.testing.assert_array_equal(nk.add(np.uint64([1]), 2**64 - 2), np.uint64([2**64 - 1]))
    np.testing.assert_array_equal(nk.add(np.int8([1]), enum.IntEnum("Count", "one two").two), np.int8([3]), strict=True)
    assert nk.add(1, 2.5) == 3.5


def test_a_cached_call_takes_a_new_scalar():
    x = nk.to_device(np.int8([1, 2]))
    assert [np.asarray(nk.add(x, n)).tolist() for n in (1, -2)] == [[2, 3], [-1, 0]]
    with pytest.raises(ValueError, match=r"add: b is 300; with int8 .* -128 to 127"):
        nk.add(x, 300)


def test_side_arguments_do_not_promote():
    got = nk.bias_add(np.float16([[-60000]]), np.float64([70000.0]))
    np.testing.assert_array_equal(got, np.float16([[10000]]), strict=True)
    np.testing.assert_array_equal(
        nk.bias_add(np.int8([[-5, 5]]), [1, 2], activation="relu"), np.int8([[0, 7]]), strict=True
    )
    with pytest.raises(TypeError, match="bias_add: x has type int8"):
        nk.bias_add(np.int8([[1]]), [0.5])


def test_integer_powers():
    with pytest.raises(ValueError, match="power: b has the value -1"):
        nk.power(np.int32([2]), -1)
    got = nk.power(nk.to_device(np.int32([2, 1, -1, -1, 3])), nk.to_device(np.int32([-1, -3, -3, -2, 21])))
    np.testing.assert_array_equal(got, [0, 1, -1, 1, np.int32([3])[0] ** np.int32([21])[0]])
    np.testing.assert_array_equal(nk.power(np.float32([2, -2]), -1), [0.5, -0.5])


@pytest.mark.parametrize("exponent", [1, 2, 3, 4, -1, -2, 0.5, -0.5])
def test_short_powers(exponent):
    x = np.float32([0, -0.0, 2, -3, np.inf, -np.inf, np.nan])
    check(nk.power(x, exponent), reference.power(x, exponent))


def test_refused_types():
    with pytest.raises(TypeError, match="subtract: .*bool"):
        nk.subtract([True], [False])
    with pytest.raises(TypeError, match="add: a has type float8_e5m2.*cast"):
        nk.add(nk.zeros(2, "float8_e5m2"), 1)
    with pytest.raises(TypeError, match="add: b is None"):
        nk.add([1], None)
    with pytest.raises(TypeError, match="exp: x is a masked array"):
        nk.exp(np.ma.array([1.0], mask=True))
    with pytest.raises(ValueError, match="exp: x is not an array"):
        nk.exp([[1], [1, 2]])


def test_the_result_lives_with_the_first_array():
    host, device = np.ones(3), nk.to_device(np.ones(3))
    assert type(nk.add(host, device)) is np.ndarray
    assert type(nk.add(device, host)) is nk.Array
    assert type(nk.axpy(np.float64(2), device, host)) is nk.Array


def test_the_result_keeps_the_axis_order():
    x = np.ones((2, 4, 5, 3), "f4").transpose(0, 3, 1, 2)
    for place in np.asarray, nk.to_device:
        assert nk.relu(place(x)).strides == x.strides
        assert nk.add(place(x[:1, :, :1, :1]), place(x)).strides == x.strides
        assert nk.bias_add(place(x), [1, 2, 3]).strides == x.strides
        assert nk.cast(place(x), "int32").strides == x.strides
        assert nk.copy(place(x)).strides == x.copy().strides
        assert nk.copy(place(x.copy()), channels_last=True).strides == x.strides


def test_inputs_broadcast_to_out():
    np.testing.assert_array_equal(nk.add(np.float32([1, 2]), 1, out=nk.empty((2, 2))), [[2, 3], [2, 3]])


@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu"])
@pytest.mark.parametrize("middle", [-5, -2, 0, 3])
def test_activations_are_accurate_in_each_range(name, middle):
    x = np.linspace(middle - 1, middle + 1, 101, dtype="f4")
    check(getattr(nk, name)(x), getattr(reference, name)(x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_limits(activation, dtype):
    largest = np.finfo(dtype).max
    x = np.array([[-np.inf, -largest, 0, largest, np.inf, np.nan]], dtype)
    np.testing.assert_array_equal(nk.bias_add(x, [0], 0, activation), [[0, 0, 0, largest, np.inf, np.nan]])


def test_concatenate_promotes():
    got = nk.concatenate([nk.to_device(np.int8([1])), np.float16([2.5]), np.ones(1, BFLOAT16)])
    np.testing.assert_array_equal(np.asarray(got), np.float32([1, 2.5, 1]), strict=True)
    with pytest.raises(ValueError, match="concatenate: arrays is empty"):
        nk.concatenate([])
