"""Cross-entropy against class labels, with its gradient."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.checks import held_as
from nbkern.dispatch.scalars import float_word
from nbkern.dtypes import INT64
from nbkern.elementwise.factor import Factor, factor_reader
from nbkern.intrinsics.bits import from_bits, u32
from nbkern.intrinsics.define import device
from nbkern.intrinsics.numbers import added, last_marked, library, maximum, quick_inverse
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import repeat
from nbkern.memory.array import Array, allocate
from nbkern.memory.interchange import layout_of
from nbkern.memory.layout import Layout, Shape, dense_layout, dense_like
from nbkern.reduce.arguments import check_reduction, loss_results, loss_returned
from nbkern.reduce.engine.fold import Fold, termwise
from nbkern.reduce.engine.plan import run
from nbkern.reduce.softmax import below, exponentials, weigher
from nbkern.reduce.totals import summing, without_axes

_NOWHERE = 2**32 - 1
_as_label = as_plain(INT64)


@device
def _is_label(element: Any, line: Any) -> Any:
    """All but the last comparison is common to a pack."""
    (valid, offset, lane), place = element[0], _as_label(line[1]) - line[0]
    ahead = u32(u32(place if 0 <= place < _NOWHERE else _NOWHERE) - offset)
    return (ahead if valid else u32(_NOWHERE)) == lane


@cache
def _fold(held: np.dtype, with_gradient: bool) -> Fold:
    """The state is the other classes' exponentials, and then the label's logit.

    Were the label's term in the sum, a confident prediction's loss and gradient would be lost in rounding it. The
    settings are the number of classes, the ignored label, and the gradient's scale.
    """
    terms, difference, weight = exponentials(held), below(held), weigher(held)
    (masked, zero), gather_others = terms.identity, terms.gather
    one, nan, greater, factor = held.type(1), held.type(np.nan), maximum(held), factor_reader(held)
    exp, log1p, inverse = library("exp", held), library("log1p", held), quick_inverse(held)
    other = device(lambda element, line: (element[0], masked if _is_label(element, line) else element[1]))
    others, marked = repeat(other), repeat(device(lambda element, line: (_is_label(element, line), element[1])))

    @device
    def gather(elements: Any, line: Any, settings: Any) -> Any:
        own = last_marked(((False, zero), *marked(elements, line)))[1]
        return (*gather_others(others(elements, line), line, settings), own)

    @device
    def finish(state: Any, line: Any, settings: Any) -> Any:
        label, top = _as_label(line[1]), greater(state[0], state[2])
        rest, mine = state[1] * exp(difference(state[0], top)), exp(difference(state[2], top))
        loss, scale = (
            log1p(rest + (mine - one)) - difference(state[2], top),
            settings[2] * inverse(rest + mine),
        )
        if label == settings[1]:
            loss = scale = zero
        elif not (0 <= label < settings[0] and top > masked):
            loss = scale = nan
        if with_gradient:
            return loss, top, scale, zero - rest * scale
        return (loss,)

    @device
    def emit(element: Any, side: Any, line: Any, settings: Any) -> Any:
        gradient = weight(other(element, line)[1], line[2]) * line[3]
        return line[4] if _is_label(element, line) else gradient

    return replace(
        terms,
        identity=(masked, zero, zero),
        gather=gather,
        finish=finish,
        emit=emit if with_gradient else None,
        prepare=device(lambda words: (words[0], words[1], factor(words[2:4]) * factor(words[4:]))),
        words=6,
        labels=1,
        summary=(held,) * 3 * with_gradient,
    )


_counts = device(lambda element, ignored: _as_label(element[0][0] & (_as_label(element[-1]) != ignored)))


@cache
def _weighing(held: np.dtype) -> Fold:
    """One over the number of labels that differ from its word."""
    convert, one = as_plain(held), held.type(1)
    gather = termwise(device(lambda element, line, words: (_counts(element, words[0]),)), added)
    finish = device(lambda state, line, words: (one / convert(state[0]),))
    return Fold((np.int64(0),), gather, added, finish=finish, words=1)


@cache
def _averaging(held: np.dtype) -> Fold:
    """Of losses and their labels. Its words are the ignored label, and a factor that keeps the sum from overflowing."""
    convert, number = as_plain(held), from_bits(held)
    term = device(lambda element, line, words: (element[1] * number(words[1]), _counts(element, words[0])))
    finish = device(lambda state, line, words: (state[0] / (convert(state[1]) * number(words[1])),))
    identity = held.type(0), np.int64(0)
    return Fold(identity, termwise(term, added), added, padding=(0, 0), finish=finish, words=2)


class _Task(NamedTuple):
    fold: Fold
    axes: Shape
    lines: Layout
    """That of the lines' losses."""
    number: Layout
    gradient: Layout | None


@lru_cache(maxsize=1024)
def _analyze(operation: str, name: str, logits: Layout, with_gradient: bool) -> _Task:
    held, axes = held_as(operation, name, logits.dtype), (min(1, len(logits.shape) - 1),)
    gradient = dense_like(logits) if with_gradient else None
    return _Task(_fold(held, with_gradient), axes, without_axes(logits, axes, held), dense_layout((), held), gradient)


def against_labels(
    call: Call, name: str, logits: Array, labels: Array, ignored: int | None, reduction: str, return_grad: bool,
    grad_scale: Any, out: Any,
) -> Any:  # fmt: skip
    """The rest of a call whose logits and labels agree. The classes are axis 1, or the only axis."""
    check_reduction(call.operation, reduction)
    fold, axes, lines, number, gradient = _analyze(call.operation, name, logits.layout, bool(return_grad))
    held, count, everything = number.dtype, lines.size, tuple(range(len(lines.shape)))
    scale = Factor(call.factor("grad_scale", grad_scale), held)
    reads = scale.reads if ignored is None else [labels, *scale.reads]
    loss, gradients = loss_results(call, out, lines if reduction == "none" else number, gradient, reads, [logits])
    weight: float | Array = 1 / (count or 1) if reduction == "mean" else 1.0
    if reduction == "mean" and ignored is not None and gradients:
        weight = allocate(number, call.stream)
        run(call, _weighing(held), everything, (labels, weight), (ignored,))
    losses = loss if reduction == "none" else allocate(lines, call.stream)
    words = logits.layout.shape[axes[0]], -1 if ignored is None else ignored, *Factor(weight, held).words, *scale.words
    run(call, fold, axes, (labels, logits, *gradients, losses), words)
    if reduction == "sum":
        run(call, summing(held), everything, (losses, loss))
    elif reduction == "mean":
        shrink = float_word(held)(0.5 ** count.bit_length())
        run(call, _averaging(held), everything, (losses, labels, loss), (words[1], shrink))
    return loss_returned(call)


@lru_cache(maxsize=1024)
def _classes(logits: Layout, labels: Layout) -> int:
    if not logits.shape:
        raise ValueError("cross_entropy: logits has shape (); it takes (C,), (N, C) or (N, C, ...)")
    if labels.dtype.kind not in "iu":
        raise TypeError(f"cross_entropy: labels has type {labels.dtype}; it takes integer class indices")
    axis = min(1, len(logits.shape) - 1)
    wanted = logits.shape[:axis] + logits.shape[axis + 1 :]
    if labels.shape != wanted:
        raise ValueError(f"cross_entropy: labels has shape {labels.shape}; logits, {logits.shape}, takes {wanted}")
    return logits.shape[axis]


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    return_grad: bool = False,
    grad_scale: Any = 1.0,
    out: Any = None,
) -> Any:
    """`-log(softmax(logits)[label])`, as PyTorch's. With `return_grad` it gives `(loss, grad_scale * gradient)`.

    `logits` is `(C,)`, `(N, C)` or `(N, C, ...)`, and `labels` are integers of that shape without the `C`.

    - Logits may be huge or infinite. A row with NaN, or with nothing but `-inf`, has a NaN loss and gradient.
    - A row whose label is `ignore_index` has 0 for both, whatever is in it, and does not count in the mean.
    - A label out of range is a `ValueError` in a host array. In a device array or a graph it makes its row NaN.

    >>> loss, gradient = nk.cross_entropy([[0.0, 0.0]], [1], return_grad=True)
    >>> round(float(loss), 3), gradient.round(3).tolist()
    (0.693, [[0.5, -0.5]])
    """
    call = Call("cross_entropy")
    logits, labels = call.input("logits", logits), call.array("labels", labels)
    classes = _classes(logits.layout, layout_of(labels))
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, (int, np.integer)):
        raise TypeError(f"cross_entropy: ignore_index is {ignore_index!r}; it takes an integer")
    ignored = int(ignore_index)
    if not -(2**63) <= ignored < 2**63:
        raise ValueError(f"cross_entropy: ignore_index is {ignored}; it takes a 64-bit integer")
    if isinstance(labels, np.ndarray):
        stray = labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]
        if stray.size:
            raise ValueError(
                f"cross_entropy: labels has {stray[0]}; it takes 0 to {classes - 1}, or ignore_index, {ignored}"
            )
        labels = call.input("labels", labels)
    return against_labels(call, "logits", logits, labels, ignored, reduction, return_grad, grad_scale, out)
