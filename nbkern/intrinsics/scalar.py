"""A Numba type that does arithmetic as a NumPy 2 scalar does.

Numba's own numbers widen: `float32 * 2` is float64. A `Scalar` keeps its type, and plain numbers adapt to it, as
Python's do to NumPy's. Comparisons give plain bools. The twin is `Element`.
"""

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nbkern.dtypes import BOOL, FLOAT64, Kind, computed_as, promote
from nbkern.intrinsics.define import SIMULATED, Emit, Function, Primitive, converting, extending, numba_type, templates
from nbkern.intrinsics.element import Element, add_operator, as_literal
from nbkern.intrinsics.exact import float_floor_divide, float_remainder, integer_power

_LONGEST_PRODUCT = 8
_COMPARISONS = {
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.equal: "==",
    np.not_equal: "!=",
}
_IN_PYTHON: dict[tuple[np.ufunc, bool], Function] = {
    (np.power, True): integer_power,
    (np.remainder, False): float_remainder,
    (np.floor_divide, False): float_floor_divide,
}
"""By ufunc, and whether it is on integers."""


class Scalar(types.Type):
    def __init__(self, dtype: np.dtype) -> None:
        self.element = dtype
        super().__init__(f"{dtype.name} element")

    def unify(self, typingctx: Any, other: Any) -> "Scalar | None":
        return Scalar(promote([self.element, kind_of(other)])) if is_number(other) else None


@extending.register_model(Scalar)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, scalar: Scalar) -> None:
        super().__init__(manager, scalar, manager.lookup(numba_type(scalar.element)).get_value_type())


def is_number(given: Any) -> bool:
    return isinstance(given, Scalar | types.Boolean | types.Integer | types.Float)


def kind_of(given: Any) -> Kind:
    if isinstance(given, Scalar):
        return given.element
    return BOOL if isinstance(given, types.Boolean) else int if isinstance(given, types.Integer) else float


def plain(given: Any) -> Any:
    return numba_type(given.element) if isinstance(given, Scalar) else given


def _recast(context: Any, builder: ir.IRBuilder, source: Any, target: Any, value: Any) -> Any:
    return context.cast(builder, value, plain(source), plain(target))


for _source in (Scalar, types.Boolean, types.Integer, types.Float, types.IntegerLiteral, types.BooleanLiteral):
    extending.lower_cast(_source, Scalar)(_recast)
for _target in (types.Boolean, types.Integer, types.Float):
    extending.lower_cast(Scalar, _target)(_recast)


@cache
def as_plain(dtype: np.dtype) -> Primitive:
    """Any number as Numba's own `dtype`, converted as C does."""

    def twin(x: Any) -> Any:
        x = x.value if type(x) is Element else x
        return np.int64(x).astype(dtype) if isinstance(x, int) and dtype.kind in "iu" else dtype.type(x)

    return converting(numba_type(dtype), twin)


@cache
def as_operand(kind: Kind) -> Function:
    """Any number as a formula sees one of this kind: a `Scalar`, or plain if it is a bool or a literal."""
    seen = operand_type(kind)
    if isinstance(seen, Scalar):
        convert = as_plain(seen.element).twin
        return converting(seen, lambda x: Element(convert(x)))
    return converting(seen, as_literal)


def operand_type(kind: Kind) -> Any:
    if isinstance(kind, type):
        return numba_type(np.dtype(kind))
    return types.boolean if kind == BOOL else Scalar(kind)


def call_plain(
    context: Any, builder: ir.IRBuilder, function: Function, dtypes: Sequence[np.dtype], values: Sequence[Any], to: Any
) -> Any:
    """Emits Numba's own `function` on values of these types, and converts what it gives to the type `to`."""
    given = [numba_type(dtype) for dtype in dtypes]
    callee = context.typing_context.resolve_value_type(function)
    signature = context.typing_context.resolve_function_type(callee, tuple(given), {})
    converted = [context.cast(builder, *each) for each in zip(values, given, signature.args, strict=True)]
    result = context.get_function(callee, signature)(builder, converted)
    return context.cast(builder, result, signature.return_type, plain(to))


def require_literals_fit(dtype: np.dtype, given: Sequence[Any]) -> None:
    for each in given if dtype.kind in "iu" else ():
        if (
            isinstance(each, types.IntegerLiteral)
            and not np.iinfo(dtype).min <= each.literal_value <= np.iinfo(dtype).max
        ):
            raise TypeError(f"the integer {each.literal_value} is out of range for {dtype}")


def _compare_integers(symbol: str, given: Sequence[Any]) -> Emit:
    """In a type wide enough for both, so that `uint8 < 300` and `uint64 > -1` are true."""

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        widen = (builder.sext if getattr(plain(each), "signed", False) else builder.zext for each in given)
        return builder.icmp_signed(
            symbol, *(how(value, ir.IntType(128)) for how, value in zip(widen, values, strict=True))
        )

    return emit


def resolve_like(ufunc: np.ufunc, function: Function, given: Sequence[Any]) -> tuple[Any, Emit] | None:
    """Types a call as `ufunc` would, and computes it with Numba's `function`."""
    if len(given) != ufunc.nin or not all(map(is_number, given)):
        return None
    try:
        *loop, produced = map(computed_as, ufunc.resolve_dtypes((*map(kind_of, given), None)))
    except TypeError:
        return None
    on_integers, typed_operands = loop[0].kind in "iu", any(isinstance(each, Scalar) for each in given)
    if on_integers and ufunc in _COMPARISONS:
        return types.boolean, _compare_integers(_COMPARISONS[ufunc], given)
    require_literals_fit(loop[0], given)
    exponent = getattr(given[1], "literal_value", -1) if ufunc is np.power else 0
    if on_integers and not typed_operands and exponent < 0:  # Python's `2 ** -k` is a float, and k is not known yet
        loop, produced = [FLOAT64, FLOAT64], FLOAT64
    result = Scalar(produced) if typed_operands and produced != BOOL else numba_type(produced)
    # The simulator's compiler only finds types, and lacks fmod.
    in_python = None if SIMULATED else _IN_PYTHON.get((ufunc, produced.kind in "iu"))

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        operands = [_recast(context, builder, t, numba_type(d), v) for t, d, v in zip(given, loop, values, strict=True)]
        if on_integers and ufunc in (np.floor, np.ceil, np.trunc):
            return operands[0]
        if 1 <= exponent <= _LONGEST_PRODUCT:
            power = operands[0]
            for _ in range(exponent - 1):
                power = call_plain(context, builder, operator.mul, loop, [power, operands[0]], result)
            return power
        if in_python:
            return context.compile_internal(builder, in_python, plain(result)(*map(numba_type, loop)), operands)
        return call_plain(context, builder, function, loop, operands, result)

    return result, emit


def _register(symbol: Function, ufunc: np.ufunc, function: Function) -> None:
    def typer(*given: Any) -> Any:
        resolved = resolve_like(ufunc, function, given) if any(isinstance(each, Scalar) for each in given) else None
        return resolved and resolved[0](*given)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Any]) -> Any:
        resolved = resolve_like(ufunc, function, signature.args)
        assert resolved
        return resolved[1](context, builder, values)

    namespace = {"key": symbol, "prefer_literal": True, "generic": lambda self, given, keywords: typer(*given)}
    template = extending.infer(type(f"Scalar_{symbol.__name__}", (templates.AbstractTemplate,), namespace))
    templates.infer_global(symbol, types.Function(template))
    others = (Scalar, types.Number, types.Boolean)
    for pattern in (
        [(Scalar,)] if ufunc.nin == 1 else {p for other in others for p in ((Scalar, other), (other, Scalar))}
    ):
        extending.lower_builtin(symbol, *pattern)(lower)


_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "and_": np.bitwise_and, "or_": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
_OTHERS = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "neg": np.negative, "pos": np.positive, "invert": np.invert, "not_": np.logical_not,
}  # fmt: skip
OPERATORS: dict[np.ufunc, Function] = {
    ufunc: math.pow if ufunc is np.power else getattr(operator, name) for name, ufunc in (_ARITHMETIC | _OTHERS).items()
}

for _name, _ufunc in (_ARITHMETIC | _OTHERS).items():
    _register(getattr(operator, _name), _ufunc, OPERATORS[_ufunc])
    add_operator(_name.rstrip("_"), _ufunc, reflected=_name in _ARITHMETIC)
    if _name in _ARITHMETIC:
        _register(getattr(operator, "i" + _name.rstrip("_")), _ufunc, OPERATORS[_ufunc])
_register(abs, np.absolute, abs)
add_operator("abs", np.absolute, reflected=False)
_register(bool, np.logical_not, bool)
