"""Loops that are unrolled at compile time, over tuples, so that every value stays in a register."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from llvmlite import ir
from numba import types

from nbkern.intrinsics.define import Emit, Function, primitive


@lru_cache(maxsize=1024)
def across(functions: tuple[Function, ...], zipped: int = 1) -> Function:
    """`across((f, g), 2)(a, b, c)` is `(f(a[0], b[0], c), g(a[1], b[1], c))`: the first `zipped` are indexed."""

    def resolve(typingctx: Any, *given: Any) -> tuple[Any, Emit]:
        calls = []
        for i, function in enumerate(functions):
            callee = typingctx.resolve_value_type(function)
            arguments = (*(each[i] for each in given[:zipped]), *given[zipped:])
            calls.append((callee, arguments, typingctx.resolve_function_type(callee, arguments, {})))
        result = types.BaseTuple.from_types([signature.return_type for _, _, signature in calls])

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
            results = []
            for i, (callee, arguments, signature) in enumerate(calls):
                passed = [*(builder.extract_value(each, i) for each in values[:zipped]), *values[zipped:]]
                if signature.args != arguments:  # a primitive, which takes its arguments as one tuple
                    passed = [context.make_tuple(builder, signature.args[0], passed)]
                results.append(context.get_function(callee, signature)(builder, passed))
            return context.make_tuple(builder, result, results)

        return result, emit

    def twin(*given: Any) -> tuple[Any, ...]:
        shared = given[zipped:]
        return tuple([function(*own, *shared) for function, *own in zip(functions, *given[:zipped], strict=True)])

    return primitive(resolve, twin)


def repeat(function: Function, count: int, zipped: int = 1) -> Function:
    """`across` with one function."""
    return across((function,) * count, zipped)


def _resolve_regroup(typingctx: Any, rows: Any) -> tuple[Any, Emit]:
    columns = [types.BaseTuple.from_types(column) for column in zip(*rows, strict=True)]
    result = types.BaseTuple.from_types(columns)

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        regrouped = [
            context.make_tuple(builder, column, [builder.extract_value(values[0], [i, j]) for i in range(len(rows))])
            for j, column in enumerate(columns)
        ]
        return context.make_tuple(builder, result, regrouped)

    return result, emit


regroup = primitive(_resolve_regroup, lambda rows: tuple(zip(*rows, strict=True)))
"""`tuple(zip(*rows))`."""
