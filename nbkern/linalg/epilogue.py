"""From sums to results, for all of nbkern's own product kernels."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nbkern.elementwise.activations import scalar_function
from nbkern.elementwise.factor import factor_reader
from nbkern.elementwise.formulas import formula_body
from nbkern.intrinsics.bits import from_bits, to_bits
from nbkern.intrinsics.convert import encoder
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.unroll import repeat
from nbkern.linalg.problem import ALPHA, BETA, GUARD, OLD, SCALE, TERMS, C, Problem, in_packs
from nbkern.linalg.strips import strip_decoder, strip_reader
from nbkern.runtime.formula import Formula

STRIDES = types.UniTuple(types.int64, 3)
FRAME = types.UniTuple(STRIDES, 5)
SIDES, RESULT = 0, 1


def frame_of(problem: Problem) -> tuple[Any, ...]:
    """m, n and k, and then the strides of `c` and of each term."""
    return problem.sides[1:], *(each.strides if each else (0, 0, 0) for each in problem.arrays[C:])


class Term(NamedTuple):
    word: int
    dtype: np.dtype
    packed: bool


class Epilogue(NamedTuple):
    """What a kernel is compiled for. It finishes so many neighbours in a row `together`."""

    summed: np.dtype
    result: np.dtype
    activation: Any
    terms: tuple[Term, ...]
    together: int

    @classmethod
    def of(cls, problem: Problem, count: int = 1) -> "Epilogue":
        present = ((word, problem.arrays[word]) for word in TERMS if problem.arrays[word])
        terms = tuple(Term(word, each.dtype, count > 1 and in_packs(each, count)) for word, each in present)
        return cls(problem.summed, problem.c.dtype, problem.activation, terms, count)


_read_flag = load(4, 1, True, 0)


@device
def called_off(words: Any) -> Any:
    """A guard is the address of a flag, plus the value, 0 or 1, that it must have for the kernel to run."""
    return _read_flag(words[GUARD] & -2, words[GUARD] != 0)[0] != words[GUARD] & 1


@cache
def alpha_reader(summed: np.dtype) -> Function:
    factor = factor_reader(summed)
    return device(lambda words: factor((words[ALPHA], words[SCALE])))


_times = repeat(device(lambda value, factor: value * factor))
_plus = repeat(device(lambda value, term, factor: value + factor * term), 2)


def _adding(term: Term, summed: np.dtype, count: int, before: Function) -> Function:
    word, size, packed, which = term.word, term.dtype.itemsize, term.packed, RESULT + term.word - C
    read, decode = strip_reader(size, count, packed), strip_decoder(term.dtype, summed)
    number, one = from_bits(summed), summed.type(1)

    @device
    def add(sums: Any, alpha: Any, words: Any, frame: Any, batch: Any, row: Any, column: Any) -> Any:
        strides, sides = frame[which], frame[SIDES]
        at = words[word] + batch * strides[0] + row * strides[1] + column * (size if packed else strides[2])
        values = decode(read(at, strides[2], sides[1] - column if row < sides[0] else 0))
        factor = number(words[BETA]) if word == OLD else one
        return _plus(before(sums, alpha, words, frame, batch, row, column), values, factor)

    return add


@lru_cache(maxsize=256)
def evaluator(epilogue: Epilogue) -> Function:
    """`f(sums, alpha, words, frame, batch, row, column)` gives unrounded results. The place may be outside `c`."""
    summed = epilogue.summed
    linear = device(lambda sums, alpha, words, frame, batch, row, column: _times(sums, alpha))
    for term in epilogue.terms:
        linear = _adding(term, summed, epilogue.together, linear)
    if epilogue.activation is None:
        return linear
    function = scalar_function("matmul", epilogue.activation, summed)
    applied: Any = lambda x: function(x)  # noqa: E731
    body = formula_body(Formula(applied), [summed], [summed], [summed]).function
    bits, number = to_bits(summed), from_bits(summed)
    activate = repeat(device(lambda value: number(body((bits(value),))[0])))
    return device(
        lambda sums, alpha, words, frame, batch, row, column: activate(
            linear(sums, alpha, words, frame, batch, row, column)
        )
    )


@lru_cache(maxsize=256)
def finisher(epilogue: Epilogue) -> Function:
    """Takes one sum in place of `evaluator`'s several, and stores the result if it is inside `c`."""
    evaluate, encode = evaluator(epilogue), encoder(epilogue.result, epilogue.summed)
    write = store(epilogue.result.itemsize, 1, True)

    @device
    def finish(total: Any, alpha: Any, words: Any, frame: Any, batch: Any, row: Any, column: Any) -> None:
        value, strides = evaluate((total,), alpha, words, frame, batch, row, column)[0], frame[RESULT]
        at = words[C] + batch * strides[0] + row * strides[1] + column * strides[2]
        write(at, (encode(value),), row < frame[SIDES][0] and column < frame[SIDES][1])

    return finish
