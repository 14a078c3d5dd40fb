"""`clip_loss`, on stored panels and on Hopper's tiles."""

import numpy as np
import pytest
from conftest import SIMULATED
from support import LAYOUTS, Placed, bits, forget_plans, needs_hopper, noise, workspace

import nbkern as nk
from nbkern.dtypes import BY_NAME
from nbkern.reference import convolution as reference
from nbkern.reference.accuracy import check
from nbkern.vision.clip import loss, panels, tiles

HALVES = "float16", "bfloat16"


@pytest.fixture(params=["panels", "tiles"])
def route(request, monkeypatch):
    if request.param == "tiles":
        needs_hopper()
    monkeypatch.setattr(loss, "_on_hopper", lambda call: request.param == "tiles")
    if SIMULATED:
        monkeypatch.setattr(tiles, "SHAPES", {False: (64, 64, 16, 4, 1, False)})
    yield request.param
    forget_plans()


def pairs(count, width, dtype="float32", likeness=0.5):
    a = noise((count, width))
    both = a, likeness * a + noise((count, width), seed=1)
    return [(each / np.linalg.norm(each, axis=1, keepdims=True)).astype(BY_NAME[dtype]) for each in both]


def agrees(a, b, scale, **keywords):
    got, want = (each.clip_loss(a, b, scale, return_grad=True, **keywords) for each in (nk, reference))
    for ours, exact in zip(got, want, strict=True):
        check(ours, exact)
    return got


@pytest.mark.parametrize(("dtype", "other"), [("float32",) * 2, ("float64",) * 2, ("bfloat16", "float32")])
def test_each_gradient_has_the_type_of_its_input(dtype, other):
    (a, _), (_, b) = pairs(5, 3, dtype), pairs(5, 3, other)
    assert [each.dtype for each in agrees(a, b, 3)] == [b.dtype, a.dtype, b.dtype, b.dtype]


@pytest.mark.parametrize(
    ("count", "width", "dtype"),
    [(1, 8, "float16"), (66, 20, "float16"), (7, 3, "bfloat16")]
    + [(1000, 512, "bfloat16"), (256, 64, "float16"), (777, 100, "float16"), (300, 2048, "float16")] * (not SIMULATED),
)
def test_sizes(route, count, width, dtype):
    a, b = pairs(count, width, dtype, 0.1)
    first = agrees(a, b, 5.0, grad_scale=1024)[0]
    np.testing.assert_array_equal(bits(nk.clip_loss(a, b, 5.0)), bits(first))


@pytest.mark.parametrize("scale", [-7.0, 0.0])
def test_several_panels(monkeypatch, route, scale):
    side = 4 if SIMULATED else 256
    monkeypatch.setattr(panels, "SIDE", side)
    monkeypatch.setattr(tiles, "FORWARD_SIDE", side)
    agrees(*pairs(2 * side - 1 if SIMULATED else 900, 8, "bfloat16", 2), scale)


def test_a_tiny_loss_is_not_lost(route):
    a = np.eye(8, dtype="f2")
    assert 0 < agrees(a, a, 32.0, grad_scale=2**40)[0] < 1e-12


def test_logits_far_apart(route):
    """No one shift would serve all the rows and columns."""
    a, b = (noise((9, 8), "float16", seed, spread=5) for seed in range(2))
    a[3], b[5] = 64 * a[3], 64 * b[5]
    agrees(a, b, 1024.0, grad_scale=2**-10)


def test_nan_propagates(route):
    a, b = pairs(5, 8, "float16")
    a[2, 1] = np.nan
    assert all(np.isnan(each).all() for each in nk.clip_loss(a, b, 2.0, return_grad=True))


def test_device_scalars_in_a_graph(route):
    a, b = pairs(6, 8, "float16")
    recorded = [nk.zeros(each.shape, each.dtype) for each in (a, b)] + [nk.zeros(1, "float16"), nk.zeros(())]
    with nk.Graph() as graph:
        got = nk.clip_loss(*recorded[:3], return_grad=True, grad_scale=recorded[3])
    for each, value in zip(recorded, (a, b, 3, 8), strict=True):
        each[...] = value
    graph.replay()
    assert got[3].dtype == np.float16
    for ours, exact in zip(got, reference.clip_loss(a, b, [3], return_grad=True, grad_scale=8), strict=True):
        check(ours, exact)


@pytest.mark.parametrize("layout", ["offset", "fortran", "reversed"] if SIMULATED else LAYOUTS)
def test_layouts_and_gradients_in_place(route, layout):
    values = pairs(5, 8, "bfloat16")
    (a, b), want = (Placed(each, layout) for each in values), reference.clip_loss(*values, 2, return_grad=True)
    got = nk.clip_loss(a.array, b.array, 2, return_grad=True, out=(None, a.array, b.array, None))
    assert got[1] is a.array
    for ours, exact in zip(got, want, strict=True):
        check(ours, exact)
    a.assert_untouched(outside_only=True)


def test_empty():
    loss, of_a, _, of_scale = nk.clip_loss(np.zeros((0, 4), "f4"), np.zeros((0, 4), "f4"), 1, return_grad=True)
    assert (np.isnan(loss), of_a.shape, of_scale) == (True, (0, 4), 0)
    agrees(np.zeros((3, 0), "f2"), np.zeros((3, 0), "f2"), 1)


def test_bad_arguments():
    x = noise((3, 4))
    for exception, words, arguments, keywords in [
        (ValueError, r"a has shape \(3, 4\) and b has shape \(2, 4\)", (x, x[:2], 1), {}),
        (ValueError, r"a has shape \(4,\)", (x[0], x[0], 1), {}),
        (TypeError, "b has type int32", (x, x.astype("i4"), 1), {}),
        (TypeError, r"logit_scale is an array of shape \(4,\)", (x, x, x[0]), {}),
        (TypeError, "logit_scale is None", (x, x, None), {}),
        (TypeError, "out is a ndarray; it takes a tuple of 4", (x, x, 1), {"return_grad": True, "out": x}),
    ]:
        with pytest.raises(exception, match=f"clip_loss: {words}"):
            nk.clip_loss(*arguments, **keywords)


def in_autograd(a, b, scale):
    torch = pytest.importorskip("torch")
    leaves = [
        torch.tensor(np.asarray(each, float), device="cpu" if SIMULATED else "cuda", requires_grad=True)
        for each in (a, b, scale)
    ]
    logits, labels = leaves[2] * leaves[0] @ leaves[1].T, torch.arange(len(a), device=leaves[0].device)
    whole = sum(torch.nn.functional.cross_entropy(each, labels) for each in (logits, logits.T)) / 2
    return [each.detach().cpu().numpy() for each in (whole, *torch.autograd.grad(whole, leaves))]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_agrees_with_autograd(dtype):
    a, b = pairs(*(9, 4) if SIMULATED else (17_001, 256), dtype)
    for ours, exact in zip(nk.clip_loss(a, b, 14.3, return_grad=True), in_autograd(a, b, 14.3), strict=True):
        check(ours, exact)


@pytest.mark.huge
def test_a_batch_of_131072():
    """It is 128 copies of a small one, so each item has 127 more twins."""
    small = pairs(1024, 512, "bfloat16")
    a, b = (nk.copy(each, out=nk.empty((128, 1024, 512), "bfloat16")).reshape(-1, 512) for each in small)
    out = nk.empty(()), nk.empty(a.shape, a.dtype), nk.empty(b.shape, b.dtype), nk.empty(())
    with workspace(below=2 << 30):
        nk.clip_loss(a, b, 14.3, return_grad=True, grad_scale=128, out=out)
    want = reference.clip_loss(*small, 14.3, return_grad=True)
    for ours, exact in zip(
        (out[0], out[1][-1024:], out[2][:1024], out[3]), (want[0] + np.log(128), *want[1:3], 128 * want[3]), strict=True
    ):
        check(ours, exact)
