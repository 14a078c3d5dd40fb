"""SGD, Adam and AdamW."""

import copy
from pathlib import Path

import numpy as np
import pytest
from conftest import SIMULATED
from support import LAYOUTS, Placed, bits, filled, holds_only, noise, races

import nbkern as nk
from nbkern.reference import optimizers as reference
from nbkern.reference.accuracy import check

SHAPES = [(3, 5), (0,), ()] if SIMULATED else [(3, 5), (0,), (), (1025,), (96, 1024)]
KINDS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.9), "eps": 0.1, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1}),
]
each_kind = pytest.mark.parametrize(("name", "options"), KINDS, ids=str)


def arrays(seed, dtype="float32", shapes=SHAPES):
    return [noise(shape, dtype, 100 * seed + i) for i, shape in enumerate(shapes)]


def uploaded(values):
    return [nk.to_device(each) for each in values]


def snapshot(optimizer, *lists):
    entries = [*optimizer.state_dict().items(), *enumerate(x for each in lists for x in each)]
    return {name: np.asarray(value).tobytes() for name, value in entries}


@each_kind
def test_mixed_precision_steps(name, options):
    params, copies = uploaded(arrays(0)), [nk.empty(shape, "bfloat16") for shape in SHAPES]
    optimizer, steps = getattr(nk, name)(params, copies=copies, **options), [arrays(i, "float16") for i in (1, 2, 3)]
    for grads, scale in zip(steps, (0.25, nk.to_device(np.float32(0.25)), nk.to_device([0.25])), strict=True):
        optimizer.step(uploaded(grads), grad_scale=scale)
    assert optimizer.steps == 3
    for param, half, start, *grads in zip(params, copies, arrays(0), *steps, strict=True):
        check(param, getattr(reference, name.lower())(start, [each.astype(float) / 4 for each in grads], **options))
        np.testing.assert_array_equal(bits(half), bits(nk.cast(param, "bfloat16")))


@pytest.mark.gpu
@each_kind
def test_100_steps_match_torch(name, options):
    torch = pytest.importorskip("torch")
    ours, theirs = ([torch.tensor(x, device="cuda", requires_grad=True) for x in arrays(0)] for _ in range(2))
    optimizer, oracle = getattr(nk, name)(iter(ours), **options), getattr(torch.optim, name)(theirs, **options)
    for step in range(1, 101):
        for param, grad in zip(theirs, arrays(step), strict=True):
            param.grad = torch.tensor(grad, device="cuda")
        optimizer.lr = oracle.param_groups[0]["lr"] = 0.99 * optimizer.lr
        optimizer.step([each.grad for each in theirs])
        oracle.step()
    check(*(torch.cat([each.detach().flatten().cpu() for each in params]) for params in (ours, theirs)))


def test_parameters_of_16_bits_have_float32_moments():
    starts = [noise(9, "float16"), noise(9, "bfloat16"), noise(9)]
    grads = [noise(9, "float64", 1, spread=1e-5), noise(9, "float8_e5m2", 1), noise(9, "bfloat16", 1)]
    optimizer = nk.AdamW(params := uploaded(starts), 0.1, weight_decay=[0, 1, 2])
    optimizer.step(grads)
    for i, (param, start, grad) in enumerate(zip(params, starts, grads, strict=True)):
        check(param, reference.adamw(start, [grad], lr=0.1, weight_decay=i))
        check(optimizer.state_dict()[f"exp_avg_sq.{i}"], 0.001 * grad.astype(float) ** 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("awkward", range(3), ids=["param", "grad", "copy"])
def test_layouts(layout, awkward):
    values = noise((6, 12)), noise((6, 12), seed=1), np.zeros((6, 12), "f2")
    param, grad, half = (Placed(each, layout if i == awkward else "plain") for i, each in enumerate(values))
    optimizer = nk.SGD([param.array], 0.1, 0.5, copies=[half.array])
    optimizer.step([grad.array], skip=nk.to_device(True))
    half.assert_untouched()
    optimizer.step([grad.array])
    for each in param, half:
        check(each.array, values[0] - 0.1 * values[1].astype(float))
        each.assert_untouched(outside_only=True)
    grad.assert_untouched()
    np.testing.assert_array_equal(optimizer.state_dict()["momentum_buffer.0"], values[1])


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_a_mask_in_a_parameter_stays(name):
    param = nk.to_device(np.array([-np.inf, 1], "f4"))
    optimizer = getattr(nk, name)([param], 0.1, weight_decay=0.5)
    optimizer.step([[0.0, 1.0]])
    check(param, [-np.inf, getattr(reference, name.lower())(1, [1], lr=0.1, weight_decay=0.5)])
    assert all(np.isfinite(each).all() for each in optimizer.state_dict().values())


def test_a_gradient_that_cancels_the_decay_moves_nothing():
    grad = -np.arange(1, 9, dtype="f4")
    nk.Adam([param := nk.to_device(-10 * grad)], 0.25, weight_decay=0.1).step([grad])
    np.testing.assert_array_equal(nk.to_host(param), -10 * grad)


def test_gradients_may_be_other_parameters():
    a, b = filled(1), filled(10)
    nk.SGD([a, b], 1).step([b, a])
    assert holds_only(a, -9) and holds_only(b, 9)


@pytest.mark.parametrize("skip", [nk.any_nonfinite, lambda grads: True, lambda grads: filled(1, 1)])
def test_a_skipped_step_changes_nothing(skip):
    params, copies, grads = uploaded(arrays(0)), uploaded(arrays(1, "float16")), uploaded(arrays(2, "float16"))
    optimizer = nk.AdamW(params, copies=copies)
    optimizer.step(grads, skip=nk.any_nonfinite(grads))
    before = snapshot(optimizer, params, copies)
    grads[0][1, 1] = np.inf
    optimizer.step(grads, skip=skip(grads))
    assert snapshot(optimizer, params, copies) == before
    assert optimizer.steps == 1


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_replays_equal_eager_steps(name):
    grads, (recorded, eager) = uploaded(arrays(1)), (uploaded(arrays(0)) for _ in range(2))
    first, second = (getattr(nk, name)(each, lr=0.1) for each in (recorded, eager))
    with nk.Graph() as graph:
        first.step(grads)
    assert first.steps == 0
    for lr in 0.1, 0.02:
        first.lr = second.lr = lr
        graph.replay()
        second.step(grads)
    assert snapshot(first, recorded) == snapshot(second, eager)
    assert first.lr == 0.02


def test_a_graph_outlives_its_optimizer():
    param, grad = filled(0), filled(1)
    optimizer = nk.SGD([param], 1, 0.5)
    with nk.Graph() as graph:
        optimizer.step([grad])
    del optimizer
    others = [filled(np.nan, size) for size in (2, 13, 64)]
    graph.replay()
    graph.replay()
    assert holds_only(param, -2.5) and np.isnan(others[0]).all()


def test_what_a_graph_cannot_record():
    params = [filled(0)]
    optimizer = nk.Adam(params)
    state = optimizer.state_dict()
    for action in (
        lambda: nk.Adam(params),
        lambda: setattr(optimizer, "lr", 1),
        optimizer.state_dict,
        lambda: optimizer.steps,
        lambda: optimizer.load_state_dict(state),
    ):
        with pytest.raises(RuntimeError, match="Adam: .* cannot be recorded"), nk.Graph():
            action()
    assert optimizer.lr == 1e-3


@pytest.mark.gpu
def test_in_a_torch_graph():
    torch = pytest.importorskip("torch")
    param, grad = torch.zeros(64, device="cuda"), torch.ones(64, device="cuda")
    optimizer, graph = nk.SGD([param], 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step([grad * 2], skip=nk.any_nonfinite([grad]))
    for optimizer.lr in 1, 10:
        graph.replay()
    assert (param == -22).all()


@races
def test_steps_are_ordered_across_streams(stall, value):
    param, grad = filled(0), filled(-1)
    optimizer = nk.SGD([param], value)
    with nk.stream():
        stall()
        optimizer.step([grad])
    optimizer.lr = 10
    with nk.stream():
        optimizer.step([grad])
    assert holds_only(param, value + 10)


@pytest.mark.gpu
@races
def test_torch_parameters_on_a_side_stream(stall, value):
    torch = pytest.importorskip("torch")
    param, side = torch.zeros(64, device="cuda"), torch.cuda.Stream()
    optimizer = nk.SGD([param], 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(2):
            with nk.stream(side):
                stall()
            optimizer.step([torch.full_like(param, -value)])
        assert (param == 2 * value).all()


@each_kind
def test_resuming_gives_the_same_bits(name, options, tmp_path):
    params = uploaded(arrays(0))
    params[0] = nk.copy(params[0].T).T
    optimizer = getattr(nk, name)(params, **options)
    optimizer.step(arrays(1))
    np.savez(tmp_path / "state.npz", **optimizer.state_dict())
    again = [nk.copy(each) for each in params]
    resumed = getattr(nk, name)(again, lr=7, **({"momentum": 0.1} if "momentum" in options else {}))
    resumed.load_state_dict(np.load(tmp_path / "state.npz"))
    for each in optimizer, resumed:
        each.step(arrays(2))
    assert snapshot(resumed, again) == snapshot(optimizer, params)


STORED = {
    "SGD": {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1},
    "AdamW": {"lr": 0.1, "betas": (0.5, 0.75), "eps": 0.01},
}
STORED_START, STORED_GRAD = (
    [np.arange(6, dtype="f4").reshape(2, 3), np.ones((), "f4")],
    lambda x, step: np.cos(x + step),
)


@pytest.mark.parametrize("name", STORED)
def test_format_1_still_opens(name):
    """The files have the state after two steps, and the parameters."""
    stored = np.load(Path(__file__).parent / f"stored/{name.lower()}_format_1.npz")
    params = uploaded([stored["param0"], stored["param1"]])
    optimizer = nk.SGD(params, 9, 0.9) if name == "SGD" else nk.AdamW(params)
    optimizer.load_state_dict(stored)
    assert (stored["format_version"], optimizer.steps, optimizer.lr) == (1, 2, 0.1)
    optimizer.step([STORED_GRAD(each, 2) for each in STORED_START])
    for param, start in zip(params, STORED_START, strict=True):
        check(param, getattr(reference, name.lower())(start, [STORED_GRAD(start, i) for i in range(3)], **STORED[name]))


def test_a_state_that_does_not_fit():
    params = [filled(1, 4), filled(1, 6)]
    optimizer = nk.Adam(params)
    optimizer.step(params)
    good, before = nk.Adam(params, lr=5).state_dict(), snapshot(optimizer)
    for words, state in [
        ("has format 2, and this nbkern reads up to 1", good | {"format_version": np.array(2)}),
        ("is from AdamW", nk.AdamW(params).state_dict()),
        ("is for 1 parameters", nk.Adam(params[:1]).state_dict()),
        (r"params\[1\] of shape \(2, 3\)", nk.Adam([params[0], params[1].reshape(2, 3)]).state_dict()),
        ("has no 'exp_avg_sq.1'", {name: each for name, each in good.items() if name != "exp_avg_sq.1"}),
        ("exp_avg_sq.1 is float16", good | {"exp_avg_sq.1": np.zeros(6, "f2")}),
        ("step is -1", good | {"step": np.array(-1)}),
        ("lr is nan", good | {"lr": np.array(np.nan)}),
        ("has no 'format_version'", {"state": {}, "param_groups": []}),
    ]:
        with pytest.raises(ValueError, match=f"Adam.load_state_dict: .*{words}"):
            optimizer.load_state_dict(state)
    assert snapshot(optimizer) == before
    with pytest.raises(ValueError, match="the state has momentum 0.9"):
        nk.SGD(params, 1).load_state_dict(nk.SGD(params, 1, 0.9).state_dict())
    with pytest.raises(TypeError, match="save its state_dict"):
        copy.deepcopy(optimizer)


def test_bad_arguments():
    x, half = filled(1), nk.zeros(64, "float16")
    for exception, words, params, keywords in [
        (ValueError, "params is empty", [], {}),
        (TypeError, "params is a.*; it takes a list", x, {}),
        (TypeError, r"params\[1\] is on the host", [x, np.ones(3, "f4")], {}),
        (TypeError, r"params\[0\] is a dict", [{"params": [x]}], {}),
        (TypeError, r"params\[0\] is a NoneType", [None], {}),
        (TypeError, r"params\[0\] has type float64", [nk.zeros(3, "float64")], {}),
        (ValueError, r"params\[0\] and params\[2\] share memory", [x, half, x], {}),
        (ValueError, r"params\[0\] and params\[1\] share memory", [x[:9], x[8:]], {}),
        (ValueError, r"params\[0\] and copies\[0\] share memory", [half], {"copies": [half]}),
        (ValueError, "copies has 0 arrays", [x], {"copies": []}),
        (ValueError, r"copies\[0\] has shape \(63,\)", [x], {"copies": [half[1:]]}),
        (TypeError, r"copies\[0\] has type float32", [x], {"copies": [filled(0)]}),
        (ValueError, "lr is -1", [x], {"lr": -1}),
        (TypeError, "lr is '1e-3'", [x], {"lr": "1e-3"}),
        (ValueError, r"betas\[1\] is 1", [x], {"betas": (0.9, 1)}),
        (ValueError, "eps is nan", [x], {"eps": np.nan}),
        (TypeError, "weight_decay is {0: 1}", [x], {"weight_decay": {0: 1}}),
        (ValueError, "weight_decay has 2 numbers", [x], {"weight_decay": [0, 0]}),
    ]:
        with pytest.raises(exception, match=f"AdamW: {words}"):
            nk.AdamW(params, **keywords)
    nk.AdamW([x[::2], x[1::2]])


def test_a_bad_step_changes_nothing():
    params = [filled(1), filled(1, 3)]
    optimizer = nk.Adam(params)
    before = snapshot(optimizer, params)
    for exception, words, grads, keywords in [
        (ValueError, "grads has 1 arrays", params[:1], {}),
        (ValueError, "grads has 0 arrays", [], {}),
        (ValueError, r"grads\[1\] has shape \(64,\)", params[:1] * 2, {}),
        (TypeError, r"grads\[1\] is None; .* frozen", [params[0], None], {}),
        (TypeError, r"grads\[1\] has type int64", [params[0], [1, 2, 3]], {}),
        (TypeError, "skip is an array", params, {"skip": params[1]}),
    ]:
        with pytest.raises(exception, match=f"Adam.step: {words}"):
            optimizer.step(grads, **keywords)
    with pytest.raises(ValueError, match="Adam: lr is -0.1"):
        optimizer.lr = -0.1
    with pytest.raises(AttributeError):
        optimizer.weight_decay = 0.1
    assert snapshot(optimizer, params) == before


@pytest.mark.huge
def test_a_huge_parameter():
    param, grad = nk.zeros(2_360_000_001, "bfloat16"), nk.empty(2_360_000_001, "float8_e5m2")
    grad[...] = -1
    nk.Adam([param], lr=0.5).step([grad])
    assert int(nk.sum(param == 0.5)) == param.size
    del param, grad
    nk.empty_cache()
