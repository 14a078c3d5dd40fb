"""From sums to results, for all of nbkern's own product kernels."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nbkern.elementwise.activations import scalar_function
from nbkern.elementwise.factor import factor_reader
from nbkern.elementwise.formulas import formula_body
from nbkern.intrinsics.bits import from_bits, i32, to_bits, u32
from nbkern.intrinsics.convert import encoder
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import times
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.unroll import flatten, repeat
from nbkern.linalg.problem import ALPHA, BETA, GUARD, OLD, SCALE, TERMS, C, Problem, in_packs
from nbkern.linalg.strips import strips
from nbkern.runtime.formula import Formula

STRIDES = types.UniTuple(types.int64, 3)
FRAME = types.UniTuple(STRIDES, 5)
SIDES, RESULT = 0, 1
_FAR = 1 << 30


def frame_of(problem: Problem) -> tuple[Any, ...]:
    """m, n and k, and then the strides of `c` and of each term."""
    return problem.sides[1:], *(each.strides if each else (0, 0, 0) for each in problem.arrays[C:])


class Term(NamedTuple):
    word: int
    dtype: np.dtype
    packed: bool
    by_row: bool
    by_column: bool
    """Whether its rows may differ, and its columns."""


class Epilogue(NamedTuple):
    """What a kernel is compiled for. It finishes so many neighbours in a row `together`."""

    summed: np.dtype
    result: np.dtype
    activation: Any
    terms: tuple[Term, ...]
    together: int

    @classmethod
    def of(cls, problem: Problem, together: int = 1) -> "Epilogue":
        present, alone = ((word, problem.arrays[word]) for word in TERMS if problem.arrays[word]), together == 1
        terms = tuple(
            Term(
                word,
                each.dtype,
                not alone and in_packs(each, together),
                *(alone or step != 0 for step in each.strides[1:]),
            )
            for word, each in present
        )
        return cls(problem.summed, problem.c.dtype, problem.activation, terms, together)

    @property
    def term_bytes(self) -> float:
        """Of registers, for each result, while the terms are on their way."""
        along = (each for each in self.terms if each.by_column)
        return sum(max(each.dtype.itemsize, 4 * (not each.packed)) / (2 - each.by_row) for each in along)


_read_flag = load(4, 1, True, 0)


@device
def called_off(words: Any) -> Any:
    """A guard is the address of a flag, plus the value, 0 or 1, that it must have for the kernel to run."""
    return _read_flag(words[GUARD] & -2, words[GUARD] != 0)[0] != words[GUARD] & 1


@cache
def alpha_reader(summed: np.dtype) -> Function:
    factor = factor_reader(summed)
    return device(lambda words: factor((words[ALPHA], words[SCALE])))


Places = tuple[tuple[int, int], ...]
"""Rows and columns, from some corner, where runs of neighbours start. They may be outside `c`."""


class Evaluator(NamedTuple):
    """In two steps, so that the terms can be on their way while the kernel does something else."""

    fetch: Function
    """`(words, frame, batch, row, column)` to the terms' bits."""
    apply: Function
    """`(sums, alpha, fetched, words)` to unrounded results."""


_plus = repeat(device(lambda value, index, terms, factor: value + factor * terms[index]), 2)


def _with_term(before: Evaluator, term: Term, epilogue: Epilogue, places: Places) -> Evaluator:
    word, size, packed, which = term.word, term.dtype.itemsize, term.packed, RESULT + term.word - C
    wanted = [(row * term.by_row, column * term.by_column) for row, column in places]
    distinct, count = tuple(dict.fromkeys(wanted)), epilogue.together if term.by_column else 1
    indices = tuple(distinct.index(place) * count + i % count for place in wanted for i in range(epilogue.together))
    read, decode = strips(term.dtype, epilogue.summed, count, packed)
    (fetch_others, add_others), number, one = before, from_bits(epilogue.summed), epilogue.summed.type(1)

    @device
    def read_place(place: Any, at: Any, between: Any, along: Any, rows_left: Any, columns_left: Any) -> Any:
        left = i32(columns_left if place[0] < rows_left else 0)
        return read(at + place[0] * between + place[1] * along, along, left - place[1])

    read_all = repeat(read_place)

    @device
    def fetch(words: Any, frame: Any, batch: Any, row: Any, column: Any) -> Any:
        strides, (m, n, _) = frame[which], frame[SIDES]
        along = size if packed else strides[2]
        at = words[word] + batch * strides[0] + row * strides[1] + column * along
        own = flatten(read_all(distinct, at, strides[1], along, i32(min(m - row, _FAR)), i32(min(n - column, _FAR))))
        return fetch_others(words, frame, batch, row, column), own

    @device
    def add(sums: Any, alpha: Any, fetched: Any, words: Any) -> Any:
        factor = number(words[BETA]) if word == OLD else one
        return _plus(add_others(sums, alpha, fetched[0], words), indices, decode(fetched[1]), factor)

    return Evaluator(fetch, add)


@lru_cache(maxsize=256)
def evaluator(epilogue: Epilogue, places: Places) -> Evaluator:
    summed = epilogue.summed
    linear = Evaluator(
        device(lambda words, frame, batch, row, column: u32(0)),
        device(lambda sums, alpha, fetched, words: times(sums, alpha)),
    )
    for term in epilogue.terms:
        linear = _with_term(linear, term, epilogue, places)
    if epilogue.activation is None:
        return linear
    function = scalar_function("matmul", epilogue.activation, summed)
    applied: Any = lambda x: function(x)  # noqa: E731
    body = formula_body(Formula(applied), [summed], [summed], [summed]).function
    bits, number, add = to_bits(summed), from_bits(summed), linear.apply
    activate = repeat(device(lambda value: number(body((bits(value),))[0])))
    return Evaluator(
        linear.fetch, device(lambda sums, alpha, fetched, words: activate(add(sums, alpha, fetched, words)))
    )


@lru_cache(maxsize=256)
def writer(epilogue: Epilogue) -> Function:
    """Rounds one result, and stores it if it is inside `c`."""
    encode, put = encoder(epilogue.result, epilogue.summed), store(epilogue.result.itemsize, 1, True)

    @device
    def write(value: Any, words: Any, frame: Any, batch: Any, row: Any, column: Any) -> None:
        strides = frame[RESULT]
        at = words[C] + batch * strides[0] + row * strides[1] + column * strides[2]
        put(at, (encode(value),), row < frame[SIDES][0] and column < frame[SIDES][1])

    return write


@lru_cache(maxsize=256)
def finisher(epilogue: Epilogue) -> Function:
    """Finishes and writes one sum."""
    (fetch, apply), write = evaluator(epilogue, ((0, 0),)), writer(epilogue)

    @device
    def finish(total: Any, alpha: Any, words: Any, frame: Any, batch: Any, row: Any, column: Any) -> None:
        value = apply((total,), alpha, fetch(words, frame, batch, row, column), words)[0]
        write(value, words, frame, batch, row, column)

    return finish
