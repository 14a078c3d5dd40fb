"""The few cuBLASLt calls that nbkern makes. cuda-python finds and loads the library, but does not bind it."""

import ctypes
from ctypes import POINTER, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

from nbkern.errors import CudaError, OutOfMemoryError
from nbkern.runtime.compiler import load_library

NOT_SUPPORTED = 15
_ALLOC_FAILED = 3


class Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("state", c_int), ("unused", c_int * 5))


_HANDLE = POINTER(c_void_p)
_SET = (c_void_p, c_int, c_void_p, c_size_t)
# cublasLtMatmul has none: converting its 16 arguments would take 2 microseconds, so it gets ctypes objects.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "Create": (_HANDLE,),
    "MatmulAlgoConfigGetAttribute": (*_SET, POINTER(c_size_t)),
    "MatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, POINTER(Heuristic), POINTER(c_int)),
    "MatmulDescCreate": (_HANDLE, c_int, c_int),
    "MatmulDescDestroy": (c_void_p,),
    "MatmulDescSetAttribute": _SET,
    "MatmulPreferenceCreate": (_HANDLE,),
    "MatmulPreferenceDestroy": (c_void_p,),
    "MatmulPreferenceSetAttribute": _SET,
    "MatrixLayoutCreate": (_HANDLE, c_int, c_uint64, c_uint64, c_int64),
    "MatrixLayoutDestroy": (c_void_p,),
    "MatrixLayoutSetAttribute": _SET,
}


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(load_library("cublasLt"))
    for name, parameters in _PROTOTYPES.items():
        getattr(loaded, "cublasLt" + name).argtypes = parameters
    loaded.cublasLtGetStatusString.restype = ctypes.c_char_p
    loaded.cublasLtGetVersion.restype = c_size_t
    return loaded


def check(status: int) -> None:
    if status:
        kind = OutOfMemoryError if status == _ALLOC_FAILED else CudaError
        raise kind(f"cuBLAS: {library().cublasLtGetStatusString(status).decode()}")


def setting(chosen: Heuristic, attribute: int) -> int:
    """One of its algorithm's 32-bit attributes."""
    value, get = c_int(), library().cublasLtMatmulAlgoConfigGetAttribute
    check(get(chosen.algorithm, attribute, ctypes.byref(value), ctypes.sizeof(value), c_size_t()))
    return value.value


@cache
def handle(device: object) -> c_void_p:
    """One for each GPU. It belongs to the one that is current."""
    made = c_void_p()
    check(library().cublasLtCreate(made))
    return made


class Descriptor:
    """A MatmulDesc, MatrixLayout or MatmulPreference, destroyed with this object."""

    def __init__(self, kind: str, *arguments: int) -> None:
        self.pointer = self._as_parameter_ = c_void_p()
        self._set, self._destroy = (getattr(library(), f"cublasLt{kind}{verb}") for verb in ("SetAttribute", "Destroy"))
        check(getattr(library(), f"cublasLt{kind}Create")(self.pointer, *arguments))

    def set(self, attribute: int, value: Any) -> None:
        check(self._set(self.pointer, attribute, ctypes.byref(value), ctypes.sizeof(value)))

    def __del__(self) -> None:
        if self.pointer:
            self._destroy(self.pointer)
