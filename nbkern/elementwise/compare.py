"""Comparisons, which give NumPy's answers."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from nbkern.dispatch.checks import refuse_fp8
from nbkern.dtypes import BOOL, HALVES, Kind, computed_as, is_float, promote
from nbkern.elementwise.engine import Body, Map
from nbkern.elementwise.formulas import formula_body
from nbkern.memory.array import Array
from nbkern.runtime.formula import Formula

_FUNCTIONS: dict[str, Any] = {
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
}
NAMES = tuple(_FUNCTIONS)


@cache
def _comparison(name: str) -> Map:
    def specialize(kinds: Sequence[Kind]) -> Body:
        refuse_fp8("comparison", "ab", kinds)
        if any(is_float(np.dtype(kind)) for kind in kinds):
            seen = [computed_as(promote(kinds))] * 2
        else:  # each in its own type, since no one type holds both int64 and uint64
            seen = [np.dtype(kind) for kind in kinds]
        return formula_body(Formula(_FUNCTIONS[name]), kinds, seen, [BOOL])

    return Map("comparison", "ab", specialize)


def compare(name: str, a: Array, b: Any) -> Any:
    if b is None or isinstance(b, str):
        return NotImplemented
    if type(b) in (int, float) and a.dtype in HALVES:
        with np.errstate(over="ignore"):
            b = a.dtype.type(float(b))  # rounded as the array's values were
    elif type(b) is int and 1 << 63 <= b < 1 << 64:
        b = np.uint64(b)
    return _comparison(name).apply((a, b), None)
