"""Seeded arguments for the vision operations, and arrays in the layouts that images come in."""

import contextlib

import numpy as np
import pytest
from conftest import SIMULATED
from records import FLOATS

import nbkern as nk
from nbkern.reference.accuracy import check
from nbkern.vision import roi_align as roi_module
from nbkern.vision.windows import tiling

MODES = "nearest", "nearest-exact", "bilinear", "bicubic"


SHARES = range(1 if SIMULATED else 8)


def sweep(share, monkeypatch):
    """A generator and a type for each case: 320 in all on a GPU, where a share has one type so as to compile less.

    Some get the kernels and the tiles that large arrays would.
    """
    for seed in range(16 if SIMULATED else 40):
        if seed == (6 if SIMULATED else 24):
            monkeypatch.setattr(tiling, "SPECIALIZED_ELEMENTS", 0)
            monkeypatch.setattr(tiling, "BUSY_BLOCKS", 1e-3)
            monkeypatch.setattr(roi_module, "BUSY_THREADS", 1e-3)
        yield np.random.default_rng([share, seed]), FLOATS[(seed if SIMULATED else share) % len(FLOATS)]


@contextlib.contextmanager
def naming(*case):
    try:
        yield
    except AssertionError as error:
        error.add_note(repr(case))
        raise


def _in_torch(name, x, keywords):
    """The namesake's result in float64. Nearest pixels are chosen in float32 whatever the type."""
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    transforms = torchvision.transforms.functional
    if name == "preprocess":
        size, mode = keywords["size"], transforms.InterpolationMode(keywords["mode"])
        planes = [transforms.resize(torch.tensor(each).cuda().permute(2, 0, 1).double(), size, mode) for each in x]
        crops = torch.stack([transforms.center_crop(each, keywords.get("crop", size)) for each in planes])
        return transforms.normalize(crops.clamp(0, 255) / 255, keywords.get("mean", 0), keywords.get("std", 1))
    x = torch.from_dlpack(x).double().contiguous()
    if name == "roi_align":
        return torchvision.ops.roi_align(x, **keywords | {"boxes": torch.tensor(keywords["boxes"]).to(x)})
    return getattr(transforms if name == "normalize" else torch.nn.functional, name)(x, **keywords)


def agrees_with_torch(name, x, keywords, got):
    check(got, _in_torch(name, x, keywords).cpu().numpy())


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def images_shape(random, longest):
    def side():
        return pick(random, 1, 8, *random.integers(1, longest + 1, 6).tolist())

    return pick(random, 1, 2, 3), pick(random, 1, 3, 4, 8, 19 if longest < 30 else 128, 21), side(), side()


def interpolate(random, shape):
    mode = pick(random, *MODES, *MODES[2:])
    keywords = {"mode": mode}
    if mode in MODES[2:]:
        keywords |= {"align_corners": pick(random, False, True), "antialias": pick(random, False, True)}
    if random.random() < 0.6:
        return keywords | {
            "size": tuple(pick(random, 1, n, 2 * n, *random.integers(1, 2 * n + 3, 5).tolist()) for n in shape[2:])
        }
    factors = [pick(random, 2.0, 3.0, 4.0, 0.5, 1.02, *random.uniform(0.1, 2.5, 2).tolist()) for _ in range(2)]
    return keywords | {
        "scale_factor": tuple(each if each * n >= 1 else 2.0 for each, n in zip(factors, shape[2:], strict=True))
    }


def _sliding(random, shape, dilations):
    axes = []
    for length in shape[2:]:
        kernel, dilation = pick(random, 1, 2, 2, 3, 3, 4, 5, 9, length), pick(random, *dilations)
        padding = int(random.integers(kernel // 2 + 1))
        fits = (kernel - 1) * dilation < length + 2 * padding
        axes.append((kernel, pick(random, 1, 2, 3, kernel), padding, dilation) if fits else (length, 1, 0, 1))
    keywords = dict(zip(("kernel_size", "stride", "padding", "dilation"), zip(*axes, strict=True), strict=True))
    return keywords | {"ceil_mode": pick(random, False, True)}


def max_pool2d(random, shape):
    return _sliding(random, shape, (1, 1, 2, 3))


def avg_pool2d(random, shape):
    keywords = _sliding(random, shape, (1,))
    del keywords["dilation"]
    return keywords | {"count_include_pad": pick(random, False, True)}


def adaptive_avg_pool2d(random, shape):
    sizes = tuple(pick(random, None, 1, 2, 7, int(random.integers(1, n + 4))) for n in shape[2:])
    return {"output_size": pick(random, 1, sizes, sizes, sizes)}


def normalize(random, shape):
    return {"mean": random.normal(size=shape[1]).tolist(), "std": random.uniform(0.2, 3, shape[1]).tolist()}


def roi_align(random, shape, count=6):
    """Boxes are tiny, inverted, and partly or wholly outside."""
    scale, sides = pick(random, 1.0, 0.25, 0.3), np.array(shape[:1:-1])
    starts = random.uniform(-0.4, 1.2, (count, 2)) * sides
    sizes = random.uniform(0, 1, (count, 2)) * sides * random.choice([1, 1, 1, 2, 0.01, -0.5], (count, 1))
    boxes = np.hstack([random.integers(shape[0], size=(count, 1)), starts / scale, (starts + sizes) / scale])
    return {
        "boxes": boxes.astype("f4"),
        "output_size": pick(random, 1, 2, (3, 5), 7 if count > 6 else 3),
        "spatial_scale": scale,
        "sampling_ratio": pick(random, -1, -1, 0, 1, 2, 2, 3),
        "aligned": pick(random, False, True),
    }


def preprocess(random, longest):
    """The images' shapes, and the arguments."""
    channels, count = pick(random, 1, 3, 3, 4), pick(random, 1, 2, 3)
    shapes = [(*random.integers(3, longest, 2).tolist(), channels) for _ in range(count)]
    size = int(random.integers(longest // 12, longest // 2))  # PyTorch refuses to shrink by much more
    keywords = pick(random, {"size": size, "crop": int(random.integers(1, size + 1))}, {"size": (size, size + 3)})
    statistics = pick(random, {}, normalize(random, (1, channels)))
    return pick(random, shapes, shapes[:1] * count), keywords | statistics | {
        "mode": pick(random, *MODES, *MODES[2:] * 3)
    }


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def arranged(random, x):
    """On the device, in either layout, and perhaps as a crop of something larger."""
    margin, last = pick(random, 0, 0, 1), pick(random, False, True)
    whole = np.pad(x, [(0, 0), (0, margin), (margin, 0), (margin, margin)], mode="edge")
    whole = nk.to_device(channels_last(whole) if last else whole)
    return whole[:, : x.shape[1], margin:, margin : margin + x.shape[3]]
