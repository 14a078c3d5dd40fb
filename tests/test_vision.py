"""Resizing, normalizing and pooling: seeded sweeps against float64 and PyTorch, and the corners."""

import numpy as np
import pytest
import vision_cases as cases
from conftest import SIMULATED
from records import FLOATS
from support import Placed, bits, noise

import nbkern as nk
from nbkern.memory.walk import nest
from nbkern.reference import vision as reference
from nbkern.reference.accuracy import check
from nbkern.vision.windows import direct, plan, tile, tiling

WINDOWED = "interpolate", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"


@pytest.mark.parametrize("name", [*WINDOWED, "normalize"])
@pytest.mark.parametrize("share", cases.SHARES)
def test_sweep(name, share, monkeypatch):
    for random, dtype in cases.sweep(share, monkeypatch):
        shape = cases.images_shape(random, 11 if SIMULATED else 70)
        x, keywords = noise(shape, dtype, share, mean=1), getattr(cases, name)(random, shape)
        on_device = cases.arranged(random, x)
        got, want = getattr(nk, name)(on_device, **keywords), getattr(reference, name)(x, **keywords)
        with cases.naming(shape, dtype, on_device.strides, keywords):
            check(got, want)
            if not SIMULATED:
                cases.agrees_with_torch(name, on_device, keywords, got)


@pytest.mark.parametrize("name", WINDOWED)
@pytest.mark.parametrize("shape", [(2, 8, 4, 6), (8, 4, 6), (2, 8, 1, 6), (2, 8, 4, 1)])
def test_the_layout_is_kept(name, shape):
    for channels_last in False, True:
        got = getattr(nk, name)(nk.zeros(shape, channels_last=channels_last), 1 if "pool" in name[:8] else 2)
        assert got.strides == nk.empty(got.shape, channels_last=channels_last).strides
        assert not nk.to_host(got).any()


@pytest.mark.parametrize(("mode", "want"), [("nearest", [0, 2]), ("nearest-exact", [1, 3])])
def test_which_pixel_is_nearest(mode, want):
    assert nk.interpolate(np.arange(4.0).reshape(1, 1, 4), (1, 2), mode=mode).ravel().tolist() == want


def test_nearest_rounds_as_float32_does():
    assert nk.interpolate(np.arange(2.0).reshape(1, 1, 2), (1, 82))[0, 0, 41] == 0


@pytest.mark.parametrize(
    ("dtype", "factors"),
    [("uint8", (2, 8)), ("bfloat16", (4, 2)), ("float32", (2, 2)), ("float32", (3, 3)), ("float64", (2, 1))],
)
@pytest.mark.parametrize("arrange", [np.asarray, cases.channels_last])
def test_repeated_pixels(dtype, factors, arrange):
    x = arrange(noise((2, 2, 3, 3), dtype, mean=100, spread=20))
    want = x.repeat(factors[0], 2).repeat(factors[1], 3)
    np.testing.assert_array_equal(bits(nk.interpolate(x, scale_factor=factors)), bits(want))
    out = Placed(np.zeros_like(want), "offset")
    np.testing.assert_array_equal(bits(nk.interpolate(x, scale_factor=factors, out=out.array)), bits(want))
    out.assert_untouched(outside_only=True)


@pytest.mark.parametrize("mode", cases.MODES[1:])
@pytest.mark.parametrize(
    ("channels", "arrange"), [(2, np.asarray), (3, cases.channels_last), (24, cases.channels_last)]
)
def test_bytes_are_rounded_and_clamped(mode, channels, arrange):
    x = arrange(np.random.default_rng(0).choice(np.uint8([0, 255, 77]), (1, channels, 5, 8)))
    got = nk.interpolate(x, (3, 10), mode=mode)
    assert got.dtype == np.uint8
    assert np.abs(got - reference.interpolate(x, (3, 10), mode=mode).clip(0, 255)).max() <= 0.501


@pytest.mark.parametrize("channels", [1, 20])
@pytest.mark.parametrize("mode", cases.MODES[2:])
def test_infinity_reaches_only_what_gives_it_weight(channels, mode):
    x = cases.channels_last(noise((1, channels, 5, 5)))
    x[..., 2, 1], x[..., 4, 4] = np.inf, -np.inf
    got = nk.interpolate(x, 9, mode=mode, align_corners=True)
    np.testing.assert_array_equal(got[..., ::2, ::2], x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("channels", [1, 24])
def test_max_pooling_keeps_nan_and_ignores_padding(dtype, channels):
    x = cases.channels_last(np.tile([0, np.nan, -3, -2, -np.inf, -np.inf], (1, channels, 1, 1))).astype(
        noise(1, dtype).dtype
    )
    got = nk.max_pool2d(x, (1, 2)).astype("f4")
    np.testing.assert_array_equal(got[0, -1, 0], [np.nan, -2, -np.inf])
    assert nk.max_pool2d(x[..., 2:4], 3, 1, 1).max() == -2


def test_averages_of_ones_are_ones():
    assert (nk.avg_pool2d(np.ones((1, 2, 42), "f4"), (1, 41), 1) == 1).all()


@pytest.mark.parametrize("shape", [(5, 3, 7, 7), (2, 3, 4, 4), (1, 2, 1, 1), (1, 1, 17, 19)])
@pytest.mark.parametrize("arrange", [np.asarray, cases.channels_last])
def test_global_pooling(shape, arrange):
    x = arrange(noise(shape, "float16", mean=1))
    for got in nk.adaptive_avg_pool2d(x, 1), nk.avg_pool2d(x, shape[2:]):
        check(got, x.astype(float).mean((2, 3), keepdims=True))


def test_a_single_window_that_is_not_the_plane():
    x = noise((1, 2, 4, 4))
    for keywords in (
        {"kernel_size": 3},
        {"kernel_size": 4, "padding": 1, "count_include_pad": False},
        {"kernel_size": 6, "padding": 1},
    ):
        check(nk.avg_pool2d(x, **keywords), reference.avg_pool2d(x, **keywords))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, (2, 1), (1, 2)])
@pytest.mark.parametrize("arrange", [np.asarray, cases.channels_last])
def test_large_float16_planes_are_summed_in_float32(size, arrange):
    x = arrange(np.random.default_rng(0).random((2, 24, 100, 500)).astype("f2"))
    check(nk.adaptive_avg_pool2d(x, size), reference.adaptive_avg_pool2d(x, size))


@pytest.mark.parametrize(
    ("name", "shape", "keywords"),
    [
        ("interpolate", (1, 1, 2, 700), {"size": (3, 2), "mode": "bicubic", "antialias": True}),
        ("interpolate", (1, 1, 400, 2), {"size": 1, "mode": "bilinear", "antialias": True}),
        ("interpolate", (1, 1, 2, 3), {"size": (1, 600), "mode": "bilinear"}),
        ("interpolate", (1, 1, 3, 3000), {"size": (2, 5), "mode": "bilinear"}),
        ("max_pool2d", (1, 17, 9, 20), {"kernel_size": (9, 19)}),
        ("adaptive_avg_pool2d", (1, 1, 300, 3), {"output_size": (1, 2)}),
    ],
)
def test_extreme_ratios(name, shape, keywords):
    x = cases.channels_last(noise(shape, mean=1))
    check(getattr(nk, name)(x, **keywords), getattr(reference, name)(x, **keywords))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize(
    ("name", "shape", "keywords"),
    [
        ("interpolate", (9, 40, 67, 90), {"size": (150, 302), "mode": "bilinear"}),
        ("interpolate", (3, 3, 1003, 2001), {"size": (411, 777), "mode": "bicubic", "antialias": True}),
        ("interpolate", (1, 2, 3001, 2000), {"size": (3, 70), "mode": "bilinear", "antialias": True}),
        ("interpolate", (300, 70, 5, 6), {"scale_factor": 3}),
        ("max_pool2d", (30, 64, 113, 112), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("adaptive_avg_pool2d", (40, 128, 60, 61), {"output_size": 7}),
    ],
)
def test_arrays_of_many_tiles(name, shape, keywords, dtype):
    x = np.resize(noise(100_003, dtype), shape)
    some = np.s_[:: -max(1, shape[0] - 1), :: -max(1, shape[1] // 5)]
    want = getattr(reference, name)(x[some], **keywords)
    for channels_last in False, True:
        got = getattr(nk, name)(nk.copy(nk.to_device(x), channels_last=channels_last), **keywords)
        check(got[some], want)


@pytest.mark.parametrize(("size", "layout"), [((5, 21), "offset"), ((3, 173), "plain"), ((5, 21), "window")])
def test_staged_results(monkeypatch, size, layout):
    monkeypatch.setattr(tiling, "SPECIALIZED_ELEMENTS", 0)
    monkeypatch.setattr(tiling, "BUSY_BLOCKS", 1e-6)
    x, out = noise((1, 2, 2, 5), "float16"), Placed(np.zeros((1, 2, *size), "f2"), layout)
    chosen, real = [], plan.kernel
    monkeypatch.setattr(plan, "kernel", lambda variant, listed: chosen.append(variant.budget) or real(variant, listed))
    check(nk.interpolate(x, size, mode="bilinear", out=out.array), reference.interpolate(x, size, mode="bilinear"))
    out.assert_untouched(outside_only=True)
    assert chosen == [tile.STAGING]


@pytest.mark.parametrize("arrange", [np.asarray, cases.channels_last])
def test_a_launch_in_pieces(monkeypatch, arrange):
    monkeypatch.setattr(nest, "MOST_ELEMENTS", 20)
    x = nk.to_device(arrange(noise((2, 18, 4, 3))))[..., ::-1]
    launches, real = [], direct.plan_direct
    monkeypatch.setattr(plan, "plan_direct", lambda *given: launches.extend(real(*given)) or launches)
    check(nk.avg_pool2d(x, 2, 1), reference.avg_pool2d(nk.to_host(x), 2, 1))
    assert len(launches) > 2


@pytest.mark.gpu
def test_a_wide_row_is_the_identity():
    x = noise((1, 1, 1, 65536))
    np.testing.assert_array_equal(nk.adaptive_avg_pool2d(x, (1, 65536)), x)


def _upsample_huge(shape, channels_last, mode):
    x = nk.empty(shape, "bfloat16", channels_last=channels_last)
    x[...] = 1
    x[-1] = 2
    got = nk.interpolate(x, scale_factor=2, mode=mode)
    assert float(nk.max(got[:-1])) == 1 and float(nk.mean(got[:-1])) == pytest.approx(1, 1e-5)
    assert float(nk.max(got[-1])) == float(nk.mean(got[-1])) == 2
    del x
    assert float(nk.mean(nk.max_pool2d(got, 3, 2, 1)[-1])) == 2


@pytest.mark.huge
def test_huge_upsampling():
    """One after another, so that they do not fill the GPU."""
    for mode in "nearest", "bilinear":
        for shape, last in ((17, 256, 512, 512), True), ((9, 256, 512, 512), False), ((2048, 256, 8, 8), False):
            _upsample_huge(shape, last, mode)
            nk.empty_cache()


def test_normalize_in_place_and_with_any_statistics():
    x, (mean, std) = noise((2, 3, 4, 5)), np.array([[1, 2, 3], [2, 4, 0.5]])
    want = reference.normalize(x, mean, std)
    for given in (mean, std), (nk.to_device(mean, "float16"), nk.to_device(std[::-1].copy())[::-1]):
        on_device = nk.to_device(x)
        assert nk.normalize(on_device, *given, out=on_device) is on_device
        check(on_device, want)
    check(nk.normalize(x, nk.to_device(mean.reshape(1, 3, 1, 1), "float32"), std.reshape(3, 1, 1)), want)
    check(nk.normalize(x[0], 0.5, [2]), (x[0] - 0.5) / 2)


@pytest.mark.parametrize(
    ("name", "keywords", "exception", "words"),
    [
        ("avg_pool2d", {"kernel_size": 5}, ValueError, r"kernel_size is 5.*fits.*\(4, 6\)"),
        ("avg_pool2d", {"kernel_size": 2, "stride": 0}, ValueError, "stride is 0"),
        ("avg_pool2d", {"kernel_size": 2, "count_include_pad": "no"}, TypeError, "count_include_pad is 'no'"),
        ("adaptive_avg_pool2d", {"output_size": 0}, ValueError, "output_size is 0"),
        ("adaptive_avg_pool2d", {"output_size": (1, 2, 3)}, ValueError, "one or two integers"),
        ("adaptive_avg_pool2d", {"output_size": 1.5}, TypeError, "output_size is 1.5"),
    ],
)
def test_bad_arguments(name, keywords, exception, words):
    with pytest.raises(exception, match=f"{name}: .*{words}"):
        getattr(nk, name)(noise((1, 4, 6)), **keywords)


def test_a_cached_call_does_not_excuse_floats():
    x = nk.zeros((1, 2, 2))
    assert nk.interpolate(x, [4, 4]).shape == nk.interpolate(x, scale_factor=(2.0,)).shape == (1, 4, 4)
    with pytest.raises(TypeError, match=r"size is \(4.0, 4.0\)"):
        nk.interpolate(x, (4.0, 4.0))


def test_bad_images():
    for x, exception, words in [
        (noise((4, 6)), ValueError, r"x has shape \(4, 6\)"),
        (noise((1, 0, 6)), ValueError, r"x has height and width \(0, 6\)"),
        (np.ones((1, 4, 6), int), TypeError, "x has type int64"),
    ]:
        for name in WINDOWED:
            with pytest.raises(exception, match=f"{name}: {words}"):
                getattr(nk, name)(x, 1)
