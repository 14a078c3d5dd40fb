"""Pickling `fuse` functions, and work on a Dask cluster."""

import copy
import math
import os
import pickle
import re
import sys

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from support import ROOT, noise, run_python

import nbkern as nk
from nbkern.reference import convolution, vision
from nbkern.reference.accuracy import check

EXAMPLE = ROOT / "examples/dask_images.py"
X = noise(5)


@nk.fuse
def softplus(x):
    return math.log1p(math.exp(x))


def halved(x, by=2):
    return x / by


class Activations:
    @nk.fuse
    def squared(x):
        return x * x


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_fuse_functions_pickle_by_name(protocol):
    for function, want in (softplus, np.logaddexp(0, X)), (Activations.squared, X * X):
        assert pickle.loads(pickle.dumps(function, protocol)) is function
        check(function(X), want)
        assert pickle.loads(pickle.dumps(function, protocol)) is copy.deepcopy(function) is function
    check(pickle.loads(pickle.dumps(nk.fuse(halved), protocol))(X), X / 2)
    assert pickle.loads(pickle.dumps(halved, protocol)) is halved
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(nk.fuse(lambda x: x), protocol)


def run_with_dask(*arguments, **options):
    pytest.importorskip("distributed")
    return run_python(*arguments, PYTHONPATH=os.pathsep.join(sys.path), **options)


@pytest.mark.spawns
def test_the_example_on_a_local_cluster(tmp_path):
    norm = dict(zip(("weight", "bias", "running_mean", "running_var"), noise((4, 4)) ** 2, strict=True))
    filters, album = noise((4, 3, 7, 7), spread=0.1), tmp_path / "album"
    save_file({"conv1.weight": filters} | {f"bn1.{name}": each for name, each in norm.items()}, tmp_path / "model")
    (album / "more").mkdir(parents=True)
    pixels = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype="u1"))
    pictures = {"a.jpg": pixels, "b.gif": pixels.convert("L").resize((5, 11)), "more/a.png": pixels.convert("RGBA")}
    for name, picture in pictures.items():
        picture.save(album / name)
    (album / "cut.png").write_bytes((album / "more/a.png").read_bytes()[:99])
    (album / "notes.txt").write_text("no image")

    options = "--workers", 2, "--batch", 2, "--size", 7, "--dtype", "float32", "--weights", tmp_path / "model"
    printed = run_with_dask(EXAMPLE, album, *options, "--out", tmp_path / "out")
    assert len(re.findall(r"worker tcp://127.0.0.1:\d+ on .*DEVICES=[\w-]+\n", printed.stdout)) == 2
    assert "3 images match the single-process result, 3 of them bit for bit" in printed.stdout
    assert re.findall(r"skipped: cannot read .*/(\S+) as", printed.stderr) == ["cut.png", "notes.txt"]

    recipe = {"crop": 7, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    x = vision.preprocess([nk.read_image(album / name) for name in pictures], 8, **recipe)
    scale, shift, mean, variance = (each[:, None, None] for each in norm.values())
    x = (convolution.conv2d(x, filters, None, 2, 3) - mean) / np.sqrt(variance + 1e-5) * scale + shift
    check([np.load(tmp_path / f"out/{name}.npy") for name in pictures], vision.max_pool2d(x.clip(0), 3, 2, 1))


@pytest.mark.spawns
def test_arrays_weights_and_fuse_functions_reach_a_cluster(tmp_path):
    Image.new("RGB", (3, 2), "red").save(tmp_path / "red.png")
    code = """
        import pickle, runpy, sys
        import numpy as np
        from distributed import Client, LocalCluster
        from support import noise, ternary, ternary_blocks
        import nbkern as nk
        from nbkern.cli.demo import centered
        from nbkern.reference.accuracy import check

        SLOPE = 0.25

        @nk.fuse
        def leaky(x):
            return x if x > 0 else SLOPE * x

        def scaled(by):
            return nk.fuse(lambda x: by * leaky(x))

        x, matrix = noise((128, 1), spread=3).round(), ternary(2, 128)  # so that the sums are exact
        row = nk.to_device(x, "bfloat16").T
        weight = nk.TernaryWeight.from_blocks(ternary_blocks(matrix), matrix.shape)
        assert pickle.loads(pickle.dumps(leaky)) is leaky
        local = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
        with LocalCluster(n_workers=1, dashboard_address=None, **local) as cluster, Client(cluster) as client:
            y = client.submit(nk.linear, *client.scatter([row, weight]), activation=scaled(3), out_dtype="float32")
            assert isinstance(y.result(), nk.Array)
            product = x.T.astype(float) @ matrix.T
            want = 3 * np.maximum(product, SLOPE * product)
            check(y.result(), want)
            check(client.submit(centered, y).result(), want - 128)
            check(client.submit(lambda w: w, weight).result().dequantize(), matrix)

            # This worker cannot import the example's neighbours, like one on another machine.
            sys.path.insert(0, sys.argv.pop())
            sys.argv += "--scheduler", cluster.scheduler_address, "--size", "1"
            runpy.run_module("dask_images", run_name="__main__", alter_sys=True)
    """
    assert "1 of them bit for bit" in run_with_dask(tmp_path, EXAMPLE.parent, code=code).stdout
