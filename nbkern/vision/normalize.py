"""Each channel less its mean, over its standard deviation."""

from functools import lru_cache
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.checks import refuse_fp8
from nbkern.dtypes import HALVES, computed_as
from nbkern.elementwise.activations import activated
from nbkern.elementwise.cast import converted
from nbkern.intrinsics.approximate import reciprocal
from nbkern.memory.array import Array, packed
from nbkern.memory.interchange import layout_of
from nbkern.memory.layout import Layout, layout
from nbkern.memory.transfer import upload_constant
from nbkern.runtime.devices import Device
from nbkern.vision.images import check_images


def _check_length(subject: str, shape: tuple[int, ...], channels: int) -> None:
    if shape not in ((), (1,), (channels,), (channels, 1, 1), (1, channels, 1, 1)):
        raise ValueError(f"{subject} has shape {shape}; it takes one number, or one for each of {channels} channels")


@lru_cache(maxsize=256)
def _constant(
    subject: str, numbers: tuple[float, ...], channels: int, held: np.dtype, divides: bool, device: Device
) -> Array:
    _check_length(subject, (len(numbers),), channels)
    with np.errstate(over="ignore"):
        values = np.resize(np.array(numbers, held), (channels, 1, 1))
    if divides and not (np.abs(values) >= np.finfo(held).smallest_normal).all():
        raise ValueError(f"{subject} is {list(numbers)}; it takes numbers that are not zero in {held}")
    return upload_constant(values)


@lru_cache(maxsize=256)
def _spread(operation: str, name: str, given: Layout, channels: int) -> Layout:
    """A device array's layout as `(channels, 1, 1)`."""
    _check_length(f"{operation}: {name}", given.shape, channels)
    refuse_fp8(operation, [name], [given.dtype])
    stride = given.strides[given.shape.index(channels)] if given.size > 1 else 0
    return layout((channels, 1, 1), (stride, 0, 0), given.dtype, given.phase)


def _per_channel(call: Call, name: str, given: Any, channels: int, held: np.dtype, divides: bool) -> Array:
    """On the device, as `(channels, 1, 1)`. Those from the host have the type `held`, and are kept for later."""
    subject = f"{call.operation}: {name}"
    if not (type(given) in (tuple, list) and {float, int}.issuperset(map(type, given))):
        given = call.array(name, given)
        if isinstance(given, Array):
            return Array(given.address, _spread(call.operation, name, given.layout, channels), given.owner)
        _check_length(subject, given.shape, channels)
        given = given.reshape(-1).tolist()
    constant = _constant(subject, tuple(given), channels, held, divides, call.stream.device)
    call.use(name, constant.owner, False)
    return constant


def _both(call: Call, mean: Any, std: Any, channels: int, held: np.dtype) -> tuple[Array, Array]:
    return _per_channel(call, "mean", mean, channels, held, False), _per_channel(call, "std", std, channels, held, True)


def statistics(call: Call, mean: Any, std: Any, channels: int, held: np.dtype) -> list[Array]:
    """Each without gaps, in the type `held`."""
    both = [converted(each, held) for each in _both(call, mean, std, channels, held)]
    return [each if each.layout.dense else packed(each) for each in both]


def _standardized(activation: Any) -> Any:
    return lambda x, mean, std: (x - mean) / std


def _standardized_roughly(activation: Any) -> Any:
    """For 16-bit results. True division would take longer than reading and writing them."""
    return lambda x, mean, std: (x - mean) * np.float32(reciprocal(std))


def normalize(x: Any, mean: Any, std: Any, *, out: Any = None) -> Any:
    """`(x - mean[c]) / std[c]` in each channel `c`. `out=x` works in place.

    `mean` and `std` are one number, or one for each channel, on the host or the device. A zero in a `std` on the host
    is an error. On the device it gives infinity or NaN.

    >>> nk.normalize(np.float32([[[3, 5]], [[3, 5]]]), mean=(1, 3), std=2).tolist()
    [[[1.0, 2.0]], [[0.0, 1.0]]]
    """
    call = Call("normalize")
    x = call.array("x", x)
    check_images("normalize", layout_of(x))
    operands = x, *_both(call, mean, std, x.shape[-3], computed_as(layout_of(x).dtype))
    formula = _standardized_roughly if x.dtype in HALVES else _standardized
    return activated("normalize", ("x", "mean", "std"), formula, None, None).finish(call, operands, out)
