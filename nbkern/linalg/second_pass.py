"""An epilogue on the map engine, after a product that was kept unrounded."""

from typing import Any

from nbkern.elementwise.activations import activated
from nbkern.linalg.problem import ALPHA, BETA, OLD, SCALE, C, Gemm, Planner, Problem
from nbkern.linalg.stand_ins import into_workspace
from nbkern.memory.layout import dense_layout

_PARAMETERS = ("the product", "alpha", "beta", "out", "bias", "residual")


def _around(activation: Any) -> Any:
    return lambda product, alpha, beta, old, bias, residual: activation(alpha * product + beta * old + bias + residual)


def then_map(problem: Problem, planner: Planner | None) -> Gemm:
    """Without a planner the product is zero."""
    summed, alpha = problem.summed, SCALE if problem.scaled else ALPHA
    product = dense_layout(problem.c.shape, summed)
    multiply = planner and into_workspace(problem, product, planner)
    sources = product if multiply else summed.type, dense_layout((), summed) if problem.scaled else float, float
    finish = activated("matmul", _PARAMETERS, _around, problem.activation, problem.c.dtype).launcher(
        [*sources, *(each or float for each in problem.arrays[OLD:])], problem.c
    )

    def gemm(*words: int) -> None:
        workspace = multiply(words) if multiply else None
        finish(workspace.address if workspace else 0, words[alpha], words[BETA], *words[OLD:ALPHA], words[C])

    return gemm
