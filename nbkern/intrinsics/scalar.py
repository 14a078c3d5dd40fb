"""A Numba type that does arithmetic as a NumPy 2 scalar does.

Numba's own numbers widen: `float32 * 2` is float64. A `Scalar` keeps its type, and plain numbers adapt to it, as
Python's do to NumPy's. Comparisons give plain bools. The twin is `Element`, around a NumPy scalar.
"""

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nbkern.dtypes import BOOL, FLOAT16, INT64, Kind, computed_as, promote
from nbkern.intrinsics.define import Emit, Function, Primitive, extending, numba_type, templates, typed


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


class Element:
    """A `Scalar` on the simulator. Its operators are added below."""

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


def on_elements(function: Function) -> Function:
    """A NumPy function as a twin. A function of plain numbers gives a plain number."""

    def twin(*given: Any) -> Any:
        values = [each.value if type(each) is Element else each for each in given]
        result = function(*values)
        if result.dtype == FLOAT16:  # NumPy's choice for small integers
            result = function(*map(np.float32, values))
        return Element(result) if result.dtype != BOOL and Element in map(type, given) else result.item()

    return twin


@cache
def as_plain(dtype: np.dtype) -> Primitive:
    """Any number as Numba's own `dtype`, converted as C does."""

    def twin(x: Any) -> Any:
        x = x.value if type(x) is Element else x
        return np.int64(x).astype(dtype) if type(x) is int and dtype.kind in "iu" else dtype.type(x)

    return typed(numba_type(dtype), (numba_type(dtype),), lambda context, builder, values: values[0], twin)


@cache
def as_operand(kind: Kind) -> Function:
    """Any number as a formula sees one of this kind: a `Scalar`, or plain if it is a bool or a literal."""
    seen = operand_type(kind)
    if isinstance(seen, Scalar):
        convert = as_plain(seen.element).twin
        return typed(seen, (seen,), lambda context, builder, values: values[0], lambda x: Element(convert(x)))
    return typed(seen, (seen,), lambda context, builder, values: values[0], lambda x: x.item())


def operand_type(kind: Kind) -> Any:
    if isinstance(kind, type):
        return numba_type(np.dtype(kind))
    return types.boolean if kind == BOOL else Scalar(kind)


def _power(base: Any, exponent: Any) -> Any:
    dtype = np.result_type(base, exponent)
    return integer_power(dtype.type(base), dtype.type(exponent)) if dtype.kind in "iu" else np.power(base, exponent)


def twin_of(ufunc: np.ufunc) -> Function:
    return on_elements(_power if ufunc is np.power else ufunc)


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


def resolve_like(ufunc: np.ufunc, function: Function, given: Sequence[Any]) -> tuple[Any, Emit] | None:
    """Types a call as `ufunc` would, and computes it with Numba's `function`."""
    if len(given) != ufunc.nin or not all(map(is_number, given)):
        return None
    try:
        *loop, produced = map(computed_as, ufunc.resolve_dtypes((*map(kind_of, given), None)))
    except TypeError:
        return None
    literals = [each.literal_value for each in given if isinstance(each, types.IntegerLiteral)]
    if loop[0].kind in "iu" and produced == BOOL:
        if loop[0].itemsize < 8:
            loop = [INT64] * len(loop)  # so that `uint8 < 300` is true
    elif loop[0].kind in "iu" and any(not np.iinfo(loop[0]).min <= n <= np.iinfo(loop[0]).max for n in literals):
        raise TypeError(f"the integer {max(literals, key=abs)} is out of range for {loop[0]}")
    typed_operands = any(isinstance(each, Scalar) for each in given)
    result = Scalar(produced) if typed_operands and produced != BOOL else numba_type(produced)
    small_power = ufunc is np.power and isinstance(given[1], types.IntegerLiteral) and 1 <= given[1].literal_value <= 8

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        operands = [_recast(context, builder, t, numba_type(d), v) for t, d, v in zip(given, loop, values, strict=True)]
        if small_power:
            power = operands[0]
            for _ in range(given[1].literal_value - 1):
                power = call_plain(context, builder, operator.mul, loop, [power, operands[0]], result)
            return power
        if ufunc is np.power and produced.kind != "f":
            return context.compile_internal(builder, integer_power, plain(result)(*map(numba_type, loop)), operands)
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


def _swapped(function: Function) -> Function:
    return lambda right, left: function(left, right)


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
    setattr(Element, f"__{_name.rstrip('_')}__", twin_of(_ufunc))
    if _name in _ARITHMETIC:
        setattr(Element, f"__r{_name.rstrip('_')}__", _swapped(twin_of(_ufunc)))
        _register(getattr(operator, "i" + _name.rstrip("_")), _ufunc, OPERATORS[_ufunc])
_register(abs, np.absolute, abs)
Element.__abs__ = twin_of(np.absolute)  # type: ignore[attr-defined]
_register(bool, np.logical_not, bool)
