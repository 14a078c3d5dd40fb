"""`clip_loss`. Each item's own logit is kept apart from the others, so that a small loss is not lost in rounding."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.checks import held_as
from nbkern.dtypes import FLOATS, Kind, as_dtype, promote
from nbkern.elementwise.cast import caster, converted
from nbkern.elementwise.engine import Map
from nbkern.elementwise.formulas import builtin, formula_body
from nbkern.intrinsics.define import device
from nbkern.intrinsics.numbers import library
from nbkern.memory.array import Array
from nbkern.memory.layout import Layout, dense_layout, dense_like
from nbkern.reduce.arguments import loss_returned
from nbkern.reduce.engine.fold import Fold
from nbkern.reduce.engine.plan import run
from nbkern.reduce.softmax import exponentials
from nbkern.reduce.totals import greatest_of, summing
from nbkern.runtime.formula import Formula
from nbkern.vision.clip import panels, tiles
from nbkern.vision.clip.panels import Panels, Scale, multiply, new

_LARGEST_SLOPE = 2.0**14
"""Of the own ones, in the slopes' unit. No other is over twice that, and float16 then keeps all that matter."""
_NO_MISS = 1e-25


def _gap(a: Any, b: Any) -> Any:
    return 0 if a == b else a - b


def _joined(a: Any, b: Any) -> Any:
    return max(a, b) + math.log1p(math.exp(-abs(_gap(a, b))))


def _miss(others: Any, own: Any) -> Any:
    return 1 / (1 + math.exp(_gap(own, others)))


_JOINED = builtin("clip_loss", _joined)
_LOSSES = builtin("clip_loss", lambda others, own, share: share * _joined(_gap(others, own), 0))
_MISSES = builtin("clip_loss", lambda row, column, own: _miss(row, own) + _miss(column, own))
_UNIT = builtin("clip_loss", lambda largest: _LARGEST_SLOPE / max(largest, _NO_MISS))
_OWN_SLOPES = builtin("clip_loss", lambda misses, unit: -misses * unit)
_product: Any = lambda total, unit, share, scale, grad_scale: total / unit * (share * scale * grad_scale)  # noqa: E731


@cache
def _scaling(result: np.dtype) -> Map:
    def specialize(kinds: tuple[Kind, ...]) -> Any:
        return formula_body(Formula(_product), kinds, [kinds[0]] * len(kinds), [result])

    return Map("clip_loss", ("total", "unit", "share", "logit_scale", "grad_scale"), specialize)


@cache
def _logarithm_of_total(held: np.dtype) -> Fold:
    log = library("log", held)
    return replace(exponentials(held), finish=device(lambda state, line, settings: (state[0] + log(state[1]),)))


def _cuts(length: int, most: int) -> list[slice]:
    step = -(-length // -(-length // most))
    step += -step % min(most, 256)
    return [slice(start, start + step) for start in range(0, length, step)]


def _statistics(route: Panels) -> tuple[Array, Array]:
    """For the rows and the columns, the logarithm of the total of the others' exponentials. Then the own logits."""
    count, held = len(route.a), route.held
    others, own, cuts = new(held, 2, count), new(held, count), _cuts(count, route.forward_side)
    for i, rows in enumerate(cuts):
        for j, columns in enumerate(cuts):
            partials = route.partials(route.a[rows], route.b[columns], own[rows] if i == j else None)
            for each, so_far, later in zip(partials, (others[0, rows], others[1, columns]), (j, i), strict=True):
                whole = new(held, len(so_far)) if later else so_far
                run(route.call, _logarithm_of_total(held), (0,), (each, whole))
                if later:
                    _JOINED.run((so_far, whole), (so_far,))
            del partials, each
    return others, own


def _own_slopes(route: Panels, others: Array, own: Array) -> tuple[Array, Array]:
    """And the scale and the slopes' unit."""
    slopes, factors = new(route.held, len(own)), new(route.held, 2)
    scale, unit = factors[0, ...], factors[1, ...]
    caster("clip_loss", route.held).run((route.scale,), (scale,))
    _MISSES.run((others[0], others[1], own), (slopes,))
    run(route.call, greatest_of(route.held), (0,), (slopes, unit))
    _UNIT.run((unit,), (unit,))
    _OWN_SLOPES.run((slopes, unit), (slopes,))
    return slopes, factors


def _differentiate(route: Panels, others: Array, own: Array, grad_scale: Scale, gradients: list[Array]) -> None:
    call, a, b, held, (of_a, of_b, of_scale) = route.call, route.a, route.b, route.held, gradients
    (own_slopes, factors), cuts = _own_slopes(route, others, own), _cuts(len(own), panels.SIDE)
    wholes, for_b, for_scale = new(held, *others.shape), new(held, *b.shape), new(held, len(cuts), len(cuts))
    unit, share = factors[1, ...], 1 / others.size
    _JOINED.run((others, own), (wholes,))
    for i, rows in enumerate(cuts):
        for_a = new(held, *a[rows].shape)
        for j, columns in enumerate(cuts):
            diagonal = own_slopes[rows] if i == j else None
            slopes, parts = route.slopes(a[rows], b[columns], wholes[0, rows], wholes[1, columns], diagonal, factors)
            run(call, summing(held), (0, 1), (parts, for_scale[i, j, ...]))
            multiply(call, slopes, b[columns], for_a, j > 0, route.backend)
            multiply(call, slopes.T, a[rows], for_b[columns], i > 0, route.backend)
            del slopes
        _scaling(of_a.dtype).run((for_a, unit, share, route.scale, grad_scale), (of_a[rows],))
    _scaling(of_b.dtype).run((for_b, unit, share, route.scale, grad_scale), (of_b,))
    run(call, summing(held), (0, 1), (for_scale, whole := new(held)))
    _scaling(of_scale.dtype).run((whole, unit, share, 1.0, grad_scale), (of_scale,))


def _like_scale(scale: Any, held: np.dtype) -> Layout:
    """Its gradient's layout."""
    dtype = as_dtype("clip_loss: logit_scale", held if isinstance(scale, float) else getattr(scale, "dtype", held))
    return dense_layout(tuple(getattr(scale, "shape", ())), dtype if dtype in FLOATS else held)


def _on_hopper(call: Call) -> bool:
    return call.stream.device.has_wgmma


def clip_loss(
    a: Any, b: Any, logit_scale: Any, *, return_grad: bool = False, grad_scale: Any = 1.0, out: Any = None
) -> Any:
    """The mean of both directions' mean InfoNCE over `logit_scale * a @ b.T`, for `a` and `b` of `(N, D)`.

    They are not normalized for you. `logit_scale` is a number or a device scalar, and is the factor itself, not its
    logarithm. With `return_grad` it gives the loss and then `grad_scale` times the gradients for `a`, `b` and
    `logit_scale`, and `out` is four. The last has the scale's shape and float type, or for a number the loss's type.

    The logits are float32 unless an input is float64. With a scale of 100 their rounding is some 1e-5, and so is the
    relative error of a tiny loss and of its gradients. For 16-bit inputs the similarities' gradient is rounded to that
    type too, which shows if the embeddings are nearly all alike.

    >>> round(float(nk.clip_loss(np.eye(2), np.eye(2), 2.0)), 3)
    0.127
    """
    call = Call("clip_loss")
    a, b = call.input("a", a), call.input("b", b)
    held = promote((held_as("clip_loss", "a", a.dtype), held_as("clip_loss", "b", b.dtype)))
    if a.ndim != 2 or a.shape != b.shape:
        raise ValueError(f"clip_loss: a has shape {a.shape} and b has shape {b.shape}; it takes (N, D) for both")
    factors = [call.factor("logit_scale", logit_scale), call.factor("grad_scale", grad_scale)]
    reads, number = [a, b, *(each for each in factors if isinstance(each, Array))], dense_layout((), held)
    if return_grad:
        of_scale = _like_scale(logit_scale, held)
        wanted = call.checked_targets(out, (number, dense_like(a.layout), dense_like(b.layout), of_scale))
        loss, *gradients = (call.result(*each, reads) for each in wanted)
    else:
        loss, gradients = call.checked_result(out, number, reads), []
    scale, grad_scale = (converted(each, held) if isinstance(each, Array) else each for each in factors)
    if not len(a):
        for each in loss, *gradients[2:]:
            caster("clip_loss", each.dtype).run((math.nan if each is loss else 0.0,), (each,))
        return loss_returned(call)
    route = (tiles.Tiles if _on_hopper(call) and tiles.takes(a, b) else Panels)(call, a, b, scale)
    others, own = _statistics(route)
    _LOSSES.run((others, own, 1 / others.size), (losses := new(held, *others.shape),))
    run(call, summing(held), (0, 1), (losses, loss))
    if gradients:
        _differentiate(route, others, own, grad_scale, gradients)
    return loss_returned(call)
