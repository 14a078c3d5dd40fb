"""Random convolutions, resamplings and poolings."""

import math
from functools import partial
from typing import Any

import nbkern as nk
from nbkern.cli.bench.case import library
from nbkern.cli.bench.matmul_rows import COST
from nbkern.cli.sweep.dice import Dice
from nbkern.cli.sweep.product_draws import scaled, work_of
from nbkern.cli.sweep.trial import Input, Trial

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _conv2d(dice: Dice) -> Trial:
    dtype, channels = dice.float_type(wide=False), dice.channels()
    side, stride = dice.choice([1, 1, 3, 3, 3, 5, 7]), dice.choice([1, 1, 2])
    filters, groups = dice.randint(1, 8) if dice.tiny else dice.length(16, 1024), 1
    if channels >= 16 and dice.chance(0.3):
        width = dice.choice([1, 1, 1, 4, 8, 16])
        groups, side = channels // width, max(side, 3)
        filters = channels = groups * width
    taps = channels // groups * side**2
    cost = max(1 + filters / channels / stride**2, work_of(2 * taps * filters / channels / stride**2, dtype))
    x, fused = dice.images(dice.image_shape(channels, cost), dtype), dice.chance(0.5)
    weight = Input((filters, channels // groups, side, side), dtype, x.order, values=scaled(taps))
    dilation = 1 + (side == 3 and stride == 1 and dice.chance(0.2))
    options: dict[str, Any] = {
        "stride": stride,
        "padding": side // 2 * dilation,
        "dilation": dilation,
        "groups": groups,
    }
    keywords: dict[str, Any] = options | {"activation": "relu" if fused else None}

    def theirs(torch: Any, *inputs: Any) -> Any:
        y = torch.nn.functional.conv2d(*inputs, **options)
        return y.relu_() if fused else y

    results = x.shape[0] * filters * math.prod((length - 1) // stride + 1 for length in x.shape[2:])
    inputs = [x, weight, *[Input((filters,), dtype)] * fused]
    return Trial(partial(nk.conv2d, **keywords), theirs, inputs, keywords, 2 * results * taps * COST[dtype])


def _patch_embed(dice: Dice) -> Trial:
    dtype, patch = dice.float_type(wide=False), 4 if dice.tiny else dice.choice([4, 8, 14, 16, 16, 32])
    width, taps = dice.length(4, 16) if dice.tiny else dice.length(96, 1536), 3 * patch**2
    count, _, *sides = dice.image_shape(3, max(1 + width / taps, work_of(2 * width, dtype)), patch if dice.tiny else 64)
    rows, columns = (max(1, length // patch) for length in sides)
    x = dice.images((count, 3, rows * patch, columns * patch), dtype)

    def theirs(torch: Any, x: Any, weight: Any, bias: Any) -> Any:
        patches = x.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
        return torch.nn.functional.linear(patches.flatten(3).flatten(1, 2), weight.flatten(1), bias)

    inputs = [x, Input((width, 3, patch, patch), dtype, values=scaled(taps)), Input((width,), dtype)]
    return Trial(nk.patch_embed, theirs, inputs, operations=2 * count * rows * columns * width * taps * COST[dtype])


def _namesake(name: str, x: Input, **options: Any) -> Trial:
    ours = partial(getattr(nk, name), **options)
    return Trial(ours, lambda torch, x: getattr(torch.nn.functional, name)(x, **options), [x], options)


def _images(dice: Dice, cost: float = 1) -> Input:
    dtype = dice.float_type()
    return dice.images(dice.image_shape(dice.channels(), cost), dtype)


def _interpolate(dice: Dice) -> Trial:
    mode = dice.choice(["nearest", "nearest-exact", "bilinear", "bilinear", "bicubic"])
    factor = dice.choice([2, 2, 0.5, 2 ** dice.uniform(-2.5, 2), 2 ** dice.uniform(-2.5, 2)])
    x = _images(dice, (1 + factor**2) / 2)
    size = tuple(max(1, round(length * factor)) for length in x.shape[2:])
    return _namesake("interpolate", x, size=size, mode=mode, antialias=mode[0] == "b" and dice.chance(0.3))


def _pool(name: str, dice: Dice) -> Trial:
    side = dice.choice([2, 2, 3, 3, 3, 5, 7])
    stride, padding = dice.choice([1, 2, 2, side]), dice.choice([0, (side - 1) // 2])
    return _namesake(name, _images(dice), kernel_size=side, stride=stride, padding=padding)


def _adaptive_pool(dice: Dice) -> Trial:
    x = _images(dice)._replace(values=lambda _, noise: noise.add_(0.5))
    return _namesake("adaptive_avg_pool2d", x, output_size=dice.choice([1, 1, 2, 6, 7, 14]))


def _normalize(dice: Dice) -> Trial:
    x = _images(dice)
    mean = Input(x.shape[1:2], x.dtype)
    inputs = [x, mean, mean._replace(values=lambda _, noise: noise.abs_().add_(0.5))]
    return Trial(nk.normalize, lambda _, x, mean, std: (x - mean[:, None, None]).div_(std[:, None, None]), inputs)


def _preprocess(dice: Dice) -> Trial:
    count, _, *sides = dice.image_shape(3, least=8 if dice.tiny else 64)
    size, mode = max(4, round(min(sides) * dice.uniform(0.2, 1.1))), dice.choice(["bilinear", "bilinear", "bicubic"])
    crop, dtype, last = max(2, size * 7 // 8), dice.float_type(wide=False), dice.chance(0.4)
    resized = [size * length // min(sides) for length in sides]
    rows, columns = (slice(start, start + crop) for start in (round((length - crop) / 2) for length in resized))

    def theirs(torch: Any, x: Any, mean: Any, std: Any) -> Any:
        x = torch.nn.functional.interpolate(x.permute(0, 3, 1, 2).to(mean.dtype), resized, mode=mode, antialias=True)
        x = (x[..., rows, columns].clamp(0, 255) / 255 - mean[:, None, None]) / std[:, None, None]
        order = torch.channels_last if last else torch.contiguous_format
        return x if mean.itemsize == 8 else x.to(getattr(torch, dtype), memory_format=order)

    options: dict[str, Any] = {"size": size, "crop": crop, "mode": mode, "dtype": dtype, "channels_last": last}
    statistics = [Input((3,), "float32", values=lambda _, noise, v=each: noise.new_tensor(v)) for each in (_MEAN, _STD)]
    inputs = [dice.array((count, *sides, 3), "uint8", [()])._replace(margin=0), *statistics]
    return Trial(lambda x, *_: nk.preprocess(x, mean=_MEAN, std=_STD, **options), theirs, inputs, options)


def _roi_align(dice: Dice) -> Trial:
    dtype, channels = dice.choice(["float32", "float32", "float16"]), dice.channels(512)
    size, ratio = 2 if dice.tiny else dice.choice([7, 7, 14]), dice.choice([2, 2, -1])
    x = dice.images(dice.image_shape(channels, 3, 7 if dice.tiny else 32), dtype)
    count, side = max(1, dice.work // 3 // channels // size**2), min(x.shape[2:])
    longest = dice.between(4, min(side, 64))

    def corners(torch: Any, noise: Any) -> Any:
        shares = torch.special.ndtr(noise).view(count, 5)
        sides = 1 + shares[:, 3:] * (longest - 1)
        starts = shares[:, 1:3] * (side - sides)
        images = torch.arange(count, device=noise.device)[:, None] * min(x.shape[0], 2048) // count
        return torch.cat([images, starts, starts + sides], 1).flatten()

    def theirs(torch: Any, x: Any, boxes: Any) -> Any:
        return library("torchvision").ops.roi_align(x, boxes, size, sampling_ratio=ratio)

    inputs, options = [x, Input((count, 5), dtype, values=corners)], f"to {size}, ratio {ratio}, up to {longest}"
    return Trial(lambda x, boxes: nk.roi_align(x, boxes, size, sampling_ratio=ratio), theirs, inputs, options)


DRAWS = {
    "conv2d": _conv2d,
    "patch_embed": _patch_embed,
    "interpolate": _interpolate,
    "normalize": _normalize,
    "preprocess": _preprocess,
    "roi_align": _roi_align,
    "adaptive_avg_pool2d": _adaptive_pool,
    **{name: partial(_pool, name) for name in ("max_pool2d", "avg_pool2d")},
}
