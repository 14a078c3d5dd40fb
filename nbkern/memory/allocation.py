"""New arrays."""

from typing import Any

import numpy as np

from nbkern.dtypes import as_dtype
from nbkern.memory import device_pool, host_pool
from nbkern.memory.array import Array, allocate
from nbkern.memory.layout import Layout, channels_last_order, dense_layout
from nbkern.memory.views import as_shape
from nbkern.runtime import devices
from nbkern.runtime.context import aside, current, on_device
from nbkern.runtime.driver import check, cu, usable


def _requested(operation: str, shape: Any, dtype: Any, channels_last: bool) -> Layout:
    lengths = as_shape(f"{operation}: shape", shape)
    if min(lengths, default=0) < 0:
        raise ValueError(f"{operation}: shape is {lengths}; it takes lengths of 0 or more")
    order = channels_last_order(operation, lengths) if channels_last else None
    return dense_layout(lengths, as_dtype(f"{operation}: dtype", dtype), order)


def empty(shape: Any, dtype: Any = "float32", *, channels_last: bool = False) -> Array:
    """An uninitialized `Array`, in C order or, with `channels_last`, laid out as by `copy`.

    >>> nk.empty((2, 3), "float16").strides
    (6, 2)
    """
    layout, stream = _requested("empty", shape, dtype, channels_last), current().stream
    if not stream.recording:
        return allocate(layout, stream)
    with aside():  # it may be an input, which the graph's temporaries must not overwrite
        return allocate(layout)


def zeros(shape: Any, dtype: Any = "float32", *, channels_last: bool = False) -> Array:
    """An `Array` of zeros. The arguments are `empty`'s.

    >>> nk.to_host(nk.zeros(3, "int32")).tolist()
    [0, 0, 0]
    """
    return zeroed(_requested("zeros", shape, dtype, channels_last))


def zeroed(layout: Layout) -> Array:
    return clear(allocate(layout))


def clear(array: Array) -> Array:
    """Fills the bytes that an array spans with zeros."""
    if array.size:
        check(cu.cuMemsetD8Async(array.address, 0, array.layout.high, current().stream.handle))
    return array


def pinned_empty(shape: Any, dtype: Any = "float32", *, channels_last: bool = False) -> np.ndarray:
    """An uninitialized NumPy array in page-locked memory, which transfers at the full speed of the bus.

    >>> staging = nk.pinned_empty(2)
    >>> nk.to_host(nk.zeros(2), out=staging).tolist()
    [0.0, 0.0]
    """
    layout = _requested("pinned_empty", shape, dtype, channels_last)
    current()  # a forked child inherits the pool, but not its memory
    return host_pool.pinned.empty(layout)[0]


def empty_cache() -> None:
    """Gives the device, pinned and host memory that no array is using back to the system.

    >>> nk.empty_cache()
    """
    host_pool.pageable.clear()
    if usable():
        host_pool.pinned.clear()
        for device in list(devices.started.values()):
            with on_device(device):
                device_pool.trim()


def synchronize() -> None:
    """Waits for all work on the GPU. Reading a result never needs this.

    >>> nk.synchronize()
    """
    device_pool.settle()
