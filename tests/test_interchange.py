"""Other libraries' arrays, in and out."""

import gc
import weakref

import numpy as np
import pytest
from conftest import SIMULATED
from numba import cuda

import nbkern as nk
from nbkern.dtypes import BY_NAME
from nbkern.memory import dlpack

VALUES = np.arange(24, dtype="f4").reshape(4, 6)


class OnlyInterface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream: array.__dlpack__(stream=stream)


def on_gpu(library):
    if library == "numba":
        return cuda.to_device
    if SIMULATED:
        pytest.skip("needs a GPU")
    module = pytest.importorskip(library)
    return module.asarray if library == "cupy" else lambda values: module.tensor(values, device="cuda")


@pytest.mark.parametrize("library", ["numba", "torch", "cupy"])
def test_device_arrays_are_shared(library):
    x, out = on_gpu(library)(VALUES), on_gpu(library)(0 * VALUES)
    got = nk.add(x[1:, ::2], 1)
    assert type(got) is nk.Array
    np.testing.assert_array_equal(got, VALUES[1:, ::2] + 1)
    for scale in 2, 3:
        assert nk.multiply(x, scale, out=out) is out
        np.testing.assert_array_equal(nk.to_host(out), scale * VALUES)
    np.testing.assert_array_equal(nk.linear(x, out), VALUES @ VALUES.T * 3)
    view = nk.asarray(x)
    view[0] = -1
    assert (nk.to_host(x)[0] == -1).all()
    del x
    on_gpu(library)(0 * VALUES)
    np.testing.assert_array_equal(view[1:], VALUES[1:])


@pytest.mark.parametrize("wrap", [OnlyInterface, OnlyDLPack, OldDLPack])
def test_each_protocol_round_trips(wrap):
    x = nk.to_device(VALUES)
    for key in (...,), (slice(None, None, -2), slice(1, 4)), (1, 2), (slice(0),):
        np.testing.assert_array_equal(np.asarray(nk.add(wrap(x[key]), 1)), VALUES[key] + 1, strict=True)


@pytest.mark.parametrize("dtype", BY_NAME)
def test_dlpack_carries_every_type(dtype):
    x = nk.to_device(VALUES.astype(BY_NAME[dtype]))
    assert dlpack.read("x", x.T.__dlpack__(max_version=(1, 1))) == (x.address, x.T.layout, False)
    assert hasattr(x, "__cuda_array_interface__") == (BY_NAME[dtype].type.__module__ == "numpy")


def test_a_capsule_keeps_the_array_until_it_is_dropped():
    x = nk.zeros(3)
    alive, capsule = weakref.ref(x), x.__dlpack__()
    del x
    assert alive() is not None
    del capsule
    gc.collect()
    assert alive() is None


def test_dlpack_copies():
    x = nk.to_device(VALUES)
    assert dlpack.read("x", x.__dlpack__(copy=True)).address != x.address
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), VALUES)


def test_refused_arrays():
    x = nk.zeros(4)
    with pytest.raises(ValueError, match="add: out is read-only"):
        nk.add(x, 1, out=OnlyInterface(x, data=(x.address, True)))
    with pytest.raises(ValueError, match="add: a is byte-swapped or not aligned"):
        nk.add(OnlyInterface(x[:3], data=(x.address + 1, False)), 1)
    with pytest.raises(TypeError, match="add: a's type is '<c8'"):
        nk.add(OnlyInterface(x[:2], typestr="<c8"), 1)
    with pytest.raises(TypeError, match="asarray: x is a ndarray on the host"):
        nk.asarray(VALUES)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_tensors(place):
    torch = pytest.importorskip("torch")
    x = torch.tensor(VALUES, dtype=torch.bfloat16, device=place, requires_grad=True)
    got = nk.multiply(x.T, 2)
    assert (type(got), got.dtype.name) == (np.ndarray if place == "cpu" else nk.Array, "bfloat16")
    np.testing.assert_array_equal(np.asarray(got, float), 2 * VALUES.T)
    out = torch.zeros(4, 6, dtype=torch.float16, device=place)
    assert nk.cast(x, torch.float16, out=out) is out
    assert out.tolist() == VALUES.tolist()
    assert nk.relu(x[:0]).shape == (0, 6)
    with pytest.raises(TypeError, match="relu: x is a torch.sparse_coo tensor"):
        nk.relu(out.to_sparse())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "bool"])
def test_torch_reads_an_array(dtype):
    torch = pytest.importorskip("torch")
    values = (VALUES % 8).astype(BY_NAME[dtype])
    tensor = torch.from_dlpack(nk.to_device(values).T)
    assert tensor.dtype == getattr(torch, dtype)
    assert tensor.float().tolist() == values.T.astype(float).tolist()


@pytest.mark.gpu
def test_cupy_and_numba_read_an_array():
    cupy, x = pytest.importorskip("cupy"), nk.to_device(VALUES)[::-1]
    for got in cupy.asarray(x).get(), cupy.from_dlpack(x).get(), cuda.as_cuda_array(x[::-1]).copy_to_host()[::-1]:
        np.testing.assert_array_equal(got, VALUES[::-1])
    assert nk.asarray(cupy.asarray(VALUES.astype(BY_NAME["bfloat16"]))).dtype.name == "bfloat16"


@pytest.mark.gpu
def test_torch_work_on_a_side_stream_is_waited_for():
    torch = pytest.importorskip("torch")
    x, out = torch.zeros(2, 1000, device="cuda")
    for value in 1, 2, 3:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            nk.add(x, 1, out=out)
            assert out.sum().item() == 1000 * (value + 1)
