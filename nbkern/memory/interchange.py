"""Views of other libraries' arrays."""

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from nbkern.dtypes import as_dtype
from nbkern.intrinsics.define import SIMULATED
from nbkern.memory import dlpack
from nbkern.memory.array import Array
from nbkern.memory.host_pool import numpy_view
from nbkern.memory.layout import Layout, Shape, dense_strides, layout, layout_at
from nbkern.runtime.context import current
from nbkern.runtime.driver import DEFAULT_STREAM, check, cu
from nbkern.runtime.streams import order

View = tuple[Array | np.ndarray, int | None]
"""A device or host array, and the stream that its library is working on, if that matters."""


def view(subject: str, x: Any) -> View | None:
    """`x` without a copy, if it is an array of any library. `subject` opens errors, as in "add: a"."""
    if isinstance(x, Array):
        return x, None
    if isinstance(x, np.ndarray):
        if type(x).__name__ == "MaskedArray":
            raise TypeError(f"{subject} is a masked array; it takes one without a mask, such as .filled()")
        as_dtype(f"{subject}'s type", x.dtype)
        return np.asarray(x), None
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        return _from_torch(subject, x, torch)
    if SIMULATED and hasattr(x, "__cuda_ndarray__"):
        host = x._ary
        return _on_device(subject, host.ctypes.data, host.shape, host.strides, host.dtype, x), None
    try:
        interface = x.__cuda_array_interface__
    except (AttributeError, TypeError, RuntimeError):  # how libraries say that it cannot describe their type
        return _from_dlpack(subject, x) if hasattr(x, "__dlpack__") else None
    return _from_interface(subject, x, interface)


@lru_cache(maxsize=1024)
def _checked(subject: str, shape: Shape, strides: Shape | None, scale: bool, kind: Any, phase: int) -> Layout:
    dtype = as_dtype(f"{subject}'s type", kind)
    if strides is None:
        strides = dense_strides(shape, dtype)
    elif scale:
        strides = tuple(stride * dtype.itemsize for stride in strides)
    swapped = isinstance(kind, str | np.dtype) and not np.dtype(kind).isnative
    if swapped or any(step % dtype.itemsize for step in (phase, *strides)):
        raise ValueError(f"{subject} is byte-swapped or not aligned to its {dtype} elements, which a GPU cannot read")
    return layout(tuple(map(int, shape)), tuple(map(int, strides)), dtype, phase)


def _on_device(
    subject: str, address: int, shape: Any, strides: Any, kind: Any, owner: Any, readonly: bool = False
) -> Array:
    described = _checked(subject, tuple(shape), tuple(strides) if strides else None, False, kind, address % 16)
    return Array(address, described, owner, readonly)


def _require_our_gpu(subject: str, index: int) -> None:
    if index != current().device.index:
        raise ValueError(f"{subject} is on GPU {index}, and nbkern is using GPU {current().device.index}")


def _from_torch(subject: str, x: Any, torch: Any) -> View:
    """Its attributes are quicker than either protocol, and cover bfloat16 and tensors that require grad."""
    if x.layout is not torch.strided or x.is_nested or x.is_neg() or not (x.is_cuda or x.is_cpu):
        raise TypeError(
            f"{subject} is a {x.layout} tensor on {x.device}; it takes a plain one on a CUDA GPU or the CPU"
        )
    address = x.data_ptr()
    described = _checked(subject, x.shape, x.stride(), True, x.dtype, address % 16)
    if not x.is_cuda:
        return numpy_view(address, described, x), None
    index = x.get_device()
    _require_our_gpu(subject, index)
    # torch.cuda.current_stream() alone takes longer than a launch.
    return Array(address, described, x), torch._C._cuda_getCurrentRawStream(index) or DEFAULT_STREAM


def _from_interface(subject: str, x: Any, interface: dict[str, Any]) -> View:
    if interface.get("mask") is not None:
        raise TypeError(f"{subject} is a masked array; it takes one without a mask")
    (address, readonly), kind = interface["data"], interface["typestr"]
    if kind[1] == "V" or kind[1:] == "f1":  # all that the interface can say of bfloat16 and FP8
        kind = getattr(x, "dtype", kind)
    array = _on_device(subject, address or 0, interface["shape"], interface.get("strides"), kind, x, readonly)
    if current().device.count > 1 and array.size:
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        _require_our_gpu(subject, check(cu.cuPointerGetAttribute(ordinal, address)))
    return array, interface.get("stream")


def _from_dlpack(subject: str, x: Any) -> View:
    place, index = x.__dlpack_device__()
    on_host = place in (dlpack.CPU, dlpack.CUDA_HOST)
    if not on_host:
        if place not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise TypeError(f"{subject} is on DLPack device type {int(place)}; it takes a CUDA GPU or the CPU")
        _require_our_gpu(subject, index)
    stream = None if on_host else current().stream  # the producer makes that stream wait
    try:
        capsule = x.__dlpack__(stream=stream, max_version=dlpack.VERSION)
    except TypeError:  # the protocol's way to find a producer from before version 1
        capsule = x.__dlpack__(stream=stream)
    address, described, readonly = dlpack.read(subject, capsule)
    if on_host:
        return numpy_view(address, described, capsule, readonly), None
    return _on_device(subject, address, described.shape, described.strides, described.dtype, capsule, readonly), None


def layout_of(host: np.ndarray) -> Layout:
    return layout_at(0, host.shape, host.strides, host.dtype)


def asarray(x: Any) -> Array:
    """An `Array` that shares the memory of another library's device array, and keeps it alive."""
    array, stream = view("asarray: x", x) or (None, None)
    if not isinstance(array, Array):
        raise TypeError(f"asarray: x is a {type(x).__name__} on the host; it takes a device array (see to_device)")
    if stream:
        order(stream, current().stream)
    return array
