"""The programs in examples/."""

import json
import re
import runpy

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from support import ROOT, noise, run_python

import nbkern as nk
from nbkern.reference import convolution, vision
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

DIGITS = ROOT / "examples/train_digits.py"
CLASSIFY = ROOT / "examples/classify.py"
FEED_FORWARD = ROOT / "examples/ternary_mlp.py"


@pytest.mark.gpu
@pytest.mark.spawns
def test_digits_are_learned(tmp_path):
    printed = run_python(DIGITS, "--plot", tmp_path / "loss.png").stdout
    assert float(re.search(r"([\d.]+)% of 450", printed)[1]) >= 97
    assert 0 < int(re.search(r"(\d+) steps overflowed", printed)[1]) < 30
    assert (tmp_path / "loss.png").stat().st_size > 5000


def test_a_tiny_network_skips_an_overflow_and_then_learns():
    network = runpy.run_path(str(DIGITS))["Network"]((4, 8, 2), 4, np.random.default_rng(0))
    batch, losses = (nk.to_device(noise((4, 4), "float16")), nk.to_device([0, 1, 1, 0])), []
    for step in range(3):
        network.total_loss[...] = 0
        network.train(*batch)
        losses.append(float(network.total_loss))
        if step == 0:
            assert (network.optimizer.steps, float(network.scale)) == (0, 2**23)
            network.scale[...], network.unscale[...] = 64, 1 / 64
    assert losses[0] == losses[1] > losses[2]


@pytest.mark.gpu
@pytest.mark.spawns
def test_ternary_blocks_agree_with_dense_ones():
    printed = run_python(FEED_FORWARD, "--rows", 1, "--blocks", 2).stdout
    assert "46.8 MB as ternary and 352.3 MB as bfloat16" in printed
    assert 0 < float(printed.split()[-1]) < 2e-2


def test_a_tiny_ternary_block_is_its_formula():
    example, x = runpy.run_path(str(FEED_FORWARD)), noise((1, 128), "bfloat16")
    (block,) = example["ternary_blocks"](1, 128, 128, np.random.default_rng(0))
    graph, y = example["record"]([block], nk.to_device(x))
    graph.replay()
    (gate, up, down), h = (weight.dequantize() for weight in block[1:]), reference.rms_norm(x)
    inner = reference.linear(h, gate, activation="silu") * reference.linear(h, up)
    check(y, reference.linear(inner, down, residual=x))


def saved_model(folder, weights, recipe):
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": recipe}))
    return folder


def test_photographs_get_labels_and_other_files_are_skipped(tmp_path, capsys):
    statistics = dict(zip(("weight", "bias", "running_mean", "running_var"), noise((4, 4)) ** 2, strict=True))
    weights = {"conv1.weight": noise((4, 3, 7, 7), spread=0.1), "fc.weight": noise((3, 4)), "fc.bias": noise(3)}
    recipe = {"input_size": [3, 4, 4], "crop_pct": 0.8, "interpolation": "bicubic", "mean": 0.5, "std": 0.25}
    saved_model(tmp_path, weights | {f"bn1.{name}": each for name, each in statistics.items()}, recipe)
    (labels := tmp_path / "labels.json").write_text(json.dumps({"id2label": dict(enumerate(("cat", "cup", "cow")))}))
    grey = np.random.default_rng(0).integers(256, size=(6, 9), dtype="u1")
    (tmp_path / "album").mkdir()
    Image.fromarray(grey).save(photograph := tmp_path / "album/grey.png")

    x = vision.preprocess([np.dstack([grey] * 3)], 5, crop=4, mean=0.5, std=0.25, mode="bicubic")
    scale, shift, mean, variance = (each[:, None, None] for each in statistics.values())
    x = (convolution.conv2d(x, weights["conv1.weight"], None, 2, 3) - mean) / np.sqrt(variance + 1e-5) * scale + shift
    want = reference.softmax(weights["fc.weight"] @ x.max((2, 3)).clip(0)[0] + weights["fc.bias"])

    main, options = runpy.run_path(str(CLASSIFY))["main"], ["--weights", tmp_path, "--labels", labels, "--top", 1]
    assert main([*map(str, (labels, photograph.parent, tmp_path / "absent.jpg", *options, "--dtype", "float32"))]) == 1
    printed = capsys.readouterr()
    assert printed.out.split() == [str(photograph), f"{want.max():.1%}", ("cat", "cup", "cow")[want.argmax()]]
    assert re.findall(r"skipped: cannot read .*/(\S+) as", printed.err) == ["labels.json", "absent.jpg"]
    with pytest.raises(SystemExit, match=r"cannot load vit: .* lack 'patch_embed"):
        main([*map(str, (photograph, *options, "--model", "vit"))])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "architecture"), [("resnet18", "resnet18"), ("vit", "vit_tiny_patch16_224")])
def test_the_models_are_timms(tmp_path, name, architecture):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    torch.manual_seed(0)
    theirs = timm.create_model(architecture).eval()
    for each in theirs.state_dict().values():
        if each.ndim == 1:  # otherwise they are all 0 or 1
            each += 0.3 * torch.rand(each.shape)
    saved_model(tmp_path, {key: each.numpy() for key, each in theirs.state_dict().items()}, theirs.pretrained_cfg)
    classify = runpy.run_path(str(CLASSIFY))["Classifier"](name, tmp_path, "float32", 2)
    classify(np.random.default_rng(0).integers(256, size=(2, 50, 60, 3), dtype="u1"))
    with torch.no_grad():
        check(classify.logits, theirs.double()(torch.tensor(nk.to_host(classify.inputs)).double()).numpy(), 1e-4)
