"""Copies of the arrays that a backend cannot use where they are, and room for a product that is not yet finished."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from nbkern.dispatch.scalars import float_word
from nbkern.elementwise.cast import caster
from nbkern.intrinsics.packs import LINE_BYTES, PACK_BYTES
from nbkern.linalg.problem import GUARD, A, B, C, Gemm, Planner, Problem, transposed
from nbkern.memory.allocation import zeroed
from nbkern.memory.array import allocate
from nbkern.memory.device_pool import Allocation
from nbkern.memory.layout import Layout, Shape, dense_strides, layout
from nbkern.runtime.kernel import Launch


class _HasArrays(Protocol):
    """A `Problem`, or something else with its words."""

    @property
    def arrays(self) -> tuple[Any, ...]: ...

    def replacing(self, arrays: dict[int, Any]) -> Self: ...


def stand_in(
    of: Layout, dtype: np.dtype, by_columns: bool = False, sides: Shape | None = None, aligned: bool = False
) -> Layout:
    """New matrices, which may be larger than the old. One that serves the whole batch still does."""
    rows, columns = sides or of.shape[-2:]
    if by_columns:
        return transposed(stand_in(transposed(of), dtype, False, (columns, rows), aligned))
    unit = (LINE_BYTES if columns * dtype.itemsize >= 8 * LINE_BYTES else PACK_BYTES) // dtype.itemsize
    strides = dense_strides((*of.shape[:-2], rows, columns + -columns % unit * aligned), dtype)
    between = strides[:-2] if any(of.strides[:-2]) else of.strides[:-2]
    return layout((*of.shape[:-2], rows, columns), (*between, *strides[-2:]), dtype, 0)


def _copier(source: Layout, target: Layout) -> Launch:
    """Of the corner that both have."""
    sides = zip(source.shape, target.shape, target.strides, strict=True)
    shape = tuple(min(one, other) if step else 1 for one, other, step in sides)
    source, target = (layout(shape, each.strides, each.dtype, each.phase) for each in (source, target))
    return caster("matmul", target.dtype).launcher([source], target)


def through[Task: _HasArrays](problem: Task, stand_ins: dict[int, Layout], planner: Callable[[Task], Gemm]) -> Gemm:
    """The problem with these layouts for some of its arrays. Where they are larger, the rest is zero."""
    gemm, arrays = planner(problem.replacing(stand_ins)), problem.arrays
    if not stand_ins:
        return gemm
    inputs = [
        (place, to, allocate if to.shape == arrays[place].shape else zeroed, _copier(arrays[place], to))
        for place, to in stand_ins.items()
        if place != C
    ]
    copy_back = _copier(stand_ins[C], arrays[C]) if C in stand_ins else None

    def staged(*given: int) -> None:
        words, held = list(given), []
        for place, to, make, copy in inputs:
            held.append(make(to))
            words[place] = held[-1].address
            copy(given[place], words[place])
        if copy_back:
            held.append(allocate(stand_ins[C]))
            words[C] = held[-1].address
        gemm(*words)
        if copy_back:
            copy_back(words[C], given[C])

    return staged


def into_workspace(problem: Problem, room: Layout, planner: Planner) -> Callable[[Sequence[int]], Allocation]:
    """A function from the words to the product alone, unrounded, in new memory with this layout."""
    gemm = planner(Problem(problem.a, problem.b, room, None, None, None, problem.dtype, tf32=problem.tf32))
    one = float_word(problem.summed)(1)

    def multiply(words: Sequence[int]) -> Allocation:
        workspace = Allocation(room.high)
        gemm(words[A], words[B], workspace.address, 0, 0, 0, one, 0, 0, words[GUARD])
        return workspace

    return multiply
