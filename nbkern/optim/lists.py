"""Casts, checks and norms of whole lists of arrays."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba import cuda

from nbkern.dispatch.call import Call
from nbkern.dispatch.lists import at_once
from nbkern.dispatch.scalars import float_word
from nbkern.dispatch.shortcut import remember
from nbkern.dtypes import BOOL, FLOAT32, FLOAT64, as_dtype, computed_as, is_float
from nbkern.elementwise.factor import Factor, factor_reader
from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.convert import decoder, encoder
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import library
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import pairwise, repeat
from nbkern.memory.allocation import clear
from nbkern.memory.array import Array, allocate, packed
from nbkern.memory.interchange import layout_of
from nbkern.memory.layout import dense_layout, dense_like
from nbkern.optim.engine.columns import (
    Column,
    Places,
    arrays_like,
    input_column,
    layouts_like,
    listed,
    places_of,
    require_floats,
    require_separate,
    require_shapes,
)
from nbkern.optim.engine.kernel import THREADS, Sweep
from nbkern.optim.engine.plan import Planned, Recipe
from nbkern.reduce.engine.fold import Fold, merging
from nbkern.reduce.engine.plan import run
from nbkern.reduce.engine.ports import Port, writer
from nbkern.reduce.engine.team import converger
from nbkern.reduce.moments import squares
from nbkern.runtime.access import claim_again
from nbkern.runtime.context import current

_always = device(lambda words, index: (True, words))
_either = pairwise(device(lambda a, b: a | b))


def _flagging(sweep: Sweep, flag: np.dtype, value_of: Function, held: np.dtype) -> Sweep:
    """It also sets the flag at its first word if any `value_of(element, outputs)` is not finite."""
    write, infinity, one = writer(Port(flag), 1, FLOAT32), held.type(np.inf), (np.float32(1),)
    wrong = repeat(device(lambda element, outputs: element[0][0] & (not abs(value_of(element, outputs)) < infinity)), 2)
    return replace(
        sweep,
        gather=device(lambda elements, outputs: _either(wrong(elements, outputs))),
        conclude=device(lambda found, settings, block: write((settings[1][0], 0, 0), one, 0, found)),
    )


_nothing = device(lambda element, settings: ())


@cache
def _checking(dtypes: tuple[np.dtype, ...]) -> Sweep:
    value_of = device(lambda element, outputs: element[1])
    return _flagging(Sweep(1, 0, 1, _always, _nothing), BOOL, value_of, computed_as(dtypes[0]))


@cache
def _casting(flag: np.dtype | None, held: np.dtype) -> Recipe:
    @cache
    def recipe(dtypes: tuple[np.dtype, ...]) -> Sweep:
        target = dtypes[1]
        factor, convert = factor_reader(held), as_plain(held)
        encode, decode = encoder(target, held), decoder(target)
        rounded = device(lambda element, outputs: decode(encode(outputs[0])))
        prepare = device(lambda words, index: (True, words, factor(words[1:])))
        sweep = Sweep(
            1, 1, 3, prepare, device(lambda element, settings: (convert(element[1]) * settings[2],)), held=held
        )
        return sweep if flag is None else _flagging(sweep, flag, rounded, computed_as(target))

    return recipe


@cache
def _root_of_squares(held: np.dtype) -> Fold:
    sqrt = library("sqrt", held)
    return replace(squares(held, False), finish=device(lambda state, line, settings: (state[0] * sqrt(state[1]),)))


@cache
def _squaring(held: np.dtype) -> Recipe:
    """Each block writes its state to the arrays at its two words."""
    fold, write, size = _root_of_squares(held), repeat(writer(Port(held), 1, held), 2), held.itemsize
    gather, converge, least = fold.gather, converger(fold, 1, WARP, False), fold.identity[:1]

    @device
    def conclude(own: Any, settings: Any, block: Any) -> None:
        state = converge((own,), u32(1), u32(THREADS))[0]
        places = (settings[1][0], size, 0), (settings[1][1], size, 0)
        write(places, ((state[0],), (state[1],)), block, cuda.threadIdx.x == 0)

    of_thread = device(lambda elements, outputs: gather(elements, (), least))
    sweep = Sweep(1, 0, 2, _always, _nothing, of_thread, conclude)
    return lambda dtypes: sweep


@lru_cache(maxsize=128)
def _held(operation: str, arrays: Places) -> np.dtype:
    require_floats(operation, "arrays", arrays.layouts)
    return FLOAT64 if any(each.dtype == FLOAT64 for each in arrays.layouts) else FLOAT32


def _begin(operation: str, arrays: Any) -> tuple[Call, Column, np.dtype]:
    """The call, its arrays, and the type that they are computed in."""
    call = Call(operation)
    column = input_column(call, "arrays", arrays)
    call.on_host = bool(call.on_host)
    return call, column, _held(operation, column.places)


def any_nonfinite(arrays: Any, *, out: Any = None) -> Any:
    """Whether any of the float arrays has a NaN or an infinity, as a bool with no axes.

    >>> bool(nk.any_nonfinite([np.float32([1, 2]), np.float16([np.inf])]))
    True
    """
    call, column, _ = _begin("any_nonfinite", arrays)
    found = call.checked_result(out, dense_layout((), BOOL))  # no array of floats can be this one
    planned = Planned(call, _checking, [column])
    planned.run(clear(found).address)
    return call.finish()[0]


def global_norm(arrays: Any, *, out: Any = None) -> Any:
    """The square root of the sum of the squares of all the float arrays' elements: float32, unless one is float64.

    >>> round(float(nk.global_norm([np.float32([1, 2]), np.float16([2])])), 3)
    3.0
    """
    call, column, held = _begin("global_norm", arrays)
    norm = call.checked_result(out, dense_layout((), held))  # it is written after all has been read
    planned = Planned(call, _squaring(held), [column])
    states = [allocate(dense_layout((planned.blocks,), held), call.stream) for _ in range(2)]
    planned.run(*[each.address for each in states])
    run(call, merging(_root_of_squares(held)), (0,), (*states, norm))
    return call.finish()[0]


@lru_cache(maxsize=128)
def _fits(sources: Places, targets: Places, dtype: np.dtype) -> bool:
    """Whether the targets are simply right. If not, one has gaps or the wrong type; other faults are raised."""
    require_shapes("cast_many", "out", targets.layouts, "arrays", sources.layouts)
    require_separate("cast_many", [f"out[{i}]" for i in range(len(targets.layouts))], targets)
    return all(each.dense and each.dtype == dtype for each in targets.layouts)


def _given_results(call: Call, column: Column, dtype: np.dtype, outs: Sequence[Any]) -> tuple[Column, Places]:
    """The arrays to compute into, and where the user's lie."""
    if described := at_once(call, "out", outs, write=True):
        results = Column(outs, described)
        if _fits(column.places, results.places, dtype):
            return results, results.places
    targets = [call.required_target(each, f"out[{i}]") for i, each in enumerate(outs)]
    places, layouts = places_of(targets), layouts_like(column.layouts, dtype)[0]
    if not _fits(column.places, places, dtype):
        for i, target in enumerate(targets):
            call.require(target, target.shape, dtype, f"out[{i}]")
    return Column([call.result(*each) for each in zip(outs, targets, layouts, strict=True)]), places


@lru_cache(maxsize=128)
def _check_flag(flag: Places, *others: Places) -> None:
    if flag.layouts[0].size != 1:
        raise ValueError(f"cast_many: found_inf has shape {flag.layouts[0].shape}; it takes an array of one element")
    for name, places in zip(("arrays", "out"), others, strict=False):
        for _, i in flag.overlapping(places):
            raise ValueError(f"cast_many: found_inf and {name}[{i}] share memory; it takes separate arrays")


_repeats: dict[Any, tuple[Any, Any]] = {}
"""A training loop casts the same `Array`s into the same others at every step. Such a call has passed every check."""


def cast_many(arrays: Any, dtype: Any, *, scale: Any = 1.0, out: Any = None, found_inf: Any = None) -> list[Any]:
    """A list of each float array times `scale`, a number or a device scalar, rounded once to the float type `dtype`.

    New results share one allocation. If a result is NaN or infinite, the one element of `found_inf` is set to 1.
    Otherwise it is left as it was, so the caller clears it.

    >>> [x.tolist() for x in nk.cast_many([np.float16([2, 4]), np.float16([8])], "float32", scale=0.5)]
    [[1.0, 2.0], [4.0]]
    """
    stream, key = current().stream, None
    if type(arrays) is type(out) is list and type(scale) is float and type(dtype) in (str, type) and found_inf is None:
        marks, both = stream.marks, arrays + out
        facts = [(x.address, x.layout, x.readonly) for x in both if type(x) is Array and x.owner.sole is stream]
        key = (dtype, len(out), *facts) if len(facts) == len(both) else None
        tables, word = _repeats.get(key, (None, None))
        if tables and all(each.is_ready(stream, False) for each in tables.memory):
            tables.run((0, word(scale), 0))
            if stream.marks != marks:
                claim_again(stream, [(x.owner, i >= len(arrays)) for i, x in enumerate(both)])
            return list(out)
    call, column, held = _begin("cast_many", arrays)
    dtype = as_dtype("cast_many: dtype", dtype)
    if not is_float(dtype):
        raise TypeError(f"cast_many: dtype is {dtype}; it takes a float type")
    held, scale = FLOAT64 if dtype == FLOAT64 else held, call.factor("scale", scale)
    if out is None:
        results, others = Column(arrays_like(column, dtype)), [column.places]
        for result in results.arrays if call.on_host else ():
            call.deliver(result, None, None)
    else:
        out = listed("cast_many", "out", out)
        results, written = _given_results(call, column, dtype, out)
        others = [column.places, written]
    flag = None
    if found_inf is not None:
        target = call.required_target(found_inf, "found_inf")
        _check_flag(places_of([target]), *others)
        flag = call.result(found_inf, target, dense_like(layout_of(target)), keep=True)
    if isinstance(scale, Array) and (out is not None or flag is not None):  # it may be one of those
        scale = packed(scale)
    factor, recipe = Factor(scale, held), _casting(None if flag is None else flag.dtype, held)
    planned = Planned(call, recipe, [column, results])
    planned.run(0 if flag is None else flag.address, *factor.words)
    if key and results.places is others[1] and planned.repeatable:
        remember(_repeats, key, (planned.repeatable, float_word(held)))
    finished = call.finish()[: len(results.arrays)]
    return list(out if out is not None else finished if call.on_host else results.arrays)
