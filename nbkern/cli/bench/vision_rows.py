"""Resampling and pooling, in both layouts, on round shapes, odd ones and single images."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, copies, library, on, random_photographs, rotation
from nbkern.reference import vision as reference

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TORCH = "torch", "torch.compile"
_STRIDE = 4
"""Of the feature maps that boxes are cut from."""


def _images(shape: Sequence[int], dtype: str, channels_last: bool) -> list[list[nk.Array]]:
    return [[nk.copy(x, channels_last=channels_last)] for (x,) in rotation([shape], [dtype])]


def _some_planes(x: Any) -> nk.Array:
    x = nk.asarray(x)
    return x[:: -max(1, len(x) // 2), :: 1 if x.shape[1] <= 4 else -(x.shape[1] // 3)]


def _case(name: str, shape: Sequence[int], dtype: str, channels_last: bool, keywords: dict[str, Any]) -> Case:
    sets, ours = _images(shape, dtype, channels_last), partial(getattr(nk, name), **keywords)
    if name == "normalize":  # on the device already, which torchvision's own would check and wait for
        statistics = [nk.to_device(np.reshape(each, (3, 1, 1)), dtype) for each in (_MEAN, _STD)]
        theirs, given = lambda torch, x, mean, std: (x - mean).div_(std), [[*each, *statistics] for each in sets]
    else:
        theirs, given = lambda torch, x, *_: getattr(torch.nn.functional, name)(x, **keywords), sets
    x = sets[0][0]

    def expected() -> np.ndarray:
        return getattr(reference, name)(nk.to_host(_some_planes(x)), **keywords)

    peers = {peer: on(peer, theirs, given) for peer in _TORCH}
    return Case(Contender(ours, sets), peers, _some_planes, expected, device_bytes=x.nbytes + ours(x).nbytes)


def _title(name: str, dtype: str, shape: Sequence[int], channels_last: bool) -> str:
    return f"{name}, {dtype} {' x '.join(map(str, shape))}{', channels last' * channels_last}"


def _rows(
    area: str, title: str, name: str, keywords: dict[str, Any], dtype: str, *shapes: Sequence[int], of_floor: float = 0
) -> list[Row]:
    """Each shape; then the first in channels-last, and a single image of it."""
    cases = [(shape, False, of_floor) for shape in shapes] + [(shapes[0], True, 0), ((1, *shapes[0][1:]), False, 0)]
    return [
        Row(area, _title(title, dtype, shape, last), partial(_case, name, shape, dtype, last, keywords), of_floor=share)
        for shape, last, share in cases
    ]


def _resized(size: tuple[int, int], mode: str, *rest: Any, antialias: bool = False, **target: Any) -> list[Row]:
    title, keywords = f"{'antialiased ' * antialias}{mode} to {size[0]} x {size[1]}", {"size": size, "mode": mode}
    return _rows("Resampling", title, "interpolate", keywords | {"antialias": antialias}, *rest, **target)


def _preprocess_case(shape: Sequence[int], mode: str, channels_last: bool) -> Case:
    photographs = random_photographs(shape)
    sets = [[nk.to_device(photographs)] for _ in copies(photographs.nbytes)]
    keywords: dict[str, Any] = {"size": 256, "crop": 224, "mean": _MEAN, "std": _STD, "mode": mode}
    ours = partial(nk.preprocess, **keywords, dtype="float16", channels_last=channels_last)
    statistics = [nk.to_device(np.reshape(each, (3, 1, 1)), "float32") for each in (_MEAN, _STD)]
    resized = tuple(256 * length // min(shape[1:3]) for length in shape[1:3])
    rows, columns = (slice(start, start + 224) for start in (round((length - 224) / 2) for length in resized))

    def theirs(torch: Any, x: Any, mean: Any, std: Any) -> Any:
        x = torch.nn.functional.interpolate(x.permute(0, 3, 1, 2).float(), resized, mode=mode, antialias=True)
        x = x[..., rows, columns]
        x = ((x.clamp(0, 255) if mode == "bicubic" else x) / 255 - mean) / std
        return x.to(torch.float16, memory_format=torch.channels_last if channels_last else torch.contiguous_format)

    peers = {peer: on(peer, theirs, [[*each, *statistics] for each in sets]) for peer in _TORCH}
    expected = partial(reference.preprocess, list(photographs[:: -max(1, shape[0] // 2)]), **keywords)
    needed = int(photographs.nbytes * 224**2 / np.prod(resized))
    return Case(Contender(ours, sets), peers, _some_planes, expected, device_bytes=needed + ours(*sets[0]).nbytes)


def _preprocess(*shape: int, mode: str = "bilinear", channels_last: bool = False, **target: Any) -> Row:
    title = _title(f"preprocess, {mode}", "uint8", shape, channels_last)
    return Row("Resampling", title, partial(_preprocess_case, shape, mode, channels_last), **target)


def _roi_case(shape: Sequence[int], count: int, longest: int, ratio: int, channels_last: bool) -> Case:
    random, sets = np.random.default_rng(0), _images(shape, "float32", channels_last)
    sides = random.uniform(4, longest, (count, 2))
    starts = random.uniform(size=(count, 2)) * (shape[:1:-1] - sides)
    boxes = np.c_[np.arange(count) * shape[0] // count, _STRIDE * starts, _STRIDE * (starts + sides)].astype("f4")
    sets = [[*each, nk.to_device(boxes)] for each in sets]
    keywords: dict[str, Any] = {"output_size": 7, "spatial_scale": 1 / _STRIDE, "sampling_ratio": ratio}
    ours, x = partial(nk.roi_align, **keywords), sets[0][0]
    peer = on("torch", lambda torch, *given: library("torchvision").ops.roi_align(*given, **keywords), sets)

    def expected() -> np.ndarray:
        planes = nk.to_host(x[:, :: -(shape[1] // 3)])
        return reference.roi_align(planes, boxes[:: -max(1, count // 2)], **keywords)

    moved = min(x.nbytes, int(sides.prod(1).sum()) * shape[1] * x.itemsize) + ours(*sets[0]).nbytes
    return Case(
        Contender(ours, sets), {"torchvision": peer}, _some_planes, expected, moved, tolerance=reference.ROI_TOLERANCE
    )


def _roi(shape: Sequence[int], count: int, longest: int, ratio: int = 2, last: bool = False, **target: Any) -> Row:
    title = _title(f"roi_align, {count} boxes of 4 to {longest}, ratio {ratio}", "float32", shape, last)
    return Row("Resampling", title, partial(_roi_case, shape, count, longest, ratio, last), **target)


_FEATURES, _FRAMES, _PYRAMID = (32, 256, 64, 64), (32, 3, 720, 1280), (2, 256, 200, 272)
_NEAREST = "Resampling", "nearest 2x", "interpolate", {"scale_factor": 2}
_NORMALIZE = "Resampling", "normalize", "normalize", {"mean": _MEAN, "std": _STD}
_ADAPTIVE = "Pooling", "adaptive to 7 x 7", "adaptive_avg_pool2d", {"output_size": 7}
_GLOBAL = "Pooling", "global", "adaptive_avg_pool2d", {"output_size": 1}
_MAX = "Pooling", "max 3 x 3, stride 2", "max_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1}
_AVERAGE = "Pooling", "average 2 x 2", "avg_pool2d", {"kernel_size": 2}

ROWS = [
    *_resized((128, 128), "bilinear", "float16", _FEATURES, of_floor=0.8),
    _resized((125, 131), "bilinear", "float16", (31, 250, 61, 67), of_floor=0.8)[0],
    *_resized((384, 640), "bilinear", "float32", _FRAMES, (31, 3, 723, 1277), of_floor=0.95),
    *_resized((128, 128), "bicubic", "float16", _FEATURES)[:2],
    *_resized((384, 640), "bilinear", "float32", _FRAMES, antialias=True),
    _resized((384, 640), "bicubic", "float32", _FRAMES, antialias=True)[0],
    *_rows(*_NEAREST, "float32", (16, 256, 64, 64), (17, 251, 61, 67), of_floor=0.93),
    *_rows(*_NORMALIZE, "float32", (256, 3, 224, 224), (255, 3, 223, 227), of_floor=0.95),
    _preprocess(256, 375, 500, 3, times_peer=10),
    _preprocess(255, 333, 499, 3, times_peer=10),
    _preprocess(256, 375, 500, 3, channels_last=True),
    _preprocess(256, 375, 500, 3, mode="bicubic"),
    _preprocess(1, 375, 500, 3),
    _roi(_PYRAMID, 2000, 28, times_peer=3),
    _roi(_PYRAMID, 2000, 75, times_peer=3),
    _roi((3, 250, 167, 211), 1999, 28, times_peer=3),
    _roi(_PYRAMID, 2000, 28, last=True),
    _roi(_PYRAMID, 2000, 28, -1),
    _roi((1, *_PYRAMID[1:]), 100, 28),
    *_rows(*_ADAPTIVE, "float32", (64, 256, 60, 60), (63, 255, 61, 59), of_floor=0.8),
    *_rows(*_GLOBAL, "float16", (512, 2048, 7, 7), (255, 1023, 13, 15), of_floor=0.8),
    *_rows(*_MAX, "float16", (128, 64, 112, 112), (127, 65, 113, 111), of_floor=0.8),
    *_rows(*_AVERAGE, "bfloat16", (128, 256, 56, 56)),
]
