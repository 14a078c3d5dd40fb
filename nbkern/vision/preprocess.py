"""From photographs to a model's input, in one kernel."""

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from os import PathLike
from typing import Any, NamedTuple, cast

import numpy as np

from nbkern.dispatch.call import AnyArray, Call
from nbkern.dispatch.checks import held_as
from nbkern.dispatch.overlap import share_memory
from nbkern.dtypes import UINT8, as_dtype
from nbkern.elementwise.streaming import STREAMED_BYTES, run_rest
from nbkern.memory.array import Array, packed
from nbkern.memory.interchange import layout_of
from nbkern.memory.layout import Layout, dense_layout, layout
from nbkern.memory.pipeline import fits_a_lane, run_on_lanes
from nbkern.memory.transfer import host_result, upload_all
from nbkern.vision.images import batched, flag, new_images, pair, sides
from nbkern.vision.normalize import statistics
from nbkern.vision.resampling import MODES, Resampling, check_mode
from nbkern.vision.windows.axis import Windows
from nbkern.vision.windows.listed import run_listed
from nbkern.vision.windows.plan import remembered_plan
from nbkern.vision.windows.tiling import has_rows

_CHANNELS = 1, 3, 4


class _Recipe(NamedTuple):
    size: tuple[int, ...]
    """Of the shorter side, or of both."""
    crop: tuple[int, int] | None
    mode: str


@lru_cache(maxsize=4096)
def _windows(recipe: _Recipe, source: Layout) -> Windows:
    lengths, resized = sides("preprocess", "an image", source.shape[2:]), recipe.size
    if len(resized) == 1:
        resized = sides("preprocess", "a resized image", tuple(resized[0] * n // min(lengths) for n in lengths))
    crop = recipe.crop or resized
    if crop[0] > resized[0] or crop[1] > resized[1]:
        raise ValueError(f"preprocess: crop is {crop}; it takes one within the resized image, which is {resized}")
    how, starts = (
        Resampling(recipe.mode, antialias=True),
        [round((n - kept) / 2) for n, kept in zip(resized, crop, strict=True)],
    )
    axes = (how.axis(lengths[i], resized[i], kept=range(start, start + crop[i])) for i, start in enumerate(starts))
    return Windows(MODES[recipe.mode], *axes)


@lru_cache(maxsize=4096)
def _as_planes(x: Layout) -> Layout:
    """`(N, H, W, C)`, `(H, W, C)` or `(H, W)` as `(N, C, H, W)`."""
    shape, strides = (x.shape, x.strides) if len(x.shape) > 2 else ((*x.shape, 1), (*x.strides, 1))
    return batched(layout(*((*each[:-3], each[-1], *each[-3:-1]) for each in (shape, strides)), x.dtype, x.phase))


def _image(call: Call, name: str, given: Any, most_axes: int) -> AnyArray:
    if isinstance(given, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        from nbkern.vision.pictures import has_no_white, upright_rgb

        if has_no_white(picture := cast(Any, given)):
            raise TypeError(f"preprocess: {name} has mode {picture.mode}, which has no fixed range; convert it first")
        given = upright_rgb(picture)
    elif isinstance(given, str | bytes | PathLike | Iterator):
        raise TypeError(f"preprocess: {name} is a {type(given).__name__}; it takes uint8 arrays or Pillow images")
    image = call.array(name, given)
    if image.dtype != UINT8:
        raise TypeError(f"preprocess: {name} has type {image.dtype}; it takes uint8")
    if image.ndim != 2 and not (2 < image.ndim <= most_axes and image.shape[-1] in _CHANNELS):
        raise ValueError(
            f"preprocess: {name} has shape {image.shape}; it takes {'(N, H, W, C), ' * (most_axes > 3)}(H, W, C) or "
            "(H, W), with 1, 3 or 4 channels"
        )
    return image


def _result_shape(recipe: _Recipe, sources: Sequence[Layout]) -> tuple[int, int, int]:
    """Of each image."""
    shapes = [(each.shape[1], (w := _windows(recipe, each)).down.outputs, w.across.outputs) for each in sources]
    for i, shape in enumerate(shapes):
        if shape[0] != shapes[0][0]:
            raise ValueError(
                f"preprocess: images[0] has {shapes[0][0]} channels and images[{i}] has {shape[0]}; it takes the "
                "same number in all"
            )
        if shape != shapes[0]:
            raise ValueError(
                f"preprocess: images[0] is resized to {shapes[0][1:]} and images[{i}] to {shape[1:]}; it takes a "
                "crop, or a size of (height, width), so that they are alike"
            )
    return shapes[0] if shapes else (3, *(recipe.crop or (recipe.size[0], recipe.size[-1])))


def _in_rows(image: Array) -> Array:
    """Pixels that do not lie along rows, as in a view that turns or mirrors them, are copied so that they do."""
    return image if has_rows(_as_planes(image.layout)) else packed(image, dense_layout(image.shape, UINT8))


def _run(recipe: _Recipe, processors: int, words: Sequence[int], images: Array, result: Array) -> None:
    images = _in_rows(images)
    source = _as_planes(images.layout)
    launch = remembered_plan(_windows(recipe, source), source, batched(result.layout), processors)
    launch(images.address, result.address, *words)


def _streamed(call: Call, run: Any, images: np.ndarray, out: Any, target: Any, new: Layout) -> bool:
    """Has the lanes take a large batch on the host up, through the kernel and down, if its arrays suit them."""
    result, fresh = host_result(new) if target is None else (target, False)
    order = layout_of(result).order
    rows, back = result.transpose(order), tuple(np.argsort(order))
    if order[0] or not fits_a_lane([images], [rows]) or share_memory(images, result):
        return False

    def on_rows(pieces: Sequence[Any], results: Sequence[Array]) -> None:
        run(pieces[0], results[0].transpose(back))

    run_rest(on_rows, [images], [rows], run_on_lanes(on_rows, [images], [rows], fresh), fresh)
    call.deliver(result, result, result if out is None else out)
    return True


def preprocess(
    images: Any,
    size: Any,
    *,
    crop: Any = None,
    mean: Any = None,
    std: Any = None,
    mode: str = "bilinear",
    dtype: Any = "float32",
    channels_last: bool = False,
    out: Any = None,
) -> Any:
    """torchvision's antialiased `Resize(size)`, `CenterCrop(crop)`, `/ 255` and `Normalize(mean, std)`, in one kernel.

    - `images` is uint8 `(N, H, W, C)`, or a list of `(H, W, C)`, `(H, W)` or Pillow images of any sizes, each on the
      host or the device. The result is `(N, C, h, w)`, or `(C, h, w)` for one image by itself.
    - `C` is 1, 3 or 4, and the same throughout a list. The images of a list must come out alike, so different shapes
      need a `crop` or a `size` of `(height, width)`. One integer as `size` is the shorter side.
    - A crop larger than the resized image is an error, where torchvision pads.
    - `mean` and `std` are as for `normalize`. The modes are `interpolate`'s, and overshoot is clamped to 0 to 255.

    >>> photographs = [np.zeros((6, 8, 3), np.uint8), np.full((5, 4, 3), 255, np.uint8)]
    >>> x = nk.preprocess(photographs, 3, crop=2, mean=0.5, std=0.5)
    >>> x.shape, x[:, 0, 0, 0].round(2).tolist()
    ((2, 3, 2, 2), [-1.0, 1.0])
    """
    call, dtype = Call("preprocess"), as_dtype("preprocess: dtype", dtype)
    held, listed = held_as("preprocess", "dtype", dtype), isinstance(images, list | tuple)
    check_mode("preprocess", mode)
    lengths = pair("preprocess", "size", size)
    recipe = _Recipe(lengths[: np.size(size)], None if crop is None else pair("preprocess", "crop", crop), mode)
    if listed:
        arrays = [_image(call, f"images[{i}]", each, 3) for i, each in enumerate(images)]
    else:
        arrays = [_image(call, "images", images, 4)]
    shape = _result_shape(recipe, [_as_planes(layout_of(each)) for each in arrays])
    batch = (len(arrays),) if listed else arrays[0].shape[:-3]
    new = new_images((*batch, *shape), dtype, flag("preprocess", "channels_last", channels_last))
    scaling = statistics(call, (0,) if mean is None else mean, (1,) if std is None else std, shape[0], held)
    words, target = [each.address for each in scaling], call.target(out)
    if target is not None:
        call.require(target, new.shape, dtype)
    run = partial(_run, recipe, call.stream.device.multiprocessors, words)

    if batch and not listed and type(arrays[0]) is np.ndarray and type(target) is not Array:
        large = arrays[0].nbytes + new.nbytes >= STREAMED_BYTES
        if large and _streamed(call, run, arrays[0], out, target, new):
            return call.finish()[0]
    on_device = upload_all(arrays)
    result = call.result(out, target, new, (*on_device, *scaling))
    if result.size and listed:
        on_device = list(map(_in_rows, on_device))
        sources = [(each.address, _as_planes(each.layout)) for each in on_device]
        run_listed(call, partial(_windows, recipe), sources, result, *words)
    elif result.size:
        run(on_device[0], result)
    return call.finish()[0]
