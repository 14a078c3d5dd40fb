"""Routes that particular sizes, or repeated calls, take for speed."""

import numpy as np
import pytest
from conftest import SIMULATED
from support import filled, holds_only, noise, races, ternary, ternary_blocks

import nbkern as nk
from nbkern.linalg.ternary import choice
from nbkern.reference import operations, vision
from nbkern.reference.accuracy import check
from nbkern.vision import roi_align


def test_cast_many_again_takes_new_values_and_scales():
    arrays, out = [filled(1, 5), filled(2, 3)], [nk.empty(5, "float16"), nk.empty(3, "float16")]
    for scale in 1.0, 1.0, 3.0:
        arrays[0] += 1
        assert nk.cast_many(arrays, "float16", scale=scale, out=out)[1] is out[1]
        assert holds_only(out[0], scale * float(arrays[0][0])) and holds_only(out[1], 2 * scale)
    with pytest.raises(TypeError, match=r"out\[0\] has type float16"):
        nk.cast_many(arrays, "bfloat16", out=out)
    with pytest.raises(ValueError, match="out has 1 arrays"):
        nk.cast_many([*arrays, out[0]], "float16", out=out[1:])


@races
def test_cast_many_again_waits_for_another_stream(stall, value):
    arrays, out = [filled(0)], [nk.empty(64, "float16")]
    nk.cast_many(arrays, "float16", out=out)
    with nk.stream():
        stall()
        arrays[0] += value
    assert holds_only(nk.cast_many(arrays, "float16", out=out)[0], value)


def test_float64_gelu_is_accurate_in_every_element():
    x = np.r_[np.linspace(-37, 9, 150), np.geomspace(1e-300, 1, 9), -np.geomspace(1e-300, 1, 9)]
    np.testing.assert_allclose(nk.gelu(x), operations.gelu(x), rtol=1e-12)


def test_a_tall_float32_x_on_few_ternary_weights(monkeypatch):
    rows = 9 if SIMULATED else 2049
    monkeypatch.setattr(choice, "_VERY_TALL", min(rows, choice._VERY_TALL))
    dense, x, bias = ternary(5, 256), noise((2, rows, 256)), noise(5)
    weight = nk.TernaryWeight.from_blocks(ternary_blocks(dense), dense.shape)
    check(nk.linear(x, weight, bias, activation="silu"), operations.linear(x, dense, bias, activation="silu"))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("channels", "dtype"), [(3, "float32"), (6, "float16"), (7, "float32")])
def test_many_boxes_on_few_channels(channels, dtype, channels_last, monkeypatch):
    monkeypatch.setattr(roi_align, "BUSY_THREADS", 1e-3)
    x, boxes = noise((2, channels, 6, 7), dtype, mean=1), np.float32([[0, 0.5, 1, 4, 3], [1, -1, 0, 2.5, 5]])
    got = nk.roi_align(nk.copy(nk.to_device(x), channels_last=channels_last), boxes, (2, 3))
    check(got, vision.roi_align(x, boxes, (2, 3)))


@pytest.mark.gpu
def test_a_large_float64_product_with_an_epilogue():
    x, weight, bias = noise((70, 1001), "float64"), noise((999, 1001), "float64", 1), noise(999, "float64", 2)
    check(nk.linear(x, weight, bias, activation="relu"), operations.linear(x, weight, bias, activation="relu"))
