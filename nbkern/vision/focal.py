"""The focal loss of RetinaNet, with its gradient."""

import math
from functools import cache
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.scalars import non_negative
from nbkern.dtypes import FLOAT32, Kind
from nbkern.elementwise.engine import Body, Map
from nbkern.intrinsics.convert import decoder, encoder
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import library, maximum, quick_inverse
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import across, repeat
from nbkern.memory.transfer import uploaded
from nbkern.reduce.arguments import check_reduction
from nbkern.reduce.pointwise import Terms, common_type, summed_loss

_NAME = "sigmoid_focal_loss"
_ATANH = tuple(np.float32(2 / odd) for odd in range(13, 0, -2))
_inverse, _TWO = quick_inverse(FLOAT32), np.float32(2)


@device
def _log1p_of_fraction(x: Any) -> Any:
    """For float32 from 0 to 1, in a third of the library's instructions: the series of 2 atanh(x / (2 + x))."""
    z, series = x * _inverse(_TWO + x), _ATANH[0]
    for coefficient in _ATANH[1:]:
        series = series * (z * z) + coefficient
    return series * z


@cache
def _terms(held: np.dtype, squared: bool) -> Function:
    """`squared` means that gamma is 2."""
    zero, one, lowest, greater = held.type(0), held.type(1), np.finfo(held).min, maximum(held)
    tiny = np.finfo(held).smallest_normal
    exp, log, inverse = library("exp", held), library("log", held), quick_inverse(held)
    log1p = _log1p_of_fraction if held == FLOAT32 else library("log1p", held)

    @device
    def terms(x: Any, target: Any, parameters: Any) -> Any:
        alpha, gamma = parameters
        # Mirrored so that the logit is positive, nothing below cancels.
        wrong, right = (one - target, target) if x > zero else (target, one - target)
        odds = exp(-abs(x))
        likely = inverse(one + odds)
        unlikely = odds * likely
        entropy = log1p(odds) + (abs(x) * wrong if wrong != zero else zero)
        miss = likely * wrong + unlikely * right
        focus = miss * miss if squared else exp(gamma * greater(log(miss), lowest))
        focus *= alpha * target + (one - alpha) * (one - target) if alpha >= zero else one
        turning = gamma * entropy * unlikely * inverse(miss) * likely * (wrong - right) if unlikely >= tiny else zero
        slope = focus * (likely * wrong - unlikely * right + turning)
        return focus * entropy if focus != zero or x != x else zero, slope if x > zero else -slope

    return terms


@cache
def _unreduced(squared: bool, with_gradient: bool) -> Map:
    def specialize(kinds: tuple[Kind, ...]) -> Body:
        x, target = np.dtype(kinds[0]), np.dtype(kinds[1])
        held = common_type(_NAME, ("logits", "targets"), x, target)
        stored = tuple(kind if isinstance(kind, np.dtype) else held for kind in kinds)
        decode, convert, terms = across(tuple(map(decoder, stored))), repeat(as_plain(held)), _terms(held, squared)
        encode, count = across((encoder(held, held), encoder(x, held))), 1 + with_gradient

        @device
        def body(bits: Any) -> Any:
            logit, wanted, alpha, gamma, scale = convert(decode(bits))
            loss, slope = terms(logit, wanted, (alpha, gamma))
            return encode((loss, slope * scale))[:count]

        return Body(body, stored, (held, x)[:count], with_gradient)

    return Map(_NAME, ("logits", "targets", "alpha", "gamma", "grad_scale"), specialize)


def sigmoid_focal_loss(
    logits: Any,
    targets: Any,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "none",
    *,
    return_grad: bool = False,
    grad_scale: Any = 1.0,
    out: Any = None,
) -> Any:
    """`a * (1 - q)**gamma * binary_cross_entropy`, as torchvision's, where `q` is the probability of the target.

    Targets run from 0 to 1, and may be bools or integers. `a` is `alpha` for a target of 1 and `1 - alpha` for 0, or 1
    for a negative `alpha`. With `return_grad` it gives `(loss, grad_scale * gradient)`.

    >>> nk.sigmoid_focal_loss([0.0, 0.0], [1, 0]).round(3).tolist()
    [0.043, 0.13]
    """
    call = Call(_NAME)
    logits, targets = call.array("logits", logits), call.array("targets", targets)
    if targets.shape != logits.shape:
        raise ValueError(f"{_NAME}: targets has shape {targets.shape}; it takes that of logits, {logits.shape}")
    alpha, gamma = call.number("alpha", alpha), non_negative(_NAME, "gamma", gamma)
    if not alpha <= 1:
        raise ValueError(f"{_NAME}: alpha is {alpha}; it takes 0 to 1, or -1 for no weighting")
    check_reduction(_NAME, reduction)
    if reduction == "none":
        operands = logits, targets, alpha, gamma, call.factor("grad_scale", grad_scale)
        return _unreduced(gamma == 2, bool(return_grad)).dispatch(call, operands, out)
    logits, targets = uploaded((logits, targets))
    held = common_type(_NAME, ("logits", "targets"), logits.dtype, targets.dtype)
    count = logits.size if reduction == "mean" else 1
    terms = Terms(_terms(held, gamma == 2), held, (-math.inf, 0))
    return summed_loss(call, terms, logits, targets, (alpha, gamma), count, return_grad, grad_scale, out)
