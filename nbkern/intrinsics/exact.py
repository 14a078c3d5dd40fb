"""Operators for which Numba's own differ from NumPy's. Each takes two numbers of one type."""

import math
from typing import Any


def integer_power(base: Any, exponent: Any) -> Any:
    """NumPy raises for a negative exponent. A kernel cannot, so it gives the whole part of the true power."""
    if exponent < 0:
        return base if base == -1 and exponent & 1 else type(base)(abs(base) == 1)
    result = type(base)(1)
    while exponent:
        if exponent & 1:
            result = type(base)(result * base)
        base, exponent = type(base)(base * base), type(exponent)(exponent >> 1)
    return result


def float_remainder(a: Any, b: Any) -> Any:
    """Numba's goes through the rounded quotient, and is nonsense when that is large."""
    zero, rest = type(a)(0), math.fmod(a, b)
    if rest == zero:
        return math.copysign(zero, b)
    return rest + b if (rest < zero) != (b < zero) else rest


def float_floor_divide(a: Any, b: Any) -> Any:
    zero, one, rest = type(a)(0), type(a)(1), math.fmod(a, b)
    if b == zero:
        return a / b
    # The division is of a whole multiple, so it is at most a rounding away from an integer.
    quotient = (a - rest) / b - (one if rest != zero and (rest < zero) != (b < zero) else zero)
    whole = math.floor(quotient)
    return whole + one if quotient - whole > type(a)(0.5) else whole
