"""Whether arrays share memory."""

from typing import Any

import numpy as np

from nbkern.memory.array import Array
from nbkern.memory.host_pool import address_of, numpy_view
from nbkern.memory.layout import same_steps

_MOST_WORK: Any = 10_000  # some NumPy versions declare that it takes only -1 and 0


def overlaps(a: Array, b: Array) -> bool:
    """False is certain. True may also mean that it was too hard to tell."""
    apart = b.address - a.address
    if not (a.layout.low - b.layout.high < apart < a.layout.high - b.layout.low and a.size and b.size):
        return False
    return apart == 0 or share_memory(a, b)


def share_memory(a: Array | np.ndarray, b: Array | np.ndarray) -> bool:
    """Host and device addresses never coincide, and NumPy compares addresses without reading through them."""
    try:
        first, second = (numpy_view(x.address, x.layout, x) if isinstance(x, Array) else x for x in (a, b))
        return bool(np.shares_memory(first, second, _MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def start_of(x: Array | np.ndarray) -> int:
    return x.address if isinstance(x, Array) else address_of(x)


def same_elements(a: Array | np.ndarray, b: Array | np.ndarray) -> bool:
    alike = start_of(a) == start_of(b) and a.shape == b.shape and a.itemsize == b.itemsize
    return alike and same_steps(a.shape, a.strides, b.strides)
