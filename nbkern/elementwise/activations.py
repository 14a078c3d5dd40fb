"""Activation functions, alone and as the last step of another operation."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.checks import refuse_fp8
from nbkern.dtypes import FLOAT64, Kind, computed_as, is_float
from nbkern.elementwise.engine import Body, Map
from nbkern.elementwise.formulas import builtin, formula_body, smallest_float
from nbkern.elementwise.fuse import Fused
from nbkern.intrinsics.approximate import exp2, reciprocal
from nbkern.memory.array import Array
from nbkern.memory.interchange import layout_of
from nbkern.memory.layout import Layout, layout
from nbkern.memory.views import as_axis
from nbkern.runtime.formula import Formula

_LOG2_E = math.log2(math.e)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
_VANISHED = 1000.0
"""Below minus this, x times a sigmoid or a normal tail is 0 in every type. Clamping avoids infinity times 0."""


def _relu(x: Any) -> Any:
    return 0 if x <= 0 else x


_TAIL_FIT = (
    -0.0009468729514565323, 0.008256920551083638, -0.029958709813248652, 0.055419499684666626,
    -0.04518319075572361, -0.01853841120945037, 0.09472373072314552, -0.13722785169603613,
    0.12336310523922293, -0.07404831892863746, 0.04975718865504704, 0.0046414132758215345,
    0.03321499459321963, 0.0384994246704661, 0.0500586322093496, 0.05927880702448115,
    0.06691447776764113, 0.07217180084435812, 0.07480168263053516, 0.07480167748551439,
)  # fmt: skip


def _gelu_float64(x: Any) -> Any:
    # As below, with a Chebyshev fit within 1e-14. With erfc, arithmetic would take longer than memory.
    size = _VANISHED if abs(x) > _VANISHED else abs(x)
    t, fit = 1 / (1 + 0.1875 * size), 0.0
    for coefficient in _TAIL_FIT:
        fit = fit * t + coefficient
    return (x if x > 0 else 0) - size * t * fit * math.exp(-0.5 * size * size)


def _gelu(x: Any) -> Any:
    # The normal tail beyond `size` is exp(-size^2 / 2) times a polynomial in t: a minimax fit, within 2e-7 of it in
    # relative terms. This has half the instructions of erf, and unlike 1 + erf it does not cancel for negative x.
    size = _VANISHED if abs(x) > _VANISHED else abs(x)
    t = np.float32(reciprocal(1 + 0.309375 * size))
    fit = ((0.0359858927 * t - 0.143152479) * t + 0.159007537) * t - 0.0178116193
    fit = (((fit * t + 0.111473357) * t + 0.107232136) * t + 0.123860455) * t + 0.123404797
    tail = size * t * fit * np.float32(exp2(-0.5 * _LOG2_E * size * size))
    return (x if x > 0 else 0) - tail


def _functions(inverse: Any, gelu: Any) -> dict[str | None, Any]:
    def sigmoid(x: Any) -> Any:
        return inverse(1 + math.exp(-x))

    def silu(x: Any) -> Any:
        return max(x, -_VANISHED) * sigmoid(x)

    def gelu_tanh(x: Any) -> Any:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel when u is negative.
        return max(x, -_VANISHED) * sigmoid(x * (_TANH_SLOPE + _TANH_SLOPE * 0.044715 * x * x))

    return {None: lambda x: x, "relu": _relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu, "sigmoid": sigmoid}


_IN_FLOAT32 = _functions(lambda x: np.float32(reciprocal(x)), _gelu)
_IN_FLOAT64 = _functions(lambda x: 1 / x, _gelu_float64)


def _alone(operation: str, name: str) -> Map:
    return builtin(operation, _IN_FLOAT32[name], smallest_float, in_float64=_IN_FLOAT64[name])


RELU = builtin("relu", _relu)
_RELU_GRAD = builtin("relu_grad", lambda z, grad: grad if z > 0 else 0 if z <= 0 else z)
_SIGMOID = _alone("sigmoid", "sigmoid")
_SILU = _alone("silu", "silu")
_GELU = {"none": _alone("gelu", "gelu"), "tanh": _alone("gelu", "gelu_tanh")}


def relu(x: Any, *, out: Any = None) -> Any:
    """`max(x, 0)`. NaN stays NaN.

    >>> nk.relu([-1.0, 2.0, np.nan]).tolist()
    [0.0, 2.0, nan]
    """
    return RELU.apply((x,), out)


def relu_grad(z: Any, grad: Any, *, out: Any = None) -> Any:
    """`grad` where `z > 0`, NaN where `z` is NaN, and 0 elsewhere.

    >>> nk.relu_grad([-1.0, 2.0], [5.0, 7.0]).tolist()
    [0.0, 7.0]
    """
    return _RELU_GRAD.apply((z, grad), out)


def sigmoid(x: Any, *, out: Any = None) -> Any:
    """`1 / (1 + exp(-x))`.

    >>> nk.sigmoid([0.0, 2.0]).round(3).tolist()
    [0.5, 0.881]
    """
    return _SIGMOID.apply((x,), out)


def silu(x: Any, *, out: Any = None) -> Any:
    """`x * sigmoid(x)`.

    >>> nk.silu([-1.0, 2.0]).round(3).tolist()
    [-0.269, 1.762]
    """
    return _SILU.apply((x,), out)


def gelu(x: Any, approximate: str = "none", *, out: Any = None) -> Any:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or with `approximate="tanh"` PyTorch's approximation of it.

    >>> nk.gelu([-1.0, 2.0]).round(3).tolist()
    [-0.159, 1.954]
    """
    if not isinstance(approximate, str) or approximate not in _GELU:
        raise ValueError(f"gelu: approximate is {approximate!r}; it takes 'none' or 'tanh'")
    return _GELU[approximate].apply((x,), out)


def check_activation(operation: str, activation: Any) -> None:
    known = activation is None or (isinstance(activation, str) and activation in _IN_FLOAT32)
    if not known and not (isinstance(activation, Fused) and len(activation.parameters) == 1):
        raise (ValueError if isinstance(activation, str) else TypeError)(
            f"{operation}: activation is {activation!r}; it takes {', '.join(map(repr, _IN_FLOAT32))} "
            "or a fuse function of one argument"
        )


def scalar_function(operation: str, activation: Any, dtype: np.dtype) -> Any:
    """What a formula calls to apply the activation to a value of this type."""
    if not isinstance(activation, Fused):
        return (_IN_FLOAT64 if dtype == FLOAT64 else _IN_FLOAT32)[activation]
    if activation.formula.results([dtype])[0]:
        raise TypeError(f"{operation}: activation {activation.name} returns a tuple; it takes one with one result")
    return activation.formula


@lru_cache(maxsize=256)
def activated(
    operation: str, parameters: tuple[str, ...], around: Callable[..., Any], activation: Any, result: np.dtype | None
) -> Map:
    """The map of the formula `around(activation's function)`, computed in its first input's type.

    The other inputs are side arguments, which do not promote. `result` is by default the first input's type too.
    """

    def specialize(kinds: Sequence[Kind]) -> Body:
        refuse_fp8(operation, parameters, kinds)
        first = np.dtype(kinds[0])
        if not is_float(first) and (activation not in (None, "relu") or any(is_float(np.dtype(k)) for k in kinds)):
            raise TypeError(
                f"{operation}: {parameters[0]} has type {first}; it takes floats, or else integers throughout "
                "with no activation but 'relu'"
            )
        inner = computed_as(first)
        return formula_body(
            Formula(around(scalar_function(operation, activation, inner))),
            kinds,
            [inner] * len(kinds),
            [first if result is None else result],
        )

    return Map(operation, parameters, specialize)


def _bias_then(activation: Any) -> Any:
    return lambda x, bias: activation(x + bias)


@lru_cache(maxsize=1024, typed=True)
def _spread(x: Layout, bias: Layout, axis: int) -> Layout:
    """The bias with unit axes after it, so that it broadcasts along `axis`."""
    axis = as_axis("bias_add: axis", axis, len(x.shape))
    if bias.shape != (x.shape[axis],):
        raise ValueError(
            f"bias_add: bias has shape {bias.shape}; axis {axis} of x, {x.shape}, takes {(x.shape[axis],)}"
        )
    inside = len(x.shape) - 1 - axis
    return layout(bias.shape + (1,) * inside, bias.strides + (0,) * inside, bias.dtype, bias.phase)


def bias_add(x: Any, bias: Any, axis: int = 1, activation: Any = None, *, out: Any = None) -> Any:
    """`activation(x + bias)`, where `bias` has one value for each place along `axis`. The result has `x`'s type.

    Here and in every other operation, an `activation` is `None`, `"relu"`, `"gelu"`, `"gelu_tanh"`, `"silu"`,
    `"sigmoid"`, or a `fuse` function of one argument.

    >>> nk.bias_add([[1.0, 2.0], [3.0, 4.0]], [-2.0, 10.0], activation="relu").tolist()
    [[0.0, 12.0], [1.0, 14.0]]
    """
    check_activation("bias_add", activation)
    call = Call("bias_add")
    x, bias = call.array("x", x), call.input("bias", bias)
    spread = Array(bias.address, _spread(layout_of(x), bias.layout, axis), bias.owner)
    return activated("bias_add", ("x", "bias"), _bias_then, activation, None).finish(call, (x, spread), out)
