"""Casts are bit-equal to NumPy's and ml_dtypes'."""

import ml_dtypes
import numpy as np
import pytest
from support import bits

import nbkern as nk
from nbkern.dtypes import BY_NAME

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def numpy_cast(x, dtype):
    with np.errstate(all="ignore"):
        return x.astype(BY_NAME[dtype])


def every(dtype):
    size = BY_NAME[dtype].itemsize
    return np.arange(256**size, dtype=f"u{size}").view(BY_NAME[dtype])


@pytest.mark.parametrize("source", NARROW)
@pytest.mark.parametrize("target", [*NARROW, "float32", "float64"])
def test_every_pattern(source, target):
    np.testing.assert_array_equal(bits(nk.cast(every(source), target)), bits(numpy_cast(every(source), target)))


@pytest.mark.parametrize("target", [*NARROW, "float64"])
def test_float32_at_and_beside_ties(target):
    random = np.random.default_rng(0)
    coarse = random.integers(0, 2**20, 1500, np.uint32) << 12
    coarse[:900] = bits(np.float32(random.standard_normal(900) * 2.0 ** random.integers(-26, 17, 900))) & 0xFFF81000
    x = np.concatenate([coarse, coarse + 1, coarse - 1, [0x7F800001, 0xFFA45600]]).astype(np.uint32).view(np.float32)
    np.testing.assert_array_equal(bits(nk.cast(x, target)), bits(numpy_cast(x, target)))


@pytest.mark.parametrize("target", NARROW)
def test_wide_types_round_once(target):
    step = float(ml_dtypes.finfo(BY_NAME[target]).eps)
    x = np.array([1 + step / 2 + 1e-12, 1 + step / 2, -1 - 1.5 * step + 1e-12, 1e-300, np.nan])
    np.testing.assert_array_equal(nk.cast(x, target).astype(float), [1 + step, 1, -1 - step, 0, np.nan])


def test_integers_round_once():
    got = nk.cast(np.int64([2**40 + 2**32 + 1, 2**40 + 2**32]), "bfloat16").astype(float)
    np.testing.assert_array_equal(got, [2**40 + 2**33, 2**40])


def test_python_numbers():
    assert (nk.cast(300, "uint8", saturate=True), nk.cast(2**70, "float32"), nk.cast(0.1, "float64")) == (
        255,
        2.0**70,
        0.1,
    )


def test_fp8_rounding():
    def cast(value, dtype, **keywords):
        return float(nk.cast(np.float32([value]), dtype, **keywords)[0])

    assert cast(1.0625001, "float8_e4m3fn") == 1.125
    assert cast(1.125, "float8_e5m2") == 1.0
    assert cast(464, "float8_e4m3fn") == 448
    assert np.isnan(cast(465, "float8_e4m3fn"))
    assert cast(465, "float8_e4m3fn", saturate=True) == 448


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", [*NARROW, "float32"])
def test_saturate(source, target):
    largest, huge = float(ml_dtypes.finfo(BY_NAME[target]).max), np.finfo(source).max
    got = nk.cast(np.array([np.inf, -np.inf, huge, np.nan, -1.5], source), target, saturate=True)
    np.testing.assert_array_equal(got.astype(float), [largest, -largest, largest, np.nan, -1.5])


@pytest.mark.parametrize("target", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_saturate_to_integers(target):
    low, high = np.iinfo(target).min, np.iinfo(target).max
    got = nk.cast(np.float32([-1e30, 1e30, np.inf, np.nan, 7.9]), target, saturate=True)
    assert got.tolist() == [low, high, high, 0, 7]
    got = nk.cast(np.int64([-(2**63), 2**63 - 1, 7]), target, saturate=True)
    assert got.tolist() == [low, min(high, 2**63 - 1), 7]


@pytest.mark.parametrize("source", ["bool", "int8", "uint32", "int64", "bfloat16", "float64"])
@pytest.mark.parametrize("target", ["bool", "uint8", "int16", "uint64", "float16", "float32"])
def test_integers_and_bools(source, target):
    x = numpy_cast(np.array([0, 1, 2.7, 100.9, 0.2]), source)
    if x.dtype.kind == "i":
        x[-1] = -3
    np.testing.assert_array_equal(nk.cast(x, target), numpy_cast(x, target), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_ways_to_name_a_type(dtype):
    assert nk.cast([1.0], dtype).dtype == ml_dtypes.bfloat16
