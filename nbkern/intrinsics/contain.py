"""Keeps an exception inside the element that caused it."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from nbkern.intrinsics.define import Emit, Function, primitive


def contained(function: Any, fallback: tuple[int, ...]) -> Function:
    """The device function, which returns a tuple of integers, with `fallback` where it would index out of range.

    Numba would end the thread there without a word, and leave its other elements unwritten.
    """

    def resolve(typingctx: Any, *given: Any) -> tuple[Any, Emit]:
        compiled = function.compile_device(given)
        described, result = compiled.fndesc, compiled.signature.return_type

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
            context.add_linking_libs([compiled.library])
            callee = described.declare_function(builder.module)
            status, returned = described.call_conv.call_function(builder, callee, result, given, values)
            instead = context.make_tuple(builder, result, list(map(context.get_constant, result, fallback)))
            return builder.select(status.is_error, instead, returned)

        return result, emit

    def twin(*given: Any) -> Any:
        try:
            return function(*given)
        except IndexError:
            return fallback

    return primitive(resolve, twin)
