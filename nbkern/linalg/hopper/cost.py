"""The config and the parts of K with which a product should take the least time."""

from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.problem import Problem

FORCE_SPLITS = [None]


def choose(problem: Problem, config: GemmConfig | None, promoted: bool, processors: int) -> tuple[GemmConfig, int]:
    config = config or GemmConfig(tile_k={4: 32, 2: 64, 1: 128}[problem.dtype.itemsize], dtype=problem.dtype)
    return config, FORCE_SPLITS[0] or 1
