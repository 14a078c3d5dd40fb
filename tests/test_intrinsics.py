"""On a GPU, each instruction against its twin. On the simulator, the twins against their definitions."""

import numpy as np
import pytest
from numba import cuda

import nbkern as nk
from nbkern.dtypes import BY_NAME, FLOAT32, FLOAT64, HALVES, INT32, INT64, UINT64
from nbkern.intrinsics import approximate, division, narrow, numbers, shuffle
from nbkern.intrinsics.bits import from_bits, to_bits
from nbkern.intrinsics.convert import round_to_odd, truncate
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.unaligned import load_unaligned
from nbkern.runtime.context import current
from nbkern.runtime.kernel import Kernel

RANDOM = np.random.default_rng(0)
SPECIAL = [0, -0.0, np.inf, -np.inf, np.nan, 448, 465, 57344, 61440, 65520, 1e-40, 2**31, -(2**31), 2**63, 1.0625]
FLOATS = np.append(RANDOM.standard_normal(241) * 2.0 ** RANDOM.integers(-30, 40, 241), SPECIAL)


def run(function, values, result_type):
    """`function` of each value, with one thread for each."""
    size, result_size = values.itemsize, result_type.itemsize
    read, decode, write, encode = load(size, 1), from_bits(values.dtype), store(result_size, 1), to_bits(result_type)

    @cuda.jit
    def apply(words):
        i = cuda.threadIdx.x
        write(words[1] + i * result_size, (encode(function(decode(read(words[0] + i * size)[0]))),))

    source, result = nk.to_device(values), nk.empty(values.shape, result_type)
    Kernel(apply, 2, (), len(values)).configure(1, len(values))(source.address, result.address)
    return nk.to_host(result)


def needs_architecture(oldest):
    if current().device.assumed < round(10 * oldest):
        pytest.skip("the architecture being compiled for lacks the instruction")


def twin(function, values, result_type, *more):
    with np.errstate(all="ignore"):
        return np.array([function.twin(value, *more) for value in values], result_type)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "source", "result", "oldest"),
    [
        (narrow.cvt_f16, FLOAT32, "u2", 7.5),
        (narrow.cvt_f16x2, FLOAT32, "u4", 8.0),
        (narrow.cvt_bf16x2, FLOAT32, "u4", 8.0),
        (narrow.cvt_e4m3x2, FLOAT32, "u2", 8.9),
        (narrow.cvt_e5m2x2, FLOAT32, "u2", 8.9),
        *((truncate(to, of), of, to, 7.5) for to in (INT32, INT64, UINT64) for of in (FLOAT32, FLOAT64)),
    ],
)
def test_conversions_equal_their_twins(function, source, result, oldest):
    needs_architecture(oldest)
    values = FLOATS.astype(source)
    np.testing.assert_array_equal(run(function, values, np.dtype(result)), twin(function, values, result))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "second", "source", "result", "oldest"),
    [
        *((narrow.cvt_pair(half), np.float32(-1.0625), FLOAT32, "u4", 8.0) for half in HALVES),
        (numbers.max_nan, np.float32(1), FLOAT32, "f4", 8.0),
        (numbers.clamp_nan, np.float32(448), FLOAT32, "f4", 8.6),
        *(
            (make(dtype), dtype.type(3), dtype, dtype, 7.5)
            for make in (numbers.fmin, numbers.fmax, numbers.rounded_product)
            for dtype in (FLOAT32, FLOAT64)
        ),
    ],
)
def test_binary_instructions_equal_their_twins(function, second, source, result, oldest):
    needs_architecture(oldest)
    values = FLOATS.astype(source)
    got = run(cuda.jit(device=True)(lambda x: function(x, second)), values, np.dtype(result))
    np.testing.assert_array_equal(got, twin(function, values, result, second))


def test_unaligned_packs():
    values = nk.to_device(np.arange(48, dtype="u2"))
    ends = cuda.jit(device=True)(lambda at: load_unaligned(at, True)[0] + 100 * load_unaligned(at, True)[7])
    starts = np.arange(4, 36)
    np.testing.assert_array_equal(run(ends, values.address + 2 * starts, INT64), starts + 100 * (starts + 7))


def test_float16_decoding():
    patterns = RANDOM.integers(0, 2**16, 256).astype("u2")
    np.testing.assert_array_equal(run(narrow.decode_float16, patterns, FLOAT32), patterns.view("f2").astype("f4"))


def test_round_to_odd():
    got = run(round_to_odd(FLOAT64), np.array([1, 1 + 1e-12, -1 - 1e-12, 1 + 2**-23 + 1e-12, 1e300, 1e-300]), FLOAT32)
    np.testing.assert_array_equal(got, [1, 1 + 2**-23, -1 - 2**-23, 1 + 2**-23, np.finfo("f4").max, 2.0**-149])


@pytest.mark.parametrize(
    ("function", "exact"),
    [(approximate.reciprocal, np.reciprocal), (approximate.exp2, np.exp2), (approximate.root, np.sqrt)],
)
@np.errstate(invalid="ignore")
def test_approximations_are_within_two_units(function, exact):
    values = np.append(RANDOM.uniform(-100, 100, 200), [0, np.inf, -np.inf, np.nan, 1e-40, -140, 3e38]).astype("f4")
    got = run(function, values, FLOAT32)
    np.testing.assert_allclose(got, twin(function, values, FLOAT32), rtol=2.0**-22)
    np.testing.assert_allclose(got[:200], exact(values[:200].astype(float)), rtol=2.0**-22)


@pytest.mark.parametrize("value", [1, 3, 7, 64, 3025, 2**30 + 1, 2**31 - 1, 2**31])
def test_fast_division(value):
    near = [k * value + step for k in (1, 2, (2**31 - 1) // value) for step in (-1, 0)]
    indices = np.clip([0, 2**31 - 1, *near, *RANDOM.integers(0, 2**31, 56)], 0, 2**31 - 1).astype("u4")
    by, divide = tuple(map(np.uint32, division.divisor(value))), division.divide
    if nk.device_info().simulated:
        by = division.divisor(value)
    both = run(cuda.jit(device=True)(lambda i: divide(i, by)[0] << 32 | divide(i, by)[1]), indices, UINT64)
    np.testing.assert_array_equal([both >> 32, both & 0xFFFFFFFF], np.divmod(indices.astype("i8"), value))


@pytest.mark.parametrize("mode", shuffle.SOURCE_LANE)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint64"])
def test_shuffles(mode, dtype):
    values, function = np.arange(64).astype(dtype), getattr(shuffle, f"shuffle_{mode}")
    got = run(cuda.jit(device=True)(lambda x: function(x, 5)), values, BY_NAME[dtype])
    np.testing.assert_array_equal(got, [i // 32 * 32 + shuffle.SOURCE_LANE[mode](i % 32, 5) for i in range(64)])


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_packs_keep_element_order(itemsize):
    count = 16 // itemsize
    read, write = load(itemsize, count), store(itemsize, count)

    @cuda.jit
    def reverse(words):
        write(words[0], read(words[0])[::-1])

    x = nk.to_device(np.arange(1, count + 1, dtype=f"u{itemsize}"))
    Kernel(reverse, 1, (), 1).configure(1, 1)(x.address)
    np.testing.assert_array_equal(x, np.arange(count, 0, -1))
    with pytest.raises(RuntimeError, match="misaligned"):
        read.twin(8)
