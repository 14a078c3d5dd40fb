"""Reductions, norms and losses, with lines of every length and direction."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, on, rotation
from nbkern.reference import operations as reference

Function = Callable[..., Any]
_SAMPLED = 16


class _Operation(NamedTuple):
    name: str
    ours: Function
    theirs: Function
    exact: Function
    """Of the sampled inputs. If the operation gives a loss and a gradient, this is the gradient."""
    sampled: int | None = 0
    """The axis of the first input along which a few places are checked; it becomes the result's first."""
    others: Callable[[nk.Array, nk.Array], list[nk.Array]] = lambda x, noise: []
    """The other inputs."""
    cupy: bool = False


def _case(operation: _Operation, dtype: str, shape: Sequence[int]) -> Case:
    sets = [[x, *operation.others(x, noise)] for x, noise in rotation([shape] * 2, [dtype] * 2)]
    if len(sets) == 1 and sets[0][0].nbytes < 256 << 20:
        sets.append([each.copy() for each in sets[0]])
    axis, (x, *others) = operation.sampled, sets[0]
    some = ... if axis is None else slice(None, None, max(1, shape[axis] // _SAMPLED) | 1)

    def sample(result: Any) -> Any:
        return nk.asarray(result[-1] if isinstance(result, tuple) else result)[some]

    inputs = [
        x[(*[slice(None)] * (axis or 0), some)],
        *(each[some] if len(each) == len(x) else each for each in others),
    ]
    results = operation.ours(*sets[0])
    moved = sum(each.nbytes for each in (*sets[0], *(results if isinstance(results, tuple) else [results])))
    peers = {name: on(name, operation.theirs, sets) for name in ("torch", "torch.compile", *["cupy"] * operation.cupy)}
    ours = Contender(operation.ours, sets)
    return Case(ours, peers, sample, lambda: operation.exact(*map(nk.to_host, inputs)), device_bytes=moved)


def _row(operation: _Operation, dtype: str, *shape: int, **target: Any) -> Row:
    name = f"{operation.name}, {dtype} {' x '.join(map(str, shape))}"
    return Row("Reductions", name, partial(_case, operation, dtype, shape), **target)


def _total(name: str, axis: Any = None, sampled: int | None = None, cupy: bool = False) -> _Operation:
    def theirs(module: Any, x: Any) -> Any:
        if name in ("max", "argmax"):
            return getattr(module, "amax" if name == "max" else name)(x, axis)
        return getattr(module, name)(x, axis, dtype=module.float32)

    ours, exact = (partial(getattr(module, name), axis=axis) for module in (nk, reference))
    return _Operation(name if axis is None else f"{name} along {axis}", ours, theirs, exact, sampled, cupy=cupy)


def _softmax(axis: int) -> _Operation:
    ours, exact = partial(nk.softmax, axis=axis), partial(reference.softmax, axis=axis)
    return _Operation("softmax" if axis == -1 else f"softmax along {axis}", ours, lambda _, x: x.softmax(axis), exact)


def _with_gradient(loss: Function) -> Function:
    def both(torch: Any, x: Any, *others: Any) -> Any:
        return torch.func.grad_and_value(partial(loss, torch))(x, *others)[::-1]

    return both


def _squared_error(torch: Any, y: Any, target: Any) -> Any:
    error = y - target
    return error.float().square().sum(), 2 * error


def _focal(torch: Any, x: Any, t: Any) -> Any:
    p = x.sigmoid()
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(x, t, reduction="none")
    return ((0.25 * t + 0.75 * (1 - t)) * (p * (1 - t) + (1 - p) * t) ** 2 * entropy).sum()


def _labels(x: nk.Array, noise: nk.Array) -> list[nk.Array]:
    return [nk.to_device(np.random.default_rng(0).integers(0, x.shape[1], (len(x), *x.shape[2:])))]


def _cross_entropy(count: int) -> _Operation:
    """`count` is the number of labels."""
    return _Operation(
        "cross_entropy with gradient",
        partial(nk.cross_entropy, return_grad=True),
        _with_gradient(lambda torch, x, labels: torch.nn.functional.cross_entropy(x, labels)),
        lambda x, labels: reference.cross_entropy(x, labels, reduction="sum", return_grad=True)[1] / count,
        others=_labels,
    )


_RMS_NORM = _Operation(
    "rms_norm",
    nk.rms_norm,
    lambda torch, x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6),
    reference.rms_norm,
    others=lambda x, noise: [noise[0].copy()],
)
_LAYER_NORM = _Operation(
    "layer_norm",
    nk.layer_norm,
    lambda torch, x, weight, bias: torch.nn.functional.layer_norm(x, weight.shape, weight, bias),
    reference.layer_norm,
    others=lambda x, noise: [noise[0].copy(), noise[1].copy()],
)
_MSE = _Operation(
    "mse_grad", nk.mse_grad, _squared_error, lambda *pair: reference.mse_grad(*pair)[1], others=lambda x, noise: [noise]
)
_FOCAL = _Operation(
    "focal loss with gradient",
    partial(nk.sigmoid_focal_loss, reduction="sum", return_grad=True),
    _with_gradient(_focal),
    lambda x, targets: reference.sigmoid_focal_loss(x, targets, return_grad=True)[1],
    others=lambda x, noise: [(noise > 2).astype(x.dtype)],
)
_CROSS_ENTROPY = _Operation(
    "cross_entropy",
    partial(nk.cross_entropy, reduction="none"),
    lambda torch, x, labels: torch.nn.functional.cross_entropy(x, labels, reduction="none"),
    partial(reference.cross_entropy, reduction="none"),
    others=_labels,
)


def _contrastive(side: int) -> _Operation:
    return _Operation(
        "contrastive_loss",
        nk.contrastive_loss,
        lambda torch, x: x.logsumexp(1) - x.diagonal(),
        lambda x: reference.cross_entropy(x, np.arange(0, side, side // _SAMPLED | 1), reduction="none"),
    )


ROWS = [
    _row(_total("sum", cupy=True), "float32", 2**27, of_floor=0.95),
    _row(_total("sum"), "bfloat16", 12345, 20011, of_floor=0.95),
    _row(_total("sum", 1, 0, cupy=True), "float32", 8_000_000, 16),
    _row(_total("sum", 1, 0), "float16", 5_000_003, 37),
    _row(_total("sum", 0, 1, cupy=True), "float32", 16384, 8192),
    _row(_total("sum", 0, 1), "bfloat16", 30011, 4099),
    _row(_total("sum", 0, cupy=True), "float32", 30_000_001, 3),
    _row(_total("mean", 1, 0), "float16", 512, 197, 768),
    _row(_total("mean", (0, 2, 3), 1), "float16", 256, 128, 56, 56),
    _row(_total("max", 1, 0, cupy=True), "float32", 100, 1_000_003),
    _row(_total("argmax", 1, 0), "bfloat16", 2048, 50257),
    _row(_MSE, "bfloat16", 2**26, of_floor=0.9),
    *(
        _row(operation, "bfloat16", *shape, of_floor=0.93)
        for operation in (_RMS_NORM, _LAYER_NORM, _softmax(-1))
        for shape in ((16384, 4096), (13001, 5123))
    ),
    _row(_RMS_NORM, "bfloat16", 1_000_000, 128),
    _row(_LAYER_NORM, "float16", 100_000, 768),
    _row(_LAYER_NORM, "float32", 1000, 65536),
    _row(_softmax(-1), "float32", 6_000_000, 10),
    _row(_softmax(-1), "float16", 400_000, 197),
    _row(_softmax(-1), "bfloat16", 1024, 128_000),
    _row(_softmax(-1), "float32", 2, 2**25),
    _row(_softmax(1), "float16", 16, 21, 512, 512),
    _row(_CROSS_ENTROPY, "bfloat16", 2048, 128_000),
    _row(_cross_entropy(2048), "bfloat16", 2048, 128_000),
    _row(_cross_entropy(65536), "float32", 65536, 1000),
    _row(_FOCAL, "float32", 400_000, 80, of_floor=0.85),
    _row(_contrastive(16384), "float32", 16384, 16384, of_floor=0.93),
]
