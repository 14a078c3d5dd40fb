"""Other libraries' arrays, in and out."""

import contextlib
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import SIMULATED
from numba import cuda
from support import filled, holds_only, races

import nbkern as nk
from nbkern.dtypes import BY_NAME
from nbkern.memory import dlpack
from nbkern.memory.interchange import viewer
from nbkern.runtime import holds
from nbkern.runtime.context import current
from nbkern.runtime.driver import cu
from nbkern.runtime.streams import OwnedHandle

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


def flags_and_version(capsule):
    managed = dlpack._open(capsule)[1]
    return managed and (managed.flags, managed.major, managed.minor)


def test_dlpack_versions_and_flags():
    x = nk.to_device(VALUES)
    readonly = nk.asarray(OnlyInterface(x, data=(x.address, True)))
    assert [flags_and_version(x.__dlpack__(max_version=each)) for each in (None, (0, 8))] == [None, None]
    assert flags_and_version(x.__dlpack__(max_version=(2, 0))) == (0, 1, 1)
    assert flags_and_version(readonly.__dlpack__(max_version=(1, 0))) == (1, 1, 1)
    assert flags_and_version(readonly.__dlpack__(max_version=(1, 0), copy=True)) == (2, 1, 1)
    assert readonly[1:].__cuda_array_interface__["data"][1]
    with pytest.raises(BufferError):
        readonly.__dlpack__()
    with pytest.raises(BufferError, match="cannot be shared with device"):
        x.__dlpack__(dl_device=(dlpack.CUDA, 5))
    with pytest.raises(ValueError, match="stream is -2"):
        x.__dlpack__(stream=-2)


class Described:
    """A producer whose capsule has other values in some fields."""

    def __init__(self, array, flags=0, major=1, place=None, **fields):
        self.capsule = array.__dlpack__(max_version=(1, 1))
        tensor, managed = dlpack._open(self.capsule)
        managed.flags, managed.major = flags, major
        for name, value in fields.items():
            setattr(tensor, name, value)
        self.__dlpack__, self.__dlpack_device__ = lambda **given: self.capsule, lambda: place or (dlpack.CUDA, 0)


def test_dlpack_offsets_and_absent_strides():
    x = nk.to_device(VALUES)
    given = Described(x[1:], data=x.address, byte_offset=x.strides[0], strides=None)
    np.testing.assert_array_equal(nk.add(given, 1), VALUES[1:] + 1)


def test_a_producers_copy_is_not_written():
    x = nk.to_device(VALUES)
    np.testing.assert_array_equal(nk.add(Described(x, flags=2), 1), VALUES + 1)
    with pytest.raises(ValueError, match="add: out is read-only"):
        nk.add(x, 1, out=Described(x, flags=2))


def test_managed_memory_belongs_to_no_one_gpu(monkeypatch):
    x = nk.to_device(VALUES)
    managed, plain = Described(x, place=(dlpack.CUDA_MANAGED, 0)), Described(x)
    stream = current().stream
    with monkeypatch.context() as patch:
        patch.setattr(stream.device, "index", 1)
        assert viewer(Described)("x", managed, stream).address == x.address
        with pytest.raises(ValueError, match="x is on GPU 0, and this thread is using GPU 1"):
            viewer(Described)("x", plain, stream)


def test_refused_capsules():
    x = nk.zeros(4)
    for given, message in (
        (Described(x, major=2), "uses DLPack 2.1"),
        (Described(x, lanes=2), "has DLPack type"),
        (Described(x, place=(10, 0)), "is on DLPack device type 10"),
    ):
        with pytest.raises(TypeError, match=f"relu: x {message}"):
            nk.relu(given)
    used = Described(x, place=(dlpack.CPU, 0))
    used.capsule = VALUES.__dlpack__(max_version=(1, 0))
    np.from_dlpack(used)
    for capsule in used.capsule, None:
        used.capsule = capsule
        with pytest.raises(TypeError, match="relu: x's __dlpack__ gave .*; it takes a DLPack capsule that has not"):
            nk.relu(used)


@pytest.mark.parametrize("left_out", [("stream",), ("stream", "strides")])
def test_interfaces_from_before_version_3(left_out):
    given = OnlyInterface(nk.to_device(VALUES), version=2, mask=None)
    for name in left_out:
        del given.__cuda_array_interface__[name]
    np.testing.assert_array_equal(nk.add(given, 1), VALUES + 1)
    with pytest.raises(TypeError, match="add: a is a masked array"):
        nk.add(OnlyInterface(given.array, mask=given), 1)


def test_a_view_outlives_the_thread_whose_default_stream_it_names():
    """Handle 2 is another stream on each thread, and the legacy stream is ordered with them all."""
    view = nk.asarray(OnlyInterface(nk.zeros(4), stream=2))
    assert [now(0) for now in view.owner.sharers] == [1]


@races
def test_the_stream_that_the_interface_names_stays_ordered(stall, value):
    x = filled(0)
    unknown = nk.Array(x.address, x.layout, nk.empty(0).owner)
    with nk.stream():
        stall()
        x += value
        assert x.__cuda_array_interface__["stream"] == 1
    assert holds_only(unknown, value)
    with nk.stream():
        stall()
        x += 10
    assert holds_only(unknown, value + 10)


def test_a_consumers_stream_is_remembered_once():
    x, side = nk.zeros(3), OwnedHandle()
    x.readonly = True
    for _ in range(5):
        x.__dlpack__(stream=side.handle, max_version=(1, 0))
    assert len(x.owner.users) == 2


def test_waiting_for_a_lost_stream_does_not_block_a_recording():
    x, exported, side = filled(1), filled(2), OwnedHandle()
    exported.__dlpack__(stream=side.handle)
    with ThreadPoolExecutor(1) as pool:
        with nk.Graph():
            waiting = pool.submit(holds_only, exported, 2)
            time.sleep(0.05)
            x.__cuda_array_interface__  # noqa: B018  # takes the lock
            assert not waiting.done()
        assert waiting.result()


@pytest.mark.parametrize("stream", ["none", "legacy", "other"])
@races
def test_a_dlpack_consumer_waits_and_is_waited_for(stall, stream, value):
    x, other = filled(0), nk.stream()
    with nk.stream():
        stall()
        x += value
    with other as s:
        pass
    capsule = x.__dlpack__(stream={"none": None, "legacy": 1, "other": int(s.handle)}[stream])
    # The consumer's view, of which nbkern knows nothing.
    unknown = nk.Array(x.address, x.layout, nk.empty(0).owner)
    with other if stream == "other" else contextlib.nullcontext():
        first = unknown + 0
        stall()
        second = unknown + 0
    del capsule
    with nk.stream():
        x[...] = -1
        assert holds_only(x, -1)
    assert holds_only(first, value) and holds_only(second, value)


@pytest.mark.parametrize("export", [lambda x: x.__dlpack__(stream=-1), lambda x: x.__cuda_array_interface__])
@races
def test_exported_memory_is_not_reused_while_any_stream_needs_it(stall, export, value):
    x = filled(value)
    export(x)
    nk.synchronize()
    with nk.stream():
        stall()
        seen = nk.Array(x.address, x.layout, nk.empty(0).owner) + 0
    del x
    others = [nk.zeros(size) for size in (64, 63, 64)]
    assert holds_only(seen, value) and holds_only(others[0], 0)


class Foreign:
    """Another library's array, over memory of nbkern's that nbkern does not know it by."""

    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = {
            "shape": array.shape, "typestr": "<f4", "data": (array.address, False), "stream": stream, "version": 3,
        }  # fmt: skip


@pytest.mark.parametrize("wrap", [lambda x: x, nk.asarray], ids=["direct", "asarray"])
@races
def test_the_stream_that_an_interface_names_is_ordered_both_ways(stall, wrap, value):
    x, out, theirs = filled(0), filled(0), nk.stream()
    with theirs as s:
        given, target = (wrap(Foreign(each, int(s.handle))) for each in (x, out))
        stall()
        x += value
    with nk.stream():
        nk.add(given, 1, out=target)
    with theirs:
        assert holds_only(out, value + 1)
    with nk.stream():
        stall()
        nk.add(given, 2, out=target)
    with theirs:
        assert holds_only(out, value + 2)


@cuda.jit
def fill(arrays, value):
    for x in arrays:
        x[cuda.grid(1)] = value


@races
def test_a_users_kernel_on_a_foreign_array(stall, value):
    x, own = Foreign(filled(0), None), filled(0)
    with nk.stream() as s:
        stall()
        fill[1, 64, s]((nk.asarray(x), own), value)
    assert holds_only(x, value) and holds_only(own, value) and not own.owner.exported


def test_a_foreign_array_is_held_until_its_work_is_done_and_no_longer(stall):
    for finish in nk.synchronize, lambda: (s.synchronize(), cu.cuCtxSynchronize()):
        x, dropped = Foreign(filled(1), None), threading.Event()
        weakref.finalize(x, dropped.set)
        assert holds_only(nk.relu(x), 1)
        with nk.stream() as s:
            stall(1000)
            nk.relu(x)
        del x
        assert not dropped.wait(0.03)
        finish()
        assert dropped.wait(20)


def test_only_so_much_is_held(stall, monkeypatch):
    monkeypatch.setattr(holds, "_SHARE_OF_MEMORY", nk.device_info().total_memory // 1024)
    alive = weakref.WeakSet()
    for _ in range(12):
        alive.add(x := Foreign(nk.zeros(64), None))
        stall(5)
        nk.relu(x)
        assert len(alive) <= 6
