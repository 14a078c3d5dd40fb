"""What `GemmConfig` reports and refuses."""

import pickle

import numpy as np
import pytest
from conftest import SIMULATED
from support import noise

import nbkern as nk
from nbkern import GemmConfig
from nbkern.runtime.context import current


def test_it_reports_its_size():
    config = GemmConfig(tile_m=128, tile_n=256, tile_k=64, stages=4, producer_warps=4, consumer_warps=8)
    assert config.threads == 384
    assert 4 * (128 + 256) * 64 * 2 < config.shared_bytes <= 227 * 1024
    assert GemmConfig(dtype="float8_e5m2").shared_bytes < GemmConfig(dtype=np.float16).shared_bytes
    assert pickle.loads(pickle.dumps(config)) == config == GemmConfig(np.int64(128), 256)


@pytest.mark.parametrize(
    ("error", "message", "keywords"),
    [
        (ValueError, "stages is 0; it takes 1, 2, ..., 8", {"stages": 0}),
        (ValueError, "stages is 9", {"stages": 9}),
        (ValueError, "producer_warps is 0", {"producer_warps": 0}),
        (ValueError, "consumer_warps is 6; it takes 4, 8, 12, which are whole warpgroups", {"consumer_warps": 6}),
        (ValueError, "consumer_warps is 4.*ping_pong", {"consumer_warps": 4, "ping_pong": True}),
        (ValueError, "cluster is 4", {"cluster": 4}),
        (ValueError, "tile_m is 64; it takes 128, 256", {"tile_m": 64}),
        (ValueError, "tile_n is 100", {"tile_n": 100}),
        (ValueError, "tile_n is 272", {"tile_n": 272}),
        (ValueError, "tile_k is 16; it takes 32, .* for float8_e5m2", {"tile_k": 16, "dtype": "float8_e5m2"}),
        (ValueError, "needs 288 registers", {"tile_m": 256, "tile_n": 256}),
        (ValueError, "registers.*1 producer warps.* have 168", {"tile_m": 256, "tile_n": 160, "producer_warps": 1}),
        (ValueError, "5 stages .* bytes of shared memory; a block has 232,448", {"tile_n": 256, "stages": 5}),
        (ValueError, "136 registers from the start", {"tile_m": 192, "tile_n": 208, "consumer_warps": 12}),
        (TypeError, "ping_pong is 7; it takes a bool", {"ping_pong": 7}),
        (TypeError, "dtype is float64", {"dtype": "float64"}),
        (TypeError, "tile_m is 128.0; it takes an integer", {"tile_m": 128.0}),
    ],
)
def test_it_refuses_what_cannot_run(error, message, keywords):
    with pytest.raises(error, match=f"GemmConfig: .*{message}"):
        GemmConfig(**keywords)


@pytest.mark.parametrize(
    ("error", "message", "dtype", "keywords"),
    [
        (TypeError, "config is 128", "float16", {"config": 128}),
        (TypeError, "config is {}", "float16", {"config": {}}),
        (ValueError, "backend is 'cublas'; with a config", "float16", {"config": GemmConfig(), "backend": "cublas"}),
        (TypeError, "matmul: .* is float64; with a config", "float64", {"config": GemmConfig()}),
        (ValueError, "float32 need .* shared memory", "float32", {"config": GemmConfig()}),
    ],
)
def test_a_call_checks_it_again(error, message, dtype, keywords):
    if (
        "GemmConfig" in repr(keywords)
        and not SIMULATED
        and not current().device.has_wgmma
        and "backend" not in keywords
    ):
        error, message = ValueError, "config is for compute capability 9.0"
    with pytest.raises(error, match=message):
        nk.matmul(*[noise((8, 8), dtype)] * 2, **keywords)
