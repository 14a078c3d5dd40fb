"""Copies: within the GPU, to it and from it."""

from typing import Any

import numpy as np

from nbkern.dispatch.call import AnyArray, Call
from nbkern.dispatch.overlap import overlaps
from nbkern.dtypes import as_dtype
from nbkern.elementwise.cast import caster
from nbkern.memory.array import Array, copy_into, packed
from nbkern.memory.layout import broadcasts_to, channels_last_order, dense_layout
from nbkern.memory.transfer import download, upload, upload_into
from nbkern.runtime.context import current


def _copy_to(call: Call, source: AnyArray, target: AnyArray, out: Any) -> Any:
    """`source` into a `target` that it broadcasts to, by the shortest route."""
    shape = target.shape if broadcasts_to(source.shape, target.shape) else source.shape
    call.require(target, shape, as_dtype("x", source.dtype))
    if isinstance(source, np.ndarray) and isinstance(target, Array):
        upload_into(target, source)
        call.deliver(target, target, out)
    elif isinstance(source, np.ndarray):
        call.deliver(upload(source), target, out)
    else:
        call.deliver(packed(source) if isinstance(target, Array) and overlaps(source, target) else source, target, out)
    return call.finish()[0]


def copy(x: Any, *, out: Any = None, channels_last: bool = False) -> Any:
    """A copy of `x` in C order, or with the channels of `(N, C, ...)` or `(C, H, W)` innermost.

    With `out`, `x` broadcasts to it.

    >>> nk.copy(nk.zeros((1, 3, 2, 2)), channels_last=True).strides[1:]
    (4, 24, 12)
    """
    call = Call("copy")
    source, target = call.array("x", x), call.target(out)
    if target is not None:
        return _copy_to(call, source, target, out)
    order = channels_last_order("copy", source.shape) if channels_last else None
    staged = call.input("x", source)
    copy_into(call.result(None, None, dense_layout(staged.shape, staged.dtype, order)), staged)
    return call.finish()[0]


def to_device(x: Any, dtype: Any = None, *, out: Any = None) -> Any:
    """A copy of `x` on the GPU, with the same axis order in memory. A change of `dtype` is made there.

    >>> x = nk.to_device([1.0, 2.0], "bfloat16")
    >>> x.shape, x.dtype.name
    ((2,), 'bfloat16')
    """
    call = Call("to_device", on_host=False)
    wanted = None if dtype is None else as_dtype("to_device: dtype", dtype)
    source, target = call.array("x", x), call.target(out)
    if isinstance(target, np.ndarray):
        raise TypeError("to_device: out is on the host; it takes a device array")
    if wanted is not None and wanted != source.dtype:
        return caster("to_device", wanted).dispatch(call, (source,), out)
    if target is not None:
        return _copy_to(call, source, target, out)
    staged = call.input("x", source)
    call.deliver(staged if staged is not source and staged.layout.dense else packed(staged), None, None)
    return call.finish()[0]


def to_host(x: Any, *, out: Any = None) -> Any:
    """A NumPy copy of `x`, with the same axis order in memory. It waits for the data.

    >>> nk.to_host(nk.zeros(2)).tolist()
    [0.0, 0.0]
    """
    if out is None and type(x) is Array and x.owner.sole is current().stream and not x.owner.sole.recording:
        return download(x)
    call = Call("to_host", on_host=True)
    source, target = call.array("x", x), call.target(out)
    if isinstance(target, Array):
        raise TypeError("to_host: out is on the device; it takes a host array")
    if target is not None:
        return _copy_to(call, source, target, out)
    call.deliver(call.input("x", source), None, None)
    return call.finish()[0]
