"""A problem as several smaller ones, one after the other."""

import itertools
import operator
from collections.abc import Iterable
from functools import cache

from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.problem import WORDS, A, B, Gemm, Planner, Problem
from nbkern.memory.layout import layout


def cut(problem: Problem, axis: int, start: int, stop: int) -> tuple[Problem, list[int]]:
    """A part along one of `c`'s axes, and what it adds to each word."""
    whole, offsets, arrays = {-2: B, -1: A}.get(axis - len(problem.c.shape)), [0] * WORDS, {}
    for place, each in enumerate(problem.arrays):
        if each and place != whole:
            offsets[place], shape = (
                start * each.strides[axis],
                (*each.shape[:axis], stop - start, *each.shape[axis + 1 :]),
            )
            arrays[place] = layout(shape, each.strides, each.dtype, (each.phase + offsets[place]) % PACK_BYTES)
    return problem.replacing(arrays), offsets


def in_cuts(problem: Problem, axis: int, bounds: Iterable[int], planner: Planner) -> Gemm:
    plan, parts = cache(planner), (cut(problem, axis, *each) for each in itertools.pairwise(bounds))
    planned = [(plan(part), offsets) for part, offsets in parts]

    def gemm(*words: int) -> None:
        for part, offsets in planned:
            part(*map(operator.add, words, offsets))

    return gemm
