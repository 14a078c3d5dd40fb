"""Numbers that go to a kernel by value."""

import math
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from nbkern.dtypes import BY_NAME, FLOAT32, FLOAT64, Kind

KINDS: dict[type, Kind] = {bool: bool, int: int, float: float} | {dtype.type: dtype for dtype in BY_NAME.values()}
"""What each class of scalar counts as when types are promoted."""

_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = (np.generic, int, float)


def as_scalar(x: Any) -> Any:
    """`x` as one of `KINDS` if it is a number, such as an IntEnum or np.longlong; otherwise None."""
    if type(x) in KINDS:
        return x
    if not isinstance(x, _NUMBERS):
        return None
    if isinstance(x, np.generic):
        return BY_NAME[x.dtype.name].type(x) if x.dtype.name in BY_NAME else None
    return int(x) if isinstance(x, int) else float(x)


def non_negative(operation: str, name: str, value: Any, below: float = _LARGEST) -> float:
    number = as_scalar(value[()] if isinstance(value, np.ndarray) else value)
    if number is None:
        raise TypeError(f"{operation}: {name} is {value!r}; it takes a number")
    if not 0 <= (number if type(number) is int else float(number)) < below:
        raise ValueError(f"{operation}: {name} is {value}; it takes a number from 0 to below {below:.2g}")
    return float(number)


@cache
def float_word(stored: np.dtype) -> Callable[[Any], int]:
    """A function from a number to the int64 that holds its bits as float32 or float64."""
    pack = struct.Struct("<" + stored.char).pack

    def word(x: Any) -> int:
        try:
            return int.from_bytes(pack(x), "little", signed=True)
        except (OverflowError, struct.error):
            return word(math.inf if x > 0 else -math.inf)

    return word


def word_maker(subject: str, kind: Kind, stored: np.dtype, must_fit: np.dtype) -> Callable[[Any], int]:
    """A function from a scalar to the int64 that holds its bits as `stored`. An integer has to fit `must_fit`."""
    if isinstance(kind, np.dtype):
        return lambda x: int.from_bytes(x.tobytes(), "little", signed=True)
    if stored in (FLOAT32, FLOAT64):
        return float_word(stored)
    limits = np.iinfo(must_fit if must_fit.kind in "iu" else np.int64)
    low, high = limits.min, limits.max

    def integer_word(x: Any) -> int:
        if not low <= x <= high:
            raise ValueError(f"{subject} is {x}; with {limits.dtype} it takes an integer from {low} to {high}")
        return x - (1 << 64) if x >= 1 << 63 else int(x)

    return integer_word
