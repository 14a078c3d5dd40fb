"""The operations, with their signatures. Floats are computed in float64, and integers as NumPy computes them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbkern.dtypes import FLOAT64


def wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(FLOAT64)


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return np.errstate(all="ignore")(lambda *operands: function(*map(wide, operands)))


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        exact = all(np.asarray(each).dtype.kind in "iub" for each in operands)
        return function(*operands) if exact else _in_float64(function)(*operands)

    return apply


def _gated(gate: Callable[..., Any]) -> Callable[..., Any]:
    """`x * gate(x)`, with its limit at minus infinity."""
    return _in_float64(lambda x: np.where(x == -np.inf, 0.0, x * gate(x)))


add, subtract, multiply, power = map(_arithmetic, (np.add, np.subtract, np.multiply, np.power))
divide, exp, log, sqrt = map(_in_float64, (np.divide, np.exp, np.log, np.sqrt))
axpy = _arithmetic(lambda alpha, x, y: alpha * x + y)
relu = _arithmetic(lambda x: np.maximum(x, np.zeros_like(x)))
relu_grad = _arithmetic(lambda z, grad: np.where(z != z, z, np.where(z > 0, grad, np.zeros_like(grad))))
sigmoid = _in_float64(lambda x: 1 / (1 + np.exp(-x)))
silu = _gated(sigmoid)

_ACTIVATIONS = {
    None: lambda x: x,
    "relu": relu,
    "sigmoid": sigmoid,
    "silu": silu,
    "gelu": _gated(lambda x: np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2),
    "gelu_tanh": _gated(lambda x: sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def _activate(activation: Any, x: np.ndarray) -> np.ndarray:
    if callable(activation):
        return np.vectorize(getattr(activation, "py_func", activation), [float])(x)
    return _ACTIVATIONS[activation](x)


def gelu(x: Any, approximate: str = "none") -> np.ndarray:
    return _activate({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


def bias_add(x: Any, bias: Any, axis: int = 1, activation: Any = None) -> np.ndarray:
    return _activate(activation, np.moveaxis(add(np.moveaxis(x, axis, -1), bias), -1, axis))


@np.errstate(all="ignore")
def matmul(
    a: Any,
    b: Any,
    *,
    alpha: Any = 1,
    beta: float = 0,
    bias: Any = None,
    activation: Any = None,
    residual: Any = None,
    out: Any = None,
    **how: Any,
) -> np.ndarray:
    """`out` is only read. `how` takes the keywords that do not change the definition."""
    total = wide(alpha) * (wide(a) @ wide(b))
    for term in (beta * wide(out) if beta else None, bias, residual):
        total = total if term is None else total + wide(term)
    return _activate(activation, total)


def linear(x: Any, weight: Any, bias: Any = None, **keywords: Any) -> np.ndarray:
    return matmul(x, np.asarray(weight).T, bias=bias, **keywords)


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    @np.errstate(all="ignore")
    def apply(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        axis = tuple(axis) if isinstance(axis, list) else axis
        return function(x if np.asarray(x).dtype.kind in "iub" else wide(x), axis=axis, keepdims=keepdims)

    return apply


sum, mean, max, argmax = _total(np.sum), _total(np.mean), _total(np.max), _total(np.argmax)


def _bounded(x: Any) -> np.ndarray:
    """With infinity as a number that dwarfs the rest, which gives a function's limit."""
    return np.nan_to_num(wide(x), nan=np.nan, posinf=1e150, neginf=-1e150)


@np.errstate(all="ignore")
def _log_softmax(x: Any, axis: int) -> np.ndarray:
    x = np.where(wide(x) == np.inf, 1e150, wide(x))
    if not x.size:
        return x
    below = x - x.max(axis, keepdims=True)
    terms = np.exp(below)
    np.put_along_axis(terms, x.argmax(axis, keepdims=True), 0, axis)  # its 1 would round the others away
    return np.where(below < -1e140, -np.inf, below) - np.log1p(terms.sum(axis, keepdims=True))


def softmax(x: Any, axis: int = -1) -> np.ndarray:
    return np.exp(_log_softmax(np.atleast_1d(x), axis)).reshape(np.shape(x))


@np.errstate(all="ignore")
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> np.ndarray:
    x = _bounded(x)
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) * wide(1 if weight is None else weight)


@np.errstate(all="ignore")
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> np.ndarray:
    x = _bounded(x)
    for _ in range(2):  # the second removes the rounding error of the first
        x = x - x.sum(-1, keepdims=True) / x.shape[-1]
    return rms_norm(x, weight, eps) + wide(0 if bias is None else bias)


@np.errstate(all="ignore")
def mse_grad(y: Any, target: Any, *, grad_scale: Any = 1) -> tuple[np.ndarray, np.ndarray]:
    error = wide(y) - wide(target)
    return (error * error).sum(), 2 * error * wide(grad_scale)


def _reduced(losses: Any, gradient: Any, count: Any, reduction: str, return_grad: bool, grad_scale: Any) -> Any:
    count = wide(count if reduction == "mean" else 1)
    loss = losses if reduction == "none" else losses.sum() / count
    return (loss, gradient * wide(grad_scale) / (count or 1)) if return_grad else loss


@np.errstate(all="ignore")
def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    return_grad: bool = False,
    grad_scale: Any = 1,
) -> Any:
    axis = min(1, np.ndim(logits) - 1)
    logs, labels = np.moveaxis(_log_softmax(logits, axis), axis, -1), np.asarray(labels).astype(np.int64)
    counted, chosen = labels != ignore_index, labels[..., None] == np.arange(logs.shape[-1])
    own = np.where(chosen.any(-1), np.where(chosen, logs, 0).sum(-1), np.nan)
    gradient = np.where(chosen, np.expm1(logs), np.exp(logs)) + np.where(own == own, 0, np.nan)[..., None]
    gradient = np.moveaxis(np.where(counted[..., None], gradient, 0), -1, axis)
    return _reduced(np.where(counted, -own, 0), gradient, counted.sum(), reduction, return_grad, grad_scale)


def contrastive_loss(similarity: Any, *, reduction: str = "none", **keywords: Any) -> Any:
    return cross_entropy(similarity, np.arange(len(similarity)), reduction=reduction, **keywords)


@np.errstate(all="ignore")
def sigmoid_focal_loss(
    logits: Any,
    targets: Any,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "none",
    *,
    return_grad: bool = False,
    grad_scale: Any = 1,
) -> Any:
    x, t = _bounded(logits), wide(targets)
    p, not_p = sigmoid(x), sigmoid(-x)
    entropy, miss = t * np.logaddexp(0, -x) + (1 - t) * np.logaddexp(0, x), t * not_p + (1 - t) * p
    focus = miss**gamma * (alpha * t + (1 - alpha) * (1 - t) if alpha >= 0 else 1)
    turning = np.where(miss == 0, 0, gamma * entropy * p * not_p * (1 - 2 * t) / miss)
    losses = np.where(np.abs(focus * entropy) > 1e140, focus * entropy * np.inf, focus * entropy)
    return _reduced(losses, focus * ((1 - t) * p - t * not_p + turning), x.size, reduction, return_grad, grad_scale)


def global_norm(arrays: Any) -> np.ndarray:
    return np.sqrt(np.sum([np.square(wide(each)).sum() for each in arrays]))
