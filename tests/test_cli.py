"""The command line."""

import json
import re

import numpy as np
import pytest
from conftest import SIMULATED
from PIL import Image
from support import run_python

import nbkern as nk
from nbkern.cli import UsageError, demo, images, main
from nbkern.cli.bench import chart, report

NO_GPU = {"NUMBA_ENABLE_CUDASIM": None, "CUDA_VISIBLE_DEVICES": ""}
PIXELS = np.random.default_rng(0).integers(0, 256, (11, 13, 3), np.uint8)


@pytest.fixture
def photograph(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photograph.png")
    return tmp_path / "photograph.png"


@pytest.mark.spawns
def test_demo_without_a_gpu(tmp_path):
    printed = run_python("-m", "nbkern", "demo", "--out", tmp_path / "out.png", **NO_GPU).stdout
    assert "no usable GPU" in printed and "check passed" in printed
    assert Image.open(tmp_path / "out.png").width > 700


def test_demo_on_two_images(photograph, tmp_path, capsys):
    Image.new("L", (1, 1), 128).save(tmp_path / "dot.png")
    assert main(["demo", str(photograph), str(tmp_path / "dot.png"), "--out", str(tmp_path / "out.jpg")]) == 0
    printed = capsys.readouterr().out
    assert printed.count("check passed") == 2
    assert re.search(r"upload +\d+\.\d+ ms", printed)


@pytest.mark.parametrize("broken", ["centered", "quantized"])
def test_demo_fails_on_a_wrong_result(photograph, tmp_path, capsys, monkeypatch, broken):
    right = getattr(demo, broken)
    monkeypatch.setattr(demo, broken, lambda *inputs: right(*inputs) + 0.01)
    assert main(["demo", str(photograph), "--out", str(tmp_path / "out.png")]) == 1
    assert "check FAILED" in capsys.readouterr().err
    assert not (tmp_path / "out.png").exists()


@pytest.mark.parametrize("broken", ["preprocess", "roi_align"])
def test_demo_checks_the_vision_stage(tmp_path, capsys, monkeypatch, broken):
    Image.fromarray(PIXELS[:1]).save(tmp_path / "line.png")
    right = getattr(nk, broken)
    monkeypatch.setattr(nk, broken, lambda *given, **keywords: right(*given, **keywords) + 0.01)
    assert main(["demo", str(tmp_path / "line.png"), "--out", str(tmp_path / "out.png")]) == 1
    assert "check FAILED" in capsys.readouterr().err


def test_demo_refuses_bad_files(photograph, tmp_path, capsys):
    before, out = photograph.read_bytes(), tmp_path / "out.png"
    (tmp_path / "cut.png").write_bytes(before[:200])
    for arguments, words in [
        ([photograph, tmp_path / "absent.png", "--out", out], "absent.png as an image: No such file"),
        ([tmp_path / "cut.png", "--out", out], "cut.png as an image"),
        ([photograph, "--out", photograph], "one of the images"),
        ([photograph, "--out", tmp_path / "out.text"], "name of a picture"),
        ([photograph, "--out", tmp_path / "absent" / "out.png"], "folder that exists"),
    ]:
        assert main(["demo", *map(str, arguments)]) == 2
        assert words in capsys.readouterr().err
    assert photograph.read_bytes() == before
    assert not out.exists()


def test_images_as_people_save_them(tmp_path):
    def read(image, name="image.png", **options):
        image.save(tmp_path / name, **options)
        return images.read_rgb(tmp_path / name)

    grey, colour, turned = PIXELS[..., 0], Image.fromarray(PIXELS), Image.Exif()
    turned[0x0112] = 6
    np.testing.assert_array_equal(read(Image.fromarray(grey)), np.dstack([grey] * 3))
    np.testing.assert_array_equal(read(Image.fromarray(grey * np.uint16(257))), np.dstack([grey] * 3))
    indexed = colour.quantize()
    np.testing.assert_array_equal(read(indexed), np.reshape(indexed.getpalette(), (-1, 3))[np.asarray(indexed)])
    np.testing.assert_array_equal(read(colour.convert("CMYK"), "image.tiff"), PIXELS)
    np.testing.assert_array_equal(read(colour, exif=turned), np.rot90(PIXELS, -1))
    np.testing.assert_array_equal(read(colour, exif=b"junk"), PIXELS)
    np.testing.assert_array_equal(read(Image.fromarray(grey // 2 * np.uint16(257)), "image.pgm")[..., 0], grey // 2)
    np.testing.assert_array_equal(
        read(Image.fromarray(np.float32([[0, 0.2, np.inf]])), "image.tiff")[..., 0], [[0, 51, 255]]
    )
    alpha = np.where(grey > 128, 255, 0).astype(np.uint8)
    np.testing.assert_array_equal(
        read(Image.fromarray(np.dstack([PIXELS, alpha]))), np.where(alpha[..., None], PIXELS, 255)
    )


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert nk.device_info().name in printed and np.__version__ in printed and "cache" in printed


@pytest.mark.spawns
def test_info_and_bench_without_a_gpu():
    assert "NUMBA_ENABLE_CUDASIM=1" in run_python("-m", "nbkern", "info", expect=1, **NO_GPU).stdout
    assert "takes a real GPU" in run_python("-m", "nbkern", "bench", expect=2, **NO_GPU).stderr


def test_bench_chooses_rows(capsys):
    assert main(["bench", "--list", "UPLOAD", "silu"]) == 0
    listed = capsys.readouterr().out.splitlines()
    assert len(listed) > 2 and all("upload" in line or "silu" in line for line in listed)
    assert main(["bench", "nonsense"]) == 2


def test_reports_merge_only_with_their_own_kind(tmp_path, capsys):
    def plot(results):
        chart.plot(results, tmp_path / "chart.png")
        return Image.open(tmp_path / "chart.png").copy()

    path, first = tmp_path / "report.json", report.resume(None)
    row = {
        "clock": "wall",
        "time": 2.0,
        "floor": 1.0,
        "peers": {"torch": 8.0, "cupy": None},
        "against": "torch",
        "curve": None,
        "target": "1x",
        "met": True,
    }
    first["rows"]["Calls: add"] = row
    report.save(first, path)
    report.show(report.resume(path))
    assert re.search(r"Calls: add.*50%.*cupy absent.*4.00x.*met", capsys.readouterr().out)
    bars = plot(first)
    for m in 1, 2:
        first["rows"][f"Sweep: {m}"] = row | {"peers": {"torch": 8.0, "torch.int4": 4.0}, "curve": ["N = 8", m]}
    assert bars.width > 500
    assert 100 < bars.height < plot(first).height
    for text, words in (json.dumps(first | {"source": "other"}), "another commit"), ("[", "not a benchmark report"):
        path.write_text(text)
        with pytest.raises(UsageError, match=words):
            report.resume(path)


@pytest.mark.skipif(SIMULATED, reason="needs a GPU")
def test_bench_adds_to_its_report(tmp_path):
    for word in "upload 3 MB", "download 3 MB":
        assert main(["bench", word, "--json", str(tmp_path / "report.json")]) == 0
    assert list(json.loads((tmp_path / "report.json").read_text())["rows"]) == [
        "Memory: upload 3 MB",
        "Memory: download 3 MB",
    ]
