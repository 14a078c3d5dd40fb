"""`conv2d` and `patch_embed`, on each route."""

import itertools

import numpy as np
import pytest
from conftest import SIMULATED
from conv_cases import convolution, normal, placed, take_route
from records import FLOATS, leaky
from support import Placed, forget_plans, noise, workspace
from vision_cases import channels_last, naming, pick

import nbkern as nk
from nbkern import GemmConfig
from nbkern.dtypes import BY_NAME, promote
from nbkern.memory.device_pool import Allocation
from nbkern.reference import convolution as reference
from nbkern.reference.accuracy import check
from nbkern.runtime.kernel import Kernel
from nbkern.vision.conv import choice, columns, direct, few_channels, groups, implicit

ROUTES = "implicit", "columns", "direct"
each_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(autouse=True)
def _no_forced_plans_remain():
    yield
    forget_plans()


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are planned."""
    names, configure = [], Kernel.configure
    monkeypatch.setattr(
        Kernel, "configure", lambda *given: names.append(given[0].function.py_func.__name__) or configure(*given)
    )
    return names


def convolve(x, weight, **keywords):
    """Checks it."""
    got = nk.conv2d(x, weight, **keywords)
    check(got, reference.conv2d(x, weight, **keywords))
    return got


GPU_SHARES = {"implicit": 12, "columns": 12, "direct": 3, "few channels": 2, "groups": 2}


@pytest.mark.parametrize(
    ("route", "share"), [(r, i) for r, n in GPU_SHARES.items() for i in range(1 if SIMULATED else n)]
)
def test_sweep(monkeypatch, route, share):
    """300 on each main route of a GPU, where a share has one type and one epilogue so as to compile less."""
    take_route(monkeypatch, route)
    modules = {"implicit": implicit, "columns": columns, "direct": direct, "few channels": few_channels}
    taken, module = set(), modules.get(route, groups)
    plan = module.plan
    monkeypatch.setattr(module, "plan", lambda *given, **more: taken.add(seed) or plan(*given, **more))
    for seed in itertools.takewhile(lambda _: len(taken) < (10 if SIMULATED else 25), range(100)):
        random, kind = np.random.default_rng([share, seed]), seed if SIMULATED else share
        dtypes = {"implicit": FLOATS[:3], "few channels": FLOATS[1:3], "groups": FLOATS[1:3]}.get(route, FLOATS)
        dtype, (shape, filters, keywords) = dtypes[kind % len(dtypes)], convolution(random, route)
        x, weight = normal(random, shape, dtype), normal(random, filters, dtype, 0.2)
        if kind % 5 in (1, 3):
            keywords["bias"] = normal(random, filters[0], dtype)
        if kind % 5 == 1:
            residual = normal(random, reference.conv2d(x, weight, **keywords).shape, dtype)
            keywords |= {"residual": pick(random, residual, channels_last(residual)), "activation": "relu"}
        with naming(
            seed, dtype, shape, filters, {name: getattr(each, "shape", each) for name, each in keywords.items()}
        ):
            convolve(*placed(random, x, weight), **keywords)
    assert seed < 99


def test_the_reference_is_pytorchs():
    torch = pytest.importorskip("torch")
    for seed in range(100):
        random = np.random.default_rng(seed)
        shape, filters, keywords = convolution(random, None, False)
        arrays = [random.normal(size=each) for each in (shape, filters, filters[0])]
        want = torch.nn.functional.conv2d(*map(torch.tensor, arrays), **keywords)
        check(reference.conv2d(*arrays, **keywords), want.numpy())


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(2, 4, 3, 3), (4, 3, 3)])
def test_the_result_has_the_layout_of_x(last, shape):
    x = nk.copy(nk.to_device(noise(shape)), channels_last=last)
    assert (
        convolve(x, noise((8, 4, 3, 3)), padding="same").strides
        == nk.empty((*shape[:-3], 8, 3, 3), channels_last=last).strides
    )


@each_route
@pytest.mark.parametrize(("dtype", "other"), [("float16", "float32"), ("bfloat16", "float16")])
def test_operands_promote_and_terms_do_not(monkeypatch, route, dtype, other):
    take_route(monkeypatch, route)
    x, weight = noise((1, 32, 3, 4), dtype), noise((8, 16, 2, 2), other, 1)
    got = convolve(x, weight, bias=noise(8, "float64"), residual=[1, 2, 3], groups=2, activation=leaky)
    assert got.dtype == promote((BY_NAME[dtype], BY_NAME[other])) == np.float32


@pytest.mark.parametrize(
    ("route", "dtype", "channels", "groups"),
    [(route, dtype, *each) for route in ROUTES[:2] for dtype in ("float16", "float32") for each in ((20, 1), (32, 2))]
    + [("direct", "float32", 8, 2), ("few channels", "float16", 3, 1), ("few channels", "bfloat16", 5, 1)],
)
def test_nan_and_infinity_reach_only_their_windows(monkeypatch, route, dtype, channels, groups):
    take_route(monkeypatch, route)
    x, weight = noise((2, channels, 4, 9), dtype), noise((8, channels // groups, 3, 3), dtype, 1)
    x[0, 0, 1, 2], x[1, -1, 0, 6], weight[5, 0, 1, 1] = np.nan, np.inf, -np.inf
    convolve(channels_last(x), channels_last(weight), stride=(1, 2), padding=1, groups=groups)


@each_route
def test_the_residual_may_be_out(monkeypatch, route):
    take_route(monkeypatch, route)
    x, weight, residual = (
        noise((2, 32, 3, 3), "float16"),
        noise((8, 16, 3, 3), "float16"),
        noise((2, 8, 3, 3), "float16"),
    )
    for layout in "plain", "window":
        out = Placed(residual, layout)
        nk.conv2d(x, weight, padding=1, groups=2, residual=out.array, out=out.array)
        check(out.array, reference.conv2d(x, weight, padding=1, groups=2, residual=residual))
        out.assert_untouched(outside_only=True)


@each_route
@pytest.mark.parametrize("shape", [(3, 32, 2, 2), (1, 32, 5, 2), (1, 32, 1, 9)])
def test_in_parts(monkeypatch, route, shape):
    """Some parts are all padding."""
    take_route(monkeypatch, route)
    monkeypatch.setattr(choice, "MOST_RESULTS", 70)
    cuts, in_turn = [], choice.in_turn
    monkeypatch.setattr(choice, "in_turn", lambda *given: cuts.append(given) or in_turn(*given))
    x, weight = noise(shape, "float16"), noise((8, 16, 1, 2), "float16")
    padding = (3, 0) if shape[2] == 5 else (0, 2)
    convolve(x, weight, bias=noise(8), padding=padding, groups=2)
    assert cuts


@pytest.mark.parametrize(
    ("shape", "filters", "residual"),
    [((1, 8, 1, 80), (8, 8, 1, 5), None), ((16, 8, 2, 2), (16, 8, 1, 1), (16, 16, 1, 1))],
    ids=["overlapping rows", "a broadcast residual"],
)
def test_workspace_is_bounded(monkeypatch, shape, filters, residual):
    take_route(monkeypatch, "columns")
    monkeypatch.setattr(choice, "MOST_WORKSPACE", 2000)
    monkeypatch.setattr(columns, "_ours", lambda conv, gpu: True)  # cuBLAS has a workspace of its own
    arrays = [each and nk.to_device(channels_last(noise(each, "float16"))) for each in (shape, filters, residual)]
    want, sizes, allocate = reference.conv2d(*arrays[:2], residual=arrays[2]), [], Allocation.__init__
    out = nk.empty(want.shape, "float16", channels_last=True)
    monkeypatch.setattr(Allocation, "__init__", lambda *given: sizes.append(given[1]) or allocate(*given))
    nk.conv2d(*arrays[:2], residual=arrays[2], out=out)
    assert 0 < max(sizes) <= 2000
    check(out, want)


def test_a_long_window_of_equal_terms():
    convolve(np.full((1, 32, 31), 0.1, "f4"), np.full((1, 1, 31, 31), 1 / 961, "f4"))


def test_a_result_too_large_for_the_gpu():
    with pytest.raises(nk.OutOfMemoryError):
        nk.conv2d(nk.zeros((1, 1, 1)), nk.zeros((1, 1, 1, 1)), padding=1 << 22)


def test_planes_and_some_channels_of_a_wider_weight(monkeypatch):
    """The channels-last copy of x has whole rows of windows to gather, and the weight has not."""
    take_route(monkeypatch, "implicit")
    convolve(noise((2, 16, 3, 4), "float16"), nk.to_device(channels_last(noise((8, 32, 2, 2), "float16")))[:, :16])


def test_no_channels_leave_the_terms():
    convolve(np.zeros((2, 0, 3, 3), "f4"), np.zeros((4, 0, 2, 2), "f4"), bias=noise(4), activation="relu")
    assert nk.conv2d(noise((2, 3, 3, 3)), np.zeros((0, 3, 2, 2), "f4")).shape == (2, 0, 2, 2)


def test_integers_and_a_missing_weight_are_refused():
    with pytest.raises(TypeError, match="conv2d: x has type uint8"):
        nk.conv2d(np.zeros((1, 2, 2), "u1"), noise((1, 1, 1, 1)))
    with pytest.raises(TypeError, match="conv2d: weight is None"):
        nk.conv2d(nk.zeros((1, 2, 2)), None)


@pytest.mark.parametrize("last", [False, True])
def test_one_by_one_is_a_plain_product(launched, last):
    x, weight = (nk.copy(nk.to_device(noise(each)), channels_last=last) for each in ((2, 16, 2, 4), (24, 16, 1, 1)))
    launched.clear()
    convolve(x, weight)
    assert set(launched) <= {"tiled_gemm"}


@pytest.mark.parametrize("channels", [16, 24, 64])
def test_channels_last_arrays_are_read_in_place(monkeypatch, launched, channels):
    take_route(monkeypatch, "implicit")
    x, weight = (nk.to_device(channels_last(noise((n, channels, 3, 3), "bfloat16"))) for n in (2, 8))
    launched.clear()
    convolve(x, weight, padding=1)
    assert set(launched) - {"merge_parts"} == {"hopper_gemm"}


@pytest.mark.parametrize(
    "config",
    [GemmConfig(64, 16, 32, stages=2, consumer_warps=4, cluster=2), GemmConfig(64, 32, 64, stages=3, ping_pong=True)],
    ids=["cluster", "ping-pong"],
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_images_with_tiles_of_their_own(monkeypatch, config, dtype):
    """In float32 the pixels are the columns of the product, which a cluster shares."""
    take_route(monkeypatch, "implicit", config)
    monkeypatch.setattr(implicit, "LEAST_PIXELS", 1)
    convolve(noise((2, 32, 3, 8), dtype), noise((8, 32, 2, 1), dtype), padding="same", bias=noise(8))


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("patch", [16, 14] if SIMULATED else [4, 8, 14, 16, 32, 7])
def test_patches(monkeypatch, launched, route, last, patch):
    take_route(monkeypatch, route)
    images, rows, width, channels = (2, 1, 8, 2) if SIMULATED else (5, 9, 200, 3)
    x, weight = (
        noise((images, channels, rows * patch, 4 * patch), "float16"),
        noise((width, channels, patch, patch), "float16"),
    )
    x, weight = (nk.copy(nk.to_device(each), channels_last=last) for each in (x, weight))
    tokens, bias = nk.zeros((images, 1 + 4 * rows, width), "float16"), noise(width, "float16")
    want = reference.patch_embed(x, weight, bias)
    launched.clear()
    check(nk.patch_embed(x, weight, bias), want)
    if route == "implicit" and patch % 16 == 0:
        assert set(launched) - {"merge_parts"} == {"hopper_gemm"}
    nk.patch_embed(x, weight, bias, out=tokens[:, 1:])
    check(tokens, np.pad(want, ((0, 0), (1, 0), (0, 0))))
    check(nk.patch_embed(x[0], weight, bias), want[0])


LAYERS = [
    ((9, 3, 224, 224), 64, 7, 2, 1),
    ((3, 3, 101, 77), 32, 3, 1, 1),
    ((33, 64, 56, 56), 64, 3, 1, 1),
    ((1, 512, 7, 7), 512, 3, 1, 1),
    ((40, 128, 28, 28), 256, 1, 2, 1),
    ((70, 128, 27, 29), 136, 3, 1, 1),
    ((20, 256, 14, 14), 256, 3, 1, 4),
    ((9, 96, 57, 55), 96, 3, 2, 96),
    ((9, 40, 30, 31), 80, 5, 1, 40),
    ((2, 4200, 9, 9), 72, 3, 1, 1),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "last"), [("float16", True), ("float32", False)])
@pytest.mark.parametrize(("shape", "filters", "kernel", "stride", "groups"), LAYERS)
def test_layers_of_real_size(shape, filters, kernel, stride, groups, dtype, last):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    memory = torch.channels_last if last else torch.contiguous_format
    x, weight = (
        torch.randn(each, dtype=getattr(torch, dtype), device="cuda").contiguous(memory_format=memory)
        for each in (shape, (filters, shape[1] // groups, kernel, kernel))
    )
    bias, sliding = weight[:, 0, 0, 0], (stride, kernel // 2, 1, groups)
    want = torch.nn.functional.conv2d(x.double(), weight.double(), bias.double(), *sliding)
    residual = want.flip(1).to(x.dtype).contiguous(memory_format=memory)
    check(nk.conv2d(x, weight, bias, *sliding, residual=residual, activation="relu"), (want + residual).relu().cpu())


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
def test_tf32(monkeypatch, route, arrange):
    """Rounding both operands to 11 bits gives 3e-4, and cutting them off would give 8e-4."""
    take_route(monkeypatch, route)
    x, weight = (
        noise((2, 12, 3, 3) if SIMULATED else (8, 72, 40, 40)),
        noise((8, 12, 3, 3) if SIMULATED else (64, 72, 3, 3), seed=1),
    )
    got = nk.conv2d(arrange(x), arrange(weight), padding=1, precision="tf32")
    check(got, reference.conv2d(x, weight, padding=1), 4e-4)


@pytest.mark.huge
@pytest.mark.parametrize("route", ROUTES[:2])
def test_an_image_of_over_two_billion_elements(monkeypatch, route):
    take_route(monkeypatch, route)
    x, weight, edge = (
        nk.zeros((1, 514, 2048, 2048), "float16"),
        noise((16, 514, 3, 3), "float16"),
        noise((514, 2048, 3), "float16"),
    )
    x[0, :, :, -3:] = edge
    out = nk.empty((1, 16, 2048, 2048), "float16")
    with workspace(below=1 << 30):
        nk.conv2d(x, weight, padding=1, out=out)
    check(out[0, :, :, -2:], reference.conv2d(edge, weight, padding=1)[..., 1:])
    assert float(nk.max(nk.power(out[..., :-4], 2))) == 0


@pytest.mark.parametrize(
    "config",
    [GemmConfig(256, 128, stages=2, cluster=2), GemmConfig(64, 64, stages=3, ping_pong=True)],
    ids=["two steps", "ping-pong"],
)
def test_the_residual_comes_through_the_ring(monkeypatch, config):
    take_route(monkeypatch, "implicit", config)
    x, weight, residual = (
        channels_last(noise(each, "bfloat16")) for each in ((3, 16, 5, 9), (72, 16, 1, 2), (3, 72, 5, 8))
    )
    convolve(x, weight, bias=noise(72), residual=residual, activation="relu")


@pytest.mark.parametrize("width", [8, 24])
def test_small_groups_keep_nan_to_themselves(monkeypatch, launched, width):
    take_route(monkeypatch, "groups")
    x = noise((1, 3 * width, 3, 5), "float16")
    x[0, width, 0, 0] = np.nan
    got = convolve(channels_last(x), noise((3 * width, width, 3, 3), "float16", 1, spread=0.2), padding=1, groups=3)
    assert "small_groups" in launched and np.isnan(got).sum() == 4 * width
