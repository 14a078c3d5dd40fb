"""Checks of types that operations of every kind make."""

from collections.abc import Sequence

import numpy as np

from nbkern.dtypes import FLOATS, FP8, Kind, computed_as


def refuse_fp8(name: str, parameters: Sequence[str], kinds: Sequence[Kind]) -> None:
    for parameter, kind in zip(parameters, kinds, strict=True):
        if isinstance(kind, np.dtype) and kind in FP8:
            raise TypeError(f"{name}: {parameter} has type {kind}, which is for storage; cast it to a wider type first")


def held_as(operation: str, name: str, dtype: np.dtype) -> np.dtype:
    """The type that an array of floats is computed in."""
    if dtype not in FLOATS:
        raise TypeError(f"{operation}: {name} has type {dtype}; it takes float16, bfloat16, float32 or float64")
    return computed_as(dtype)
