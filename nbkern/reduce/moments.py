"""States for sums of squares that neither overflow nor cancel.

Each begins with a `size`, a power of two near the largest magnitude, and its sums are in units of that. The first
setting is the least size.
"""

from functools import cache
from typing import Any

import numpy as np

from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import added, binade, finite, fmax, quick_inverse, rounded_product, times, total
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import in_turn, pairwise, repeat
from nbkern.reduce.engine.fold import Basis, Fold

# In turn, these take one instruction for each element, and no registers for partial sums.
_add_up, _add_squares = in_turn(device(lambda sum, x: sum + x)), in_turn(device(lambda sum, x: sum + x * x))


@cache
def _sizer(held: np.dtype) -> Function:
    greater, power = fmax(held), binade(held)[0]
    greatest = pairwise(device(lambda a, b: greater(abs(a), abs(b))))
    return device(lambda values, least: power(greater(abs(greatest(values)), least)))


@cache
def squares(held: np.dtype, bounded: bool) -> Fold:
    """`(size, sum of squares)`. If `bounded`, infinity counts as the largest finite value."""
    size_of, unit, greater = _sizer(held), binade(held)[1], fmax(held)
    zero = held.type(0)
    convert = finite(held) if bounded else as_plain(held)
    values = repeat(device(lambda element: convert(element[1])))

    @device
    def gather(elements: Any, line: Any, settings: Any) -> Any:
        size = size_of(values(elements), settings[0])
        return size, _add_squares((zero, *times(values(elements), unit(size))))

    @device
    def rebase(state: Any, basis: Any) -> Any:
        ratio = state[0] * unit(basis[0])
        return (state[1] * ratio * ratio,)

    basis = Basis(1, device(lambda a, b: (greater(a[0], b[0]),)), rebase)
    return Fold((np.finfo(held).smallest_normal, zero), gather, added, basis)


@cache
def pivoter(held: np.dtype) -> Function:
    """From a state of `deviations`, or its basis, to the pivot in units of its size."""
    unit, inverse, greater, product = binade(held)[1], quick_inverse(held), fmax(held), rounded_product(held)
    tiny = np.finfo(held).smallest_normal
    return device(lambda basis: product(basis[2] * unit(basis[0]), inverse(greater(basis[1], tiny))))


@device
def shifted(weight: Any, of_values: Any, of_squares: Any, shift: Any) -> Any:
    """The sums of some values and of their squares, once `shift` is added to each."""
    moved = of_values + weight * shift
    return moved, of_squares + shift * (of_values + moved)


@cache
def deviations(held: np.dtype) -> Fold:
    """`(size, weight, weight * pivot, sum of deviations, sum of their squares)`. Infinity is the largest finite value.

    The deviations are from a pivot near the mean: the mean itself would not fit one float where it dwarfs them. The
    second setting is the weight of each element in all the sums, a power of two so small that none overflows.
    """
    zero, one, size_of, pivot_of = held.type(0), held.type(1), _sizer(held), pivoter(held)
    unit, bound, greater = binade(held)[1], finite(held), fmax(held)
    values = repeat(device(lambda element: bound(element[1])))
    counted = repeat(device(lambda element: one if element[0][0] else zero))
    product = rounded_product(held)
    centred = repeat(device(lambda x, valid, scale, pivot: x * scale - product(pivot, valid)), 2)

    @device
    def gather(elements: Any, line: Any, settings: Any) -> Any:
        xs, weight = values(elements), total(counted(elements)) * settings[1]
        basis = size_of(xs, settings[0]), weight, weight * xs[0]
        offsets = centred(xs, counted(elements), unit(basis[0]), pivot_of(basis))
        return (*basis, _add_up(offsets) * settings[1], _add_squares((zero, *offsets)) * settings[1])

    @device
    def rebase(state: Any, basis: Any) -> Any:
        ratio = state[0] * unit(basis[0])
        return shifted(state[1], state[3] * ratio, state[4] * ratio * ratio, pivot_of(state) * ratio - pivot_of(basis))

    basis = Basis(3, device(lambda a, b: (greater(a[0], b[0]), a[1] + b[1], a[2] + b[2])), rebase)
    return Fold((np.finfo(held).smallest_normal, zero, zero, zero, zero), gather, added, basis)
