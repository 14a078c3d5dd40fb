"""The route for every GPU and type: the windows are copied into a matrix, unless they are one, and multiplied."""

import math
from functools import partial

from nbkern.linalg.choice import choose
from nbkern.linalg.problem import B, Gemm, Problem, by_columns, transposed, turned
from nbkern.linalg.stacks import as_batch
from nbkern.linalg.stand_ins import through
from nbkern.memory.device_pool import Allocation
from nbkern.memory.layout import Layout, Shape, dense_layout, dense_strides, is_channels_last, layout
from nbkern.runtime.devices import Device
from nbkern.vision.conv.convolution import CHANNELS_LAST, Convolution, permuted, reshaped
from nbkern.vision.conv.unfold import Digit, pitch_of, unfolding

_PLANAR = 0, 1, 2, 3


def _order(conv: Convolution) -> Shape:
    """Of the weight's axes along K. It is x's."""
    return CHANNELS_LAST if is_channels_last(conv.x) else _PLANAR


def _per_image(conv: Convolution) -> bool:
    """Whether each image is a product of its own, whose rows and columns both run along the pixels."""
    return not (is_channels_last(conv.x) or is_channels_last(conv.result)) and math.prod(conv.result.shape[2:]) > 1


def _digits(conv: Convolution) -> tuple[Digit, Digit, list[Digit], list[Digit]]:
    """For the image, the group, the pixel and K."""
    (image, channel, row, column), (_, channels, *taps), checked = conv.x.strides, conv.weight.shape, conv.padded

    def moves(lengths: Shape, down: int, across: int) -> list[Digit]:
        return [Digit(lengths[0], down * row, down * checked), Digit(lengths[1], across * column, 0, across * checked)]

    window = [Digit(1, 0), Digit(channels, channel), *moves(tuple(taps), conv.down.dilation, conv.across.dilation)]
    pixels = moves(conv.result.shape[2:], conv.down.stride, conv.across.stride)
    depth = [window[axis] for axis in _order(conv)[1:]]
    return Digit(conv.x.shape[0], image), Digit(conv.groups, channels * channel), pixels, depth


def _shape(conv: Convolution) -> Shape:
    """Images, groups, pixels and K."""
    images, pixels, depth = conv.x.shape[0], math.prod(conv.result.shape[2:]), math.prod(conv.weight.shape[1:])
    return (images, conv.groups, pixels, depth) if _per_image(conv) else (1, conv.groups, images * pixels, depth)


def in_place(conv: Convolution) -> Layout | None:
    """x as the matrices, if it is them."""
    image, group, pixels, depth = _digits(conv)
    lengths, steps, *_ = zip(*((image, group) if _per_image(conv) else (group, image)), *pixels, *depth, strict=True)
    return None if conv.padded else reshaped(layout(lengths, steps, conv.x.dtype, conv.x.phase), *_shape(conv))


def room(conv: Convolution) -> int:
    return 0 if in_place(conv) else math.prod(_shape(conv)) * conv.x.dtype.itemsize + conv.result.nbytes


def _weights(conv: Convolution) -> Layout | None:
    """As (1, groups, channels, K)."""
    return reshaped(
        permuted(conv.weight, _order(conv)), 1, conv.groups, conv.weight.shape[0] // conv.groups, _shape(conv)[3]
    )


def plan(operation: str, conv: Convolution, gpu: Device) -> Gemm:
    per_image = _per_image(conv)
    stand_ins = {
        place: dense_layout(each.shape, each.dtype, _PLANAR if per_image else CHANNELS_LAST)
        for place, each in conv.outputs.items()
        if not conv.matrices(each, per_image)
    }
    if not _weights(conv):
        stand_ins[B] = dense_layout(conv.weight.shape, conv.weight.dtype, _order(conv))
    return through(conv, stand_ins, partial(_on_matrices, operation, gpu, per_image))


def _on_matrices(operation: str, gpu: Device, per_image: bool, conv: Convolution) -> Gemm:
    shape, weights, planner = _shape(conv), _weights(conv), partial(choose, operation, "auto", None, gpu)
    assert weights and per_image == _per_image(conv)
    b = transposed(layout((shape[0], *weights.shape[1:]), weights.strides, weights.dtype, weights.phase))

    def multiply(a: Layout) -> Gemm:
        problem: Problem = conv.product(
            a, b, {place: conv.matrices(each, per_image) for place, each in conv.outputs.items()}
        )
        return (
            turned(problem, partial(as_batch, planner=planner)) if by_columns(problem.c) else as_batch(problem, planner)
        )

    if a := in_place(conv):
        return multiply(a)
    (image, group, pixels, depth), dtype = _digits(conv), conv.x.dtype
    rows, columns = ([image, group, *depth], pixels) if per_image else ([group, image, *pixels], depth)
    stored = (*shape[:2], shape[3], shape[2]) if per_image else shape
    strides = dense_strides((*stored[:3], pitch_of(stored[3], dtype.itemsize) // dtype.itemsize), dtype)
    unfolded = layout(stored, strides, dtype, 0)
    unfold = unfolding(conv.x, (-conv.down.before, -conv.across.before), rows, columns, gpu.multiprocessors)
    gemm = multiply(transposed(unfolded) if per_image else unfolded)

    def launch(x: int, *words: int) -> None:
        workspace = Allocation(shape[0] * strides[0])
        unfold(x, workspace.address)
        gemm(workspace.address, *words)

    return launch
