"""How the pixels of a window are combined."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dtypes import INT64
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import add_scaled, added, fmax, maximum, quick_inverse, times
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import folded, pairwise, repeat
from nbkern.vision.pixels import held_for
from nbkern.vision.windows.axis import Filter, bounds, inside


class Rule(NamedTuple):
    locate: Function
    """`(axis, index)` to a window: its first pixel, how many it has, and a number for `weight` or for `divided`."""
    weight: Function
    """`(tap, axis, window)`. It is 0 past the window's end, and a window's weights need not add up to 1."""
    gather: Function
    """`(so_far, packs, weights)` takes packs of values in. Those whose weight is 0 are the identity."""
    merge: Function
    """Two packs of partial results."""
    divided: Function
    """`(pack, divisor)`."""


def _linear(held: np.dtype) -> Function:
    one = held.type(1)
    return device(lambda distance, axis, window, tap: one if window[1] == 1 else one - abs(distance))


def _cubic(held: np.dtype) -> Function:
    (one, two, three), greater = map(held.type, (1, 2, 3)), fmax(held)

    @device
    def curve(distance: Any, bend: Any) -> Any:
        """In factors, so that it is exactly 0 at 1 and at 2."""
        size = abs(distance)
        left = greater(two - size, one - one)
        return (size - one) * (((bend + two) * size - one) * size - one if size < one else bend * left * left)

    @device
    def weight(distance: Any, axis: Any, window: Any, tap: Any) -> Any:
        value, pixel = curve(distance, axis.bend), i32(window[0] + tap)
        if axis.repeats_edge and (pixel == 0 or pixel == i32(axis.length - 1)):
            beyond = -two if pixel == 0 else one
            while beyond < (three if pixel == i32(axis.length - 1) else one - one):
                value += curve(distance + beyond, axis.bend)
                beyond += two if beyond == -one else one
        return value

    return weight


@cache
def rule(kind: Filter, result: np.dtype) -> Rule:
    held = held_for(result)
    convert, widen, inverse = as_plain(held), as_plain(INT64), quick_inverse(held)
    zero, one, weighted, greatest = held.type(0), held.type(1), kind.weighted, kind is Filter.GREATEST
    shape = (_cubic if kind is Filter.CUBIC else _linear)(held)

    @device
    def locate(axis: Any, index: Any) -> Any:
        start, end, position = bounds(axis, index, greatest)
        first, count = inside(axis, start, end, greatest)
        if weighted:
            return first, count, convert((widen(u32(first)) << axis.shift) - position - axis.centre) * axis.unit
        counted = min(end, i32(axis.length + axis.margin)) - max(start, i32(-axis.margin))
        return first, count, convert(i32(counted))

    @device
    def weight(tap: Any, axis: Any, window: Any) -> Any:
        value = shape(window[2] + convert(i32(tap)) * axis.spacing, axis, window, tap) if weighted else one
        return value if i32(tap) < window[1] else zero

    merge = repeat(maximum(held), 2) if greatest else added
    merge_all, paired = pairwise(merge), repeat(device(lambda pack, weight: (pack, weight)), 2)
    add_all = folded(device(lambda so_far, pair: add_scaled(so_far, pair[0], pair[1])))
    gather = device(
        (lambda so_far, packs, weights: add_all(so_far, paired(packs, weights)))
        if weighted
        else (lambda so_far, packs, weights: merge(so_far, merge_all(packs)))
    )
    if greatest:
        divided = device(lambda pack, by: pack)
    elif kind is Filter.AVERAGE and result == held:  # a true quotient, so that ones give 1
        divided = repeat(device(lambda value, by: value / by))
    else:
        divided = device(lambda pack, by: times(pack, inverse(by)))
    return Rule(locate, weight, gather, merge, divided)
