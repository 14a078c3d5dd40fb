"""The programs in examples/."""

import re
import runpy

import numpy as np
import pytest
from support import ROOT, noise, run_python

import nbkern as nk
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

DIGITS = ROOT / "examples/train_digits.py"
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
