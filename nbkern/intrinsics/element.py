"""The twins of `Scalar` and of a kernel's bools, for formulas on the simulator."""

from typing import Any

import numpy as np

from nbkern.dtypes import BOOL, FLOAT16
from nbkern.intrinsics.define import Function
from nbkern.intrinsics.exact import integer_power


class Element:
    """A NumPy scalar whose comparisons give a `Truth`. `add_operator` supplies its arithmetic."""

    __slots__ = ("value",)
    __array_ufunc__ = None

    def __init__(self, value: Any) -> None:
        self.value = value

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)


class Truth(int):
    """A bool as Numba has it: it adds up like Python's, and inverts like NumPy's."""

    def __invert__(self) -> "Truth":
        return Truth(not self)

    def _combined(self, result: Any, other: Any) -> Any:
        return Truth(result) if isinstance(other, Truth | bool) else result

    def __and__(self, other: Any) -> Any:
        return self._combined(int(self) & other, other)

    def __or__(self, other: Any) -> Any:
        return self._combined(int(self) | other, other)

    def __xor__(self, other: Any) -> Any:
        return self._combined(int(self) ^ other, other)


def as_literal(value: Any) -> Any:
    """A NumPy scalar as a plain number."""
    return Truth(value) if value.dtype == BOOL else value.item()


def on_elements(function: Function) -> Function:
    """A NumPy function as a twin. A function of plain numbers gives a plain number."""

    def twin(*given: Any) -> Any:
        values = [x.value if type(x) is Element else bool(x) if type(x) is Truth else x for x in given]
        result = function(*values)
        if result.dtype == FLOAT16:  # NumPy's choice for small integers
            result = function(*map(np.float32, values))
        return Element(result) if result.dtype != BOOL and Element in map(type, given) else as_literal(result)

    return twin


def _power(base: Any, exponent: Any) -> Any:
    dtype = np.result_type(base, exponent)
    if type(base) is type(exponent) is int and not (exponent >= 0 and abs(base**exponent) < 1 << 63):
        return np.power(float(base), exponent)
    return integer_power(dtype.type(base), dtype.type(exponent)) if dtype.kind in "iu" else np.power(base, exponent)


def twin_of(ufunc: np.ufunc) -> Function:
    return on_elements(_power if ufunc is np.power else ufunc)


def add_operator(name: str, ufunc: np.ufunc, reflected: bool) -> None:
    twin = twin_of(ufunc)
    setattr(Element, f"__{name}__", twin)
    if reflected:
        setattr(Element, f"__r{name}__", lambda right, left: twin(left, right))
