"""The vision operations in float64. Each is a list of taps for each row and column of the result."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from nbkern.reference.operations import wide

ROI_TOLERANCE = 5e-5
"""For float32 images of up to 300 pixels a side, since the samples are located in float32, as torchvision's are."""

Taps = list[dict[int, float]]
"""For each result along an axis, the weights of its pixels."""


def _two(value: Any) -> tuple[Any, Any]:
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)


@np.errstate(all="ignore")
def _filtered(x: Any, down: Taps, across: Taps, combine: Callable[..., Any] = np.sum, start: float = 0) -> np.ndarray:
    x = wide(x)
    for taps in down, across:
        used = [{pixel: weight for pixel, weight in each.items() if weight} for each in taps]
        lines = [combine(x[..., list(each), :] * np.c_[list(each.values())], -2, initial=start) for each in used]
        x = np.stack(lines, -1)
    return x


def _cubic(distance: float, a: float) -> float:
    d = abs(distance)
    return (a + 2) * d**3 - (a + 3) * d**2 + 1 if d < 1 else a * (d**3 - 5 * d**2 + 8 * d - 4) if d < 2 else 0


def _resampled(length: int, size: int, factor: Any, mode: str, align_corners: bool, antialias: bool) -> Taps:
    scale, half = Fraction(1 / factor) if factor else Fraction(length, size), Fraction(1, 2)
    if mode.startswith("nearest"):
        places = (np.arange(size, dtype="f4") + (mode != "nearest") / 2) * np.float32(1 if size == length else scale)
        return [{min(int(place), length - 1): 1} for place in places]
    if align_corners:
        scale = Fraction(length - 1, size - 1) if size > 1 else Fraction(0)
    stretch, taps = max(scale, Fraction(1)) if antialias else 1, []
    for i in range(size):
        centre = i * scale if align_corners and not antialias else (i + half) * scale - half
        weights: dict[int, float] = {}
        for pixel in range(math.floor(centre - 2 * stretch), math.ceil(centre + 2 * stretch) + 1):
            distance, edge = float((pixel - centre) / stretch), min(max(pixel, 0), length - 1)
            weight = _cubic(distance, -0.5 if antialias else -0.75) if mode == "bicubic" else max(1 - abs(distance), 0)
            weights[edge] = weights.get(edge, 0) + (0 if antialias and edge != pixel else weight)
        total = sum(weights.values())
        taps.append({pixel: weight / total for pixel, weight in weights.items()})
    return taps


def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> np.ndarray:
    """uint8 is neither rounded nor clamped."""
    lengths, factors = x.shape[-2:], _two(scale_factor)
    sizes = _two(size) if scale_factor is None else (int(lengths[0] * factors[0]), int(lengths[1] * factors[1]))
    how = ("nearest", False, False) if sizes == lengths and not antialias else (mode, align_corners, antialias)
    down, across = (_resampled(lengths[i], sizes[i], factors[i], *how) for i in (0, 1))
    return _filtered(x, down, across)


@np.errstate(all="ignore")
def normalize(x: Any, mean: Any, std: Any) -> np.ndarray:
    mean, std = (wide(each).reshape(-1, 1, 1) for each in (mean, std))
    return (x.astype(np.float64) - mean) / std


def preprocess(
    images: Sequence[Any], size: Any, *, crop: Any = None, mean: Any = 0, std: Any = 1, mode: str = "bilinear"
) -> np.ndarray:
    def one(image: np.ndarray) -> np.ndarray:
        planes = np.atleast_3d(image).transpose(2, 0, 1)
        lengths = planes.shape[1:]
        sizes = _two(size) if np.iterable(size) else [int(size * length / min(lengths)) for length in lengths]
        height, width = sizes if crop is None else _two(crop)
        top, left = round((sizes[0] - height) / 2), round((sizes[1] - width) / 2)
        resized = interpolate(planes, sizes, mode=mode, antialias=True)
        return normalize(resized[:, top : top + height, left : left + width].clip(0, 255) / 255, mean, std)

    return np.stack([one(each) for each in images])


def _windows(length: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> list[range]:
    extent = (kernel - 1) * dilation + 1
    starts = range(-padding, length + padding - extent + (stride if ceil_mode else 1), stride)
    return [range(at, min(at + extent, length + padding), dilation) for at in starts if at < length or not ceil_mode]


def _pooled(
    x: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, share: Any
) -> list[Taps]:
    """`share(pixels, pixels and padding)` is the weight of each pixel."""
    axes = []
    for length, *options in zip(
        x.shape[-2:], *map(_two, (kernel_size, stride or kernel_size, padding, dilation)), strict=True
    ):
        windows = [([p for p in each if 0 <= p < length], each) for each in _windows(length, *options, ceil_mode)]  # type: ignore[call-arg]
        axes.append([dict.fromkeys(inside, share(len(inside), len(whole))) for inside, whole in windows])
    return axes


def max_pool2d(
    x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> np.ndarray:
    down, across = _pooled(x, kernel_size, stride, padding, dilation, ceil_mode, lambda inside, whole: 1)
    return _filtered(x, down, across, np.max, -np.inf)


def avg_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> np.ndarray:
    down, across = _pooled(x, kernel_size, stride, padding, 1, ceil_mode, lambda *counts: 1 / counts[count_include_pad])
    return _filtered(x, down, across)


def adaptive_avg_pool2d(x: Any, output_size: Any) -> np.ndarray:
    def taps(length: int, size: int) -> Taps:
        windows = [range(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
        return [dict.fromkeys(each, 1 / len(each)) for each in windows]

    (height, width), (rows, columns) = x.shape[-2:], _two(output_size)
    return _filtered(x, taps(height, rows or height), taps(width, columns or width))


def _bins(low: float, high: float, bins: int, length: int, samples: int, aligned: bool) -> Taps:
    size = (high - low if aligned else max(high - low, 1)) / bins
    samples = samples if samples > 0 else math.ceil(size)
    taps: Taps = [{} for _ in range(bins)]
    for i, weights in enumerate(taps):
        for at in (low + i * size + (sample + 0.5) * size / samples for sample in range(samples)):
            if -1 <= at <= length:
                below, part = divmod(min(max(at, 0), length - 1), 1)
                for pixel, weight in (int(below), 1 - part), (int(below) + 1, part):
                    weights[pixel] = weights.get(pixel, 0) + weight / samples
    return taps


def roi_align(
    x: Any, boxes: Any, output_size: Any, spatial_scale: float = 1, sampling_ratio: int = -1, aligned: bool = False
) -> np.ndarray:
    """For `(N, C, H, W)` and `(K, 5)`."""
    (rows, columns), (height, width) = _two(output_size), x.shape[2:]
    result = np.empty((len(boxes), x.shape[1], rows, columns))
    for i, (image, *corners) in enumerate(wide(boxes)):
        left, top, right, bottom = np.array(corners) * spatial_scale - aligned / 2
        down = _bins(top, bottom, rows, height, sampling_ratio, aligned)
        result[i] = _filtered(x[int(image)], down, _bins(left, right, columns, width, sampling_ratio, aligned))
    return result
