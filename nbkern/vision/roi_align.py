"""Crops of feature maps, resampled to one size."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.checks import refuse_fp8
from nbkern.dispatch.scalars import non_negative
from nbkern.dtypes import computed_as
from nbkern.elementwise.cast import converted
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.division import divisor
from nbkern.intrinsics.packs import LINE_BYTES
from nbkern.intrinsics.powers import power_within
from nbkern.memory.array import Array
from nbkern.memory.layout import Layout, is_channels_last
from nbkern.memory.transfer import upload
from nbkern.memory.walk.nest import MOST_ELEMENTS
from nbkern.runtime.kernel import Launch
from nbkern.vision import roi_kernel
from nbkern.vision.addresses import Strides
from nbkern.vision.images import batched, check_images, flag, new_images, pair, sides
from nbkern.vision.pixels import pack_across_channels
from nbkern.vision.roi_kernel import Regions, Variant, kernel

MOST_CHANNELS = 16
"""For a thread."""
TEAM = 4
FEW_PACKS = 4
FEWEST_THREADS = 128
PIXELS_FOR_A_BIN = 8
PREFETCHED_BYTES = 16 << 20
BUSY_THREADS = 1024
_MOST_SAMPLES = 1024
_NOT_A_TABLE = (), (4,), (5,)
_LONGEST = 1 << 24
"""float32 tells no more pixels apart."""


class _Options(NamedTuple):
    scale: float
    samples: int
    aligned: bool


def _prefetched(source: Layout, channels: int, bins: int, blocks: int) -> tuple[tuple[int, int, int], int, int]:
    """Only if the boxes would read most of a slice anyway, and two slices fit the L2 cache."""
    images, _, height, width = source.shape
    lines = -(-channels * height * width * source.dtype.itemsize // LINE_BYTES)
    worthwhile = bins * PIXELS_FOR_A_BIN >= images * height * width and images * lines * LINE_BYTES <= PREFETCHED_BYTES
    if not (worthwhile and source.follows(range(4))):
        return divisor(1), 0, 0
    return divisor(lines), images * lines, -(-images * lines // blocks)


@lru_cache(maxsize=1024)
def _plan(options: _Options, source: Layout, boxes: Layout, target: Layout, processors: int) -> Launch:
    (images, channels, height, width), (count, _, rows, columns) = source.shape, target.shape
    together, lanes, team = 1, 1, 1
    if is_channels_last(source):
        together = pack_across_channels(source, target)
        lanes = min(channels // together, LINE_BYTES // (together * source.dtype.itemsize), WARP)
    plenty = target.size / (together * processors * BUSY_THREADS)
    # With few channels, locating the samples is most of the work, and a bin's threads would each repeat it.
    if few := plenty >= FEW_PACKS and channels < (MOST_CHANNELS if lanes > 1 else 2 * FEW_PACKS):
        lanes = 1
    step = lanes * together
    packs = power_within(min(MOST_CHANNELS // together, channels // step, plenty * (TEAM if step == 1 else 1)))
    packs = 1 if not 0 <= source.strides[1] < 1 << 31 else 3 if few and channels == 3 * step else packs
    if step == 1 and not few:
        lanes = team = min(TEAM, packs)
    padded = columns + -columns % min(WARP // team, power_within(2 * columns - 1)) if team > 1 else columns
    box, slices = rows * padded * lanes, -(-channels // (packs * step))
    threads, box_is_a_block = count * box, FEWEST_THREADS <= box <= roi_kernel.THREADS and box % WARP == 0
    block = box if box_is_a_block else min(FEWEST_THREADS, threads + -threads % WARP)
    blocks = -(-threads // block)
    fetched = _prefetched(source, packs, count * rows * columns, blocks)
    regions = Regions(
        threads, divisor(blocks), divisor(lanes), divisor(padded), divisor(rows), columns,
        channels, packs * step, step, source.strides[1] * (packs > 1), *fetched, images, height, width,
        boxes.strides[0], boxes.strides[1], boxes.shape[1] == 5, options.scale, 0.5 * options.aligned,
        -math.inf if options.aligned else 1, options.samples,
    )  # fmt: skip
    variant = Variant(source.dtype, packs, together, team)
    fixed = regions, Strides(*source.strides), Strides(*target.strides)
    return kernel(variant).configure(slices * blocks, block, *fixed)


def _boxes(call: Call, name: str, given: Any, images: int, indexed: bool, held: np.dtype) -> Array:
    boxes = call.array(name, given)
    boxes = boxes.reshape(0, 4) if boxes.shape == (0,) else boxes
    widths = {5: indexed, 4: images == 1 or not boxes.size}
    if boxes.ndim != 2 or not widths.get(boxes.shape[1]):
        takes = f"(K, 5), a list of (L, 4), or (K, 4) for one image, and x has {images}" if indexed else "(L, 4)"
        raise ValueError(f"roi_align: {name} has shape {boxes.shape}; it takes {takes}")
    refuse_fp8("roi_align", [name], [boxes.dtype])
    if isinstance(boxes, Array):
        return converted(boxes, held)
    with np.errstate(over="ignore"):
        boxes = boxes.astype(held)
    good = np.isfinite(boxes).all(1)
    if boxes.shape[1] == 5:
        good &= (boxes[:, 0] >= 0) & (boxes[:, 0] < images)
    if not good.all():
        index = f", whose first is an image from 0 to {images - 1}" * (boxes.shape[1] == 5)
        raise ValueError(
            f"roi_align: {name}[{good.argmin()}] is {boxes[good.argmin()]}; it takes finite numbers{index}"
        )
    return upload(boxes)


def _options(spatial_scale: Any, sampling_ratio: Any, aligned: Any) -> _Options:
    if not isinstance(sampling_ratio, int | np.integer):
        raise TypeError(f"roi_align: sampling_ratio is {sampling_ratio!r}; it takes an integer")
    if sampling_ratio > _MOST_SAMPLES:
        raise ValueError(f"roi_align: sampling_ratio is {sampling_ratio}; it takes at most {_MOST_SAMPLES}")
    scale = non_negative("roi_align", "spatial_scale", spatial_scale)
    return _Options(scale, max(int(sampling_ratio), 0), flag("roi_align", "aligned", aligned))


def _is_one_for_each_image(boxes: Any) -> bool:
    """As opposed to one array, written as nested lists."""
    if not isinstance(boxes, list | tuple):
        return False
    first: Any = next((each for each in boxes if not isinstance(each, list | tuple) or len(each)), [[]])
    return np.iterable(first[0]) if isinstance(first, list | tuple) else getattr(first, "shape", ()) not in _NOT_A_TABLE


def roi_align(
    x: Any,
    boxes: Any,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    out: Any = None,
) -> Any:
    """`(K, C, h, w)`, as torchvision's: each box is cut into `output_size` bins, which each average bilinear samples.

    `boxes` is `(K, 5)` of `(image, x1, y1, x2, y2)`; or a list with an `(L, 4)` for each image, which takes a launch
    for each; or `(K, 4)` if `x` is one image. A box that is not finite, or whose image does not exist, is a
    `ValueError` on the host. On the device that box's result is NaN.

    A height or a width is at most 2^24, and `sampling_ratio` at most 1024. The work for a huge box is bounded by the
    image's size.

    >>> nk.roi_align(np.arange(4.0).reshape(1, 1, 2, 2), [[0, 0, 0, 2, 2]], 1, aligned=True).tolist()
    [[[[1.5]]]]
    """
    call = Call("roi_align")
    x = call.input("x", x)
    check_images("roi_align", x.layout)
    source, held, bins = batched(x.layout), computed_as(x.dtype), pair("roi_align", "output_size", output_size)
    images, options = source.shape[0], _options(spatial_scale, sampling_ratio, aligned)
    sides("roi_align", "x", source.shape[2:], _LONGEST)
    if math.prod(bins) > _LONGEST:
        raise ValueError(f"roi_align: output_size is {bins}; it takes at most {_LONGEST:,} bins")
    if not _is_one_for_each_image(boxes):
        parts = [_boxes(call, "boxes", boxes, images, True, held)]
    elif len(boxes) > images:
        raise ValueError(f"roi_align: boxes is a list of {len(boxes)}; it takes one for each of x's {images} images")
    else:
        parts = [_boxes(call, f"boxes[{i}]", each, 1, False, held) for i, each in enumerate(boxes)]
    new = new_images((sum(map(len, parts)), source.shape[1], *bins), x.dtype, is_channels_last(source))
    result, done = call.checked_result(out, new, (x, *parts)), 0
    most = MOST_ELEMENTS // (WARP * math.prod(bins))
    for image, part in enumerate(parts if result.size else ()):
        for start in range(0, len(part), most):
            some = part if len(part) <= most else part[start : start + most]
            to = result if len(some) == len(result) else result[done : done + len(some)]
            launch = _plan(options, source, some.layout, to.layout, call.stream.device.multiprocessors)
            launch(x.address + image * source.strides[0], some.address, to.address)
            done += len(some)
    return call.finish()[0]
