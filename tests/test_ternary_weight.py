"""Making a TernaryWeight, and getting it back out."""

import base64
import copy
import itertools
import pickle
import struct
import sys

import numpy as np
import pytest
from conftest import SIMULATED
from support import LAYOUTS, Placed, noise, ternary, ternary_blocks

import nbkern as nk
from nbkern import TernaryWeight
from nbkern.dtypes import BY_NAME
from nbkern.linalg.ternary.weight import load_weight

FORMATS = ["tq2_0_g128", "tq2_0_g128_soa", "q2_0_g128", "tq2_0"]
N, K = (19, 256) if SIMULATED else (1003, 2816)


def assert_holds(weight, matrix):
    assert weight.shape == matrix.shape
    np.testing.assert_array_equal(weight.dequantize(), matrix)


# Two rows of one block, with scales 1.5 and -0.25. The first has codes 0, 1, 2, 2, and in the end 1, 1, 0, 2.
FIRST, SECOND = b"\xa4" + b"\x55" * 30 + b"\x85", b"\x55\x56" + b"\x55" * 30
ONE_AND_A_HALF, MINUS_A_QUARTER = b"\x00\x3e", b"\x00\xb4"
WRITTEN = {
    "tq2_0_g128": FIRST + ONE_AND_A_HALF + SECOND + MINUS_A_QUARTER,
    "tq2_0_g128_soa": ONE_AND_A_HALF + MINUS_A_QUARTER + FIRST + SECOND,
    "q2_0_g128": ONE_AND_A_HALF + FIRST + MINUS_A_QUARTER + SECOND,
}
MEANT = np.zeros((2, 128), "f4")
MEANT[0, [0, 2, 3, 126, 127]], MEANT[1, 4] = [-1.5, 1.5, 1.5, -1.5, 1.5], -0.25


@pytest.mark.parametrize("format", WRITTEN)
def test_bytes_as_the_layout_gives_them(format):
    weight = TernaryWeight.from_blocks(WRITTEN[format], (2, 128), format)
    assert_holds(weight, MEANT)
    assert {each: weight.to_blocks(each).tobytes() for each in WRITTEN} == WRITTEN
    assert_holds(TernaryWeight.from_blocks(WRITTEN[format], (1, 256), format), MEANT.reshape(1, 256))


def test_the_bytes_of_tq2_0():
    codes, meant = bytearray(b"\x55" * 64), np.zeros((1, 256), "f4")
    codes[1], codes[63] = 0b01_00_01_10, 0b10_01_01_01
    meant[0, [1, 65, 255]] = 1.5, -1.5, 1.5
    weight = TernaryWeight.from_blocks(codes + ONE_AND_A_HALF, (1, 256), "tq2_0")
    assert_holds(weight, meant)
    assert weight.to_blocks("tq2_0").tobytes() == codes + ONE_AND_A_HALF


@pytest.mark.parametrize("format", FORMATS)
def test_code_three(format):
    matrix = np.zeros((3, 256), "f4")
    matrix[:, ::2] = 1
    data = TernaryWeight.from_blocks(ternary_blocks(matrix), (3, 256)).to_blocks(format)
    changed = data.copy()
    changed[-20] |= 0b11
    if format in ("q2_0_g128", "tq2_0"):
        with pytest.raises(ValueError, match=rf"\+2.* row 2, .* not in the format '{format}'"):
            TernaryWeight.from_blocks(changed, (3, 256), format)
    else:
        data[-20] -= 1
        np.testing.assert_array_equal(TernaryWeight.from_blocks(changed, (3, 256), format).to_blocks(format), data)


@pytest.mark.parametrize("format", FORMATS)
def test_round_trips(format):
    matrix = ternary(N, K, block=256)
    data = TernaryWeight.from_blocks(ternary_blocks(matrix), (N, K)).to_blocks(format)
    assert (type(data), data.dtype, data.ndim) == (np.ndarray, np.uint8, 1)
    assert_holds(TernaryWeight.from_blocks(data, [N, K], format=format), matrix)


def test_any_kind_of_bytes():
    data = WRITTEN["tq2_0_g128"]
    array = np.frombuffer(data, "u1").reshape(2, 34)
    placed = [Placed(array, layout, where).array for layout in ("offset", "fortran") for where in (False, True)]
    for each in bytearray(data), memoryview(data), array.view("i1"), *placed:
        assert TernaryWeight.from_blocks(each, (2, 128)).to_blocks().tobytes() == data


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_a_ternary_matrix_is_kept(dtype):
    matrix = ternary(5 if SIMULATED else N, K)
    matrix[0, :128], matrix[1, :128] = 0, np.sign(matrix[1, :128]) * 65504
    matrix[2, :128], matrix[3, 1:128] = np.sign(matrix[2, :128]) * 2**-24, 0
    weight = TernaryWeight.quantize(matrix.astype(dtype))
    assert_holds(weight, matrix)
    assert (weight.nbytes, weight.device) == (matrix.size // 128 * 34, 0)
    assert repr(weight) == f"nbkern.TernaryWeight(shape={matrix.shape})"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantize_takes_any_strides(layout):
    matrix = np.sign(ternary(3, 256))
    for dtype, on_device in ("bfloat16", True), ("int8", False):
        assert_holds(TernaryWeight.quantize(Placed(matrix.astype(BY_NAME[dtype]), layout, on_device).array), matrix)


def test_no_codes_fit_better():
    """Against every choice of codes, on blocks with six weights each."""
    matrix, few = np.zeros((12, 128), "f4"), noise((12, 6)) ** 3
    matrix[:, 5::21] = few
    codes = np.array([each for each in itertools.product((-1, 0, 1), repeat=6) if any(each)])
    least = (few**2).sum(1) - ((few @ codes.T) ** 2 / (codes**2).sum(1)).max(1)
    errors = ((nk.to_host(TernaryWeight.quantize(matrix).dequantize()) - matrix) ** 2).sum(1)
    np.testing.assert_array_less(errors, least + 1e-6 * (few**2).sum(1))


def test_no_threshold_fits_noise_better():
    blocks = noise((4 if SIMULATED else 5000, 128))
    sizes = -np.sort(-np.abs(blocks), 1).astype(float)
    least = (sizes**2).sum(1) - (sizes.cumsum(1) ** 2 / np.arange(1, 129)).max(1)
    errors = ((nk.to_host(TernaryWeight.quantize(blocks).dequantize()) - blocks) ** 2).sum(1)
    np.testing.assert_allclose(errors, least, 1e-4)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_dequantize(dtype):
    matrix = ternary(3, 128)
    weight, want = TernaryWeight.from_blocks(ternary_blocks(matrix), (3, 128)), matrix.astype(BY_NAME[dtype])
    assert isinstance(weight.dequantize(dtype), nk.Array)
    for layout, on_device in ("plain", True), ("offset", True), ("fortran", False):
        out = Placed(np.zeros_like(want), layout, on_device)
        assert weight.dequantize(dtype, out=out.array) is out.array
        out.assert_untouched(outside_only=True)
        np.testing.assert_array_equal(np.asarray(out.array), want)


@pytest.mark.parametrize("shape", [(0, 256), (3, 0)])
def test_empty_weights(shape):
    weight = pickle.loads(pickle.dumps(TernaryWeight.quantize(np.zeros(shape))))
    assert (weight.dequantize().shape, weight.nbytes, weight.to_blocks("tq2_0").size) == (shape, 0, 0)
    x, bias = noise((2, shape[1])), noise(shape[0])
    np.testing.assert_array_equal(nk.linear(x, weight, bias), np.tile(bias, (2, 1)))


def test_pickles_and_copies():
    weight = TernaryWeight.from_blocks(WRITTEN["tq2_0_g128"], (2, 128))
    assert_holds(pickle.loads(pickle.dumps(weight)), MEANT)
    assert_holds(copy.deepcopy(weight), MEANT)


def test_a_stored_pickle_opens():
    stored = """
        gASVCAEAAAAAAACMHG5ia2Vybi5saW5hbGcudGVybmFyeS53ZWlnaHSUjAtsb2FkX3dlaWdodJSTlEsBSwJLgIaUjBZudW1weS5f
        Y29yZS5tdWx0aWFycmF5lIwMX3JlY29uc3RydWN0lJOUjAVudW1weZSMB25kYXJyYXmUk5RLAIWUQwFilIeUUpQoSwFLRIWUaAeM
        BWR0eXBllJOUjAJ1MZSJiIeUUpQoSwOMAXyUTk5OSv////9K/////0sAdJRiiUNEpFVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVV
        VVVVVYUAPlVWVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVALSUdJRih5RSlC4=
    """
    assert_holds(pickle.loads(base64.b64decode(stored)), MEANT)
    with pytest.raises(ValueError, match="format 2"):
        load_weight(2)


def with_one(value, dtype="f4"):
    matrix = np.zeros((3, 256), dtype)
    matrix[1, 200] = value
    return matrix


def plain(data=WRITTEN["tq2_0_g128"], shape=(2, 128), format="tq2_0_g128"):
    return TernaryWeight.from_blocks(data, shape, format)


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "67 bytes; tq2_0_g128 takes 68", lambda: plain(bytes(67))),
        (ValueError, r"\(2, 100\).* multiple of 128", lambda: plain(shape=(2, 100))),
        (ValueError, r"\(256,\); it takes \(N, K\)", lambda: plain(shape=256)),
        (ValueError, "format is 'q4'; it takes 'tq2_0_g128'", lambda: plain(format="q4")),
        (ValueError, "K is 128; tq2_0 takes a multiple of 256", lambda: plain(format="tq2_0")),
        (ValueError, "not finite, in the block at row 1", lambda: plain(bytes(66) + b"\x00\xfc")),
        (ValueError, "not finite.* format 'tq2_0_g128'", lambda: plain(bytes(66) + b"\x01\x7e")),
        (TypeError, "data is a str", lambda: plain("weights.bin")),
        (TypeError, "data has type float32", lambda: plain(np.zeros(17, "f4"))),
        (ValueError, "NaN or an infinity .* row 1, from column 128", lambda: TernaryWeight.quantize(with_one(np.nan))),
        (ValueError, "NaN or an infinity", lambda: TernaryWeight.quantize(with_one(-np.inf))),
        (ValueError, "row 1, from column 128 overflows float16", lambda: TernaryWeight.quantize(with_one(7e4))),
        (ValueError, "overflows float16", lambda: TernaryWeight.quantize(with_one(1e300, "f8"))),
        (ValueError, "multiple of 128", lambda: TernaryWeight.quantize(np.zeros((2, 64)))),
        (ValueError, "K is 128; tq2_0", lambda: plain().to_blocks("tq2_0")),
        (ValueError, "two neighbouring scales differ, at row 0", lambda: plain(shape=(1, 256)).to_blocks("tq2_0")),
        (TypeError, "dtype is int8", lambda: plain().dequantize("int8")),
        (TypeError, "comes from TernaryWeight.quantize", lambda: TernaryWeight(MEANT)),
    ],
)
def test_bad_input(error, words, call):
    with pytest.raises(error, match=words):
        call()


def test_making_one_is_refused_in_a_graph():
    matrix = nk.to_device(MEANT)
    with pytest.raises(ValueError, match="call it before"), nk.Graph():
        TernaryWeight.quantize(matrix)


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


def test_tq2_0_agrees_with_gguf(gguf):
    kind, matrix = gguf.GGMLQuantizationType.TQ2_0, ternary(N, K, block=256)
    theirs = gguf.quantize(noise((N, K)), kind)
    weight = TernaryWeight.from_blocks(theirs, (N, K), "tq2_0")
    assert_holds(weight, gguf.dequantize(theirs, kind))
    np.testing.assert_array_equal(weight.to_blocks("tq2_0"), theirs.ravel())
    ours = TernaryWeight.from_blocks(ternary_blocks(matrix), (N, K)).to_blocks("tq2_0")
    np.testing.assert_array_equal(gguf.dequantize(ours.reshape(N, -1), kind), matrix)


UP = ternary(3, 512, block=256)


@pytest.fixture
def model(gguf, tmp_path):
    writer, kinds = gguf.GGUFWriter(tmp_path / "model.gguf", "llama"), gguf.GGMLQuantizationType
    writer.add_tensor("norm.weight", np.ones((2, 256), "f4"))
    for name, matrix, kind in ("experts", UP[None], kinds.TQ2_0), ("down", -UP, kinds.TQ1_0), ("up", UP, kinds.TQ2_0):
        writer.add_tensor(f"blk.0.ffn_{name}.weight", gguf.quantize(matrix, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "model.gguf"


def test_gguf_files(model):
    assert_holds(TernaryWeight.from_gguf(model, "blk.0.ffn_up.weight"), UP)
    assert_holds(TernaryWeight.from_gguf(str(model), "blk.0.ffn_down.weight"), -UP)


def test_bad_gguf_tensors(model):
    for error, name, words in (
        (ValueError, "blk.0.ffn_up", "no tensor named 'blk.0.ffn_up'; the nearest are 'blk.0.ffn_up.weight'"),
        (TypeError, "norm.weight", "has type F32; it takes TQ2_0"),
        (ValueError, "blk.0.ffn_experts.weight", r"shape \(1, 3, 512\); it takes a matrix"),
        (TypeError, 3, "name is 3"),
    ):
        with pytest.raises(error, match=words):
            TernaryWeight.from_gguf(model, name)


def test_bad_gguf_files(model):
    whole, shape = model.read_bytes(), struct.pack("<2Q", 256, 2)
    disputed = whole.replace(shape + struct.pack("<I", 0), shape + struct.pack("<I", 42))
    cases = [(whole[:size], "truncated") for size in (4, 20, 60, 150, 400, len(whole) - 100)]
    for data, words in [*cases, (b"", "not a GGUF file"), (disputed, "type 42, .* different layouts.*from_blocks")]:
        model.write_bytes(data)
        with pytest.raises(ValueError, match=words):
            TernaryWeight.from_gguf(model, "blk.0.ffn_up.weight")
    with pytest.raises(FileNotFoundError):
        TernaryWeight.from_gguf(model.with_name("absent.gguf"), "blk.0.ffn_up.weight")


def test_a_missing_gguf_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(ModuleNotFoundError, match="gguf extra"):
        TernaryWeight.from_gguf(tmp_path / "model.gguf", "weight")


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0"])
def test_gguf_scales_alignment_and_byte_order(gguf, tmp_path, name):
    kind, matrix = gguf.GGMLQuantizationType[name], np.sign(ternary(3, 512))
    matrix[1, 128:256] = 0
    blocks = gguf.quantize(matrix, kind).reshape(6, -1)
    blocks[:, -2:] = np.array([[2**-24], [65504], [-0.3], [0], [1], [3e-5]], "<f2").view("u1")
    blocks = blocks.reshape(3, -1)
    for order in gguf.GGUFEndian:
        writer = gguf.GGUFWriter(tmp_path / order.name, "llama", endianess=order)
        writer.add_custom_alignment(256)
        writer.add_tensor("before", np.ones(3, "f4"))
        writer.add_tensor("weight", blocks, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    weight, want = TernaryWeight.from_gguf(tmp_path / "LITTLE", "weight"), gguf.dequantize(blocks, kind)
    np.testing.assert_array_equal(weight.dequantize(), want)
    again = weight.to_blocks("tq2_0").reshape(3, -1)
    np.testing.assert_array_equal(gguf.dequantize(again, gguf.GGMLQuantizationType.TQ2_0), want)
    with pytest.raises(ValueError, match="is big-endian"):
        TernaryWeight.from_gguf(tmp_path / "BIG", "weight")
