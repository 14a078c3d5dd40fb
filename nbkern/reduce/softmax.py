"""Softmax, and the sum of exponentials that it shares with cross-entropy."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import fmin, maximum, quick_exp, quick_inverse, total
from nbkern.intrinsics.unroll import pairwise, repeat
from nbkern.memory.layout import dense_like
from nbkern.memory.views import as_axis
from nbkern.reduce.arguments import held_as
from nbkern.reduce.engine.fold import Fold
from nbkern.reduce.engine.plan import run


class Exponentials(NamedTuple):
    """Their state is `(top, sum(exp(x - top)))`, where `top` is the greatest `x`. NaN shows in `top` alone."""

    identity: tuple[Any, Any]
    below: Function
    """`x - top`, which is 0 for equal infinities and never NaN."""
    weight: Function
    """`exp(below(x, top))`."""
    of: Function
    """From a tuple of values to their state."""
    merge: Function


@cache
def exponentials(held: np.dtype) -> Exponentials:
    zero, lesser, greater, exp = held.type(0), fmin(held), maximum(held), quick_exp(held)
    below = device(lambda x, top: lesser(x - top, zero))
    weight = device(lambda x, top: exp(below(x, top)))
    greatest, weights = pairwise(greater), repeat(weight)

    @device
    def of(values: Any) -> Any:
        top = greatest(values)
        return top, total(weights(values, top))

    @device
    def merge(a: Any, b: Any) -> Any:
        top = greater(a[0], b[0])
        return top, a[1] * weight(a[0], top) + b[1] * weight(b[0], top)

    return Exponentials((held.type(-np.inf), zero), below, weight, of, merge)


@cache
def _fold(held: np.dtype) -> Fold:
    identity, _, weight, of, merge = exponentials(held)
    masked, nan, inverse = identity[0], held.type(np.nan), quick_inverse(held)
    values = repeat(device(lambda element: element[2] if element[0] else masked))
    return Fold(
        identity,
        device(lambda elements, line, settings: of(values(elements))),
        merge,
        finish=device(lambda state, line, settings: (state[0], inverse(state[1]) if state[0] > masked else nan)),
        emit=device(lambda element, side, line, settings: weight(element[2], line[1]) * line[2]),
        emitted=held,
        results=0,
        summary=(held, held),
    )


def softmax(x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`. A line with NaN, or with nothing but `-inf`, becomes NaN."""
    call = Call("softmax")
    x = call.input("x", x)
    fold, axes = _fold(held_as("softmax", "x", x.dtype)), (as_axis("softmax: axis", axis, x.ndim),)
    run(call, fold, axes, (x, call.checked_result(out, dense_like(x.layout), (), (x,))))
    return call.finish()[0]
