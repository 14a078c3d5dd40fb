"""NumPy's stacks of matrices, with any number of batch axes, as one batch."""

import math
from functools import partial

from nbkern.linalg.cuts import cut, in_cuts
from nbkern.linalg.problem import B, Gemm, Planner, Problem, by_columns
from nbkern.linalg.stand_ins import stand_in, through
from nbkern.memory.layout import Layout, broadcast_strides, dense_layout, layout
from nbkern.memory.views import reshaped_strides
from nbkern.runtime.context import current

_BYTES_FOR_A_LAUNCH = 8 << 20
"""Copying as much takes longer than one more launch adds."""

_LARGEST_COPY = 1 << 30


def _merged(stack: Layout, axes: int) -> Layout | None:
    """With its first axes as one, if its strides allow."""
    length = math.prod(stack.shape[:axes])
    between = reshaped_strides(layout(stack.shape[:axes], stack.strides[:axes], stack.dtype, 0), (length,))
    if between is None:
        return None
    return layout(
        (length, *stack.shape[axes:]), (between[0] * (length > 1), *stack.strides[axes:]), stack.dtype, stack.phase
    )


def _evenly_spaced(stack: Layout) -> Layout:
    """A stand-in with every matrix of the batch. Rows or columns that are broadcast stay so."""
    sides = tuple(length if step else 1 for length, step in zip(stack.shape[-2:], stack.strides[-2:], strict=True))
    spaced = stand_in(stack, stack.dtype, by_columns(stack), sides)
    return layout(stack.shape, broadcast_strides(spaced, stack.shape), stack.dtype, 0)


def single(matrix: Layout) -> Layout:
    return layout((1, *matrix.shape[-2:]), (0, *matrix.strides[-2:]), matrix.dtype, matrix.phase)


def _batches(problem: Problem) -> dict[int, Layout | None]:
    return {place: _merged(each, len(each.shape) - 2) for place, each in enumerate(problem.arrays) if each}


def _best_cut(problem: Problem) -> int:
    """The shortest batch axis without which the others merge, or else the shortest."""
    lengths = {axis: length for axis, length in enumerate(problem.c.shape[:-2]) if length > 1}
    return min(lengths, key=lambda axis: (not all(_batches(cut(problem, axis, 0, 1)[0]).values()), lengths[axis]))


def as_batch(problem: Problem, planner: Planner) -> Gemm:
    """For a problem whose arrays all have the same batch axes. One `b` for a whole batch makes one tall product."""
    batches = _batches(problem)
    copied = {place: problem.arrays[place] for place, each in batches.items() if not each}
    if copied:
        stand_ins = {place: _evenly_spaced(each) for place, each in copied.items()}
        again = partial(as_batch, planner=planner)
        size, axis = sum(each.high for each in stand_ins.values()), _best_cut(problem)
        length = problem.c.shape[axis]
        if size >= min(length * _BYTES_FOR_A_LAUNCH, _LARGEST_COPY):
            return in_cuts(problem, axis, range(length + 1), again)
        return through(problem, stand_ins, again)
    problem = problem.replacing(batches)
    tall = {place: each if place == B else _merged(each, 2) for place, each in enumerate(problem.arrays) if each}
    if problem.b.strides[0] == 0 and all(tall.values()):
        problem = problem.replacing({place: single(each) for place, each in tall.items() if each})
    batch, m, n, _ = problem.sides
    most = max(current().device.most_blocks // (m * n), 1)  # each matrix takes a block, and each result one at most
    return planner(problem) if batch <= most else in_cuts(problem, 0, (*range(0, batch, most), batch), planner)


def as_one_matrix(problem: Problem, planner: Planner) -> Gemm:
    """For a batch with one `b`. The arrays that keep it from being one tall product are copied."""
    apart = {place: each for place, each in enumerate(problem.arrays) if each and not _merged(each, 2) and place != B}
    stand_ins = {place: dense_layout(each.shape, each.dtype) for place, each in apart.items()}
    return through(problem, stand_ins, partial(as_batch, planner=planner))
