"""Which kernel a ternary product gets, and in which shape."""

from functools import partial
from typing import Any

import numpy as np

from nbkern.dtypes import FLOAT16, FLOAT32, HALVES, as_dtype
from nbkern.intrinsics.define import SIMULATED
from nbkern.intrinsics.mma import OLDEST_MMA
from nbkern.linalg.choice import obstacle
from nbkern.linalg.hopper import float32
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.problem import A, Gemm, Planner, Problem, addressable
from nbkern.linalg.stand_ins import stand_in, through
from nbkern.linalg.ternary import cost, few_rows, many_rows
from nbkern.linalg.ternary.many_rows import TernaryConfig
from nbkern.linalg.ternary.methods import Method, by_arithmetic, by_mma, by_pieces_abreast
from nbkern.linalg.ternary.units import BLOCK
from nbkern.runtime.devices import Device


def _with_aligned_x(problem: Problem, planner: Planner) -> Gemm:
    x = problem.a
    return through(problem, {} if addressable(x) else {A: stand_in(x, x.dtype, aligned=True)}, planner)


def _method(problem: Problem, portable: bool, gpu: Device) -> Method:
    dtype, deep = problem.a.dtype, gpu.assumed >= OLDEST_MMA or SIMULATED
    if portable or not (deep or dtype == FLOAT16):
        return by_arithmetic(dtype)
    return by_pieces_abreast() if dtype == FLOAT32 and problem.sides[1] <= 2 else by_mma(dtype, 16 if deep else 8)


def _on_few_rows(portable: bool, gpu: Device, problem: Problem) -> Gemm:
    method = _method(problem, portable, gpu)
    return _with_aligned_x(problem, lambda usable: few_rows.plan(usable, method, *cost.shape(usable, method, gpu)))


def _on_many_rows(
    config: TernaryConfig | None, gpu: Device, problem: Problem, pieces: tuple[int] = (1,), unit: float = 1
) -> Gemm:
    chosen, splits = cost.config(problem, config, gpu.multiprocessors)
    return many_rows.plan(problem, chosen, splits, gpu.multiprocessors, pieces[0], unit)


def _choose(backend: str, config: TernaryConfig | None, gpu: Device, problem: Problem) -> Gemm:
    few, many = partial(_on_few_rows, backend == "tiled", gpu), partial(_on_many_rows, config, gpu)
    if config:
        if reason := obstacle(problem, (A,)):
            raise ValueError(f"linear: config's kernel cannot run {' x '.join(map(str, problem.sides[1:]))}: {reason}")
    elif backend == "tiled" or not gpu.has_wgmma or obstacle(problem, (A,)) or cost.is_few(problem):
        return few(problem)
    if problem.dtype == FLOAT32:
        return float32.in_pieces((A,), many, few, problem)
    return _with_aligned_x(problem, many)


def planner(x: np.dtype, out_dtype: Any, backend: str, config: GemmConfig | None, gpu: Device) -> Planner:
    """After the checks that only a ternary weight needs."""
    for subject, dtype in ("x has type", x), ("out_dtype is", x if out_dtype is None else out_dtype):
        if (dtype := as_dtype("linear: out_dtype", dtype)) not in (FLOAT32, *HALVES):
            raise TypeError(f"linear: {subject} {dtype}; with a TernaryWeight it takes float32, float16 or bfloat16")
    if backend == "cublas":
        raise ValueError("linear: backend is 'cublas'; with a TernaryWeight it takes 'auto', 'nbkern' or 'tiled'")
    if config and config.tile_k != BLOCK:
        raise ValueError(f"linear: config's tile_k is {config.tile_k}; with a TernaryWeight it takes {BLOCK}")
    return partial(_choose, backend, TernaryConfig.like(config, x) if config else None, gpu)
