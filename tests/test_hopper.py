"""The warp-specialized kernel. The simulator runs its source at small tiles, and a GPU at large ones too."""

import dataclasses

import numpy as np
import pytest
from conftest import SIMULATED
from support import LAYOUTS, Placed, needs_hopper, noise, normal

import nbkern as nk
from nbkern import GemmConfig
from nbkern.dtypes import BFLOAT16, FLOAT32
from nbkern.linalg.hopper import cost, dense, float32
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

SMALL = GemmConfig(64, 32, 32, stages=2, producer_warps=1, consumer_warps=4)


_hopper_only = pytest.fixture(needs_hopper, autouse=True)


def product(a, b, config=SMALL, layout="plain", **keywords):
    """Checks it, and that nothing else was written."""
    want = reference.matmul(a, b, **keywords)
    out = Placed(np.full(want.shape, np.nan, keywords.get("out_dtype", a.dtype)), layout)
    nk.matmul(a, b, config=config, out=out.array, **keywords)
    out.assert_untouched(outside_only=True)
    return check(out.array, want)


def among_nans(x, by_columns=False):
    """`x` with aligned rows that end in the middle of a pack, and NaN all around."""
    x = x.T if by_columns else x
    room = np.full((len(x) + 2, x.shape[1] + -x.shape[1] % 16 + 32), np.nan, x.dtype)
    room[1:-1, 16 : 16 + x.shape[1]] = x
    view = nk.to_device(room)[1:-1, 16 : 16 + x.shape[1]]
    return view.T if by_columns else view


@pytest.mark.parametrize("a_turned", [False, True])
@pytest.mark.parametrize("b_turned", [False, True])
def test_transpositions_and_ragged_edges(a_turned, b_turned):
    a, b = normal((67, 75), (75, 40), dtype="float16")
    product(among_nans(a, a_turned), among_nans(b, b_turned))


CONFIGS = [
    GemmConfig(64, 16, 16, stages=1, producer_warps=2, consumer_warps=4),
    GemmConfig(128, 48, 128, stages=3, producer_warps=3, consumer_warps=4),
    GemmConfig(128, 16, 32, stages=2, cluster=2),
    GemmConfig(64, 16, 16, stages=3, cluster=2, ping_pong=True),
    GemmConfig(64, 16, 64, stages=1, consumer_warps=12, ping_pong=True),
]
if not SIMULATED:
    CONFIGS += [
        *cost.candidates(BFLOAT16, False),
        GemmConfig(256, 192, stages=3, cluster=2),
        GemmConfig(128, 208, 16, stages=8, producer_warps=1),
        GemmConfig(192, 256, stages=3, consumer_warps=12),
        GemmConfig(192, 80, 128, stages=2, consumer_warps=12),
    ]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: "-".join(map(str, dataclasses.astuple(config)[:-1])))
def test_configs(config):
    """Every block has several tiles, and the ring does not divide their steps."""
    m, n, k = (140, 40, 72) if SIMULATED else (4100, 3000, 296)
    a, b = normal((m, k), (k, n), dtype="bfloat16")
    product(a, b, config)
    if not SIMULATED:
        product(a[:1, :8], b[:8, :8], config)
        product(a[:, :8], b[:8], config)  # fewer steps than there are parts of the last tile to send


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_and_results_anywhere(layout):
    a, b = normal((19, 21), (21, 24), dtype="bfloat16")
    product(Placed(a, layout).array, Placed(b, layout).array, layout=layout)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((3, 9, 16), (3, 16, 8)), ((9, 16), (2, 16, 8)), ((2, 1, 5, 8), (2, 8, 3))]
)
def test_batches(a_shape, b_shape):
    a, b = normal(a_shape, b_shape, dtype="bfloat16")
    product(a, b, residual=noise(reference.matmul(a, b).shape, "bfloat16"))


@nk.fuse
def softsign(x):
    return x / (1 + abs(x))


@pytest.mark.parametrize(
    ("terms", "keywords"),
    [
        ({"bias": (40,)}, {"activation": "gelu"}),
        ({"bias": (66, 1)}, {"activation": "silu", "out_dtype": "float32"}),
        ({"bias": (), "residual": (66, 40)}, {"activation": softsign, "alpha": -0.5, "out_dtype": "float16"}),
        ({"residual": (66, 40)}, {"activation": "gelu_tanh", "layout": "fortran"}),
    ],
)
def test_epilogues(terms, keywords):
    a, b = normal((66, 32), (32, 40), dtype="bfloat16")
    config = dataclasses.replace(SMALL, tile_n=48, consumer_warps=8, ping_pong=True) if "alpha" in keywords else SMALL
    product(a, b, config, **{name: noise(shape, "float32", 5) for name, shape in terms.items()}, **keywords)


@pytest.mark.parametrize("config", [dataclasses.replace(SMALL, tile_n=80), CONFIGS[1], CONFIGS[3]])
def test_results_by_columns(config):
    a, b, bias, residual = normal((72, 24), (24, 91), (72, 1), (72, 91), dtype="bfloat16")
    product(a, b, config, "fortran", bias=bias, residual=residual if config.stages == 2 else None)


@pytest.mark.gpu
@pytest.mark.parametrize("sides", [(777, 11008, 1032), (4616, 1024, 4096), (1576, 3072, 768), (12608, 3072, 768)])
def test_the_cost_models_choices_for_real_layers(sides):
    m, n, k = sides
    x, weight, bias = normal((m, k), (n, k), n, dtype="bfloat16")
    product(x, weight.T, None, bias=bias, alpha=k**-0.5, activation="silu")


def test_out_is_read_in_step():
    a, b, old = normal((70, 16), (16, 40), (70, 40), dtype="float16")
    out, alpha = nk.to_device(old), nk.to_device(np.float32(0.25))
    nk.matmul(a, b, alpha=alpha, beta=-2, residual=out, activation="relu", config=SMALL, out=out)
    check(out, reference.matmul(a, b, alpha=0.25, beta=-2, residual=old, activation="relu", out=old))


def test_parts_of_k_repeat_their_bits(monkeypatch):
    counts, in_parts = [], dense.in_parts
    monkeypatch.setattr(dense, "in_parts", lambda *given: counts.append(given[1]) or in_parts(*given))
    a, b, bias = normal((9, 1600), (1600, 7), 7, dtype="bfloat16")
    keywords = {"bias": bias, "activation": "relu", "out_dtype": "float32"}
    first, second = (nk.matmul(a, b, config=SMALL, **keywords) for _ in range(2))
    check(first, reference.matmul(a, b, **keywords))
    np.testing.assert_array_equal(first, second)
    assert counts[0] > 1


@pytest.mark.parametrize("types", [("e4m3fn", "e4m3fn"), ("e5m2", "e4m3fn"), ("e5m2", "e5m2")])
def test_fp8(types):
    a, b = noise((20, 75), f"float8_{types[0]}"), noise((75, 24), f"float8_{types[1]}", 1)
    product(among_nans(a), b, out_dtype=BFLOAT16, alpha=0.125)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "config"), [(8, None), (1536, None), (1536, GemmConfig(128, 256))])
def test_long_sums_of_16_bit_operands_keep_float32_accuracy(m, config):
    a, b = (np.abs(each) for each in normal((m, 8192), (8192, 1536), dtype="bfloat16"))
    product(a, b, config, out_dtype=FLOAT32)


@pytest.mark.parametrize("b_type", ["float32", "bfloat16", "float16"])
def test_float32_in_pieces(b_type):
    a, b = noise((2, 20, 43)), noise((43, 24), b_type, 1)
    assert product(a, b, bias=noise(24), layout="offset") < 2e-7


def test_pieces_are_exact():
    x = np.ldexp(noise((20, 24)), np.arange(-152, 40, 8)).astype("f4")
    np.testing.assert_array_equal(nk.matmul(x.T, np.eye(20, dtype="f4"), config=SMALL), x.T)


@pytest.mark.parametrize(("scale_a", "scale_b"), [(1e-41, 1e12), (1e-19, 1e-19), (1e36, 1e-36), (1e18, 1e18)])
def test_float32_over_its_whole_range(scale_a, scale_b):
    side = 17 if SIMULATED else 1024
    product(noise((side, 16), spread=scale_a), noise((16, side), seed=1, spread=scale_b))


@pytest.mark.parametrize("special", [1, np.inf, np.nan, 3.4e38])
def test_float32_keeps_special_values_in_their_places(special):
    a, b = normal((18, 16), (16, 24)) if SIMULATED else normal((1024, 1024), (1024, 1024))
    a[0], b[:, 0], b[5], a[3, 5] = 0, 0, np.sign(b[5]), special
    a[0, :2], b[1, 0], b[5, 0] = (1, 1e-12), 1e12, 0
    old = np.ones((len(a), b.shape[1]), "f4")
    got = nk.matmul(a, b, beta=1, config=SMALL if SIMULATED else None, out=old.copy())
    assert got[0, 0] == pytest.approx(2)
    check(got, reference.matmul(a, b, beta=1, out=old))
    check(got[4:, 1:], reference.matmul(a[4:], b[:, 1:]) + 1)


@pytest.mark.gpu
def test_a_graph_follows_its_float32_inputs_in_and_out_of_range():
    a, b = normal((1024, 1024), (1024, 1024))
    x, y = nk.to_device(a), nk.to_device(b)
    with nk.Graph() as graph:
        result = nk.matmul(x, y)
    for values in a, a * np.float32(1e30), a:
        nk.to_device(values, out=x)
        graph.replay()
        np.testing.assert_array_equal(result, nk.matmul(values, b))
        check(result, reference.matmul(values, b))


@pytest.mark.parametrize("shapes", [((3, 20, 8), (3, 8, 17)), ((45, 8), (8, 37))])
def test_float32_workspace_is_bounded(monkeypatch, shapes):
    sizes, allocation = [], float32.Allocation
    monkeypatch.setattr(float32, "MOST_WORKSPACE", 2500)
    monkeypatch.setattr(float32, "_SHORTEST_HALF", 8)
    monkeypatch.setattr(float32, "Allocation", lambda size: sizes.append(size) or allocation(size))
    a, b = normal(*shapes)
    product(a, b, bias=noise(b.shape[-1]), residual=noise((a.shape[-2], 1)))
    assert len(sizes) > 2 and max(map(sum, zip(sizes[::2], sizes[1::2], strict=True))) <= 2500


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [np.asarray, np.abs])
@pytest.mark.parametrize("k", [64, 1000, 20_000])
def test_float32_is_no_less_accurate_than_sgemm(draw, k):
    side = 4096 if k == 64 else 1056
    a, b = map(draw, normal((side, k), (k, side)))
    want = reference.matmul(a, b)
    assert check(nk.matmul(a, b), want) <= check(nk.matmul(a, b, backend="cublas"), want)


def test_a_sum_too_long_for_the_workspace_is_refused():
    row = nk.zeros(2).restrided((2, 90_000_000), (4, 0))
    with pytest.raises(ValueError, match=r"matmul: config's kernel cannot run float32 2 x 2 x 90000000: K is too long"):
        nk.matmul(row, row.T, config=SMALL)
