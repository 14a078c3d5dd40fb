"""Softmax, and the sum of exponentials that it shares with cross-entropy."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from nbkern.dispatch.checks import held_as
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import added, fmin, maximum, quick_exp, quick_inverse, total
from nbkern.intrinsics.unroll import pairwise, repeat
from nbkern.memory.layout import Layout, dense_like
from nbkern.memory.views import as_one_axis
from nbkern.reduce.engine.fold import Basis, Fold
from nbkern.reduce.single import Reduction, Task


@cache
def below(held: np.dtype) -> Function:
    """`below(x, top)` is `x - top`, which is 0 for equal infinities and never NaN."""
    zero, lesser = held.type(0), fmin(held)
    return device(lambda x, top: lesser(x - top, zero))


@cache
def weigher(held: np.dtype) -> Function:
    """`exp(below(x, top))`."""
    exp, difference = quick_exp(held), below(held)
    return device(lambda x, top: exp(difference(x, top)))


@cache
def exponentials(held: np.dtype) -> Fold:
    """The state is `(top, sum(exp(x - top)))`, where `top` is the greatest `x`. NaN shows in `top` alone."""
    greater, weight = maximum(held), weigher(held)
    greatest, weights, values = pairwise(greater), repeat(weight), repeat(device(lambda element: element[1]))

    @device
    def gather(elements: Any, line: Any, settings: Any) -> Any:
        top = greatest(values(elements))
        return top, total(weights(values(elements), top))

    agree = device(lambda a, b: (greater(a[0], b[0]),))
    rebase = device(lambda state, basis: (state[1] * weight(state[0], basis[0]), *state[2:]))
    return Fold((held.type(-np.inf), held.type(0)), gather, added, Basis(1, agree, rebase), (-np.inf,), emitted=held)


@cache
def _fold(held: np.dtype) -> Fold:
    masked, nan, inverse, weight = held.type(-np.inf), held.type(np.nan), quick_inverse(held), weigher(held)
    return replace(
        exponentials(held),
        finish=device(lambda state, line, settings: (state[0], inverse(state[1]) if state[0] > masked else nan)),
        emit=device(lambda element, side, line, settings: weight(element[1], line[1]) * line[2]),
        results=0,
        summary=(held, held),
    )


def _analyze(operation: str, x: Layout, axis: Any) -> Task:
    fold = _fold(held_as(operation, "x", x.dtype))
    return Task(fold, as_one_axis("softmax: axis", axis, len(x.shape)), dense_like(x))


_SOFTMAX = Reduction("softmax", ("x",), _analyze)


def softmax(x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, for floats, in `x`'s type.

    A line with NaN, or with nothing but `-inf`, becomes NaN. Several `+inf` share the 1.

    >>> nk.softmax([[0.0, 1.0], [np.inf, 0.0]]).round(3).tolist()
    [[0.269, 0.731], [1.0, 0.0]]
    """
    return _SOFTMAX.apply((x,), (axis,), out)
