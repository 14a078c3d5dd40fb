"""A batch of matrix products, as the backends take it."""

from collections.abc import Callable
from typing import NamedTuple

from nbkern.memory.layout import Layout

Gemm = Callable[[int, int, int, int, float, float], None]
"""Queues a problem, given the addresses of a, b, c and the bias, and alpha and beta."""


class Problem(NamedTuple):
    """`c = relu(alpha * a @ b + beta * c + bias)`, with shapes (batch, m, k), (batch, k, n) and (batch, m, n).

    `a` and `b` have one type. `c` has that type too, or float32 for 16-bit operands. The bias is n aligned values of
    `c`'s type. With a `beta` of 0, `c` is not read.
    """

    a: Layout
    b: Layout
    c: Layout
    bias: bool
    relu: bool
    tf32: bool
