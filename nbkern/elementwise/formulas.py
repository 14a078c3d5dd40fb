"""Maps whose body is a formula: a scalar function between decoding the inputs and encoding the results."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from nbkern.dispatch.checks import refuse_fp8
from nbkern.dtypes import BOOL, FLOAT16, FLOAT64, Kind, computed_as, is_float, promote, unsigned
from nbkern.elementwise.engine import Body, Map
from nbkern.intrinsics.contain import contained
from nbkern.intrinsics.convert import decoder, encoder
from nbkern.intrinsics.define import device
from nbkern.intrinsics.scalar import as_operand, as_plain
from nbkern.intrinsics.unroll import across
from nbkern.runtime.formula import Formula

Rule = Callable[[Sequence[Kind]], np.dtype]
"""From the inputs' types to the one that they are computed in and that the result has."""


def formula_body(
    formula: Formula, kinds: Sequence[Kind], seen: Sequence[Kind], results: Sequence[np.dtype], several: bool = False
) -> Body:
    """`seen` is the type in which the formula gets each input. A literal is converted to it on the host."""
    stored = tuple(np.dtype(to) if isinstance(kind, type) else kind for kind, to in zip(kinds, seen, strict=True))
    decode, enter = across(tuple(map(decoder, stored))), across(tuple(map(as_operand, seen)))
    leave = across(tuple(as_plain(computed_as(dtype)) for dtype in results))
    encode, function = across(tuple(encoder(dtype, computed_as(dtype)) for dtype in results)), formula.device_function
    body = device(
        (lambda bits: encode(leave(function(*enter(decode(bits))))))
        if several
        else (lambda bits: encode(leave((function(*enter(decode(bits))),))))
    )
    failed = tuple(
        int(np.array(np.nan if is_float(each) else 0, each).view(unsigned(each.itemsize))) for each in results
    )
    return Body(contained(body, failed), stored, tuple(results), several)


def builtin(name: str, function: Any, rule: Rule = promote, *, in_float64: Any = None) -> Map:
    """`function` with all its inputs in one type. `in_float64` replaces a function that is tuned to float32."""
    parameters, formula = tuple(inspect.signature(function).parameters), cache(Formula)

    def specialize(kinds: tuple[Kind, ...]) -> Body:
        refuse_fp8(name, parameters, kinds)
        dtype = rule(kinds)
        chosen = in_float64 if in_float64 and dtype == FLOAT64 else function
        return formula_body(formula(chosen), kinds, [computed_as(dtype)] * len(kinds), [dtype])

    return Map(name, parameters, specialize)


def smallest_float(kinds: Sequence[Kind]) -> np.dtype:
    """The rule of `np.exp`: an integer becomes the narrowest float that holds it."""
    dtype = promote(kinds)
    return dtype if is_float(dtype) else np.result_type(dtype, FLOAT16)


def quotient(kinds: Sequence[Kind]) -> np.dtype:
    dtype = promote(kinds)
    return dtype if is_float(dtype) else FLOAT64


def not_bool(name: str) -> Rule:
    def rule(kinds: Sequence[Kind]) -> np.dtype:
        if promote(kinds) == BOOL:
            raise TypeError(f"{name}: the operands have type bool; it takes integers or floats")
        return promote(kinds)

    return rule
