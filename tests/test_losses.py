"""Losses and their gradients."""

import numpy as np
import pytest
from support import noise

import nbkern as nk
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

each_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
LABELS = np.array([3, 0, -100, 39, 7])


def verify(name, *args, **keywords):
    got, want = (getattr(module, name)(*args, return_grad=True, **keywords) for module in (nk, reference))
    for each in zip(got, want, strict=True):
        check(*each)
    check(getattr(nk, name)(*args, **keywords), want[0])


@each_reduction
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("case", ["classes", "pixels", "contrastive", "focal", "soft focal"])
def test_against_torch_autograd(case, dtype, reduction):
    torch = pytest.importorskip("torch")
    entropy, random = torch.nn.functional.cross_entropy, np.random.default_rng(0)
    values = noise({"pixels": (2, 4, 3, 5), "contrastive": (9, 9)}.get(case, (5, 40)), dtype, spread=3)
    x, common = torch.tensor(values.astype(float), requires_grad=True), {"reduction": reduction, "return_grad": True}
    if case == "contrastive":
        got, want = nk.contrastive_loss(values, **common), entropy(x, torch.arange(9), reduction=reduction)
    elif case.endswith("focal"):
        targets, *options = (
            (random.random((5, 40)), -1, 1.5) if "soft" in case else (random.random((5, 40)) < 0.3, 0.25, 2)
        )
        targets = targets.astype(values.dtype)
        got = nk.sigmoid_focal_loss(values, targets, *options, **common)
        want = pytest.importorskip("torchvision").ops.sigmoid_focal_loss(
            x, torch.tensor(targets.astype(float)), *options, reduction
        )
    else:
        labels = LABELS if case == "classes" else random.integers(4, size=(2, 3, 5))
        got, want = nk.cross_entropy(values, labels, **common), entropy(x, torch.tensor(labels), reduction=reduction)
    want.sum().backward()
    assert (got[0].dtype, got[1].dtype) == ("f8" if dtype == "float64" else "f4", values.dtype)
    check(got[0], want.detach())
    check(got[1], x.grad)


def test_mse_against_torch_autograd():
    torch = pytest.importorskip("torch")
    y, target = torch.tensor(noise((7, 9)), requires_grad=True), torch.tensor(noise((7, 9), seed=1))
    want = torch.nn.functional.mse_loss(y, target, reduction="sum")
    want.backward()
    for got, wanted in zip(nk.mse_grad(y, target), (want.detach(), y.grad), strict=True):
        check(got, wanted)


def test_mse_types():
    y = np.full(10, 200, "f2")
    loss, gradient = nk.mse_grad(y, -100)
    assert (loss, loss.dtype, gradient.dtype) == (900_000, "f4", "f2")
    assert [each.dtype for each in nk.mse_grad(y, np.zeros(10))] == ["f8", "f2"]
    assert [each.dtype for each in nk.mse_grad(y, np.zeros(10, int))] == ["f4", "f2"]
    assert nk.mse_grad(y[:0], y[:0])[0] == 0


@each_reduction
def test_large_and_masked_logits(reduction):
    x = noise((5, 40), spread=3)
    x[0] += 1e4
    x[1, 1::2], x[2], x[3, 39], x[4] = -np.inf, np.nan, -1e4, x[4] * 1e4
    verify("cross_entropy", x, LABELS, reduction=reduction)


def test_a_mean_of_huge_losses_is_finite():
    x = np.array([[0, -3e38], [-3e38, 0]], "f4")[::-1]
    verify("cross_entropy", x, [0, 1])
    verify("contrastive_loss", x, reduction="mean")


def test_a_confident_prediction_keeps_its_small_loss():
    verify("contrastive_loss", noise((8, 8)) + 25 * np.eye(8, dtype="f4"))


def test_limits_of_cross_entropy():
    inf, nan = np.inf, np.nan
    x = np.array([[-inf, 0], [inf, 0], [0, inf], [-inf, -inf], [0, nan], [0, -inf]], "f4")
    loss, gradient = nk.cross_entropy(x, [0] * 6, reduction="none", return_grad=True)
    np.testing.assert_array_equal(loss, [inf, 0, inf, nan, nan, 0])
    np.testing.assert_array_equal(gradient, [[-1, 1], [0, 0], [-1, 1], [nan] * 2, [nan] * 2, [0, 0]])


@pytest.mark.parametrize("stray", [-1, 40, 2**32 + 3, -(2**63)])
def test_a_label_out_of_range(stray):
    x, labels = noise((2, 40)), np.array([stray, 3])
    with pytest.raises(ValueError, match=f"cross_entropy: labels has {stray}; it takes 0 to 39"):
        nk.cross_entropy(x, labels)
    loss, gradient = nk.cross_entropy(x, nk.to_device(labels), reduction="none", return_grad=True)
    assert np.isnan(loss).tolist() == np.isnan(gradient).all(1).tolist() == [True, False]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint64"])
def test_label_types(dtype):
    verify("cross_entropy", noise((3, 5)), np.array([4, 255, 0], dtype), ignore_index=255)


def test_bad_labels():
    with pytest.raises(TypeError, match="labels has type float64; it takes integer"):
        nk.cross_entropy(noise((2, 3)), [0.0, 1.0])
    with pytest.raises(ValueError, match=r"labels has shape \(2, 1\); logits, \(2, 3\), takes \(2,\)"):
        nk.cross_entropy(noise((2, 3)), [[0], [1]])


def test_one_row_of_logits():
    verify("cross_entropy", noise(9), 4)


def test_the_mean_of_nothing_is_nan():
    loss, gradient = nk.cross_entropy(noise((2, 3)), [-100, -100], return_grad=True)
    assert np.isnan(loss) and not gradient.any()
    empty = noise((0, 3))
    for reduction, want in ("mean", np.nan), ("sum", 0):
        check(nk.cross_entropy(empty, np.zeros(0, int), reduction=reduction), want)
        check(nk.contrastive_loss(empty, reduction=reduction), want)
        check(nk.sigmoid_focal_loss(empty, empty, reduction=reduction), want)


@each_reduction
def test_focal_saturation(reduction):
    x, targets = np.array([-100, -100, 100, 100], "f4"), np.array([0, 1, 0, 1], "f4")
    gradient = nk.sigmoid_focal_loss(x, targets, gamma=0.5, reduction=reduction, return_grad=True)[1]
    check(gradient * (4 if reduction == "mean" else 1), [0, -0.25, 0.75, 0])
    for gamma in 0, 0.5, 2:
        verify("sigmoid_focal_loss", x * 100, targets, gamma=gamma, reduction=reduction)
        verify("sigmoid_focal_loss", x * np.inf, targets, gamma=gamma, reduction=reduction)


@pytest.mark.parametrize("gamma", [2, 0.5])
def test_easy_examples_keep_their_small_focal_loss(gamma):
    x = noise(50, mean=15)
    verify("sigmoid_focal_loss", x, np.ones(50, bool), gamma=gamma)
    verify("sigmoid_focal_loss", -x, np.zeros(50, int), gamma=gamma)


def test_focal_targets_have_the_shape_of_the_logits():
    with pytest.raises(ValueError, match=r"targets has shape \(3,\)"):
        nk.sigmoid_focal_loss(noise((2, 3)), noise(3))


CALLS = {
    "mse_grad": lambda m, x, **more: m.mse_grad(x * np.float16(1e-3), 0, **more),
    "cross_entropy": lambda m, x, **more: m.cross_entropy(x, LABELS.tolist(), return_grad=True, **more),
    "contrastive_loss": lambda m, x, **more: m.contrastive_loss(x, reduction="mean", return_grad=True, **more),
    "focal": lambda m, x, **more: m.sigmoid_focal_loss(x, x > 9, return_grad=True, **more),
    "mean focal": lambda m, x, **more: m.sigmoid_focal_loss(x, x > 9, reduction="mean", return_grad=True, **more),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("scale_type", ["float32", "float64"])
def test_a_device_scale_applies_before_rounding(name, scale_type):
    values, scale = noise((5, 40), "float16", mean=-6), nk.zeros(1, scale_type)
    x = nk.to_device(values)
    with nk.Graph() as graph:
        got = CALLS[name](nk, x, grad_scale=scale)
    scale[...] = 2**15
    graph.replay()
    for each in zip(got, CALLS[name](reference, values, grad_scale=2**15), strict=True):
        check(*each)


@pytest.mark.parametrize("name", CALLS)
def test_the_gradient_may_replace_the_input(name):
    values = noise((5, 40))
    x = nk.to_device(values)
    loss, gradient = CALLS[name](nk, x, out=(None, x))
    assert gradient is x
    for each in zip((loss, x), CALLS[name](reference, values), strict=True):
        check(*each)
    with pytest.raises(TypeError, match="out is a.*; it takes a tuple of 2 arrays"):
        CALLS[name](nk, x, out=x)
    with pytest.raises(TypeError, match=r"grad_scale is an array of shape \(5, 40\)"):
        CALLS[name](nk, x, grad_scale=x)
