"""How a warp multiplies its weights by x: with plain arithmetic, or on the tensor cores."""

from typing import Any, NamedTuple

import numpy as np

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.bits import from_bits, to_bits
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.mma import KEPT_BITS, mma
from nbkern.intrinsics.numbers import added, dot
from nbkern.intrinsics.shuffle import warp_total
from nbkern.intrinsics.unroll import flatten, folded, recut, regroup, repeat
from nbkern.linalg.few_rows.share import Share
from nbkern.linalg.pieces import PIECES, products_of

_ZERO, _RAISED, _LOWERED = np.array([0, 2**10, 2**-10], FLOAT32)
_bits, _number = to_bits(FLOAT32), from_bits(FLOAT32)
# `mma` takes neighbouring registers. Given values as they were loaded, the assembler would move them for each use.
_placed = repeat(device(lambda x: x + _ZERO))
_rest = repeat(device(lambda x: (x - _number(_bits(x) & KEPT_BITS)) * _RAISED))


class Method(NamedTuple):
    """A lane has a tuple of sums for each of the `rows` of x that it reads."""

    rows: tuple[int, ...]
    add: Function
    """(sums, row of x, lines of weights) to new sums."""
    gather: Function
    """Makes all the sums the warp's own."""
    cells: tuple[tuple[int, int], ...]
    """The row and line of each of a tuple of sums. Rows count from that of x, plus `lane % 4 * 2` under `mma`."""


def by_arithmetic(share: Share, rows: int) -> Method:
    add = repeat(device(lambda total, weights, x: total + dot(weights, x)), 2)
    gather = warp_total(share.lanes)
    cells = tuple((0, line) for line in range(share.lines))
    return Method(tuple(range(rows)), device(lambda sums, x, weights: add(sums, weights, x)), gather, cells)


def _pieces(dtype: np.dtype) -> Function:
    """float32 is three operands of `mma`. The later ones are scaled up, so that they are exact for subnormals too."""
    return device((lambda x: (_placed(x), _rest(x), _rest(_rest(x)))) if dtype == FLOAT32 else lambda x: (x,))


def by_mma(share: Share, rows: int, x_type: np.dtype, weight_type: np.dtype) -> Method:
    """A step's sums start from zero, because the tensor cores truncate as they add."""
    zeros, pairs, fours = (_ZERO,) * 4, recut(2), recut(4)
    split_x, split_weights = _pieces(x_type), _pieces(weight_type)
    terms = products_of(*(PIECES if each == FLOAT32 else 1 for each in (weight_type, x_type)))
    levels = tuple(level for total in range(PIECES) if (level := tuple(each for each in terms if sum(each) == total)))
    chain = folded(device(lambda sums, both: mma(sums, both[0], both[1])))
    add_term = folded(
        device(lambda sums, term, a, b: chain(sums, regroup((fours((a[term[0]],)), pairs((b[term[1]],))))))
    )
    by_level = repeat(device(lambda level, a, b: add_term(zeros, level, a, b)))
    join = repeat(
        device(
            (lambda parts: parts[0] + (parts[1] + parts[2] * _LOWERED) * _LOWERED)
            if len(levels) > 1
            else lambda parts: parts[0]
        )
    )

    @device
    def add_lines(sums: Any, two_lines: Any, x: Any) -> Any:
        return added(sums, join(regroup(by_level(levels, split_weights(flatten(regroup(two_lines))), x))))

    each = repeat(add_lines, 2)
    add = device(lambda sums, x, weights: flatten(each(fours((sums,)), pairs((weights,)), split_x(x))))
    cells = tuple((row, line) for line in range(share.lines) for row in range(2))
    return Method(tuple(range(0, rows, 8)), add, device(lambda sums: sums), cells)
