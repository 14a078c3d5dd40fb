"""DLPack capsules, read and written."""

import ctypes
from typing import Any, NamedTuple

from nbkern.dtypes import BFLOAT16, BOOL, BY_NAME, E4M3, E5M2, unsigned
from nbkern.memory.host_pool import numpy_view
from nbkern.memory.layout import Layout, dense_strides, layout_at

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 1)
_READ_ONLY, _IS_COPIED = 1, 2
_VERSIONED, _UNVERSIONED = b"dltensor_versioned", b"dltensor"
"""A consumer renames a capsule as it takes the tensor over, which it may then free."""
_CODES = {BFLOAT16: 4, BOOL: 6, E4M3: 10, E5M2: 12}
_CODES |= {dtype: "iuf".index(dtype.kind) for dtype in BY_NAME.values() if dtype not in _CODES}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    if _is_named(capsule, _VERSIONED):
        managed = _Versioned.from_address(_pointer_of(capsule, _VERSIONED))
        return managed.tensor, managed
    return _Tensor.from_address(_pointer_of(capsule, _UNVERSIONED)), None


class Imported(NamedTuple):
    address: int
    layout: Layout
    readonly: bool


def read(subject: str, capsule: Any) -> Imported:
    """What a capsule describes. It is left unconsumed, so the memory lives until the capsule is dropped."""
    if not (_is_named(capsule, _VERSIONED) or _is_named(capsule, _UNVERSIONED)):
        raise TypeError(f"{subject}'s __dlpack__ gave {capsule!r}; it takes a DLPack capsule that has not been used")
    tensor, managed = _open(capsule)
    if managed and managed.major != VERSION[0]:
        raise TypeError(f"{subject} uses DLPack {managed.major}.{managed.minor}; it takes version {VERSION[0]}")
    # An unversioned capsule cannot say, and what is written to a copy never reaches the producer's array.
    readonly = not managed or bool(managed.flags & (_READ_ONLY | _IS_COPIED))
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(f"{subject} has DLPack type {tensor.code} of {tensor.bits} bits; it takes {', '.join(BY_NAME)}")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = (
        [s * dtype.itemsize for s in tensor.strides[: tensor.ndim]] if tensor.strides else dense_strides(shape, dtype)
    )
    address = tensor.data + tensor.byte_offset
    return Imported(address, layout_at(address, shape, strides, dtype), readonly)


def write(source: Imported, owner: Any, device: tuple[int, int], max_version: Any, copied: bool) -> Any:
    """A capsule that keeps `owner` alive.

    NumPy makes it, and the type and device are then corrected: NumPy's deleter is native code, which consumers can
    call from any thread and during exit, as they could not call one written in Python.
    """
    dtype = source.layout.dtype
    bits = layout_at(source.address, source.layout.shape, source.layout.strides, unsigned(dtype.itemsize))
    capsule = numpy_view(source.address, bits, owner, source.readonly).__dlpack__(max_version=max_version)
    tensor, managed = _open(capsule)
    if managed:
        managed.minor = VERSION[1]  # the first to have FP8
        managed.flags = _READ_ONLY * source.readonly | _IS_COPIED * copied
    tensor.code, (tensor.device_type, tensor.device_id) = _CODES[dtype], device
    if not bits.size:
        tensor.data = 0
    return capsule
