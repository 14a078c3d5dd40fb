"""Each channel less its mean, over its standard deviation."""

from functools import lru_cache
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dtypes import HALVES, computed_as
from nbkern.elementwise.activations import activated
from nbkern.elementwise.cast import caster
from nbkern.elementwise.formulas import refuse_fp8
from nbkern.intrinsics.division import reciprocal
from nbkern.memory.array import Array, allocate
from nbkern.memory.interchange import layout_of
from nbkern.memory.layout import dense_layout
from nbkern.memory.transfer import upload_constant
from nbkern.runtime.devices import Device
from nbkern.vision.images import check_images


def _check_length(subject: str, shape: tuple[int, ...], channels: int) -> None:
    if shape not in ((), (1,), (channels,)):
        raise ValueError(f"{subject} has shape {shape}; it takes one number, or one for each of {channels} channels")


@lru_cache(maxsize=256)
def _constant(subject: str, numbers: tuple[float, ...], channels: int, held: np.dtype, device: Device) -> Array:
    _check_length(subject, (len(numbers),), channels)
    with np.errstate(over="ignore"):
        values = np.resize(np.array(numbers, held), (channels, 1, 1))
    if subject.endswith("std") and not values.all():
        raise ValueError(f"{subject} is {list(numbers)}; it takes numbers that are not zero in {held}")
    return upload_constant(values)


def per_channel(call: Call, name: str, given: Any, channels: int, held: np.dtype) -> Array:
    """A mean or a standard deviation on the device, as a dense `(channels, 1, 1)`. Those from the host are kept."""
    subject = f"{call.operation}: {name}"
    if not (type(given) in (tuple, list) and {float, int}.issuperset(map(type, given))):
        given = call.array(name, given)
        _check_length(subject, given.shape, channels)
        if isinstance(given, Array):
            refuse_fp8(call.operation, [name], [given.dtype])
            result = allocate(dense_layout((channels, 1, 1), held))
            caster("cast", held).run([given], [result[:, 0, 0]])
            return result
        given = given.reshape(-1).tolist()
    constant = _constant(subject, tuple(given), channels, held, call.stream.device)
    call.use(name, constant.owner, False)
    return constant


def _standardized(activation: Any) -> Any:
    return lambda x, mean, std: (x - mean) / std


def _standardized_roughly(activation: Any) -> Any:
    """For 16-bit results. True division would take longer than reading and writing them."""
    return lambda x, mean, std: (x - mean) * np.float32(reciprocal(std))


def normalize(x: Any, mean: Any, std: Any, *, out: Any = None) -> Any:
    """`(x - mean[c]) / std[c]` in each channel `c`. `out=x` works in place."""
    call = Call("normalize")
    x = call.array("x", x)
    check_images("normalize", layout_of(x))
    channels, held = x.shape[-3], computed_as(layout_of(x).dtype)
    operands = x, per_channel(call, "mean", mean, channels, held), per_channel(call, "std", std, channels, held)
    formula = _standardized_roughly if x.dtype in HALVES else _standardized
    return activated("normalize", ("x", "mean", "std"), formula, None, None).finish(call, operands, out)
