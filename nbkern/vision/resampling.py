"""PyTorch's source coordinates and filters, as windows. `interpolate` and `preprocess` both resize with these."""

import math
from typing import Any, NamedTuple

import numpy as np

from nbkern.vision.windows.axis import Axis, Filter, spanning

MODES = {
    "nearest": Filter.GREATEST,
    "nearest-exact": Filter.GREATEST,
    "bilinear": Filter.LINEAR,
    "bicubic": Filter.CUBIC,
}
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
        kept, nearest = kept or range(resized), MODES[self.mode] is Filter.GREATEST
        step, pixel = (
            (1 / factor).as_integer_ratio() if factor and not (nearest and length == resized) else (length, resized)
        )
        if self.align_corners:
            step, pixel = (length - 1, resized - 1) if resized > 1 else (0, 1)
        step, pixel = 2 * step, 2 * pixel  # so that their halves are whole
        if nearest:
            return self._nearest(length, step, pixel, kept)
        # When it antialiases, PyTorch takes only the scale from align_corners.
        centre = kept.start * step + (0 if self.align_corners and not self.antialias else (step - pixel) // 2)
        stretch = max(step, pixel) if self.antialias else pixel
        reach = stretch * (2 if self.mode == "bicubic" else 1)
        axis = spanning(length, len(kept), step, centre - reach + pixel, centre + reach, pixel, pixel / stretch)
        return axis._replace(bend=_SMOOTH_BEND if self.antialias else _SHARP_BEND, repeats_edge=not self.antialias)

    def _nearest(self, length: int, step: int, pixel: int, kept: range) -> Axis:
        """Which pixel is nearest depends on PyTorch's rounding to float32, unless the scale is a power of two."""
        halves, common = 2 * kept.start + (self.mode == "nearest-exact"), math.gcd(step, pixel)
        start = halves * step // 2
        axis = spanning(length, len(kept), step, start, start + common // 2, pixel)
        if (step * pixel // common**2).bit_count() == 1:
            return axis
        return axis._replace(ratio=float(np.float32(step / pixel)), offset=halves / 2)
