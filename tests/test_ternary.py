"""`linear` on a TernaryWeight. The simulator runs each kernel's source on small shapes, and a GPU on large ones too."""

import operator
from functools import lru_cache

import numpy as np
import pytest
from conftest import SIMULATED
from support import LAYOUTS, Placed, needs_hopper, noise, ternary, ternary_blocks

import nbkern as nk
from nbkern import GemmConfig, TernaryWeight
from nbkern.dtypes import BY_NAME
from nbkern.linalg.recipe import Recipe
from nbkern.linalg.ternary import choice, cost
from nbkern.linalg.ternary.few_rows import Shape
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

TYPES = ["bfloat16", "float16", "float32"]
SMALL = GemmConfig(64, 16, 128, stages=2, producer_warps=1, consumer_warps=4)
KERNELS = {"few rows": {}, "portable": {"backend": "tiled"}, "many rows": {"config": SMALL}}
each_type = pytest.mark.parametrize("dtype", TYPES)


@pytest.fixture(params=KERNELS)
def kernel(request):
    """The keywords that choose it, for up to eight rows."""
    if request.param == "many rows":
        needs_hopper()
    return KERNELS[request.param]


def packed(matrix):
    return TernaryWeight.from_blocks(ternary_blocks(matrix), matrix.shape), matrix


@lru_cache(maxsize=4)
def weights(n, k):
    return packed(ternary(n, k))


def linear(x, pair, *bias, **keywords):
    got = nk.linear(x, pair[0], *bias, **keywords)
    check(got, reference.linear(x, pair[1], *bias, **keywords))
    return got


@each_type
@pytest.mark.parametrize("backend", ["auto", "tiled"])
@pytest.mark.parametrize(
    "rows", [(1, 3), (9,)] if SIMULATED else [range(1, 9), range(9, 18), (33, 257), (4096,)], ids=str
)
def test_rows(dtype, backend, rows):
    n, k = (19, 256) if SIMULATED else (4099, 1408)
    for m in rows:
        got = linear(noise((m, k), dtype), weights(n, k), backend=backend)
        assert (type(got), got.dtype.name) == (np.ndarray, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k"), [(14336, 4096), (4096, 14336), (1, 128), (40, 131_072), (25_001, 2304), (70_001, 256)]
)
def test_shapes(n, k):
    for m in 1, 16, 130:
        linear(nk.to_device(noise((m, k), "bfloat16")), weights(n, k))


@pytest.mark.parametrize(
    ("shape", "across", "splits"),
    [(Shape(1, 2, 2, 2), 2, 1), (Shape(8, 1, 1, 3), 3, 2), (Shape(16, 3, 2, 0, True), 1, 3)],
    ids=str,
)
def test_rings_that_wrap_uneven_tiles_and_parts_of_k(shape, across, splits, monkeypatch):
    if shape.stages:
        needs_hopper()
    monkeypatch.setattr(cost, "shape", lambda *given: (shape, across, splits))
    linear(noise((max(shape.rows - 1, 2), 896), "float16"), weights(37, 896), noise(37))


CONFIGS = [(SMALL, "float32"), (GemmConfig(128, 32, 128, 3, 2, 4), "float16")]
if not SIMULATED:
    CONFIGS += [(each, dtype) for dtype in ("bfloat16", "float32") for each in cost.candidates(BY_NAME[dtype])]
    CONFIGS += [(GemmConfig(128, 64, 128, cluster=2), "float16"), (GemmConfig(64, 48, 128, ping_pong=True), "float16")]


@pytest.mark.parametrize(("config", "dtype"), CONFIGS)
def test_configs(config, dtype):
    """Every block has several tiles."""
    needs_hopper()
    m, n, k = (35, 72, 128) if SIMULATED else (2000, 4104, 1152)
    linear(noise((m, k), dtype), weights(n, k), config=config)


def test_few_tiles_split_k():
    needs_hopper()
    linear(noise((3, 1152), "bfloat16"), weights(9, 1152), noise(9), activation="relu", config=SMALL)


def test_the_whole_epilogue(kernel):
    x, residual, old = (noise(shape, "bfloat16", seed) for seed, shape in enumerate([(5, 128), (5, 24), (5, 24)]))
    (weight, matrix), out = weights(24, 128), nk.to_device(old)
    keywords = {"alpha": nk.to_device(np.float32(0.25)), "beta": 2, "activation": "gelu", "residual": residual}
    assert nk.linear(x, weight, noise(24), out=out, **keywords, **kernel) is out
    check(out, reference.linear(x, matrix, noise(24), out=old, **keywords))
    assert linear(x, (weight, matrix), out_dtype="float32", **kernel).dtype == "float32"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["offset", "fortran", "reversed"] if SIMULATED else LAYOUTS)
def test_any_strides(kernel, layout, dtype):
    x, (weight, matrix) = noise((3, 128), dtype), weights(24, 128)
    placed, out = Placed(x, layout), Placed(np.full((3, 24), np.nan, dtype), layout)
    nk.linear(placed.array, weight, out=out.array, **kernel)
    placed.assert_untouched()
    out.assert_untouched(outside_only=True)
    check(out.array, reference.linear(x, matrix))


@pytest.fixture(params=["as one matrix", "as a batch"])
def batches(request, monkeypatch):
    monkeypatch.setattr(choice, "_TALL", 128 * (request.param == "as one matrix"))
    Recipe.gemm.cache_clear()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_leading_axes(kernel, batches, dtype):
    x = nk.to_device(noise((2, 3, 3, 128), dtype))
    by_columns = nk.copy(x[0].transpose(0, 2, 1)).transpose(0, 2, 1)[1:]
    for view in x[0, 0, 0], x[:, 1, :2], x[:, :2, 0].transpose(1, 0, 2), by_columns, x[:0]:
        assert isinstance(linear(view, weights(24, 128), **kernel), nk.Array)


def test_terms_that_break_up_a_batch(kernel, batches):
    (weight, matrix), x, old = weights(24, 128), noise((2, 3, 128), "float16"), noise((2, 3, 24), "float16", 1)
    out, keywords = Placed(old, "window"), {"beta": -1, "residual": noise((3, 24))}
    nk.linear(x, weight, out=out.array, **keywords, **kernel)
    out.assert_untouched(outside_only=True)
    check(out.array, reference.linear(x, matrix, out=old, **keywords))


def test_in_place():
    x = noise((2, 128), "float16")
    on_device, (weight, matrix) = nk.to_device(x), weights(128, 128)
    nk.linear(on_device, weight, residual=on_device, out=on_device)
    check(on_device, reference.linear(x, matrix, residual=x))


def test_partial_sums_may_pass_the_largest_float16(kernel):
    matrix = np.repeat(np.float32([[4, -4], [-4, 4]]), 128, 1)
    x = np.full((2, 256), 30_000, "f2")
    x[1, -1] = 29_968
    np.testing.assert_array_equal(linear(x, packed(matrix), **kernel), [[0, 0], [128, -128]])


@each_type
def test_special_values_stay_in_their_rows(kernel, dtype):
    x = noise((4, 128), dtype)
    x[0, 3], x[1, 70], x[2, 127] = np.inf, np.nan, -np.inf
    assert np.isfinite(linear(x, weights(24, 128), **kernel)[3].astype("f4")).all()


@pytest.mark.parametrize("largest", [40, 120])
def test_float32_keeps_every_bit(kernel, largest):
    x = np.ldexp(noise((2, 128)), np.linspace(-150, largest, 128, dtype=int)).astype("f4")
    np.testing.assert_array_equal(linear(x, packed(np.eye(128, dtype="f4")[::3]), **kernel), x[:, ::3])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 100])
def test_float32_sums_do_not_drift(m):
    linear(noise((m, 65_536), mean=1), packed(np.abs(ternary(200, 65_536))))


def test_a_graph_keeps_its_weight(kernel):
    matrix, x = ternary(24, 128, 1), nk.zeros((2, 128), "float16")
    weight = packed(matrix)[0]
    with nk.Graph() as graph:
        y = nk.linear(x, weight, **kernel)
    del weight
    packed(-matrix)
    for seed in 1, 2:
        nk.to_device(noise((2, 128), "float16", seed), out=x)
        graph.replay()
        check(y, reference.linear(x, matrix))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64])
def test_a_layer_waits_for_the_one_before(m):
    """Each starts reading its weights while the one before is running."""
    order = np.random.default_rng(0).permutation(4096)
    weight, want = packed(np.eye(4096, dtype="f4")[order])[0], noise((m, 4096), "bfloat16")
    x = nk.to_device(want)
    with nk.Graph() as graph:
        y = x
        for _ in range(50):
            y, want = nk.linear(y, weight), want[:, order]
    graph.replay()
    for _ in range(50):
        x = nk.linear(x, weight)
    for got in x, y:
        np.testing.assert_array_equal(np.asarray(got), want)


@pytest.mark.gpu
def test_tensors():
    torch = pytest.importorskip("torch")
    (weight, matrix), x = weights(4099, 1408), noise((2, 3, 1408), "float16")
    tensor, out = torch.tensor(x).cuda(), torch.empty(2, 3, 4099, dtype=torch.float16, device="cuda")
    assert nk.linear(tensor, TernaryWeight.quantize(torch.tensor(matrix).cuda()), out=out) is out
    check(out.cpu(), reference.linear(x, matrix))
    assert torch.equal(torch.from_dlpack(nk.linear(tensor, weight)), out)


@pytest.mark.huge
def test_more_than_2_31_weights():
    n, k = (1 << 19) + 5, 16384
    matrix, x = ternary(37, k), noise((17, k), "bfloat16")
    weight = TernaryWeight.from_blocks(np.resize(ternary_blocks(matrix), n * k // 128 * 34), (n, k))
    for rows in x[:1], x:
        check(nk.linear(rows, weight)[:, -74:], reference.linear(rows, matrix)[:, np.arange(n - 74, n) % 37])


@pytest.mark.parametrize(
    ("error", "words", "x", "keywords"),
    [
        (ValueError, r"shape \(2, 256\) and weight has shape \(24, 128\)", noise((2, 256)), {}),
        (TypeError, "x has type float64; with a TernaryWeight", np.zeros(128), {}),
        (TypeError, "x has type int8", np.zeros(128, "i1"), {}),
        (TypeError, "out_dtype is float64", noise(128), {"out_dtype": "float64"}),
        (ValueError, "backend is 'cublas'", noise(128), {"backend": "cublas"}),
        (ValueError, "config", noise(128), {"config": GemmConfig()}),
        (ValueError, "bias has shape", noise(128), {"bias": noise(5)}),
    ],
)
def test_bad_input(error, words, x, keywords):
    with pytest.raises(error, match=words):
        nk.linear(x, weights(24, 128)[0], **keywords)


def test_only_linear_takes_one():
    weight = weights(24, 128)[0]
    for call in nk.matmul, operator.matmul, lambda x, w: nk.to_device(x) @ w, lambda x, w: nk.linear(w, x):
        with pytest.raises(TypeError, match=r"linear\(x, weight\)"):
            call(noise(24), weight)
