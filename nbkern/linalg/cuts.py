"""A problem as several smaller ones, one after the other."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.problem import WORDS, A, B, Gemm, Planner, Problem
from nbkern.memory.layout import Layout, layout


def sliced(array: Layout, axis: int, start: int, stop: int) -> tuple[Layout, int]:
    """And its offset."""
    offset, shape = start * array.strides[axis], (*array.shape[:axis], stop - start, *array.shape[axis + 1 :])
    return layout(shape, array.strides, array.dtype, (array.phase + offset) % PACK_BYTES), offset


def cut(problem: Problem, axis: int, start: int, stop: int) -> tuple[Problem, list[int]]:
    """A part along one of `c`'s axes, and what it adds to each word."""
    whole, offsets, arrays = {-2: B, -1: A}.get(axis - len(problem.c.shape)), [0] * WORDS, {}
    for place, each in enumerate(problem.arrays):
        if each and place != whole:
            arrays[place], offsets[place] = sliced(each, axis, start, stop)
    return problem.replacing(arrays), offsets


def in_cuts(problem: Problem, axis: int, bounds: Iterable[int], planner: Planner) -> Gemm:
    return in_turn((cut(problem, axis, *each) for each in itertools.pairwise(bounds)), planner)


def in_turn(parts: Iterable[tuple[Any, Sequence[int]]], planner: Callable[[Any], Gemm]) -> Gemm:
    """Of parts, and what each adds to the words. Equal ones share a plan."""
    plan = cache(planner)
    planned = [(plan(part), offsets) for part, offsets in parts]

    def gemm(*words: int) -> None:
        for part, offsets in planned:
            part(*map(operator.add, words, offsets))

    return gemm
