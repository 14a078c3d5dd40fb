"""Loops that are unrolled at compile time, over tuples, so that every value stays in a register."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

from llvmlite import ir
from numba import types

from nbkern.intrinsics.define import Emit, Function, instruction, primitive

stay_rolled = instruction(r".pragma \22nounroll\22;", (), lambda: None)
"""Opens the body of an ordinary loop that is too short to repay the assembler's unrolling."""


def _call(typingctx: Any, function: Function, arguments: tuple[Any, ...]) -> tuple[Any, Emit]:
    callee = typingctx.resolve_value_type(function)
    signature = typingctx.resolve_function_type(callee, arguments, {})

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        if signature.args != arguments:  # a primitive, which takes its arguments as one tuple
            values = [context.make_tuple(builder, signature.args[0], values)]
        return context.get_function(callee, signature)(builder, values)

    return signature.return_type, emit


def _mapping(functions: tuple[Function, ...] | Function, zipped: int) -> Function:
    def resolve(typingctx: Any, *given: Any) -> tuple[Any, Emit]:
        wanted = [
            (function, (*(each[i] for each in given[:zipped]), *given[zipped:]))
            for i, function in enumerate(functions if isinstance(functions, tuple) else (functions,) * len(given[0]))
        ]
        calls = {each: _call(typingctx, *each) for each in dict.fromkeys(wanted)}
        result = types.BaseTuple.from_types([calls[each][0] for each in wanted])

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
            results = [
                calls[each][1](
                    context, builder, [*(builder.extract_value(v, i) for v in values[:zipped]), *values[zipped:]]
                )
                for i, each in enumerate(wanted)
            ]
            return context.make_tuple(builder, result, results)

        return result, emit

    def twin(*given: Any) -> tuple[Any, ...]:
        if not isinstance(functions, tuple):  # the simulator spends most of its time here
            return tuple(map(functions, *given[:zipped], *map(itertools.repeat, given[zipped:])))
        shared = given[zipped:]
        return tuple([function(*own, *shared) for function, *own in zip(functions, *given[:zipped], strict=True)])

    return primitive(resolve, twin)


@lru_cache(maxsize=1024)
def across(functions: tuple[Function, ...], zipped: int = 1) -> Function:
    """`across((f, g), 2)(a, b, c)` is `(f(a[0], b[0], c), g(a[1], b[1], c))`: the first `zipped` are indexed."""
    return _mapping(functions, zipped)


@lru_cache(maxsize=1024)
def repeat(function: Function, zipped: int = 1) -> Function:
    """`across` with one function, for tuples of any length."""
    return _mapping(function, zipped)


def _as_tree(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    half = len(items) // 2
    return combine(_as_tree(combine, items[:half]), _as_tree(combine, items[half:])) if half else items[0]


def _reducing(function: Function, schedule: Callable[..., Any], starts: int = 0) -> Function:
    """It takes so many `starts`, which go before the items, then the items, then what every call shares."""

    def resolve(typingctx: Any, *given: Any) -> tuple[Any, Emit]:
        items = given[starts]
        first = given[0] if starts else items[0]
        result, combine = _call(typingctx, function, (first, items[0], *given[starts + 1 :]))
        assert result == first, (result, first)

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
            leaves = [*values[:starts], *(builder.extract_value(values[starts], i) for i in range(len(items)))]
            return schedule(lambda *pair: combine(context, builder, [*pair, *values[starts + 1 :]]), leaves)

        return result, emit

    def twin(*given: Any) -> Any:
        shared = given[starts + 1 :]
        return schedule(lambda so_far, item: function(so_far, item, *shared), (*given[:starts], *given[starts]))

    return primitive(resolve, twin)


def pairwise(function: Function) -> Function:
    """`pairwise(f)((a, b, c, d))` is `f(f(a, b), f(c, d))`, for a function that keeps the type."""
    return _reducing(function, _as_tree)


def in_turn(function: Function) -> Function:
    """`in_turn(f)((a, b, c))` is `f(f(a, b), c)`."""
    return _reducing(function, reduce)


def folded(function: Function) -> Function:
    """`folded(f)(start, (a, b), c)` is `f(f(start, a, c), b, c)`, for a function that keeps the type of `start`."""
    return _reducing(function, reduce, 1)


def _rearranging(arrange: Callable[[Sequence[Sequence[Any]]], tuple[Any, ...]]) -> Function:
    """`arrange`, which moves the items of a tuple of tuples into new tuples, for kernels."""

    def resolve(typingctx: Any, rows: Any) -> tuple[Any, Emit]:
        places = arrange([[[i, j] for j in range(len(row))] for i, row in enumerate(rows)])

        def type_of(place: Any) -> Any:
            if isinstance(place, list):
                return rows[place[0]][place[1]]
            return types.BaseTuple.from_types([type_of(each) for each in place])

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
            def value_of(place: Any) -> Any:
                if isinstance(place, list):
                    return builder.extract_value(values[0], place)
                return context.make_tuple(builder, type_of(place), [value_of(each) for each in place])

            return value_of(places)

        return type_of(places), emit

    return primitive(resolve, arrange)


regroup = _rearranging(lambda rows: tuple(zip(*rows, strict=True)))
"""`tuple(zip(*rows))`."""

flatten = _rearranging(lambda rows: tuple([each for row in rows for each in row]))
"""The items of all the rows, in one tuple."""


@lru_cache
def recut(length: int) -> Function:
    """The items of all the rows, in rows of this length."""
    return _rearranging(lambda rows: tuple(zip(*[iter(flatten.twin(rows))] * length, strict=True)))  # type: ignore[attr-defined]


@lru_cache
def picked(places: tuple[tuple[int, ...], ...]) -> Function:
    """Rows of the items at these places, counted through all the rows."""

    def arrange(rows: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        items = flatten.twin(rows)  # type: ignore[attr-defined]
        return tuple(tuple(items[place] for place in row) for row in places)

    return _rearranging(arrange)
