"""The route for every GPU and type: the windows are copied into a matrix, unless they are one, and multiplied."""

import math
from functools import partial

from nbkern.dtypes import HALVES, computed_as
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.choice import choose
from nbkern.linalg.problem import B, Gemm, Planner, by_columns, pitch, transposed, turned
from nbkern.linalg.stacks import as_batch, single
from nbkern.linalg.stand_ins import stand_in, through
from nbkern.memory.device_pool import Allocation
from nbkern.memory.layout import Layout, Shape, dense_layout, is_channels_last, layout
from nbkern.runtime.devices import Device
from nbkern.vision.conv.convolution import CHANNELS_LAST, PLANAR, Convolution, reshaped
from nbkern.vision.conv.unfold import Digit, unfolding


def _order(conv: Convolution) -> Shape:
    """Of the weight's axes along K. It is x's."""
    return CHANNELS_LAST if is_channels_last(conv.x) else PLANAR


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
    """x as the matrices, if it is them and their rows do not overlap."""
    image, group, pixels, depth = _digits(conv)
    lengths, steps, *_ = zip(*((image, group) if _per_image(conv) else (group, image)), *pixels, *depth, strict=True)
    a = None if conv.padded else reshaped(layout(lengths, steps, conv.x.dtype, conv.x.phase), *_shape(conv))
    return a if a and any(pitch(single(each)) for each in (a, transposed(a))) else None


def _ours(conv: Convolution, gpu: Device) -> bool:
    """Convolutions' products are thin, and on those the warp-specialized kernel was measured faster than cuBLAS."""
    return gpu.has_wgmma and conv.result.dtype in HALVES


def room(conv: Convolution, gpu: Device) -> int:
    """It counts what the product may copy, and the sums that cuBLAS leaves for a second pass."""
    a, dtype = in_place(conv), conv.result.dtype
    aligned = (
        a
        and a.dtype == dtype
        and math.gcd(a.phase, *(step for step in a.strides if step != dtype.itemsize)) % PACK_BYTES == 0
    )
    matrices = 0 if aligned else stand_in(dense_layout(_shape(conv), dtype), dtype, _per_image(conv), aligned=True).high
    stand_ins = sum(each.nbytes for each in conv.unlike_matrices(_per_image(conv)).values())
    second_pass = not _ours(conv, gpu) and bool(conv.bias or conv.residual or conv.activation)
    return matrices + stand_ins + second_pass * conv.result.size * computed_as(dtype).itemsize


def plan(operation: str, conv: Convolution, gpu: Device) -> Gemm:
    copied = {} if conv.filters(_order(conv)) else {B: dense_layout(conv.weight.shape, conv.weight.dtype, _order(conv))}
    planner = partial(as_batch, planner=partial(choose, operation, "nbkern" if _ours(conv, gpu) else "auto", None, gpu))
    return through(conv, conv.unlike_matrices(_per_image(conv)) | copied, partial(_on_matrices, planner, gpu))


def _multiply(planner: Planner, conv: Convolution, a: Layout) -> Gemm:
    weights = conv.filters(_order(conv))
    assert weights
    b = layout((a.shape[0], *weights.shape), (0, *weights.strides), weights.dtype, weights.phase)
    problem = conv.product(a, transposed(b), conv.as_matrices(_per_image(conv)))
    return turned(problem, planner) if by_columns(problem.c) else planner(problem)


def _on_matrices(planner: Planner, gpu: Device, conv: Convolution) -> Gemm:
    if a := in_place(conv):
        return _multiply(planner, conv, a)
    (image, group, pixels, depth), per_image, dtype = _digits(conv), _per_image(conv), conv.x.dtype
    rows, columns = ([image, group, *depth], pixels) if per_image else ([group, image, *pixels], depth)
    unfolded = stand_in(dense_layout(_shape(conv), dtype), dtype, per_image, aligned=True)
    corner, size = (-conv.down.before, -conv.across.before), unfolded.shape[0] * unfolded.strides[0]
    unfold = unfolding(conv.x, corner, rows, columns, max(unfolded.strides[2:]), gpu.multiprocessors)
    gemm = _multiply(planner, conv, unfolded)

    def launch(x: int, *words: int) -> None:
        workspace = Allocation(size)
        unfold(x, workspace.address)
        gemm(workspace.address, *words)

    return launch
