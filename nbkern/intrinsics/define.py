"""How device functions and intrinsics are declared, for the GPU and the simulator at once."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba import cuda, types
from numba.cuda.core import config

SIMULATED = bool(config.ENABLE_CUDASIM)

if SIMULATED:
    # The simulator compiles nothing, so Numba's CPU target stands in when a user's function needs type checking.
    from numba import extending
    from numba.core import ir as numba_ir
    from numba.core import rewrites
    from numba.core.typing import templates
else:
    from numba.cuda import extending
    from numba.cuda.core import ir as numba_ir  # noqa: F401
    from numba.cuda.core import rewrites  # noqa: F401
    from numba.cuda.typing import templates  # noqa: F401

    # numba-cuda 0.30 registers np.row_stack, which NumPy 2.5 removed; without this nothing compiles.
    if not hasattr(np, "row_stack"):
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            with warnings.catch_warnings(action="ignore"):
                import numba.cuda.np.arrayobj  # noqa: F401
        finally:
            del vars(np)["row_stack"]

Function = Callable[..., Any]
Emit = Callable[[Any, ir.IRBuilder, Sequence[Any]], Any]
"""(target context, builder, argument values) -> the result's value."""


class Primitive(Protocol):
    compiled: Function
    twin: Function

    def __call__(self, *arguments: Any) -> Any: ...

    def __hash__(self) -> int: ...


_CONSTRAINTS = {"uint16": "h", "int32": "r", "uint32": "r", "int64": "l", "uint64": "l", "float32": "f", "float64": "d"}


def device(function: Function) -> Function:
    """A device function that is always inlined."""
    if not SIMULATED:
        return cuda.jit(device=True, forceinline=True)(function)
    # The simulator's wrapper only supplies `cuda`, and costs more than most of these functions.
    return cuda.jit(device=True)(function) if "cuda" in function.__code__.co_names else function


def primitive(resolve: Callable[..., tuple[Any, Emit] | None], twin: Function, *, literals: bool = False) -> Primitive:
    """An intrinsic: `resolve(typing context, *argument types)` gives its result type and its code.

    The simulator gets `twin`. Either way the result has both, as `.compiled` and `.twin`.
    """

    def definition(typingctx: Any, *given: Any) -> Any:
        resolved = resolve(typingctx, *given)
        if resolved is None:
            return None
        result, emit = resolved

        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
            value = emit(context, builder, [builder.extract_value(packed[0], i) for i in range(len(given))])
            return context.get_dummy_value() if result == types.void else value

        return result(types.StarArgTuple.from_types(given)), codegen

    declare = extending.intrinsic if SIMULATED else extending._intrinsic
    compiled = declare(prefer_literal=literals, target="cpu" if SIMULATED else "cuda")(definition)
    chosen: Any = twin if SIMULATED else compiled
    chosen.compiled, chosen.twin = compiled, twin
    return chosen


def typed(result: Any, parameters: Sequence[Any], emit: Emit, twin: Function) -> Primitive:
    """A primitive with one signature. Arguments are converted to it, since Numba widens every integer."""

    def resolve(typingctx: Any, *given: Any) -> tuple[Any, Emit]:
        def convert_and_emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
            converted = [context.cast(builder, *each) for each in zip(values, given, parameters, strict=True)]
            return emit(context, builder, converted)

        return result, convert_and_emit

    return primitive(resolve, twin)


def converting(to: Any, twin: Function) -> Primitive:
    """A primitive that only converts its argument to the type `to`."""
    return typed(to, (to,), lambda context, builder, values: values[0], twin)


def ptx(template: str, result: Any, parameters: Sequence[Any], twin: Function, pure: bool = True) -> Primitive:
    """A PTX snippet, by default with no side effects. Its result, unless void, is $0, and its arguments follow."""
    outputs = [] if result == types.void else ["=" + _CONSTRAINTS[result.name]]
    constraints = ",".join([*outputs, *(_CONSTRAINTS[each.name] for each in parameters), *["~{memory}"] * (not pure)])

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        returned = context.get_value_type(result) if outputs else ir.VoidType()
        snippet = ir.InlineAsm(ir.FunctionType(returned, [v.type for v in values]), template, constraints, not pure)
        return builder.call(snippet, values, attrs=("readnone" if pure else "convergent", "nounwind"))

    return typed(result, parameters, emit, twin)


def instruction(template: str, parameters: Sequence[Any], twin: Function, result: Any = types.void) -> Primitive:
    """A PTX snippet that stays in its place among the others and among memory accesses."""
    return ptx(template, result, parameters, twin, pure=False)


def numba_type(dtype: np.dtype) -> Any:
    return types.boolean if dtype.kind == "b" else getattr(types, dtype.name)
