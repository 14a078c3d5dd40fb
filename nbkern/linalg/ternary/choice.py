"""Which kernel a ternary product gets, and in which shape."""

from functools import partial
from typing import Any

import numpy as np

from nbkern.dtypes import FLOAT16, FLOAT32, HALVES, as_dtype
from nbkern.intrinsics.define import SIMULATED
from nbkern.intrinsics.mma import OLDEST_MMA
from nbkern.linalg.choice import choose, obstacle
from nbkern.linalg.hopper import float32
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.problem import A, B, Gemm, Planner, Problem, addressable, by_columns
from nbkern.linalg.stacks import as_one_matrix
from nbkern.linalg.stand_ins import stand_in, through
from nbkern.linalg.ternary import cost, few_rows, many_rows
from nbkern.linalg.ternary.expand import expander
from nbkern.linalg.ternary.many_rows import TernaryConfig
from nbkern.linalg.ternary.methods import Method, by_arithmetic, by_mma, by_pieces_abreast
from nbkern.linalg.ternary.units import BLOCK
from nbkern.memory.array import allocate
from nbkern.memory.layout import dense_layout, layout
from nbkern.runtime.devices import Device

_TALL = 128
"""Rows, below which the matrices of a batch would each read the weights for too little."""
_NARROW, _VERY_TALL = 128, 1024
"""On so few weights, multiplying a tall float32 x takes less time than splitting it would."""


def _with_x(usable: bool, problem: Problem, planner: Planner) -> Gemm:
    """Unless x is `usable`, the planner gets a copy with aligned rows."""
    return through(problem, {} if usable else {A: stand_in(problem.a, problem.a.dtype, aligned=True)}, planner)


def _method(problem: Problem, portable: bool, gpu: Device) -> Method:
    dtype, deep = problem.a.dtype, gpu.assumed >= OLDEST_MMA or SIMULATED
    if portable or not (deep or dtype == FLOAT16):
        return by_arithmetic(dtype)
    return by_pieces_abreast() if dtype == FLOAT32 and problem.sides[1] <= 2 else by_mma(dtype, 16 if deep else 8)


def _on_few_rows(portable: bool, gpu: Device, problem: Problem) -> Gemm:
    method = _method(problem, portable, gpu)
    return _with_x(
        addressable(problem.a), problem, lambda usable: few_rows.plan(usable, method, *cost.shape(usable, method, gpu))
    )


def _on_many_rows(config: TernaryConfig | None, gpu: Device, exactly: Planner, problem: Problem) -> Gemm:
    def plan(usable: Problem, pieces: int = 1, unit: float = 1) -> Gemm:
        chosen, splits = cost.config(usable, config, gpu.multiprocessors)
        return many_rows.plan(usable, chosen, splits, gpu.multiprocessors, pieces, unit)

    if problem.dtype != FLOAT32:
        return _with_x(addressable(problem.a), problem, plan)
    split = partial(float32.in_pieces, (A,), lambda usable, counts, unit: plan(usable, counts[A], unit), exactly)
    return _with_x(not by_columns(problem.a), problem, split)  # the pieces are aligned, but lie as x does


def _expanded(gpu: Device, problem: Problem) -> Gemm:
    """As a dense product, with the weights decoded first."""
    matrix = dense_layout(problem.b.shape[:0:-1], FLOAT32)
    expand, b = expander(matrix), layout(problem.b.shape, (0, *matrix.strides[::-1]), FLOAT32, 0)
    multiply = choose("linear", "auto", None, gpu, problem.replacing({B: b}))

    def gemm(x: int, units: int, *words: int) -> None:
        weights = allocate(matrix)
        expand(units, weights.address)
        multiply(x, weights.address, *words)

    return gemm


def _choose(backend: str, config: TernaryConfig | None, gpu: Device, problem: Problem) -> Gemm:
    (batch, m, n, k), few = problem.sides, partial(_on_few_rows, backend == "tiled", gpu)
    if batch > 1 and m < _TALL:
        return as_one_matrix(problem, partial(_choose, backend, config, gpu))
    if backend == "auto" and not config and problem.dtype == FLOAT32 and n <= _NARROW and m >= _VERY_TALL:
        return _expanded(gpu, problem)
    reason = obstacle(problem, (A,))
    if config and reason:
        raise ValueError(f"linear: config's kernel cannot run {m} x {n} x {k}: {reason}")
    if config or (backend != "tiled" and gpu.has_wgmma and not reason and not cost.is_few(problem)):
        return _on_many_rows(config, gpu, few, problem)
    return few(problem)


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
