"""The accuracy that every operation promises."""

from typing import Any

import numpy as np

from nbkern.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

TOLERANCES: dict[np.dtype, float] = {FLOAT64: 1e-12, FLOAT32: 5e-6, FLOAT16: 6e-4, BFLOAT16: 5e-3}


class AccuracyError(AssertionError):
    """A result is further from its reference than its type allows."""


def check(got: Any, want: Any, tolerance: float | None = None) -> float:
    """The error of `got` relative to the norm of `want`, if that and the worst element are within tolerance.

    NaN and infinity must be where rounding `want` to `got`'s type puts them. Integers must be equal.
    """
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        raise AccuracyError(f"the shape is {got.shape}, not {want.shape}")
    if got.dtype.kind in "iub":
        if not np.array_equal(got, want):
            raise AccuracyError(f"{np.count_nonzero(got != want)} of {got.size} integers differ")
        return 0.0
    tolerance = (
        TOLERANCES[got.dtype.newbyteorder("=") if not got.dtype.isnative else got.dtype]
        if tolerance is None
        else tolerance
    )
    with np.errstate(all="ignore"):
        rounded, got, want = want.astype(got.dtype).astype(FLOAT64), got.astype(FLOAT64), want.astype(FLOAT64)
    finite = np.isfinite(rounded)
    if not np.array_equal(got[~finite], rounded[~finite], equal_nan=True):
        raise AccuracyError(f"got {got[~finite][:8]} in place of {rounded[~finite][:8]}")
    largest = np.abs(want[finite]).max(initial=0) or 1.0
    off, size = (got[finite] - want[finite]) / largest, np.linalg.norm(want[finite] / largest) or 1.0
    error, worst = float(np.linalg.norm(off) / size), float(np.abs(off).max(initial=0))
    if not (error <= tolerance and worst <= 10 * tolerance):
        raise AccuracyError(
            f"the error is {error:.2g}, and {worst:.2g} at the worst element; the limit is {tolerance:g}"
        )
    return error
