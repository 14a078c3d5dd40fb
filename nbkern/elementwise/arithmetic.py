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
    """`a + b`, as NumPy's.

    >>> nk.add([[1], [2]], [10, 20]).tolist()
    [[11, 21], [12, 22]]
    """
    return _add.apply((a, b), out)


def subtract(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a - b`, as NumPy's.

    >>> nk.subtract([5, 7], 2).tolist()
    [3, 5]
    """
    return _subtract.apply((a, b), out)


def multiply(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a * b`, as NumPy's.

    >>> nk.multiply(np.float16([1, 2]), 1.5).tolist()
    [1.5, 3.0]
    """
    return _multiply.apply((a, b), out)


def divide(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a / b`, as NumPy's. Integers give float64.

    >>> nk.divide([1, 3], 2).tolist()
    [0.5, 1.5]
    """
    return _divide.apply((a, b), out)


def power(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a ** b`, as NumPy's.

    An integer to a negative integer power is a `ValueError` if the exponent is on the host. On the device it gives the
    whole part of the true power.

    >>> nk.power([2.0, 3.0], 2).tolist()
    [4.0, 9.0]
    """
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
    """`alpha * x + y`. All three broadcast.

    >>> nk.axpy(2, [1, 2], [10, 20]).tolist()
    [12, 24]
    """
    return _axpy.apply((alpha, x, y), out)


def exp(x: Any, *, out: Any = None) -> Any:
    """`e ** x`, as NumPy's.

    >>> nk.exp([0.0, 1.0]).round(3).tolist()
    [1.0, 2.718]
    """
    return _exp.apply((x,), out)


def log(x: Any, *, out: Any = None) -> Any:
    """The natural logarithm, as NumPy's.

    >>> nk.log([0.0, 10.0]).round(3).tolist()
    [-inf, 2.303]
    """
    return _log.apply((x,), out)


def sqrt(x: Any, *, out: Any = None) -> Any:
    """The square root, as NumPy's.

    >>> nk.sqrt([9.0, -1.0]).tolist()
    [3.0, nan]
    """
    return _sqrt.apply((x,), out)
