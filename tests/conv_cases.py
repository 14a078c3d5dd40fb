"""Seeded convolutions, and the means of sending them down each route."""

import dataclasses

import pytest
from conftest import SIMULATED
from support import forget_plans, needs_hopper
from vision_cases import arranged, channels_last, pick

import nbkern as nk
from nbkern.dtypes import BY_NAME
from nbkern.linalg.hopper import cost
from nbkern.linalg.hopper.config import Tf32Config
from nbkern.runtime.context import current
from nbkern.vision.conv import choice, few_channels

HOPPERS = "implicit", "few channels"
SMALL = nk.GemmConfig(64, 32, 64, stages=2, producer_warps=2, consumer_warps=4)


def take_route(monkeypatch, route, config=None):
    """Wherever it can be taken. The simulator gets small tiles."""
    forget_plans()
    monkeypatch.setattr(choice, "SMALL_GROUP", {"direct": 1 << 30}.get(route, 0))
    monkeypatch.setattr(choice, "FEW_CHANNELS", 0)
    monkeypatch.setattr(few_channels, "MOST_CHANNELS", 28 * (route == "few channels"))
    if route in HOPPERS:
        needs_hopper()
        monkeypatch.setattr(choice, "LEAST_SPLIT_WORK", 0)
    monkeypatch.setattr(choice, "_on_hopper", lambda gpu: route in HOPPERS)
    if route == "groups" and not SIMULATED and not choice._has_mma(current().device):
        pytest.skip("needs compute capability 8.0")
    monkeypatch.setattr(choice, "_has_mma", lambda gpu: route == "groups")
    if config or SIMULATED:

        def candidates(dtype, promoted, gathering=False):
            if dtype == "float32" and not promoted:
                return [Tf32Config(**vars(SMALL) | {"dtype": dtype, "tile_k": 32})]
            return [dataclasses.replace(config or SMALL, dtype=dtype)]

        monkeypatch.setattr(cost, "candidates", candidates)


def convolution(random, route=None, large=not SIMULATED):
    """The shapes of x and the weight, and the keywords. Most of them suit the route."""
    groups = pick(random, 1, 1, 1, 1, 1, 2, 3)
    channels = pick(random, 1, 3, 3, 8, 16, 19, 32, *((24, 64, 64, 72, 128) * large))
    filters = pick(random, 1, 4, 8, 9, 16, *((40, 64, 67, 136) * large))
    if route == "few channels":
        groups, channels = 1, pick(random, 1, 3, 3, 4, 7, 8)
    elif route == "direct":
        groups, channels = pick(random, 1, 2, 8, 12), pick(random, 1, 1, 3, 4, 8)
        filters = pick(random, 1, 1, 2, 4, 7)
    elif route == "groups":
        groups, channels = pick(random, 2, 3, *((5, 12) * large)), pick(random, 8, 8, 16, *((24, 40) * large))
        filters = pick(random, 8, 8, 16, 24)
    elif route == "implicit" and groups > 1:
        channels += -channels % 16
    same, axes = random.random() < 0.2, []
    for _ in range(2):
        taps, gap = pick(random, 1, 1, 2, 3, 3, 3, 4, *((5, 7) * large)), pick(random, 1, 1, 1, 2, 3)
        padding, stride = (
            pick(random, 0, taps // 2, taps // 2, taps + 1),
            1 if same else pick(random, 1, 1, 2, 2, 3, 8 if route == "implicit" else 9),
        )
        least = max((taps - 1) * gap + 1 - 2 * padding, 1)
        axes.append((least + int(random.integers(40 if large else 6)), taps, stride, padding, gap))
    sides, kernel, stride, padding, dilation = zip(*axes, strict=True)
    padding = "same" if same else padding if any(padding) else "valid"
    keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (pick(random, 1, 2, 3), groups * channels, *sides), (groups * filters, channels, *kernel), keywords


def normal(random, shape, dtype, spread=1.0):
    return random.normal(0, spread, shape).astype(BY_NAME[dtype])


def placed(random, x, weight):
    return arranged(random, x), nk.to_device(pick(random, weight, channels_last(weight)))
