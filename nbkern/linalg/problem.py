"""A batch of matrix products, as the backends take it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbkern.dtypes import computed_as
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.memory.layout import Layout, layout

WORDS = 10
A, B, C, OLD, BIAS, RESIDUAL, ALPHA, SCALE, BETA, GUARD = range(WORDS)
TERMS = OLD, BIAS, RESIDUAL

Gemm = Callable[..., None]
"""Queues a problem, given its words: the six arrays' addresses, alpha as a `Factor`'s two words, the bits of beta, and
a guard, which is 0 unless `epilogue.called_off` is to decide. Numbers have the type that the sums have."""


class Problem(NamedTuple):
    """`c = activation(alpha * a @ b + beta * old + bias + residual)`.

    `a` is (batch, m, k), `b` is (batch, k, n), and the other arrays are (batch, m, n), or None if they are absent. Any
    strides and types may occur. `old` and `residual` may be the very elements of `c`; nothing else overlaps it.
    """

    a: Layout
    b: Layout
    c: Layout
    old: Layout | None
    bias: Layout | None
    residual: Layout | None
    dtype: np.dtype
    """What the operands promote to. For FP8 it is `a`'s type."""
    activation: Any = None
    scaled: bool = False
    """Whether alpha is on the device."""
    tf32: bool = False
    unscaled: bool = False
    """Whether alpha is known to be 1."""

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self[:ALPHA]

    @property
    def sides(self) -> tuple[int, int, int, int]:
        """batch, m, n and k."""
        return math.prod(self.c.shape[:-2]), self.c.shape[-2], self.c.shape[-1], self.a.shape[-1]

    @property
    def summed(self) -> np.dtype:
        return computed_as(self.dtype)

    def replacing(self, arrays: dict[int, Any]) -> "Problem":
        return self._replace(**{self._fields[place]: each for place, each in arrays.items()})


Planner = Callable[[Problem], Gemm]


def transposed(stack: Layout) -> Layout:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (stack.shape, stack.strides))
    return layout(shape, strides, stack.dtype, stack.phase)


def transpose_of(problem: Problem) -> Problem:
    """`c.T = b.T @ a.T`."""
    arrays = (problem.b, problem.a, *problem.arrays[C:])
    return problem.replacing({place: transposed(each) for place, each in enumerate(arrays) if each})


def turned(problem: Problem, planner: Planner) -> Gemm:
    gemm = planner(transpose_of(problem))
    return lambda a, b, *rest: gemm(b, a, *rest)


def by_columns(matrices: Layout) -> bool:
    """Whether the elements of a column are nearer each other than those of a row."""
    return min(matrices.shape[-2:]) > 1 and 0 < abs(matrices.strides[-2]) < abs(matrices.strides[-1])


def pitch(matrices: Layout) -> int | None:
    """The bytes between rows, if these are row-major matrices."""
    (_, rows, columns), (between_matrices, between, along) = matrices.shape, matrices.strides
    size = matrices.dtype.itemsize
    if between_matrices < 0 or (columns > 1 and along != size) or (rows > 1 and between < columns * size):
        return None
    return between if rows > 1 else columns * size


def alignment(matrices: Layout) -> int:
    """The bytes that every row starts at a multiple of, up to 16."""
    steps = (step for length, step in zip(matrices.shape[:2], matrices.strides, strict=False) if length > 1)
    return math.gcd(PACK_BYTES, matrices.phase, *steps)


def addressable(matrices: Layout) -> bool:
    """Whether these are row-major matrices whose rows all start at multiples of 16 bytes."""
    return pitch(matrices) is not None and alignment(matrices) == PACK_BYTES


def in_packs(matrices: Layout, count: int) -> bool:
    """Whether each row is aligned runs of `count` neighbours."""
    size = matrices.dtype.itemsize
    return matrices.strides[2] == size and not matrices.shape[2] % count and not alignment(matrices) % (count * size)
