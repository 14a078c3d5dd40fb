"""`Array` and allocation."""

import base64
import copy
import operator
import pickle

import numpy as np
import pytest
from numba import cuda
from support import bits

import nbkern as nk
from nbkern.dtypes import BY_NAME
from nbkern.memory import device_pool, host_pool
from nbkern.memory.layout import layout
from nbkern.methods import load_array

VALUES = np.arange(120, dtype="f4").reshape(2, 3, 4, 5)


def random_key(random, shape):
    def one(length):
        start, stop = (random.choice([None, *range(-length - 1, length + 2)]) for _ in range(2))
        return (
            int(random.integers(-length, length))
            if random.random() < 0.3
            else slice(start, stop, random.choice([None, 2, -1]))
        )

    key = [one(length) for length in shape[: random.integers(len(shape) + 1)]]
    key.insert(random.integers(len(key) + 1), None)
    return (*key, ...)


def test_attributes():
    x = nk.to_device(VALUES)
    assert (x.shape, x.strides, x.dtype, x.size, x.nbytes, x.ndim, len(x)) == (
        VALUES.shape,
        VALUES.strides,
        "f4",
        120,
        480,
        4,
        2,
    )
    assert repr(x) == "nbkern.Array(shape=(2, 3, 4, 5), dtype=float32)"
    assert (x[1, 2, 3, 4].item(), float(x[0, 0, 0, 1:2]), int(x[..., 2][0, 0, 0]), bool(x[0, 0, 0, 0])) == (
        119,
        1,
        2,
        False,
    )
    assert [row.shape for row in x] == [(3, 4, 5)] * 2
    with pytest.raises(ValueError, match="not one number"):
        x.item()


def test_slices_and_reshapes_are_numpys():
    random, x = np.random.default_rng(0), nk.to_device(VALUES)
    for _ in range(150):
        key = random_key(random, VALUES.shape)
        axes = random.permutation(VALUES[key].ndim) if random.random() < 0.4 else range(VALUES[key].ndim)
        want, got = VALUES[key].transpose(axes), x[key].transpose(axes)
        np.testing.assert_array_equal(np.asarray(got), want, strict=True)
        if want.size:
            first = int(random.choice([n for n in range(1, want.size + 1) if want.size % n == 0]))
            np.testing.assert_array_equal(
                np.asarray(got.reshape(first, 1, -1)), want.reshape(first, 1, -1), strict=True
            )
            assert (got.reshape(first, 1, -1).owner is x.owner) == np.shares_memory(want.reshape(first, 1, -1), VALUES)


def test_bad_views():
    x = nk.empty((2, 3))
    for exception, action in [
        (IndexError, lambda: x[2]),
        (IndexError, lambda: x[0, 0, 0]),
        (TypeError, lambda: x[[0, 1]]),
        (TypeError, lambda: x[True]),
        (ValueError, lambda: x.reshape(4, -1)),
        (ValueError, lambda: x.reshape(-1, -1)),
        (ValueError, lambda: x.transpose(0, 0)),
        (ValueError, lambda: np.asarray(x, copy=False)),
    ]:
        with pytest.raises(exception):
            action()


def test_assignment():
    want, got = VALUES.copy(), nk.to_device(VALUES)
    for x in want, got:
        x[:, 0] = 1
        x[0, 1, :, ::2] = np.int8([[[1, 2, 3]]])
        x[1, 1:] = x[1, :-1]
        x[0, 2] += 2.5
        x[1, 2, 3] = [5, 4, 3, 2, 1]
    np.testing.assert_array_equal(got, want)
    with pytest.raises(ValueError, match=r"has shape \(5,\)"):
        got[0, 0, 0] = np.ones(4)
    with pytest.raises(ValueError, match="is 300; with uint8"):
        nk.zeros(2, "uint8")[0] = 300


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul", "lt", "ge", "eq", "ne"])
def test_operators(name):
    apply, a, b = getattr(operator, name), np.float32([[1, 2], [4, 8]]), np.float32([[2, 2], [1, 4]])
    for got in apply(nk.to_device(a), nk.to_device(b)), apply(nk.to_device(a), b), apply(a, nk.to_device(b)):
        np.testing.assert_allclose(np.asarray(got), apply(a, b), rtol=1e-6, strict=True)
    if hasattr(operator, "i" + name):
        x = nk.to_device(a)
        assert getattr(operator, "i" + name)(x, b) is x
        np.testing.assert_allclose(x, apply(a, b), rtol=1e-6)


def test_in_place_operators_across_types_and_places():
    host = alias = np.float32([1, 2])
    x = nk.to_device(host)
    host += x
    x /= np.float64(4)
    x -= [1, 1]
    assert type(np.float32(2) * x) is nk.Array
    np.testing.assert_array_equal([alias, x], np.float32([[2, 4], [-0.75, -0.5]]), strict=True)
    counts = nk.zeros(2, "int32")
    with pytest.raises(TypeError, match="the result has type float64"):
        counts += 0.5


@pytest.mark.parametrize(
    ("values", "other"),
    [
        (np.float16([0.1, 0.2]), 0.1),
        (np.int64([2**53 + 1, -1]), np.uint64([2**53, 2**64 - 1])),
        (np.uint8([0, 255]), 300),
        (np.uint64([0, 2**64 - 1]), -1),
        (np.uint64([0, 2**64 - 1]), 2**64 - 1),
        (np.array([True, False]), 1),
    ],
)
def test_comparisons_are_numpys(values, other):
    for compare in operator.eq, operator.lt:
        np.testing.assert_array_equal(compare(nk.to_device(values), other), compare(values, other))


def test_unary_operators_and_copies():
    x = nk.to_device(np.float32([-1, 2]))
    np.testing.assert_array_equal([-x, abs(x), 1 - x, x.astype("int8")], [[1, -2], [1, 2], [2, -1], [-1, 2]])
    for duplicate in x.copy(), copy.copy(x), copy.deepcopy(x):
        duplicate += 1
        np.testing.assert_array_equal([x, duplicate], [[-1, 2], [0, 3]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "bool"])
def test_pickling(dtype):
    values = VALUES.astype(BY_NAME[dtype]).transpose(0, 3, 1, 2)
    for each in values, values[0, 0, 0, 0, ...], values[:0]:
        back = pickle.loads(pickle.dumps(nk.to_device(each)))
        assert (type(back), back.dtype) == (nk.Array, each.dtype)
        np.testing.assert_array_equal(bits(back), bits(each), strict=True)
    assert pickle.loads(pickle.dumps(nk.to_device(values))).strides == values.strides


def test_a_stored_pickle_opens():
    stored = """
        gASVzwAAAAAAAACMDm5ia2Vybi5tZXRob2RzlIwKbG9hZF9hcnJheZSTlChLAYwIYmZsb2F0MTaUSwFLAIaUjBZudW1weS5fY29y
        ZS5tdWx0aWFycmF5lIwMX3JlY29uc3RydWN0lJOUjAVudW1weZSMB25kYXJyYXmUk5RLAIWUQwFilIeUUpQoSwFLAksDhpRoCIwF
        ZHR5cGWUk5SMAnUylImIh5RSlChLA4wBPJROTk5K/////0r/////SwB0lGKJQwwAAIA/AEBAQIBAoECUdJRidJRSlC4=
    """
    array = pickle.loads(base64.b64decode(stored))
    assert (array.dtype.name, array.strides) == ("bfloat16", (2, 6))
    np.testing.assert_array_equal(np.asarray(array, float), [[0, 3], [1, 4], [2, 5]])
    with pytest.raises(ValueError, match="format 2"):
        load_array(2)


def test_goes_into_a_users_kernel():
    @cuda.jit
    def double(x):
        x[cuda.threadIdx.x, 1] *= 2

    x = nk.to_device(np.ones((4, 3), "f4")) + 1
    double[1, 4](x)
    np.testing.assert_array_equal(x + 1, [[3, 5, 3]] * 4)


def test_new_arrays():
    assert (nk.empty(3).shape, nk.empty(3).dtype, nk.empty(()).shape) == ((3,), np.float32, ())
    assert nk.empty((2, 3, 4, 5), "float16", channels_last=True).strides == (120, 2, 30, 6)
    assert nk.pinned_empty((3, 4, 5), np.uint8, channels_last=True).strides == (1, 15, 3)
    np.testing.assert_array_equal(np.asarray(nk.zeros((2, 7), int)), np.zeros((2, 7), int), strict=True)
    assert nk.zeros((0, 3)).copy_to_host().shape == (0, 3)
    for exception, arguments in (
        (ValueError, [-1]),
        (TypeError, [2.5]),
        (TypeError, [2, "text"]),
        (TypeError, [2, None]),
    ):
        with pytest.raises(exception, match="empty: "):
            nk.empty(*arguments)


def test_dropped_blocks_are_reused_and_few_are_held_back():
    nk.empty_cache()
    address = nk.empty(1234).address
    first, second = nk.empty(1234), nk.empty(1234)
    assert first.address == address != second.address
    for size in range(1, 300):
        batch = [nk.empty(size) for _ in range(1 + size % 12)]
        assert len({each.address for each in batch}) == len(batch)
    assert len(device_pool._spares) <= device_pool.MOST_SPARE_SIZES + 2
    nk.empty_cache()
    assert not device_pool._spares


def test_running_out_of_memory_is_not_the_end():
    for size in nk.device_info().total_memory * 2, 2**80:
        with pytest.raises(nk.OutOfMemoryError, match="MiB are free"):
            nk.empty(size, "uint8")
    with pytest.raises(nk.OutOfMemoryError, match="cannot pin"):
        nk.pinned_empty(host_pool.RAM, "uint8")
    assert nk.add(1, 2) == 3


def test_self_overlap_is_judged_exactly():
    random = np.random.default_rng(0)
    for _ in range(300):
        shape, strides = (tuple(map(int, random.integers(*limits, 3))) for limits in ((1, 4), (-7, 8)))
        offsets = [np.dot(index, strides) for index in np.ndindex(shape)]
        assert layout(shape, strides, BY_NAME["uint8"], 0).overlaps_itself() == (len(set(offsets)) < len(offsets))
