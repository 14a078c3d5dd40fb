"""Chooses the launches of a reduction."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.division import divisor
from nbkern.memory.array import Array
from nbkern.memory.device_pool import Allocation
from nbkern.memory.layout import Layout, Shape, broadcast_strides, dense_layout, side_by_side
from nbkern.memory.walk.nest import Nest, simplest_nest
from nbkern.reduce.engine import geometry
from nbkern.reduce.engine.fold import Fold, emitting, gathering, merging
from nbkern.reduce.engine.geometry import Operand
from nbkern.reduce.engine.kernel import kernel
from nbkern.reduce.engine.ports import INDEX
from nbkern.runtime.kernel import Launch, in_sequence

_SHORTEST_FIRST_AXIS = 16
"""Of several axes, the innermost is reduced first unless it is shorter than this, and would leave too many states."""


def run(call: Call, fold: Fold, axes: Shape, arrays: Sequence[Array], words: Sequence[int] = ()) -> None:
    """Queues the reduction of the fold's arrays, which are known to be right."""
    launch = plan(fold, axes, call.stream.device.multiprocessors, *[each.layout for each in arrays])
    launch(*[each.address for each in arrays], *words)


@lru_cache(maxsize=1024)
def plan(fold: Fold, axes: Shape, processors: int, *layouts: Layout) -> Launch:
    """A function that takes the address of each of the fold's arrays and then its words, and queues the reduction.

    The first input has the shape that is reduced along `axes`, and the other arrays of elements broadcast to it. Labels
    and results have that shape without those axes, or with 1 for each.
    """
    first = fold.labels
    shape = layouts[first].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    if any(shape[axis] == 0 for axis in (kept if fold.results else range(len(shape)))):
        return lambda *words: None

    def spread(i: int, layout: Layout) -> Shape:
        if first <= i < len(layouts) - fold.results or len(layout.shape) == len(shape):
            return broadcast_strides(layout, shape)
        return tuple(0 if axis in axes else layout.strides[kept.index(axis)] for axis in range(len(shape)))

    strides = [spread(*each) for each in enumerate(layouts)]
    whole = Nest(shape, tuple(strides), (0,) * len(layouts))
    reduced = whole.select(axes)
    if reduced.size == 0:
        reduced = Nest((0,), ((0,),) * len(layouts), whole.offsets)
    elif len(axes) != 1:  # one axis keeps its direction, for the folds that count along it
        reduced = simplest_nest(reduced.lengths, reduced.strides, first)
    chosen = 0 if reduced.lengths[0] >= _SHORTEST_FIRST_AXIS else int(np.argmax(reduced.lengths))
    lines, later = whole.select(kept), reduced.select([i for i in range(len(reduced.lengths)) if i != chosen])
    operands = [
        Operand(
            layout.dtype,
            layout.phase,
            reduced.offsets[i],
            reduced.strides[i][chosen],
            lines.strides[i] + later.strides[i],
        )
        for i, layout in enumerate(layouts)
    ]
    return _stages(fold, lines.lengths, later.lengths, reduced.lengths[chosen], operands, processors)


def _stages(
    fold: Fold, shape: Shape, later: Shape, length: int, operands: Sequence[Operand], processors: int
) -> Launch:
    """For lines that lie in `shape + later`, and are to be merged along the axes `later`."""
    whole = geometry.arrange(fold, shape + later, length, length, _with_origins(operands, 0))
    part = geometry.part_length(fold, whole, length, processors)
    if part >= length and not later:
        return _launch(fold, shape, length, length, operands)

    # Where lines are read along, so are their states.
    states, labels, results = (*later, -(-length // part)), fold.labels, len(operands) - fold.results
    data, kept = operands[labels:results], range(len(shape))
    order = sorted(kept, key=lambda axis: -abs(data[0].strides[axis]))
    inner = list(range(len(shape), len(shape) + len(states)))
    order = order + inner if whole.variant.along else inner + order
    layouts = [dense_layout(shape + states, dtype, tuple(order)) for dtype in fold.state]
    layouts += [dense_layout(shape, dtype, tuple(axis for axis in order if axis in kept)) for dtype in fold.summary]
    *offsets, size = side_by_side(layouts)
    workspace = [Operand(each.dtype, 0, at, 0, each.strides) for each, at in zip(layouts, offsets, strict=True)]
    between, summary = workspace[: len(fold.state)], workspace[len(fold.state) :]

    def in_parts(these: Sequence[Operand]) -> list[Operand]:
        return [each._replace(strides=(*each.strides, each.step * part)) for each in these]

    def of_lines(these: Sequence[Operand]) -> list[Operand]:
        return [each._replace(strides=each.strides[: len(shape)]) for each in these]

    gathered = labels + fold.inputs if fold.summary else results
    gather = _launch(gathering(fold), shape + states, length, part, in_parts(operands[:gathered]) + between)
    waiting = of_lines([each._replace(step=each.strides[-1]) for each in between])
    merged = of_lines(operands[:labels]) + waiting + of_lines(operands[results:]) + summary
    merge = _stages(merging(fold), shape, (), math.prod(states), merged, processors)
    emit = None
    if fold.summary:
        emitted = in_parts([*operands[:labels], *summary, *data])
        emit = _launch(emitting(fold), shape + states, length, part, emitted)
    arrays, fields, summed = len(operands), len(between), len(summary)

    def launch(*words: int) -> None:
        block = Allocation(size)
        at, numbers = (block.address,), words[arrays:]
        gather(*words[:gathered], *at * fields, *numbers)
        merge(*words[:labels], *at * fields, *words[results:arrays], *at * summed, *numbers)
        if emit:
            emit(*words[:labels], *at * summed, *words[labels:results], *numbers)

    return launch


def _with_origins(operands: Sequence[Operand], part: int) -> list[Operand]:
    """With a `part`, the last axis counts the parts."""
    axes = len(operands[0].strides)
    return [Operand(INDEX, 0, 0, 0, tuple(part * (axis == axes - 1) for axis in range(axes))), *operands]


def _launch(fold: Fold, shape: Shape, length: int, part: int, operands: Sequence[Operand]) -> Launch:
    operands = _with_origins(operands, part if part < length else 0)
    chosen = geometry.arrange(fold, shape, length, min(part, length), operands)
    (variant, beside, team, nest), ports = chosen, geometry.ports(fold, chosen, operands)
    gaps = [each.step if variant.along else own[0] for each, own in zip(operands, nest.strides, strict=True)]
    columns = nest.lengths[0] // (1 if variant.along else variant.width)
    if not variant.along:
        idle = len(nest.lengths) > 1  # a lane does better to idle than to read a far-off line
        strides = tuple((own[0] * variant.width, *own[1:]) for own in nest.strides)
        nest = Nest((max(columns, beside) if idle else columns, *nest.lengths[1:]), strides, nest.offsets)
    span = beside * team

    def configure(piece: Nest) -> Launch:
        piece = piece.padded()
        threads = span if span > WARP else min(geometry.THREADS, -(-piece.size * team // WARP) * WARP)
        steps = [
            (each.offset + at, each.step, gap) for each, at, gap in zip(operands, piece.offsets, gaps, strict=True)
        ]
        return kernel(fold, ports, variant, len(piece.lengths)).configure(
            -(-piece.size // (threads // team)), threads, steps, piece.strides, tuple(map(divisor, piece.lengths)),
            piece.size, length, part, divisor(beside), divisor(team), threads // team, min(columns, piece.size),
        )  # fmt: skip

    return in_sequence([configure(each) for each in nest.pieces()])
