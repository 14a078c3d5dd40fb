"""Elementwise calls on large host arrays. The thresholds are lowered, so that small arrays count as large."""

import signal
from collections import Counter

import numpy as np
import pytest
from support import LAYOUTS, Placed, filled, races

import nbkern as nk
from nbkern.elementwise import streaming
from nbkern.memory import lanes, pipeline, rearrange
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

MIB = 1 << 20


@pytest.fixture
def chunked(monkeypatch):
    """How many calls have gone through the lanes, and how many parts of calls have not."""
    counts = Counter()
    monkeypatch.setattr(rearrange, "SMALLEST_SHARE", 64)
    monkeypatch.setattr(
        lanes, "schedule", lambda size, fresh, real=lanes.schedule: real(size, fresh) if size > MIB else (3, 1024)
    )
    monkeypatch.setattr(lanes, "_LONGEST_JOB", 4 * MIB)
    for name, size in ("STREAMED_BYTES", 1024), ("CHUNK_BYTES", (100, 400)), ("_SHARE_OF_FREE_MEMORY", 1 << 60):
        monkeypatch.setattr(streaming, name, size)
    for name, kind in ("run_on_lanes", "lanes"), ("_run_whole", "parts"):
        real = getattr(streaming, name)
        monkeypatch.setattr(streaming, name, lambda *given, f=real, k=kind: counts.update([k]) or f(*given))
    return counts


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(-999, 999, shape).astype("f4")


def test_chunks_tile_any_shape():
    random = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(random.choice([1, 2, 3, 7, 300], random.integers(1, 4), p=[0.2, 0.2, 0.3, 0.25, 0.05]).tolist())
        order, most = tuple(random.permutation(len(shape)).tolist()), int(random.integers(20, 700))
        hits = np.zeros([shape[axis] for axis in order], int).transpose(np.argsort(order))
        for key in streaming.chunks(shape, order, most):
            hits[key] += 1
            assert hits[key].size <= most and hits[key].transpose(order).flags.c_contiguous
        assert (hits == 1).all()


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("target", [None, "fortran", "window"])
def test_layouts(chunked, source, target):
    a, b = noise(13, 23), noise(13, 23, seed=1)
    out = target and Placed(0 * a, target, on_device=False)
    got = nk.subtract(Placed(a, source, on_device=False).array, b, out=out and out.array)
    np.testing.assert_array_equal(got, a - b, strict=True)
    assert chunked["lanes"] if source in ("plain", "offset") and not target else chunked["parts"] > 3
    if out:
        assert got is out.array
        out.assert_untouched(outside_only=True)
    else:
        assert got.flags.f_contiguous == (source == "fortran")


def test_unusual_host_arrays(chunked, tmp_path):
    values = noise(9, 41)
    np.save(tmp_path / "values.npy", values)
    fields = np.zeros(values.shape, [("flag", "u1"), ("value", "f4")])
    pinned = nk.pinned_empty(values.shape)
    fields["value"] = pinned[...] = values
    unaligned = np.frombuffer(b"\0" + values.tobytes(), "f4", offset=1).reshape(values.shape)
    for x in values.astype(">f4"), np.load(tmp_path / "values.npy", "r"), fields["value"], unaligned, pinned:
        np.testing.assert_array_equal(nk.add(x, 1), values + 1, strict=True)
        np.testing.assert_array_equal(nk.to_device(x), values, strict=True)
    for out in np.zeros(values.shape, ">f4"), np.load(tmp_path / "values.npy", "r+"), fields["value"], pinned:
        np.testing.assert_array_equal(nk.add(values, 2, out=out), values + 2)
        np.testing.assert_array_equal(nk.to_host(nk.to_device(values), out=out), values)
    assert chunked["lanes"] == 5 and chunked["parts"] > 15


def test_broadcasting_and_mixed_places(chunked):
    x, row, column = noise(3, 5, 70), noise(70, seed=1), noise(5, 1, seed=2)
    np.testing.assert_array_equal(nk.axpy(column, x, row), column * x + row)
    np.testing.assert_array_equal(nk.add(column, row), column + row)
    np.testing.assert_array_equal(nk.add(np.broadcast_to(row, x.shape), 1), row + 1 + 0 * x)
    np.testing.assert_array_equal(nk.bias_add(x, column[:, 0], activation="relu"), np.maximum(x + column, 0))
    np.testing.assert_array_equal(nk.add(row, 1, out=0 * x), row + 1 + 0 * x)
    on_device = nk.to_device(x)
    for got, kind in (nk.add(x, on_device), np.ndarray), (nk.add(on_device, x), nk.Array):
        assert type(got) is kind
        np.testing.assert_array_equal(got, 2 * x)
    np.testing.assert_array_equal(nk.to_device(x, "int16"), x.astype("i2"), strict=True)
    nk.add(on_device[::-1], x, out=on_device)
    np.testing.assert_array_equal(on_device, x[::-1] + x)
    on_device[...] = x[None].astype("f8")
    np.testing.assert_array_equal(on_device, x)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(701,), (67, 3), (5, 11, 7), (3, 3, 50)])
def test_the_lanes_take_runs_all_the_way(chunked, monkeypatch, shape, order):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", (300, 400))
    x, y = noise(*shape).copy(order), noise(*shape, seed=1).astype("i2").copy(order)
    inner = 3 if len(shape) == 1 else noise(*(shape[-1:] if order == "C" else (shape[0], *[1] * (len(shape) - 1))))
    got = nk.fuse(lambda x, y, inner: (x > y, x * inner + y))(x, y, inner)
    np.testing.assert_array_equal(got[0], x > y, strict=True)
    np.testing.assert_array_equal(got[1], x * inner + y, strict=True)
    assert chunked["lanes"] == 1 and chunked["parts"] <= 1


def test_unit_axes_and_a_full_gpu(chunked, monkeypatch):
    x, allocate = noise(20, 30), pipeline.Allocation
    np.testing.assert_array_equal(nk.add(x, x[None]), 2 * x[None], strict=True)
    assert chunked["lanes"] == 1 and chunked["parts"] <= 1
    monkeypatch.setattr(pipeline, "Allocation", lambda size, stream: allocate(size and 1 << 60, stream))
    np.testing.assert_array_equal(nk.add(x, 1), x + 1)
    assert chunked["parts"] > 5


def test_a_job_is_cut_for_ctrl_c(chunked, monkeypatch):
    x = noise(1501)
    monkeypatch.setattr(lanes, "_LONGEST_JOB", 2048)
    np.testing.assert_array_equal(nk.add(x, 1), x + 1)
    monkeypatch.setattr(lanes, "_LONGEST_JOB", 4 * MIB)
    x = noise(2 * MIB + 77)
    assert np.array_equal(nk.to_device(x), x)


def test_several_results(chunked):
    x, on_device = noise(500), nk.empty(500)
    sign, twice = nk.fuse(lambda x: (x > 0, 2 * x))(x, out=(None, on_device))
    np.testing.assert_array_equal(sign, x > 0, strict=True)
    assert twice is on_device and np.array_equal(twice, 2 * x)


def test_out_may_overlap_an_input(chunked):
    x = noise(24, 24)
    for call in (
        lambda m, x: m.add(x, 1, out=x),
        lambda m, x: m.add(x, x.T, out=x),
        lambda m, x: m.add(x[:-1], 1, out=x[1:]),
        lambda m, x: m.add(x, x[0], out=x),
    ):
        call(nk, got := x.copy())
        call(np, want := x.copy())
        np.testing.assert_array_equal(got, want)


def test_bad_input_writes_nothing(chunked):
    out = np.zeros(2000, "i1")
    with pytest.raises(ValueError, match="add: b is 300"):
        nk.add(np.ones(2000, "i1"), 300, out=out)
    assert not out.any()
    assert nk.add(out, 3).tolist() == [3] * 2000


@races
def test_device_operands_are_waited_for(chunked, stall, value):
    for x in filled(0, 400), filled(0, 1):
        stall()
        x += value
        assert (nk.add(np.ones(400, "f4"), x) == value + 1).all()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one that lands in a destructor
@pytest.mark.parametrize("call", [nk.to_device, lambda x: nk.cast(x[:1500], "float64")], ids=["lanes", "pipeline"])
def test_ctrl_c_leaves_the_lanes_usable(chunked, call):
    values = np.arange(4 * MIB, dtype="i4")
    want, before = nk.to_host(call(values)), signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGVTALRM, lambda *given: signal.raise_signal(signal.SIGINT))
    try:
        for delay in np.linspace(0.001, 0.02, 6):
            with pytest.raises(KeyboardInterrupt):
                while True:
                    signal.getitimer(signal.ITIMER_VIRTUAL)[0] or signal.setitimer(signal.ITIMER_VIRTUAL, delay)
                    call(values)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            assert np.array_equal(call(values), want)
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(24 * MIB + 3,), (5001, 4999), (3, 9 * MIB + 1)])
def test_at_full_size(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    whole = nk.to_host(nk.gelu(nk.to_device(x)))
    check(whole.ravel()[::1001], reference.gelu(x.ravel()[::1001]))
    assert np.array_equal(nk.add(x, x[..., :1].ravel()[:1]), x + x.flat[0])
    assert np.array_equal(nk.axpy(2, x, x), 3 * x) and np.array_equal(nk.add(x, x[0]), x + x[0])
    for view in np.s_[...], np.s_[..., ::-2]:
        assert np.array_equal(nk.gelu(x[view]), whole[view])
        assert np.array_equal(nk.gelu(x.astype(">f4")[view].T), whole[view].T)
        assert np.array_equal(nk.to_device(x.astype(">f4")[view]), x[view])
