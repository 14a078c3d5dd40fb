"""The epilogue of kernels whose threads store their own results. Two axes of the result are its matrix: a sheet."""

import math
from typing import Any, NamedTuple

from numba import types

from nbkern.intrinsics.bits import i32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.unroll import recut, repeat
from nbkern.linalg.epilogue import Epilogue, Places, evaluator
from nbkern.linalg.problem import C, in_packs
from nbkern.memory.layout import Layout, Shape, layout
from nbkern.vision import pixels
from nbkern.vision.addresses import far
from nbkern.vision.conv.convolution import Convolution, permuted

SHEETS = types.Tuple((types.UniTuple(types.int32, 3), *[types.UniTuple(types.int64, 4)] * 3))


class Ending(NamedTuple):
    """What a kernel is compiled for."""

    epilogue: Epilogue
    packed: bool
    """Whether the neighbours that it finishes together are stored together."""


def _as_batch(array: Layout) -> Layout:
    """Two sheets, with the alignment of all."""
    return layout((2, *array.shape[2:]), (math.gcd(*array.strides[:2]), *array.strides[2:]), array.dtype, array.phase)


def sheets(conv: Convolution, axes: Shape, together: int) -> tuple[Ending, tuple[Any, ...]]:
    """And the kernel's `SHEETS`. The last two of `axes` are the rows and the columns."""
    arrays = {place: permuted(each, axes) for place, each in conv.outputs.items()}
    problem = conv.product(conv.x, conv.weight, {place: _as_batch(each) for place, each in arrays.items()})
    strides = (permuted(each, axes).strides if each else (0,) * 4 for each in (conv.result, conv.bias, conv.residual))
    return Ending(Epilogue.of(problem, together), in_packs(problem.c, together)), ((*arrays[C].shape[2:], 0), *strides)


@device
def _sheet(strides: Any, image: Any, which: Any) -> Any:
    return far(image, strides[0]) + far(which, strides[1]), strides[2], strides[3]


def finisher(ending: Ending, places: Places) -> Function:
    """`f(sums, words, sheets, image, sheet, row, column)`, for the runs at these places from that row and column."""
    epilogue, packed = ending
    (fetch, apply), together, size = evaluator(epilogue, places), epilogue.together, epilogue.result.itemsize
    write = pixels.writer(epilogue.result, (0,) if packed else tuple(range(together)), together if packed else 1)
    encode, in_runs, one = pixels.encoding(epilogue.result, together), recut(together), epilogue.summed.type(1)

    @device
    def write_run(place: Any, values: Any, at: Any, between: Any, along: Any, rows: Any, columns: Any) -> None:
        left = i32(i32(columns if place[0] < rows else 0) - place[1])
        write(at + place[0] * between + place[1] * along, along, left, encode(values))

    write_runs = repeat(write_run, 2)

    @device
    def finish(sums: Any, words: Any, given: Any, image: Any, which: Any, row: Any, column: Any) -> None:
        sides, to = given[0], _sheet(given[1], image, which)
        frame = sides, to, to, _sheet(given[2], image, which), _sheet(given[3], image, which)
        results, along = apply(sums, one, fetch(words, frame, 1, row, column), words), size if packed else to[2]
        at = words[C] + to[0] + far(row, to[1]) + far(column, along)
        write_runs(places, in_runs((results,)), at, to[1], along, i32(sides[0] - row), i32(sides[1] - column))

    return finish
