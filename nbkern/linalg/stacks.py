"""NumPy's stacks of matrices, with any number of batch axes, as one batch."""

import math

from nbkern.linalg.problem import B, Gemm, Planner, Problem, by_columns
from nbkern.linalg.stand_ins import stand_in, through
from nbkern.memory.layout import Layout, layout
from nbkern.memory.views import reshaped_strides


def _merged(stack: Layout, axes: int) -> Layout | None:
    """With its first axes as one, if its strides allow."""
    length = math.prod(stack.shape[:axes])
    between = reshaped_strides(layout(stack.shape[:axes], stack.strides[:axes], stack.dtype, 0), (length,))
    if between is None:
        return None
    return layout(
        (length, *stack.shape[axes:]), (between[0] * (length > 1), *stack.strides[axes:]), stack.dtype, stack.phase
    )


def _single(matrix: Layout) -> Layout:
    return layout((1, *matrix.shape[-2:]), (0, *matrix.strides[-2:]), matrix.dtype, matrix.phase)


def as_batch(problem: Problem, planner: Planner) -> Gemm:
    """For a problem whose arrays all have the same batch axes. One `b` for a whole batch makes one tall product."""
    present = {place: each for place, each in enumerate(problem.arrays) if each}
    batches = {place: _merged(each, len(each.shape) - 2) for place, each in present.items()}
    copied = {place: each for place, each in present.items() if not batches[place]}
    if copied:
        stand_ins = {place: stand_in(each, each.dtype, by_columns(each)) for place, each in copied.items()}
        return through(problem, stand_ins, lambda other: as_batch(other, planner))
    problem = problem.replacing(batches)
    tall = {place: each if place == B else _merged(each, 2) for place, each in enumerate(problem.arrays) if each}
    if problem.b.strides[0] == 0 and all(tall.values()):
        problem = problem.replacing({place: _single(each) for place, each in tall.items() if each})
    return planner(problem)
