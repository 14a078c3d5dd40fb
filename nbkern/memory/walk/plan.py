"""Chooses the kernels and grids of a walk."""

import math
from collections.abc import Sequence

import numpy as np

from nbkern.intrinsics.define import Function
from nbkern.memory.layout import Layout, broadcast_strides
from nbkern.memory.walk.nest import Nest, simplest_nest
from nbkern.memory.walk.operand import Operand
from nbkern.memory.walk.rows import plan_rows
from nbkern.memory.walk.tiles import crossing_axes, plan_tiles
from nbkern.runtime.kernel import Launch

_SMALLEST_TILED_PLANE = 1024
"""A smaller one would leave most of a tile empty."""

_CACHED_ELEMENTS = 4096
"""Up to this many steps later, an input's next element is still in the L1 cache."""


def plan_walk(body: Function, inputs: Sequence[Layout | np.dtype], outputs: Sequence[Layout]) -> Launch:
    """A function that takes a word for each input and output, and queues the walk.

    An array's word is its address. An input given as a type is a scalar, and its word is its bits. Inputs broadcast
    to the outputs' shape.
    """
    shape, everything = outputs[0].shape, (*inputs, *outputs)
    operands = [
        Operand(each.dtype.itemsize, each.phase) if isinstance(each, Layout) else Operand(each.itemsize, by_value=True)
        for each in everything
    ]
    strides = [broadcast_strides(each, shape) if isinstance(each, Layout) else (0,) * len(shape) for each in everything]

    def plan_piece(nest: Nest) -> Launch:
        axes = crossing_axes(nest, len(inputs))
        for axis in axes:
            if nest.lengths[0] * nest.lengths[axis] >= _SMALLEST_TILED_PLANE:
                return plan_tiles(body, nest, operands, len(inputs), axis)
        far_apart = any(math.prod(nest.lengths[:axis]) > _CACHED_ELEMENTS for axis in axes)
        return plan_rows(body, nest.nearest_first() if far_apart else nest, operands, len(inputs))

    nests = simplest_nest(shape, strides, len(inputs)).pieces() if outputs[0].size else ()
    pieces = [(plan_piece(nest), nest.offsets) for nest in nests]
    if len(pieces) == 1 and not any(pieces[0][1]):
        return pieces[0][0]

    def launch_pieces(*words: int) -> None:
        for launch, offsets in pieces:
            launch(*map(int.__add__, words, offsets))

    return launch_pieces
