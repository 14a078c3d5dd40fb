"""Transfers: direct, pinned and over the lanes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import LAYOUTS, Placed

import nbkern as nk
from nbkern.memory import host_pool, lanes
from nbkern.memory.layout import dense_layout

MIB = 1 << 20


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


@pytest.fixture
def many_lanes(monkeypatch):
    monkeypatch.setattr(lanes.os, "sched_getaffinity", lambda process: range(16))


@pytest.mark.parametrize("size", [0, 1, MIB, MIB + 1, 2 * MIB + 77, 8 * MIB, 33 * MIB - 1, 130 * MIB + 5])
@pytest.mark.parametrize("offset", [0, 3])
def test_round_trip(many_lanes, size, offset):
    values, device, back = noise(size + offset)[offset:], nk.zeros(size + 8, "uint8"), np.zeros(size + 8, np.uint8)
    assert np.array_equal(nk.to_host(nk.to_device(values)), values)
    inside = slice(offset, offset + size)
    nk.to_device(values, out=device[inside])
    nk.to_host(device[inside], out=back[inside])
    want = np.pad(values, (offset, 8 - offset))
    assert np.array_equal(back, want)
    assert np.array_equal(device, want)


@pytest.mark.parametrize("host_layout", LAYOUTS)
@pytest.mark.parametrize("device_layout", LAYOUTS)
def test_layouts(host_layout, device_layout):
    values = noise(70).astype("f2").reshape(7, 10)
    device, back = Placed(0 * values, device_layout), Placed(0 * values, host_layout, on_device=False)
    nk.to_device(Placed(values, host_layout, on_device=False).array, out=device.array)
    nk.to_host(device.array, out=back.array)
    np.testing.assert_array_equal(back.array, values)
    device.assert_untouched(outside_only=True)
    back.assert_untouched(outside_only=True)


def test_axis_order_is_kept():
    values = noise(120).reshape(2, 3, 4, 5).transpose(2, 0, 3, 1)
    assert nk.to_device(values).strides == nk.to_host(nk.to_device(values)).strides == values.strides
    assert nk.to_device(values[::-1, :, ::2]).strides == values[::-1, :, ::2].copy("K").strides


def test_unusual_host_arrays(tmp_path):
    values = np.arange(12, dtype="f4").reshape(3, 4)
    np.save(tmp_path / "values.npy", values)
    fields = np.zeros(values.shape, [("flag", "u1"), ("value", "f4")])
    fields["value"] = values
    unaligned = np.frombuffer(b"\0" + values.tobytes(), "f4", offset=1).reshape(3, 4)
    for x in values.astype(">f4"), np.load(tmp_path / "values.npy", "r"), fields["value"], unaligned, values.tolist():
        np.testing.assert_array_equal(nk.to_device(x), values)
        np.testing.assert_array_equal(nk.add(x, 1), values + 1)
    for out in np.zeros((3, 4), ">f4"), fields["value"]:
        np.testing.assert_array_equal(nk.add(nk.to_device(values), 2, out=out), values + 2)


def test_to_device_converts_and_always_copies():
    x = nk.to_device([1.5, 300.0], "bfloat16")
    assert (type(x), x.dtype.name) == (nk.Array, "bfloat16")
    nk.to_device(x)[0] = 0
    np.testing.assert_array_equal(np.asarray(x, float), [1.5, 300])
    assert nk.to_device(2.5).item() == 2.5


def test_wrong_places_and_types():
    with pytest.raises(TypeError, match="to_device: out is on the host"):
        nk.to_device(np.ones(2), out=np.ones(2))
    with pytest.raises(TypeError, match="to_host: out is on the device"):
        nk.to_host(nk.zeros(2), out=nk.zeros(2))
    with pytest.raises(TypeError, match="to_device: out has type float32; the result has type float64"):
        nk.to_device(np.ones(2), out=nk.zeros(2))


@pytest.mark.parametrize("size", [100, 16 * MIB])
def test_pinned_memory_is_not_staged(monkeypatch, size):
    monkeypatch.setattr(lanes, "_over_lanes", None)
    source, back = nk.pinned_empty(size, "uint8"), nk.pinned_empty(size, "uint8")
    source[:] = noise(size)
    assert np.array_equal(nk.to_host(nk.to_device(source), out=back), noise(size))


def keep_the_gpu_busy():
    if not nk.device_info().simulated:
        nk.matmul(nk.zeros((4096, 4096)), nk.zeros((4096, 4096)))


@pytest.mark.parametrize("size", [100, MIB // 2, 4 * MIB, 40 * MIB])
@pytest.mark.parametrize("allocate", [np.empty, nk.pinned_empty])
def test_the_source_may_be_reused_at_once(size, allocate):
    source = allocate(size, "uint8")
    source[:] = noise(size)
    keep_the_gpu_busy()
    device = nk.to_device(source)
    source[:] = 0
    del source
    allocate(size, "uint8")[:] = 1
    assert np.array_equal(device, noise(size))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [3 * MIB, 64 * MIB])
def test_lanes_are_ordered_with_kernels(size):
    first, second = noise(size, 1), noise(size, 2)
    x, before = nk.to_device(first), nk.empty(size, "uint8")
    for _ in range(2):
        keep_the_gpu_busy()
        nk.copy(x, out=before)
        nk.to_device(second, out=x)
        x += 1
        assert np.array_equal(x, second + 1)
        assert np.array_equal(before, first)
        nk.to_device(first, out=x)


def test_threads_share_the_lanes(many_lanes):
    def round_trips(seed):
        values = noise(3 * MIB + seed, seed)
        return all(np.array_equal(nk.to_device(values), values) for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trips, range(4)))


def test_results_come_from_a_pool_but_never_while_in_use():
    nk.empty_cache()
    x = nk.to_device(noise(4 * MIB))
    first = nk.to_host(x)
    address, view = first.ctypes.data, first[5:]
    del first
    second = nk.to_host(nk.zeros(4 * MIB, "uint8"))
    assert np.array_equal(view, noise(4 * MIB)[5:])
    del view
    assert nk.to_host(x).ctypes.data == address
    assert not second.any()
    nk.empty_cache()
    assert host_pool.pageable.idle_bytes == 0


@pytest.mark.parametrize("pool", [host_pool.pageable, host_pool.pinned], ids=["pageable", "pinned"])
def test_pools_are_bounded(monkeypatch, pool):
    nk.empty_cache()
    monkeypatch.setattr(pool, "idle_limit", 20 * MIB)
    pinned_before = host_pool.PinnedMemory.in_use()
    for size in range(2, 26):
        pool.empty(dense_layout((size * MIB,), np.dtype("u1")))
        assert 0 < pool.idle_bytes <= 20 * MIB
    assert host_pool.PinnedMemory.in_use() - pinned_before <= 20 * MIB
