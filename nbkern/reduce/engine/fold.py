"""What the engine needs to know of an operation, and the stages into which it can cut one."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.unroll import pairwise, repeat

no_settings = device(lambda words: ())
_whole_state = device(lambda state, line, settings: state)


@dataclass(frozen=True, eq=False)
class Fold:
    """Device functions over these values:

    - An element is `(valid, offset, *inputs)`. One that is not valid has arbitrary inputs, and comes after the others.
    - A line is `(origin, *labels)`. An element's place along the line is `origin + offset`.
    - `settings` is what `prepare` makes of the call's `words`.

    Its arrays come in this order: labels, inputs, sides, outputs, results. Labels and results have a value for each
    line, and the others one for each element.
    """

    identity: tuple[Any, ...]
    """The state of no elements, as NumPy scalars of 4 or 8 bytes."""
    gather: Function
    """`(elements, line, settings)` to their state."""
    merge: Function
    """Two states to one."""
    finish: Function = _whole_state
    """`(state, line, settings)` to the line's results, followed by its summary."""
    emit: Function | None = None
    """`(element, (valid, offset, *sides), line + summary, settings)` to the element's output."""
    emitted: np.dtype = FLOAT32
    """The type that `emit` gives."""
    prepare: Function = no_settings
    words: int = 0
    labels: int = 0
    inputs: int = 1
    sides: int = 0
    results: int = 1
    summary: tuple[np.dtype, ...] = ()
    """The types of what `emit` needs to know of the whole line."""
    of_states: bool = False
    """Whether its inputs are another stage's states."""

    @property
    def outputs(self) -> int:
        return int(self.emit is not None)

    @property
    def state(self) -> tuple[np.dtype, ...]:
        return tuple(each.dtype for each in self.identity)


def termwise(term: Function, merge: Function, identity: tuple[Any, ...]) -> Function:
    """The `gather` that merges the state `term(element, line, settings)` of each element."""

    @device
    def masked(element: Any, line: Any, settings: Any) -> Any:
        state = term(element, line, settings)
        return state if element[0] else identity

    terms, merge_all = repeat(masked), pairwise(merge)
    return device(lambda elements, line, settings: merge_all(terms(elements, line, settings)))


@cache
def gathering(fold: Fold) -> Fold:
    """The first stage, whose results are its states. It emits too, unless that takes the whole line."""
    first = replace(fold, finish=_whole_state, results=len(fold.identity))
    return replace(first, emit=None, sides=0, summary=()) if fold.summary else first


@cache
def merging(fold: Fold) -> Fold:
    """The second stage, whose inputs are those states. The summary follows its results."""
    gather = termwise(device(lambda element, line, settings: element[2:]), fold.merge, fold.identity)
    inputs, results = len(fold.identity), fold.results + len(fold.summary)
    return replace(fold, gather=gather, emit=None, inputs=inputs, sides=0, results=results, summary=(), of_states=True)


@cache
def emitting(fold: Fold) -> Fold:
    """The third stage, for a fold with a summary, which follows its labels."""
    return replace(fold, identity=(), labels=fold.labels + len(fold.summary), results=0, summary=())
