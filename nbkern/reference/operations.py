"""The operations, with their signatures. Floats are computed in float64, and integers as NumPy computes them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbkern.dtypes import FLOAT64


def _wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(FLOAT64)


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return np.errstate(all="ignore")(lambda *operands: function(*map(_wide, operands)))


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
    total = _wide(alpha) * (_wide(a) @ _wide(b))
    for term in (beta * _wide(out) if beta else None, bias, residual):
        total = total if term is None else total + _wide(term)
    return _activate(activation, total)


def linear(x: Any, weight: Any, bias: Any = None, **keywords: Any) -> np.ndarray:
    return matmul(x, np.asarray(weight).T, bias=bias, **keywords)
