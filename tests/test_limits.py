"""What nbkern takes for granted about the driver and the GPU, and what it asks them."""

import ctypes
import itertools
import struct
from types import SimpleNamespace

import pytest
from conftest import SIMULATED
from cuda.bindings import driver as bindings
from numba import cuda

import nbkern as nk
from nbkern.dtypes import BFLOAT16, FLOAT16, FLOAT32
from nbkern.intrinsics.tensor_copy import MAP_BYTES
from nbkern.linalg.epilogue import Epilogue
from nbkern.linalg.hopper.config import MOST_SHARED_BYTES
from nbkern.linalg.problem import Problem
from nbkern.linalg.ternary import cost, few_rows, methods
from nbkern.memory.layout import dense_layout
from nbkern.runtime import compiler, devices, kernel, simulated_driver, streams
from nbkern.runtime.context import CONFIG_BYTES, current
from nbkern.runtime.driver import cu
from nbkern.runtime.kernel import Kernel

on_the_simulator = pytest.mark.skipif(not SIMULATED, reason="it changes what the stand-in driver says")


@cuda.jit
def nothing(words):
    pass


def test_a_launch_is_packed_as_the_driver_reads_it():
    stream = streams.Stream(SimpleNamespace(dropped=None, starts_kernels_early=True), 0x1234_5678_9ABC)
    packed = Kernel(nothing, 1, (), 1)._call.pack(struct.pack("<7I", *range(1, 8)), stream.in_config, -1, b"")
    assert packed[CONFIG_BYTES:] == b"\xff" * 8
    memory = ctypes.create_string_buffer(packed)
    config = bindings.CUlaunchConfig(ctypes.addressof(memory))
    sides = [getattr(config, f"{what}Dim{axis}") for what in ("grid", "block") for axis in "XYZ"]
    assert (*sides, config.sharedMemBytes, int(config.hStream), config.numAttrs) == (*range(1, 8), stream.handle, 1)
    early = bindings.CUlaunchAttribute(ctypes.addressof(streams._EARLY_START))
    assert early.id == bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    assert early.value.programmaticStreamSerializationAllowed == 1
    assert 8 * len(bindings.CUtensorMap().opaque) == MAP_BYTES


def test_a_kernel_that_the_gpu_has_no_room_for():
    gpu = current().device
    with pytest.raises(nk.CudaError, match=f"nbkern_nothing needs 2,147,483,648 blocks, and {gpu.name} allows"):
        Kernel(nothing, 1, (), 1).configure(2**31, 1)
    with pytest.raises(nk.CudaError, match=f"bytes of shared memory, and {gpu.name} allows {gpu.most_shared:,}"):
        Kernel(nothing, 1, (), 1, shared=gpu.most_shared + 1)._load(gpu)


@pytest.mark.gpu
def test_a_kernel_may_have_all_the_shared_memory():
    gpu = current().device
    Kernel(nothing, 1, (), 32, shared=gpu.most_shared).configure(1, 32)(0)
    nk.synchronize()
    assert not gpu.has_wgmma or gpu.most_shared == MOST_SHARED_BYTES


@pytest.mark.parametrize(("has_wgmma", "most_shared"), [(False, 64 << 10), (True, MOST_SHARED_BYTES)])
def test_ternary_tiles_fit_in_shared_memory(has_wgmma, most_shared):
    """They are the largest of the portable kernels', and the only ones that follow the shape."""
    gpu, largest = SimpleNamespace(multiprocessors=40, has_wgmma=has_wgmma), {}
    for dtype, m, units in itertools.product((FLOAT16, BFLOAT16, FLOAT32), (1, 2, 4, 8, 16, 99), range(1, 1200, 13)):
        arrays = [dense_layout((1, *sides), dtype) for sides in ((m, 8192), (8192, 16 * units), (m, 16 * units))]
        problem = Problem(*arrays, None, None, None, dtype)
        for method in methods.by_arithmetic(dtype), methods.by_mma(dtype, 16):
            shape = cost.shape(problem, method, gpu)[0]
            size = shape.warps * shape.units * max(shape.rows * 64, shape.stages * 544)
            largest[method] = max(largest.get(method, (0,)), (size, shape, problem), key=lambda each: each[0])
    for method, (_, shape, problem) in largest.items():
        assert few_rows._kernel(method, problem.dtype.itemsize, shape, Epilogue.of(problem)).shared <= most_shared


@on_the_simulator
def test_a_gpu_without_memory_pools(monkeypatch):
    monkeypatch.setitem(simulated_driver._ATTRIBUTES, "MEMORY_POOLS_SUPPORTED", 0)
    with pytest.raises(nk.NoDeviceError, match="lacks stream-ordered memory pools"):
        devices.Device(0)


@on_the_simulator
def test_a_driver_from_before_cuda_12(monkeypatch):
    monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (0, 11080))
    with pytest.raises(nk.NoDeviceError, match="the driver is for CUDA 11, below 12"):
        devices.count()


@on_the_simulator
@pytest.mark.parametrize(("major", "message"), [(13, "CUDA 12 cannot load what CUDA 13.*cu12"), (12, "INVALID_IMAGE")])
def test_a_compiler_that_is_newer_than_the_driver(monkeypatch, major, message):
    monkeypatch.setitem(vars(cu), "cuModuleLoadData", lambda cubin: (bindings.CUresult.CUDA_ERROR_INVALID_IMAGE, None))
    monkeypatch.setattr(compiler, "toolchain", lambda: ((major, 0), 0))
    with pytest.raises(nk.CudaError, match=message):
        kernel._module(b"")


def test_a_gpu_that_is_newer_than_the_compiler():
    with pytest.raises(nk.CudaError, match="cannot compile for sm_990"):
        compiler.to_cubin("", 990)
