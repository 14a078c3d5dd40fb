"""An epilogue on the map engine, after a product that was kept unrounded."""

from typing import Any

from nbkern.dispatch.scalars import float_word
from nbkern.elementwise.activations import activated
from nbkern.linalg.problem import ALPHA, BETA, BIAS, OLD, RESIDUAL, SCALE, A, B, C, Gemm, Planner, Problem
from nbkern.memory.device_pool import Allocation
from nbkern.memory.layout import dense_layout

_PARAMETERS = ("the product", "alpha", "beta", "out", "bias", "residual")


def _around(activation: Any) -> Any:
    return lambda product, alpha, beta, old, bias, residual: activation(alpha * product + beta * old + bias + residual)


def then_map(problem: Problem, planner: Planner | None) -> Gemm:
    """Without a planner the product is zero."""
    summed, alpha = problem.summed, SCALE if problem.scaled else ALPHA
    product, one = dense_layout(problem.c.shape, summed), float_word(summed)(1)
    multiply = planner and planner(problem.bare(product))
    sources = product if multiply else summed.type, dense_layout((), summed) if problem.scaled else float, float
    finish = activated("matmul", _PARAMETERS, _around, problem.activation, problem.c.dtype).launcher(
        [*sources, *(each or float for each in problem.arrays[OLD:])], problem.c
    )

    def gemm(*words: int) -> None:
        workspace = Allocation(product.nbytes if multiply else 0)
        if multiply:
            multiply(words[A], words[B], workspace.address, 0, 0, 0, one, 0, 0, 0)
        finish(workspace.address, words[alpha], words[BETA], words[OLD], words[BIAS], words[RESIDUAL], words[C])

    return gemm
