"""PyTorch's source coordinates and filters, as windows. `interpolate` and `preprocess` both resize with these."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from nbkern.vision.windows.axis import Axis, Filter, spanning

MODES = {
    "nearest": Filter.GREATEST,
    "nearest-exact": Filter.GREATEST,
    "bilinear": Filter.LINEAR,
    "bicubic": Filter.CUBIC,
}
_HALF = Fraction(1, 2)
_SHARP_BEND, _SMOOTH_BEND = -0.75, -0.5
"""Of OpenCV's cubic, and of Pillow's, which PyTorch uses to antialias."""


def check_mode(operation: str, mode: Any) -> None:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"{operation}: mode is {mode!r}; it takes one of {', '.join(map(repr, MODES))}")


class Resampling(NamedTuple):
    mode: str
    align_corners: bool = False
    antialias: bool = False

    def axis(self, length: int, resized: int, factor: float | None = None, kept: range | None = None) -> Axis:
        """Of the `resized` pixels, the results are those that are `kept`."""
        kept = kept or range(resized)
        scale = Fraction(1 / factor) if factor else Fraction(length, resized)
        if MODES[self.mode] is Filter.GREATEST:
            return self._nearest(length, Fraction(1) if length == resized else scale, kept)
        if self.align_corners:
            scale = Fraction(length - 1, resized - 1) if resized > 1 else Fraction(0)
        # When it antialiases, PyTorch takes only the scale from align_corners.
        centre = kept.start * scale + (0 if self.align_corners and not self.antialias else (scale - 1) / 2)
        stretch = max(scale, Fraction(1)) if self.antialias else Fraction(1)
        reach = stretch * (2 if self.mode == "bicubic" else 1)
        axis = spanning(length, len(kept), scale, centre - reach + 1, centre + reach, 1 / stretch)
        return axis._replace(bend=_SMOOTH_BEND if self.antialias else _SHARP_BEND, repeats_edge=not self.antialias)

    def _nearest(self, length: int, scale: Fraction, kept: range) -> Axis:
        """Which pixel is nearest depends on PyTorch's rounding to float32, unless the scale is a power of two."""
        offset = kept.start + _HALF * (self.mode == "nearest-exact")
        rounds = (scale.numerator * scale.denominator).bit_count() > 1
        start, grain = offset * scale, Fraction(1, 2 * scale.denominator)
        axis = spanning(length, len(kept), scale, start, start + (1 if rounds else grain))._replace(extent=1)
        return axis._replace(ratio=float(np.float32(scale)), offset=float(offset)) if rounds else axis
