"""Fast GPU kernels for Numba CUDA, as plain functions over NumPy and device arrays."""

from nbkern import methods as _methods
from nbkern._version import __version__
from nbkern.elementwise.activations import bias_add, gelu, relu, relu_grad, sigmoid, silu
from nbkern.elementwise.arithmetic import add, axpy, divide, exp, log, multiply, power, sqrt, subtract
from nbkern.elementwise.cast import cast
from nbkern.elementwise.copy import concatenate, copy, to_device, to_host
from nbkern.elementwise.fuse import fuse
from nbkern.elementwise.prefetch import prefetch
from nbkern.errors import CudaError, NoDeviceError, OutOfMemoryError
from nbkern.linalg.matmul import linear, matmul
from nbkern.memory.allocation import empty, empty_cache, pinned_empty, synchronize, zeros
from nbkern.memory.array import Array
from nbkern.memory.interchange import asarray
from nbkern.runtime.context import DeviceInfo, device_info, is_available
from nbkern.runtime.graph import Graph
from nbkern.runtime.scopes import current_stream, device, stream

_methods.bind()

__all__ = [
    "Array", "CudaError", "DeviceInfo", "Graph", "NoDeviceError", "OutOfMemoryError", "__version__", "add", "asarray",
    "axpy", "bias_add", "cast", "concatenate", "copy", "current_stream", "device", "device_info", "divide", "empty",
    "empty_cache", "exp", "fuse", "gelu", "is_available", "linear", "log", "matmul", "multiply", "pinned_empty",
    "power", "prefetch", "relu", "relu_grad", "sigmoid", "silu", "sqrt", "stream", "subtract", "synchronize",
    "to_device", "to_host", "zeros",
]  # fmt: skip
