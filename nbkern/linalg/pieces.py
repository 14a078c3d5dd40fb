"""float32 as a sum of narrower numbers, which the tensor cores multiply exactly."""

import itertools

import numpy as np

PIECES = 3
"""That a float32 is the sum of, largest first."""

RAISED = np.float32(2**16)
"""Scaled by this, the smallest float32 is a bfloat16."""


def products_of(ones: int, others: int) -> list[tuple[int, int]]:
    """Of the pieces of two numbers, the pairs whose products are not below float32's rounding."""
    return [pair for pair in itertools.product(range(ones), range(others)) if sum(pair) < PIECES]
