"""FP8 operands, on each backend."""

import numpy as np
import pytest
from conftest import SIMULATED
from support import Placed, noise

import nbkern as nk
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check
from nbkern.runtime.context import current

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
each_backend = pytest.mark.parametrize("backend", ["auto"] if SIMULATED else ["cublas", "tiled", "nbkern"])


def has_fp8():
    return SIMULATED or current().device.assumed >= 89


@pytest.fixture
def fp8():
    if not has_fp8():
        pytest.skip("needs compute capability 8.9")


@each_backend
@pytest.mark.parametrize("types", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E5M2)])
def test_types_and_shapes(fp8, backend, types):
    for a_shape, b_shape in ((5, 19), (19, 7)), ((2, 16, 32), (2, 32, 16)):
        got = nk.matmul(a := noise(a_shape, types[0]), b := noise(b_shape, types[1], 1), backend=backend)
        assert got.dtype == "bfloat16"
        check(got, reference.matmul(a, b))


@each_backend
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_every_keyword(fp8, backend, activation):
    x, weight, bias, old = (
        noise((9, 48), E4M3),
        noise((16, 48), E4M3, 1),
        noise(16, "bfloat16"),
        noise((9, 16), "bfloat16"),
    )
    weight[3, 4] = np.nan
    out, scale = Placed(old, "window"), nk.to_device(np.float32([1, 0.375]))[1]
    nk.linear(x, weight, bias, alpha=scale, beta=2, activation=activation, backend=backend, out=out.array)
    check(out.array, reference.linear(x, weight, bias, alpha=0.375, beta=2, activation=activation, out=old))
    out.assert_untouched(outside_only=True)


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [np.asarray, np.abs])
def test_long_sums_are_promoted(fp8, draw):
    """FP8 tensor cores sum in about 14 bits, so the measure is cuBLAS's error, with its promotion on."""
    x, weight = (draw(noise((1536, 16384), E4M3, seed)) for seed in range(2))
    want = reference.linear(x, weight)
    ours, theirs = (
        check(nk.linear(x, weight, out_dtype="float32", backend=each), want, 1) for each in ("nbkern", "cublas")
    )
    assert ours <= max(1.25 * theirs, 5e-6)


def test_refusals():
    with pytest.raises(TypeError, match="a has type float8_e4m3fn and b float16; it takes FP8 for both or for neither"):
        nk.matmul(noise((3, 3), E4M3), noise((3, 3), "float16"))
    if not has_fp8():
        with pytest.raises(TypeError, match=r"FP8 takes compute capability 8\.9"):
            nk.matmul(noise((3, 3), E4M3), noise((3, 3), E4M3))
