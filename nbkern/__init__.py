"""Fast GPU kernels for Numba CUDA, as plain functions over NumPy and device arrays."""

from cuda import pathfinder as _pathfinder

from nbkern import errors as _errors

try:
    from numba import cuda as _cuda  # noqa: F401
except _pathfinder.DynamicLibNotFoundError:  # even for the simulator
    raise ImportError(f"NVIDIA's CUDA runtime library was not found; {_errors.INSTALL_HINT}") from None

from nbkern import methods as _methods
from nbkern._version import __version__
from nbkern.elementwise.activations import bias_add, gelu, relu, relu_grad, sigmoid, silu
from nbkern.elementwise.arithmetic import add, axpy, divide, exp, log, multiply, power, sqrt, subtract
from nbkern.elementwise.cast import cast
from nbkern.elementwise.concatenate import concatenate
from nbkern.elementwise.copy import copy, to_device, to_host
from nbkern.elementwise.fuse import fuse
from nbkern.elementwise.prefetch import prefetch
from nbkern.errors import CudaError, NoDeviceError, OutOfMemoryError
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.matmul import linear, matmul
from nbkern.linalg.ternary.weight import TernaryWeight
from nbkern.memory.allocation import empty, empty_cache, pinned_empty, synchronize, zeros
from nbkern.memory.array import Array
from nbkern.memory.interchange import asarray
from nbkern.optim.lists import any_nonfinite, cast_many, global_norm
from nbkern.optim.optimizers import SGD, Adam, AdamW
from nbkern.reduce.cross_entropy import cross_entropy
from nbkern.reduce.norms import layer_norm, rms_norm
from nbkern.reduce.pointwise import mse_grad
from nbkern.reduce.softmax import softmax
from nbkern.reduce.totals import argmax, mean
from nbkern.reduce.totals import max as max
from nbkern.reduce.totals import sum as sum
from nbkern.runtime.context import DeviceInfo, device_info, is_available
from nbkern.runtime.graph import Graph
from nbkern.runtime.scopes import current_stream, device, stream
from nbkern.vision.clip.loss import clip_loss
from nbkern.vision.contrastive import contrastive_loss
from nbkern.vision.conv2d import conv2d, patch_embed
from nbkern.vision.files import read_image
from nbkern.vision.focal import sigmoid_focal_loss
from nbkern.vision.interpolate import interpolate
from nbkern.vision.normalize import normalize
from nbkern.vision.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from nbkern.vision.preprocess import preprocess
from nbkern.vision.roi_align import roi_align

_methods.bind()

# Without `sum` and `max`, so that a star import does not hide Python's.
__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Array",
    "CudaError",
    "DeviceInfo",
    "GemmConfig",
    "Graph",
    "NoDeviceError",
    "OutOfMemoryError",
    "TernaryWeight",
    "__version__",
    "adaptive_avg_pool2d",
    "add",
    "any_nonfinite",
    "argmax",
    "asarray",
    "avg_pool2d",
    "axpy",
    "bias_add",
    "cast",
    "cast_many",
    "clip_loss",
    "concatenate",
    "contrastive_loss",
    "conv2d",
    "copy",
    "cross_entropy",
    "current_stream",
    "device",
    "device_info",
    "divide",
    "empty",
    "empty_cache",
    "exp",
    "fuse",
    "gelu",
    "global_norm",
    "interpolate",
    "is_available",
    "layer_norm",
    "linear",
    "log",
    "matmul",
    "max_pool2d",
    "mean",
    "mse_grad",
    "multiply",
    "normalize",
    "patch_embed",
    "pinned_empty",
    "power",
    "prefetch",
    "preprocess",
    "read_image",
    "relu",
    "relu_grad",
    "rms_norm",
    "roi_align",
    "sigmoid",
    "sigmoid_focal_loss",
    "silu",
    "softmax",
    "sqrt",
    "stream",
    "subtract",
    "synchronize",
    "to_device",
    "to_host",
    "zeros",
]  # fmt: skip
