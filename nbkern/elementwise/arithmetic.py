"""Arithmetic. Operands broadcast and promote as in NumPy 2."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.scalars import as_scalar
from nbkern.dtypes import BOOL, Kind, promote
from nbkern.elementwise.formulas import builtin, not_bool, quotient, smallest_float
from nbkern.memory.array import Array


def _power_type(kinds: Sequence[Kind]) -> np.dtype:
    return np.dtype(np.int8) if promote(kinds) == BOOL else promote(kinds)


_add = builtin("add", lambda a, b: a + b)
_subtract = builtin("subtract", lambda a, b: a - b, not_bool("subtract"))
_multiply = builtin("multiply", lambda a, b: a * b)
_divide = builtin("divide", lambda a, b: a / b, quotient)
_power = builtin("power", lambda a, b: a**b, _power_type)
_axpy = builtin("axpy", lambda alpha, x, y: alpha * x + y)
_exp = builtin("exp", lambda x: math.exp(x), smallest_float)
_log = builtin("log", lambda x: math.log(x), smallest_float)
_sqrt = builtin("sqrt", lambda x: math.sqrt(x), smallest_float)

# A general power takes longer than its memory traffic. These keep `b` because it counts in the result's type.
_SHORT_POWERS = {
    exponent: builtin("power", function, _power_type)
    for exponent, function in {
        1: lambda a, b: a,
        2: lambda a, b: a * a,
        3: lambda a, b: a * a * a,
        4: lambda a, b: (a * a) * (a * a),
        -1: lambda a, b: 1 / a,
        -2: lambda a, b: 1 / a / a,
        0.5: lambda a, b: math.sqrt(a),
        -0.5: lambda a, b: 1 / math.sqrt(abs(a) if a == 0 or a == -math.inf else a),
    }.items()
}


def add(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a + b`."""
    return _add.apply((a, b), out)


def subtract(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a - b`."""
    return _subtract.apply((a, b), out)


def multiply(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a * b`."""
    return _multiply.apply((a, b), out)


def divide(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a / b`. Integers give float64."""
    return _divide.apply((a, b), out)


def power(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a ** b`. With integers, a negative exponent is an error on the host and gives the whole part on the device."""
    exponent = as_scalar(b)
    if not (isinstance(b, Array | float) or (exponent is not None and exponent >= 0)):
        _refuse_negative_integer_power(a, b)
    return _SHORT_POWERS.get(exponent, _power).apply((a, b), out)


def _refuse_negative_integer_power(a: Any, b: Any) -> None:
    call = Call("power")
    base, exponent = call.array("a", a), call.array("b", b)
    if (
        isinstance(exponent, np.ndarray)
        and base.dtype.kind in "iub"
        and exponent.dtype.kind == "i"
        and (exponent < 0).any()
    ):
        raise ValueError(f"power: b has the value {exponent.min()}; an integer a takes exponents of 0 or more")


def axpy(alpha: Any, x: Any, y: Any, *, out: Any = None) -> Any:
    """`alpha * x + y`."""
    return _axpy.apply((alpha, x, y), out)


def exp(x: Any, *, out: Any = None) -> Any:
    """`e ** x`."""
    return _exp.apply((x,), out)


def log(x: Any, *, out: Any = None) -> Any:
    """The natural logarithm."""
    return _log.apply((x,), out)


def sqrt(x: Any, *, out: Any = None) -> Any:
    """The square root."""
    return _sqrt.apply((x,), out)
