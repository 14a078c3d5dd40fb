"""The element types that nbkern knows, and how they combine."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

BOOL, UINT8 = np.dtype(np.bool_), np.dtype(np.uint8)
INT32, INT64, UINT64 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)

FP8: tuple[np.dtype, ...] = (E4M3, E5M2)
HALVES: tuple[np.dtype, ...] = (FLOAT16, BFLOAT16)
FLOATS: tuple[np.dtype, ...] = (FLOAT32, FLOAT64, *HALVES)
INTEGERS: tuple[np.dtype, ...] = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
BY_NAME: dict[str, np.dtype] = {dtype.name: dtype for dtype in (*FLOATS, *FP8, *INTEGERS, BOOL)}
KNOWN = {dtype: dtype for dtype in BY_NAME.values()}

Kind = np.dtype | type
"""An operand's type. Python's `bool`, `int` and `float` stand for literals, which adapt to the other operands."""


def as_dtype(subject: str, value: Any) -> np.dtype:
    """The native-order type that `value` names. `subject` opens the error, as in "cast: dtype"."""
    try:
        # str() serves names and torch.float32 alike; np.dtype(None) would be float64.
        dtype = value if isinstance(value, np.dtype) else BY_NAME.get(str(value).removeprefix("torch."))
        dtype = np.dtype(object if value is None else value) if dtype is None else dtype
        return KNOWN[dtype if dtype.isnative else dtype.newbyteorder()]
    except (TypeError, KeyError, ValueError, SyntaxError):
        shown = value if isinstance(value, np.dtype) else repr(value)
        raise TypeError(f"{subject} is {shown}; it takes one of {', '.join(BY_NAME)}") from None


def unsigned(itemsize: int) -> np.dtype:
    return np.dtype(f"u{itemsize}")


def is_float(dtype: np.dtype) -> bool:
    return dtype in FLOATS or dtype in FP8


def computed_as(dtype: np.dtype) -> np.dtype:
    """The type that a kernel holds such a value in."""
    return FLOAT32 if dtype in HALVES or dtype in FP8 else dtype


def promote(kinds: Iterable[Kind]) -> np.dtype:
    """NumPy 2's promotion, with bfloat16 ranked as float16 and the two together giving float32."""
    kinds = list(kinds)
    halves = {kind for kind in kinds if isinstance(kind, np.dtype) and kind in HALVES}
    dtype = np.result_type(
        *(kind() if isinstance(kind, type) else FLOAT16 if kind in halves else kind for kind in kinds)
    )
    if dtype == FLOAT16:
        return halves.pop() if len(halves) == 1 else FLOAT32
    return dtype
