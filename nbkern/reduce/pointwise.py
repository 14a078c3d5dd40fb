"""Losses that are a sum of one term for each element, with their gradients in the same pass."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.checks import held_as, refuse_fp8
from nbkern.dispatch.scalars import float_word
from nbkern.dtypes import FLOAT64
from nbkern.elementwise.factor import Factor, factor_reader
from nbkern.intrinsics.bits import from_bits
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import added
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import repeat
from nbkern.memory.array import Array, packed
from nbkern.memory.layout import broadcasts_to, dense_layout, dense_like
from nbkern.reduce.arguments import loss_results, loss_returned
from nbkern.reduce.engine.fold import Fold, termwise
from nbkern.reduce.engine.plan import run


class Terms(NamedTuple):
    function: Function
    """`(x, target, parameters)` to an element's loss and its derivative."""
    held: np.dtype
    lossless: tuple[float, float]
    """An `x` and a target whose loss is 0."""


def common_type(operation: str, names: tuple[str, str], x: np.dtype, target: np.dtype) -> np.dtype:
    """What a loss is computed in. A target may be of any type, and only a float64 one widens it."""
    held = held_as(operation, names[0], x)
    refuse_fp8(operation, names[1:], [target])
    return FLOAT64 if target == FLOAT64 else held


@cache
def _fold(terms: Terms, parameters: int, with_gradient: bool) -> Fold:
    """Its settings are what the sum is divided by, the gradient's scale, and the terms' parameters."""
    function, held, lossless = terms
    convert, nothing = as_plain(held), (held.type(0),)
    factor, numbers = factor_reader(held), repeat(from_bits(held))
    both = device(lambda element, settings: function(convert(element[1]), convert(element[2]), settings[2]))
    emit = device(lambda element, side, line, settings: both(element, settings)[1] * settings[1])
    return Fold(
        nothing,
        termwise(device(lambda element, line, settings: both(element, settings)[:1]), added),
        added,
        padding=lossless,
        finish=device(lambda state, line, settings: (state[0] / settings[0],)),
        emit=emit if with_gradient else None,
        emitted=held,
        prepare=device(lambda words: (convert(words[0]), factor(words[1:3]), numbers(words[3:]))),
        words=3 + parameters,
    )


def summed_loss(
    call: Call, terms: Terms, x: Array, target: Array, parameters: Sequence[float], count: int,
    return_grad: bool, grad_scale: Any, out: Any,
) -> Any:  # fmt: skip
    """The rest of a call. The sum and its gradient are divided by `count`."""
    held = terms.held
    scale = Factor(call.factor("grad_scale", grad_scale), held, 1 / (count or 1))
    if target.layout.order != x.layout.order and target.shape == x.shape:  # the copy transposes by tiles
        target = packed(target, dense_like(x.layout, target.dtype))
    loss, gradients = loss_results(
        call, out, dense_layout((), held), dense_like(x.layout) if return_grad else None, scale.reads, [x, target]
    )
    words = count, *scale.words, *map(float_word(held), parameters)
    fold = _fold(terms, len(parameters), bool(return_grad))
    run(call, fold, tuple(range(x.ndim)), (x, target, *gradients, loss), words)
    return loss_returned(call)


_squared_error = device(lambda y, target, parameters: ((y - target) * (y - target), (y - target) + (y - target)))


def mse_grad(y: Any, target: Any, *, grad_scale: Any = 1.0, out: Any = None) -> Any:
    """`(sum((y - target)**2), grad_scale * 2 * (y - target))`, in one pass. `target` broadcasts to `y`.

    >>> loss, gradient = nk.mse_grad([1.0, 4.0], [0.0, 2.0])
    >>> float(loss), gradient.tolist()
    (5.0, [2.0, 4.0])
    """
    call = Call("mse_grad")
    y = call.input("y", y)
    if type(target) in (int, float):
        target = held_as("mse_grad", "y", y.dtype).type(target)
    target = call.input("target", target)
    held = common_type("mse_grad", ("y", "target"), y.dtype, target.dtype)
    if target.shape != y.shape and not broadcasts_to(target.shape, y.shape):
        raise ValueError(f"mse_grad: target has shape {target.shape}; it takes one that broadcasts to y's, {y.shape}")
    return summed_loss(call, Terms(_squared_error, held, (0, 0)), y, target, (), 1, True, grad_scale, out)
