"""RMS and layer normalization."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from nbkern.dispatch.checks import held_as, refuse_fp8
from nbkern.dispatch.scalars import float_word, non_negative
from nbkern.intrinsics.bits import from_bits
from nbkern.intrinsics.define import device
from nbkern.intrinsics.numbers import binade, finite, maximum, quick_inverse, quick_sqrt
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import repeat
from nbkern.memory.layout import Layout, dense_like
from nbkern.reduce.engine.fold import Fold
from nbkern.reduce.moments import deviations, pivoter, shifted, squares
from nbkern.reduce.single import Reduction, Task


@cache
def _fold(held: np.dtype, centred: bool, weighted: bool, biased: bool) -> Fold:
    """Its settings are the least size, the weight of each element, and the root of `eps`."""
    unit, bound, convert = binade(held)[1], finite(held), as_plain(held)
    sqrt, inverse, greater = quick_sqrt(held), quick_inverse(held), maximum(held)
    zero, tiny, pivot_of = held.type(0), np.finfo(held).smallest_normal, pivoter(held)

    @device
    def gain_for(variance: Any, scale: Any, root_of_eps: Any) -> Any:
        # In units of a huge size eps vanishes, and a constant line would be 0 / 0.
        floor = tiny if root_of_eps > zero else zero
        return inverse(sqrt(greater(variance + (root_of_eps * scale) * (root_of_eps * scale), floor)))

    @device
    def finish(state: Any, line: Any, settings: Any) -> Any:
        scale = unit(state[0])
        if not centred:
            return scale, gain_for(state[1] * settings[1], scale, settings[2])
        # From the float nearest to the mean, the deviations of an almost constant line do not cancel.
        pivot, share = pivot_of(state), inverse(state[1])
        mean = pivot + state[3] * share
        total, of_squares = shifted(state[1], state[3], state[4], pivot - mean)
        gain = gain_for(greater(of_squares - total * share * total, zero) * share, scale, settings[2])
        return scale, gain, mean, total * share * gain

    @device
    def emit(element: Any, side: Any, line: Any, settings: Any) -> Any:
        value = bound(element[1]) * line[1]
        value = (value - line[3]) * line[2] - line[4] if centred else value * line[2]
        if weighted:
            value *= convert(side[1])
        if biased:
            value += convert(side[-1])
        return value

    return replace(
        deviations(held) if centred else squares(held, True),
        finish=finish,
        emit=emit,
        emitted=held,
        prepare=repeat(from_bits(held)),
        words=3,
        sides=weighted + biased,
        results=0,
        summary=(held,) * (4 if centred else 2),
    )


def _analyze(operation: str, x: Layout, weight: Layout | None, bias: Layout | None, eps: Any) -> Task:
    held = held_as(operation, "x", x.dtype)
    if not x.shape:
        raise ValueError(f"{operation}: x has shape (); it takes at least one axis")
    for name, side in ("weight", weight), ("bias", bias):
        if side:
            refuse_fp8(operation, [name], [side.dtype])
            if side.shape != x.shape[-1:]:
                raise ValueError(f"{operation}: {name} has shape {side.shape}; x, {x.shape}, takes {x.shape[-1:]}")
    eps = non_negative(operation, "eps", eps)
    centred, length = operation == "layer_norm", x.shape[-1] or 1
    each = 0.5 ** (2 * length).bit_length() if centred else 1 / length
    settings = max(math.sqrt(eps), float(np.finfo(held).smallest_normal)), each, math.sqrt(eps)
    fold = _fold(held, centred, bool(weight), bool(bias))
    return Task(fold, (len(x.shape) - 1,), dense_like(x), tuple(map(float_word(held), settings)))


_RMS_NORM, _LAYER_NORM = (Reduction(name, ("x", "weight", "bias"), _analyze) for name in ("rms_norm", "layer_norm"))


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis. Types and range are as for `layer_norm`.

    >>> nk.rms_norm([1.0, 7.0]).round(3).tolist()
    [0.2, 1.4]
    """
    return _RMS_NORM.apply((x, weight, None), (eps,), out)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last axis, for floats, in `x`'s type.

    It holds its accuracy over the type's whole range, and when the mean dwarfs the spread. It reads infinity as the
    largest float32, or float64 for that type, which gives the limit.

    >>> nk.layer_norm([1.0, 7.0], weight=[2.0, 3.0]).round(3).tolist()
    [-2.0, 3.0]
    """
    return _LAYER_NORM.apply((x, weight, bias), (eps,), out)
