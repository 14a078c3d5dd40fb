"""States for sums of squares that neither overflow nor cancel.

Each begins with a `size`, a power of two near the largest magnitude, and the rest is in units of it. The first setting
is the least size.
"""

from functools import cache
from typing import Any

import numpy as np

from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import binade, finite, fmax, quick_inverse, total
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import pairwise, repeat
from nbkern.reduce.engine.fold import Fold


@cache
def _sizer(held: np.dtype) -> Function:
    greater, power = fmax(held), binade(held)[0]
    greatest = pairwise(device(lambda a, b: greater(abs(a), abs(b))))
    return device(lambda values, least: power(greater(abs(greatest(values)), least)))


@cache
def _common_size(held: np.dtype) -> Function:
    """The size of two states' merger, and what each has to be multiplied by."""
    greater, unit = fmax(held), binade(held)[1]

    @device
    def common(a: Any, b: Any) -> Any:
        size = greater(a[0], b[0])
        return size, a[0] * unit(size), b[0] * unit(size)

    return common


@cache
def squares(held: np.dtype, bounded: bool) -> Fold:
    """`(size, sum of squares)`. If `bounded`, infinity counts as the largest finite value."""
    zero, size_of, common, unit = held.type(0), _sizer(held), _common_size(held), binade(held)[1]
    convert = finite(held) if bounded else as_plain(held)
    masked = repeat(device(lambda element: convert(element[2]) if element[0] else zero))
    squared = repeat(device(lambda x, scale: (x * scale) * (x * scale)))

    @device
    def gather(elements: Any, line: Any, settings: Any) -> Any:
        values = masked(elements)
        size = size_of(values, settings[0])
        return size, total(squared(values, unit(size)))

    @device
    def merge(a: Any, b: Any) -> Any:
        size, of_a, of_b = common(a, b)
        return size, a[1] * of_a * of_a + b[1] * of_b * of_b

    return Fold((np.finfo(held).smallest_normal, zero), gather, merge)


@cache
def deviations(held: np.dtype) -> Fold:
    """`(size, sum of squared deviations, count, pivot, drift)`. Infinity counts as the largest finite value.

    The mean is `pivot + drift`. One float would lose the deviations where it dwarfs them.
    """
    zero, one, size_of, common = held.type(0), held.type(1), _sizer(held), _common_size(held)
    unit, bound, inverse, greater = binade(held)[1], finite(held), quick_inverse(held), fmax(held)
    padded = repeat(device(lambda element, first: bound(element[2]) if element[0] else first))
    counted = repeat(device(lambda element: one if element[0] else zero))
    centred, squared = repeat(device(lambda x, scale, pivot: x * scale - pivot)), repeat(device(lambda x: x * x))

    @device
    def gather(elements: Any, line: Any, settings: Any) -> Any:
        first = bound(elements[0][2]) if elements[0][0] else zero
        values, count = padded(elements, first), total(counted(elements))
        size = size_of(values, settings[0])
        pivot = first * unit(size)
        offsets = centred(values, unit(size), pivot)
        drift = total(offsets) * inverse(greater(count, one))
        return size, total(squared(offsets)) - drift * drift * count, count, pivot, drift

    @device
    def merge(a: Any, b: Any) -> Any:
        size, of_a, of_b = common(a, b)
        count = a[2] + b[2]
        share = b[2] * inverse(greater(count, one))
        pivot, drift = (a[3] * of_a, a[4] * of_a) if a[2] > zero else (b[3] * of_b, b[4] * of_b)
        apart = (b[3] * of_b - pivot) + (b[4] * of_b - drift)
        drift += apart * share
        mean = pivot + drift
        spread = a[1] * of_a * of_a + b[1] * of_b * of_b + apart * apart * a[2] * share
        return size, spread, count, mean, drift - (mean - pivot)

    return Fold((np.finfo(held).smallest_normal, zero, zero, zero, zero), gather, merge)
