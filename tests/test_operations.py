"""The rules that hold for every operation, checked for each record."""

import numpy as np
import pytest
from records import RECORDS
from support import LAYOUTS, Placed, bits, map_arrays

import nbkern as nk
from nbkern.dtypes import BY_NAME, FP8
from nbkern.reference.accuracy import check

each_record = pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
each_type = pytest.mark.parametrize(
    ("record", "dtype"), [pytest.param(r, dtype, id=f"{r.name}-{dtype}") for r in RECORDS for dtype in r.dtypes]
)
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 6e4, -6e4, 100, -100, 1e-3, 1.0, -1.0]


def verify(got, want):
    got = np.asarray(got)
    if got.dtype in FP8:
        np.testing.assert_array_equal(bits(got), bits(want))
    else:
        check(got, np.asarray(want).astype(got.dtype) if got.dtype.kind in "iub" else want)


def main_sample(record, dtype="float32"):
    args, keywords = record.samples[0].draw(record, dtype)
    return args, keywords, np.asarray(record.reference(*args, **keywords))


def call(record, arguments, **more):
    return record.function(*arguments[0], **arguments[1], **more)


@each_type
def test_matches_reference(record, dtype):
    for seed, sample in enumerate(record.samples):
        args, keywords = sample.draw(record, dtype, seed)
        if dtype == "bool" and any(type(each) is int for each in args):
            continue
        got = call(record, map_arrays(nk.to_device, args, keywords))
        assert type(got) is nk.Array
        assert got.dtype == record.result_type(BY_NAME[dtype])
        verify(got, record.reference(*args, **keywords))


@each_record
def test_in_a_graph(record):
    args, keywords, want = main_sample(record)
    uploads = []

    def blank(values):
        uploads.append((values, nk.zeros(values.shape, values.dtype)))
        return uploads[-1][1]

    arguments = map_arrays(blank, args, keywords)
    with nk.Graph() as graph:
        got = call(record, arguments)
    for values, recorded in uploads:
        nk.to_device(values, out=recorded)
    graph.replay()
    verify(got, want)


@each_record
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("on_device", [True, False], ids=["device", "host"])
def test_input_layouts(record, layout, on_device):
    args, keywords, want = main_sample(record)
    placed = []

    def place(values):
        placed.append(Placed(values, layout, on_device))
        return placed[-1].array

    got = call(record, map_arrays(place, args, keywords))
    assert type(got) is (nk.Array if on_device else np.ndarray)
    verify(got, want)
    for each in placed:
        each.assert_untouched()


@each_record
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("on_device", [True, False], ids=["device", "host"])
def test_out_is_all_that_is_written(record, layout, on_device):
    args, keywords, want = main_sample(record, "bfloat16")
    out = Placed(np.full(want.shape, np.nan, record.result_type(BY_NAME["bfloat16"])), layout, on_device)
    assert call(record, map_arrays(nk.to_device, args, keywords), out=out.array) is out.array
    verify(out.array, want)
    out.assert_untouched(outside_only=True)


@each_record
def test_broadcast_and_read_only_inputs(record):
    args, keywords, _ = main_sample(record)
    args, keywords = map_arrays(lambda x: np.broadcast_to(x[:1], x.shape), args, keywords)
    verify(call(record, (args, keywords)), record.reference(*args, **keywords))


@each_record
@pytest.mark.parametrize("shift", [0, 1, -5, "reversed"])
@pytest.mark.parametrize("on_device", [True, False], ids=["device", "host"])
def test_out_may_overlap_an_input(record, shift, on_device):
    args, keywords, want = main_sample(record)
    first = next(i for i, each in enumerate(args) if isinstance(each, np.ndarray))
    values, buffer = args[first], np.zeros(1000, np.float32)
    buffer[8 : 8 + values.size] = values.ravel()
    buffer = nk.to_device(buffer) if on_device else buffer
    out = buffer[8 : 8 + want.size][::-1] if shift == "reversed" else buffer[8 + shift : 8 + shift + want.size]
    others, keywords = map_arrays(nk.to_device, args, keywords)
    others[first], out = buffer[8 : 8 + values.size].reshape(values.shape), out.reshape(want.shape)
    call(record, (others, keywords), out=nk.empty(want.shape))  # so that the overlap meets a cached plan
    verify(call(record, (others, keywords), out=out), want)


@each_record
def test_repeated_calls_give_the_same_bits(record):
    args, keywords, want = main_sample(record)
    arguments, out = map_arrays(nk.to_device, args, keywords), nk.empty(want.shape)
    first = call(record, arguments)
    for more in {}, {"out": out}, {"out": out}:
        out[...] = np.nan
        np.testing.assert_array_equal(bits(call(record, arguments, **more)), bits(first))


@each_record
@pytest.mark.parametrize("on_device", [True, False], ids=["device", "host"])
def test_empty_arrays(record, on_device):
    args, keywords, _ = main_sample(record)
    rows = next(each for each in args if isinstance(each, np.ndarray)).shape[0]
    args, keywords = map_arrays(lambda x: x[:0] if x.ndim > 1 and len(x) == rows else x, args, keywords)
    got = call(record, map_arrays(nk.to_device if on_device else np.asarray, args, keywords))
    assert got.size == 0
    assert got.shape == record.reference(*args, **keywords).shape


@each_record
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_nan_and_infinity(record, dtype):
    random = np.random.default_rng(1)

    def spike(values):
        count = 1 if record.name in ("matmul", "linear", "conv2d", "patch_embed") else min(values.size, 60)
        spiked = values.copy()
        spiked.flat[random.permutation(values.size)[:count]] = np.resize(SPECIAL[random.integers(2) :], count)
        return spiked

    for sample in record.samples[0], record.samples[-1]:
        args, keywords = map_arrays(spike, *sample.draw(record, dtype))
        with np.errstate(all="ignore"):
            verify(call(record, (args, keywords)), record.reference(*args, **keywords))


@each_record
def test_bad_arguments(record):
    for exception, words, sample in record.bad:
        with pytest.raises(exception, match=f"{record.name}: .*{words}"):
            call(record, sample.draw(record, "float32"))


@each_record
@pytest.mark.parametrize("dtype", [object, complex, "U1"])
def test_unknown_types(record, dtype):
    args, keywords, _ = main_sample(record)
    with pytest.raises(TypeError, match=f"{record.name}: .*it takes one of float32"):
        call(record, map_arrays(lambda x: x.astype(dtype), args, keywords))


@each_record
def test_bad_out(record):
    args, keywords, want = main_sample(record)
    arguments, frozen = map_arrays(nk.to_device, args, keywords), np.zeros(want.shape, np.float32)
    frozen.flags.writeable = False
    wrong_shape = Placed(np.zeros((*want.shape[:-1], want.shape[-1] + 1), np.float32))
    wrong_type = Placed(np.zeros(want.shape, np.float16))
    for exception, words, out in [
        (ValueError, "has shape", wrong_shape.array),
        (TypeError, "has type float16", wrong_type.array),
        (ValueError, "is read-only", frozen),
        (ValueError, "overlaps itself", nk.zeros(want.shape).restrided(want.shape, (4 * (want.ndim > 1),) * want.ndim)),
        (ValueError, "overlaps itself", np.lib.stride_tricks.as_strided(frozen.copy(), strides=(0,) * want.ndim)),
        (TypeError, "is a list", frozen.tolist()),
    ]:
        with pytest.raises(exception, match=rf"{record.name}: out(\[1\])? {words}"):
            call(record, arguments, out=out)
    wrong_shape.assert_untouched()
    wrong_type.assert_untouched()
