"""The programs in examples/."""

import re
import runpy

import numpy as np
import pytest
from support import ROOT, noise, run_python

import nbkern as nk

DIGITS = ROOT / "examples/train_digits.py"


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
