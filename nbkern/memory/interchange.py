"""Views of other libraries' arrays."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nbkern.dtypes import KNOWN, as_dtype
from nbkern.intrinsics.define import SIMULATED
from nbkern.memory import dlpack
from nbkern.memory.array import Array
from nbkern.memory.borrowed import Borrowed, BorrowedFromJax, BorrowedTensor
from nbkern.memory.host_pool import numpy_view
from nbkern.memory.layout import Layout, Shape, dense_strides, layout
from nbkern.runtime.access import Access, wrong_gpu
from nbkern.runtime.driver import DEFAULT_STREAM, PER_THREAD_STREAM, check, cu
from nbkern.runtime.libraries import CurrentStream, cupy_stream, default_stream, named_stream, torch_stream
from nbkern.runtime.streams import Stream


@lru_cache(maxsize=256)
def viewer(kind: type) -> Callable[[str, Any, Stream], Array | np.ndarray | None]:
    """For objects of this class, a function from `(subject, x, stream)` to `x` without a copy, if it is an array.

    `subject` opens errors, as in "add: a", and `stream` is where the work will be.
    """

    def is_a(library: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(library), name, ()))

    if issubclass(kind, Array):
        return lambda subject, x, stream: x
    if issubclass(kind, np.ndarray):
        return _from_numpy
    if is_a("torch", "Tensor"):
        return _from_torch
    if is_a("cupy", "ndarray"):
        return partial(_from_protocols, library=cupy_stream)
    if is_a("jax", "Array") and hasattr(kind, "__dlpack__"):
        # Its array interface names no stream, and neither protocol says that it must not be written.
        return partial(_from_dlpack, kind=BorrowedFromJax)
    return _from_simulator if SIMULATED and hasattr(kind, "__cuda_ndarray__") else _from_protocols


def _from_numpy(subject: str, x: np.ndarray, stream: Stream) -> np.ndarray:
    if type(x).__name__ == "MaskedArray":
        raise TypeError(f"{subject} is a masked array; it takes one without a mask, such as .filled()")
    if x.dtype not in KNOWN:
        as_dtype(f"{subject}'s type", x.dtype)
    return np.asarray(x)


def _from_simulator(subject: str, x: Any, stream: Stream) -> Array:
    host, address = x._ary, x._ary.ctypes.data
    described = checked_layout(subject, host.shape, host.strides, False, host.dtype, address % 16)
    return Array(address, described, Borrowed(x, address, described, default_stream, stream))


@lru_cache(maxsize=1024)
def checked_layout(subject: str, shape: Shape, strides: Shape | None, scale: bool, kind: Any, phase: int) -> Layout:
    dtype = as_dtype(f"{subject}'s type", kind)
    if not strides:
        strides = dense_strides(shape, dtype)
    elif scale:
        strides = tuple(stride * dtype.itemsize for stride in strides)
    swapped = isinstance(kind, str | np.dtype) and not np.dtype(kind).isnative
    if swapped or any(step % dtype.itemsize for step in (phase, *strides)):
        raise ValueError(f"{subject} is byte-swapped or not aligned to its {dtype} elements, which a GPU cannot read")
    return layout(tuple(map(int, shape)), tuple(map(int, strides)), dtype, phase)


def _require_gpu(subject: str, index: int, stream: Stream) -> None:
    if index != stream.device.index:
        raise wrong_gpu(subject, index, stream.device.index)


def _from_torch(subject: str, x: Any, stream: Stream) -> Array | np.ndarray:
    """Its attributes are quicker than either protocol, and cover bfloat16 and tensors that require grad."""
    if x.layout is not sys.modules["torch"].strided or x.is_nested or x.is_neg() or not (x.is_cuda or x.is_cpu):
        raise TypeError(
            f"{subject} is a {x.layout} tensor on {x.device}; it takes a plain one on a CUDA GPU or the CPU"
        )
    address = x.data_ptr()
    described = checked_layout(subject, x.shape, x.stride(), True, x.dtype, address % 16)
    if not x.is_cuda:
        return numpy_view(address, described, x)
    _require_gpu(subject, x.get_device(), stream)
    return Array(address, described, BorrowedTensor(x, address, described, torch_stream, stream))


def tensors_at_hand(given: Sequence[Any], stream: Stream) -> list[Any] | None:
    """With an `Array` for each tensor, if PyTorch is on this very stream. For one call, they then need nothing more.

    None if there is no tensor, or one that takes more care or gets an error.
    """
    places = [i for i, x in enumerate(given) if viewer(x.__class__) is _from_torch]
    if not places or stream.recording or torch_stream(stream.device.index) != stream.handle:
        return None
    arrays = list(given)
    for i in places:
        try:
            array = arrays[i] = _from_torch("", given[i], stream)
        except (TypeError, ValueError):
            return None
        if type(array) is not Array or not array.owner.protect(stream):
            return None
    return arrays


def _from_protocols(subject: str, x: Any, stream: Stream, library: CurrentStream | None = None) -> Any:
    try:
        interface = x.__cuda_array_interface__
    except (AttributeError, TypeError, RuntimeError):  # how libraries say that it cannot describe their type
        return _from_dlpack(subject, x, stream, library or default_stream) if hasattr(x, "__dlpack__") else None
    if interface.get("mask") is not None:
        raise TypeError(f"{subject} is a masked array; it takes one without a mask")
    (address, readonly), kind = interface["data"], interface["typestr"]
    if kind[1] == "V" or kind[1:] == "f1":  # all that the interface can say of bfloat16 and FP8
        kind = getattr(x, "dtype", kind)
    if library is None:
        # Numba names none for the default stream, which also waits for its other streams.
        # It stands for a thread's own default stream too, whose handle means another one on any other thread.
        named = interface.get("stream") or DEFAULT_STREAM
        library = partial(named_stream, named) if named > PER_THREAD_STREAM else default_stream
    address, strides = address or 0, interface.get("strides")
    described = checked_layout(
        subject, tuple(interface["shape"]), strides and tuple(strides), False, kind, address % 16
    )
    array = Array(address, described, Borrowed(x, address, described, library, stream), readonly)
    if stream.device.count > 1 and array.size:
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        _require_gpu(subject, check(cu.cuPointerGetAttribute(ordinal, address)), stream)
    return array


def _from_dlpack(
    subject: str, x: Any, stream: Stream, library: CurrentStream = default_stream, kind: type[Borrowed] = Borrowed
) -> Array | np.ndarray:
    place, index = x.__dlpack_device__()
    on_host = place in (dlpack.CPU, dlpack.CUDA_HOST)
    if place == dlpack.CUDA:
        _require_gpu(subject, index, stream)
    elif not on_host and place != dlpack.CUDA_MANAGED:  # which every GPU can use, and whose index is always 0
        raise TypeError(f"{subject} is on DLPack device type {int(place)}; it takes a CUDA GPU or the CPU")
    # The producer makes the stream that it is given wait. A recording cannot, so its replays wait for that one.
    stream = stream.device.errands if stream.recording else stream
    handle = None if on_host else stream.handle
    try:
        capsule = x.__dlpack__(stream=handle, max_version=dlpack.VERSION)
    except TypeError:  # the protocol's way to find a producer from before version 1
        capsule = x.__dlpack__(stream=handle)
    address, described, readonly = dlpack.read(subject, capsule)
    readonly = readonly or kind is BorrowedFromJax
    if on_host:
        return numpy_view(address, described, capsule, readonly)
    described = checked_layout(subject, described.shape, described.strides, False, described.dtype, address % 16)
    return Array(address, described, kind(capsule, address, described, library, stream), readonly)


_native = lru_cache(partial(as_dtype, "x"))


def layout_of(x: Array | np.ndarray) -> Layout:
    """A host array's has its type in this machine's byte order, and no address."""
    return x.layout if isinstance(x, Array) else layout(x.shape, x.strides, _native(x.dtype), 0)


def asarray(x: Any) -> Array:
    """An `Array` that shares the memory of another library's device array, and keeps it alive.

    >>> x = nk.zeros(2)  # or a PyTorch, CuPy, JAX or Numba array on the GPU
    >>> nk.asarray(x)[0] = 5
    >>> nk.to_host(x).tolist()
    [5.0, 0.0]
    """
    access = Access("asarray")
    array = viewer(x.__class__)("asarray: x", x, access.stream)
    if not isinstance(array, Array):
        raise TypeError(f"asarray: x is a {type(x).__name__} on the host; it takes a device array (see to_device)")
    if array is not x:
        array.owner.keep()  # type: ignore[attr-defined]
        access.use("x", array.owner, False)  # the library may have moved to another stream by the first call
    return array
