"""What the engine needs to know of an operation, and the stages into which it can cut one."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.unroll import pairwise, repeat

_as_given = device(lambda words: words)
_whole_state = device(lambda state, line, settings: state)


class Basis(NamedTuple):
    """The first `fields` of a state, to which the others are relative, as a sum is to the largest term.

    A team agrees on one basis first. Its many merges are then mere additions.
    """

    fields: int
    agree: Function
    """Two bases to one."""
    rebase: Function
    """`(state, basis)` to the state's other fields, relative to that basis."""


@dataclass(frozen=True, eq=False)
class Fold:
    """Device functions over these values:

    - An element is `((valid, offset, lane), *inputs)`. One that is not valid has the `padding` for inputs.
    - A line is `(origin, *labels)`. An element's place along the line is `origin + offset + lane`, and `lane` is a
      constant.
    - `settings` is what `prepare` makes of the call's `words`.

    Its arrays come in this order: labels, inputs, sides, outputs, results. Labels and results have a value for each
    line, and the others one for each element.
    """

    identity: tuple[Any, ...]
    """The state of no elements, as NumPy scalars of 4 or 8 bytes."""
    gather: Function
    """`(elements, line, settings)` to their state. They are in order, and the valid ones come first."""
    combine: Function
    """Two states to one. If there is a `basis`, they share it, and come and go without it."""
    basis: Basis | None = None
    padding: tuple[Any, ...] = (0,)
    """A number for each input."""
    finish: Function = _whole_state
    """`(state, line, settings)` to the line's results, followed by its summary."""
    emit: Function | None = None
    """`(element, (_, *sides), line + summary, settings)` to the element's output."""
    emitted: np.dtype = FLOAT32
    """The type that `emit` gives."""
    prepare: Function = _as_given
    words: int = 0
    labels: int = 0
    sides: int = 0
    results: int = 1
    summary: tuple[np.dtype, ...] = ()
    """The types of what `emit` needs to know of the whole line."""
    of_states: bool = False
    """Whether its inputs are another stage's states."""

    @property
    def inputs(self) -> int:
        return len(self.padding)

    @property
    def columns(self) -> tuple[int, int, int, int]:
        """Counting the origins as 0: the first input, side and result, and the array that packs are aligned to."""
        inputs = 1 + self.labels
        sides = inputs + self.inputs
        results = sides + self.sides + (self.emit is not None)
        return inputs, sides, results, results - 1 if self.emit else inputs

    @property
    def state(self) -> tuple[np.dtype, ...]:
        return tuple(each.dtype for each in self.identity)


@cache
def merger(fold: Fold) -> Function:
    """Two whole states to one."""
    if not fold.basis:
        return fold.combine
    (fields, agree, rebase), combine = fold.basis, fold.combine

    @device
    def merge(a: Any, b: Any) -> Any:
        basis = agree(a[:fields], b[:fields])
        return basis + combine(rebase(a, basis), rebase(b, basis))

    return merge


def termwise(term: Function, merge: Function) -> Function:
    """The `gather` that merges the state `term(element, line, settings)` of each element, padding included."""
    terms, merge_all = repeat(term), pairwise(merge)
    return device(lambda elements, line, settings: merge_all(terms(elements, line, settings)))


@cache
def gathering(fold: Fold) -> Fold:
    """The first stage, whose results are its states. It emits too, unless that takes the whole line."""
    first = replace(fold, finish=_whole_state, results=len(fold.identity))
    return replace(first, emit=None, sides=0, summary=()) if fold.summary else first


@cache
def merging(fold: Fold) -> Fold:
    """The second stage, whose inputs are those states. The summary follows its results."""
    gather = termwise(device(lambda element, line, settings: element[1:]), merger(fold))
    return replace(
        fold, gather=gather, padding=fold.identity, emit=None, sides=0, results=fold.results + len(fold.summary),
        summary=(), of_states=True,
    )  # fmt: skip


@cache
def emitting(fold: Fold) -> Fold:
    """The third stage, for a fold with a summary, which follows its labels."""
    return replace(fold, identity=(), labels=fold.labels + len(fold.summary), results=0, summary=())
