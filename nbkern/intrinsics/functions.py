"""`math`, its NumPy namesakes and the numeric builtins for `Scalar`s: no exceptions, and NaN propagates."""

import math
import operator
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nbkern.dtypes import FLOAT32, FLOAT64, INT64, INTEGERS, promote
from nbkern.intrinsics.convert import truncate
from nbkern.intrinsics.define import SIMULATED, Emit, Function, numba_type, primitive
from nbkern.intrinsics.element import Element, on_elements, twin_of
from nbkern.intrinsics.scalar import (
    OPERATORS,
    Scalar,
    as_operand,
    call_plain,
    is_number,
    kind_of,
    plain,
    require_literals_fit,
    resolve_like,
)

_NUMPY_NAMES = {
    "acos": "arccos", "acosh": "arccosh", "asin": "arcsin", "asinh": "arcsinh", "atan": "arctan", "atan2": "arctan2",
    "atanh": "arctanh",
}  # fmt: skip
_SHARED_NAMES = (
    "ceil copysign cos cosh degrees exp exp2 expm1 fabs floor fmod hypot isfinite isinf isnan log log10 log1p log2 "
    "radians sin sinh sqrt tan tanh trunc"
)


def _like(ufunc: np.ufunc, function: Function, twin: Function | None = None) -> Function:
    return primitive(
        lambda typingctx, *given: resolve_like(ufunc, function, given), twin or twin_of(ufunc), literals=True
    )


def _special(function: Function, at_pole: Function) -> Function:
    """A function that NumPy lacks."""

    def twin(x: Any) -> Any:
        try:
            result = function(x)
        except OverflowError:
            result = math.inf
        except ValueError:
            result = at_pole(x)
        return np.exp(x).dtype.type(result)

    return _like(np.exp, function, on_elements(twin))


def _extreme(ufunc: np.ufunc, beats: Function) -> Function:
    def resolve(typingctx: Any, *given: Any) -> tuple[Any, Emit] | None:
        if len(given) < 2 or not all(map(is_number, given)):
            return None
        dtype = promote(map(kind_of, given))
        pair = (dtype, dtype)
        require_literals_fit(dtype, given)

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
            best, *others = (
                context.cast(builder, v, plain(t), numba_type(dtype)) for v, t in zip(values, given, strict=True)
            )
            for other in others:
                stays = call_plain(context, builder, beats, pair, [best, other], types.boolean)
                if dtype.kind == "f":
                    stays = builder.or_(stays, builder.fcmp_unordered("uno", best, best))
                best = builder.select(stays, best, other)
            return best

        return Scalar(dtype) if any(isinstance(each, Scalar) for each in given) else numba_type(dtype), emit

    return primitive(resolve, on_elements(lambda *given: reduce(ufunc, given)), literals=True)


def _conversion(choose: Function, twin: Function) -> Function:
    def resolve(typingctx: Any, given: Any) -> tuple[Any, Emit] | None:
        result = choose(given)
        if not is_number(given):
            return None
        return result, lambda context, builder, values: context.cast(builder, values[0], plain(given), plain(result))

    return primitive(resolve, twin)


def _stays_float(given: Any) -> Any:
    return given if isinstance(given, Scalar) and given.element.kind == "f" else types.float64


def _float_twin(x: Any) -> Any:
    return x if isinstance(x, Element) and x.value.dtype.kind == "f" else float(x)


def _int_twin(x: Any) -> int:
    return int(x) if math.isfinite(x) else int(truncate(INT64, FLOAT64).twin(float(x)))


def _nearest_even(x: Any) -> Any:
    below = math.floor(x)
    return below + 1 if x - below > 0.5 or (x - below == 0.5 and below % 2 == 1) else below


IN_PYTHON: dict[Any, Function] = {
    round: _nearest_even,
    np.round: _nearest_even,
    np.rint: _nearest_even,
    math.pow: lambda base, exponent: pow(base * 1.0, exponent),
    np.clip: lambda x, low, high: min(max(x, low), high),
    np.square: lambda x: x * x,
    np.where: lambda condition, yes, no: yes if condition else no,
}
"""Stand-ins that are themselves formulas."""


@cache
def replacements() -> dict[Any, Any]:
    """What stands in for each library function inside an elementwise formula."""
    table: dict[Any, Function] = {ufunc: _like(ufunc, function) for ufunc, function in OPERATORS.items()}
    for name in (*_SHARED_NAMES.split(), *_NUMPY_NAMES):
        function, ufunc = getattr(math, name), getattr(np, _NUMPY_NAMES.get(name, name))
        # Numba's CPU target has only NumPy's fmod.
        table[function] = table[ufunc] = _like(ufunc, ufunc if SIMULATED and name == "fmod" else function)
    table[math.erf], table[math.erfc] = _special(math.erf, float), _special(math.erfc, float)
    table[math.gamma] = _special(math.gamma, lambda x: math.copysign(math.inf, x) if x == 0 else math.nan)
    table[math.lgamma] = _special(math.lgamma, lambda x: math.inf)
    table[pow] = table[np.power]
    table[np.absolute] = _like(np.absolute, abs)
    table[max] = table[np.maximum] = _extreme(np.maximum, operator.gt)
    table[min] = table[np.minimum] = _extreme(np.minimum, operator.lt)
    table[float] = _conversion(_stays_float, _float_twin)
    table[int] = _conversion(lambda given: types.int64, _int_twin)
    numbers: list[np.dtype] = [FLOAT32, FLOAT64, *INTEGERS]
    for dtype in numbers:
        table[dtype.type] = table[numba_type(dtype)] = as_operand(dtype)
    return table
