"""Arrays past 2^31 elements. Each repeats a small one, whose length is no power of two, so a wrapped index shows."""

import math

import numpy as np
import pytest
from routes import each_route, lying_in, on_the_host, uploaded
from support import noise, ternary

import nbkern as nk
from nbkern.memory.layout import layout_at
from nbkern.reference import convolution, optimizers, vision
from nbkern.reference import operations as reference
from nbkern.reference.accuracy import check

pytestmark = pytest.mark.huge

PAST = 2**31 + 2**20
MOST_BYTES = 18 << 30
"""Of a test's own arrays."""
SIDE = 46_400
"""Of a square that is past it too."""
TOGETHER = 16
"""Repeats that are written and checked as one row, which is then aligned: a few kernels serve every test."""


def repeats_for(size):
    return -(-PAST // (size * TOGETHER)) * TOGETHER


def _stretched(block, small, repeats):
    shape = (repeats * len(small), *small.shape[1:])
    return nk.Array(block.address, layout_at(block.address, shape, small.strides, small.dtype), block.owner)


def repeated(small, repeats):
    """On the device, along the first axis, which is the outermost in memory."""
    row = nk.to_device(np.tile(small.ravel("K"), TOGETHER))
    return _stretched(nk.copy(row, out=nk.empty((repeats // TOGETHER, row.size), row.dtype)), small, repeats)


def check_repeats(got, want, tolerance=None):
    """The last repeat, and the greatest and least of all at each place. It negates `got`."""
    items = len(want)
    check(got[-items:], want, tolerance)
    length = TOGETHER * want.size
    rows = got.restrided((got.size // length, length), (length * got.itemsize, got.itemsize))
    greatest = nk.max(rows, 0)
    least = nk.multiply(nk.max(nk.multiply(rows, -1, out=rows), 0), -1)
    for extreme in on_the_host(lying_in(each, 0, got[: TOGETHER * items]) for each in (greatest, least)):
        for each in np.split(extreme, TOGETHER):
            check(each, want, tolerance)


LEFT_OUT = {
    # With millions of items, each of these comes to another's route.
    "argmax: in parts", "softmax: streamed", "softmax: in parts", "rms_norm: aligned", "layer_norm: ragged",
    "linear: few rows", "matmul: few rows, parts of K", "matmul: tiled, parts of K", "linear: Hopper, parts of K",
    "linear: ternary, few rows", "linear: ternary, 16 rows, parts of K", "conv2d: in parts", "conv2d: unfolded",
    # These would compile for seconds, and index as another does.
    "softmax: across", "sum: across, in parts", "matmul: Hopper, stand-ins", "linear: Hopper, ping-pong",
    "linear: ternary, float32", "interpolate: unrolled", "conv2d: one by one", "conv2d: TF32",
    "conv2d: implicit, stand-ins", "linear: ternary, expanded",
    # test_matmul.py has batches and a huge tiled product. The last one's items are not outermost.
    "matmul: batches as stand-ins", "matmul: tiled, large", "matmul: Hopper, cluster",
}  # fmt: skip


@each_route(lambda route: route.plain and route.batched and route.name not in LEFT_OUT)
def test_millions_of_items(route):
    """The first input and the largest result are both past it if they fit, and otherwise the larger is."""
    arrays = route.draw()
    want, likes = route.expected(arrays), route(uploaded(arrays))
    fewer, more = sorted((arrays[0].size, max(each.size for each in likes)))
    size = sum(each.nbytes for each in (*arrays, *likes) if route.has_items(each.shape))
    repeats = repeats_for(fewer if repeats_for(fewer) * size <= MOST_BYTES else more)
    inputs = [repeated(x, repeats) if route.has_items(x.shape) else nk.to_device(x) for x in arrays]
    outs = [_stretched(nk.zeros(repeats * each.size, each.dtype), each, repeats) for each in likes]
    route(inputs, outs)
    del inputs
    for out, exact in zip(outs, want, strict=True):
        check_repeats(out, exact, route.tolerance)


def line():
    """A short one, a long one, and how many times that has it."""
    short = noise(77, "bfloat16", mean=1)
    return short, repeated(short, repeats := repeats_for(short.size)), repeats


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "layer_norm"])
def test_one_line(name):
    short, long, repeats = line()
    check_repeats(getattr(nk, name)(long), getattr(reference, name)(short) / (repeats if name == "softmax" else 1))


def test_losses_of_one_line():
    short, long, repeats = line()
    loss, gradient = nk.mse_grad(long, 0.5)
    want = reference.mse_grad(short, 0.5)
    check(loss, want[0] * repeats)
    check_repeats(gradient, want[1])
    targets = np.arange(short.size) % 3 == 0
    loss, _ = nk.sigmoid_focal_loss(
        long, repeated(targets, repeats), reduction="mean", return_grad=True, out=(None, gradient)
    )
    want = reference.sigmoid_focal_loss(short, targets, reduction="mean", return_grad=True)
    check(loss, want[0])
    check_repeats(gradient, want[1] / repeats)


def test_lists():
    short, long, repeats = line()
    check(nk.global_norm([long[:77], long]), reference.global_norm([short]) * math.sqrt(repeats + 1))
    (halved,) = nk.cast_many([long], "float16", scale=0.5)
    nk.SGD([long], 0.5).step([halved])
    check_repeats(halved, reference.wide(short) / 2)
    check_repeats(long, optimizers.sgd(short, [reference.wide(short) / 2], 0.5))
    assert not nk.any_nonfinite([long])
    long[-1] = np.inf
    assert nk.any_nonfinite([long])


def test_contrastive_loss():
    similarity = nk.zeros((SIDE, SIDE), "bfloat16")
    similarity[-1, -1] = 9
    losses, gradient = nk.contrastive_loss(similarity, return_grad=True, out=(None, similarity))
    others = (SIDE - 1) * math.exp(-9)
    check(losses, np.r_[np.full(SIDE - 1, math.log(SIDE)), math.log1p(others)])
    check(gradient[-2], 1 / SIDE - (np.arange(SIDE) == SIDE - 2))
    check(gradient[-1], np.r_[np.full(SIDE - 1, math.exp(-9)), -others] / (1 + others))


@pytest.mark.parametrize("backend", ["auto", "nbkern", "tiled"])
def test_few_rows_times_many_weights(backend):
    x, weight = noise((3, 1000), "bfloat16"), noise((37, 1000), "bfloat16", 1)
    weights = repeated(weight, repeats := repeats_for(weight.size))
    out = nk.zeros((37 * repeats, 3), "bfloat16")
    nk.linear(nk.to_device(x), weights, backend=backend, out=out.T)
    check_repeats(out, reference.linear(x, weight).T)


@pytest.mark.parametrize("backend", ["auto", "tiled"])
def test_one_long_dot_product(backend):
    x = nk.zeros(PAST, "bfloat16")
    x[:3], x[-5:] = 1, 2
    assert float(nk.matmul(x, x, backend=backend)) == 23


def test_fitting_ternary_weights():
    matrix = ternary(37, 384).astype("f2")
    weight = nk.TernaryWeight.quantize(repeated(matrix, repeats_for(matrix.size)))
    check_repeats(weight.dequantize("float16"), matrix)


KERNEL = noise((1, 1, 3, 3), "bfloat16")
ON_A_PLANE = {
    "max_pool2d": lambda module, x: module.max_pool2d(x, 3, 1, 1),
    "avg_pool2d": lambda module, x: module.avg_pool2d(x, 3, 1, 1),
    "adaptive_avg_pool2d": lambda module, x: module.adaptive_avg_pool2d(x, x.shape[-1] // 4),
    "interpolate": lambda module, x: module.interpolate(x, scale_factor=0.5, mode="bicubic"),
    "conv2d": lambda module, x: (convolution if module is vision else nk).conv2d(x, KERNEL, padding=1),
    "roi_align": lambda module, x: module.roi_align(x, np.float32([[0, *x.shape[2:] * 2]]) - [0, 9, 9, 1, 1], 4),
}


@pytest.mark.parametrize("name", ON_A_PLANE)
def test_the_far_corner_of_one_plane(name):
    corner, plane = np.zeros((1, 1, 24, 24), KERNEL.dtype), nk.zeros((1, 1, SIDE, SIDE), "bfloat16")
    corner[..., 8:, 8:] = noise((16, 16), "bfloat16")
    plane[..., -24:, -24:] = corner
    want = ON_A_PLANE[name](vision, corner)
    check(ON_A_PLANE[name](nk, plane)[..., -want.shape[2] :, -want.shape[3] :], want)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["planes", "channels last"])
def test_many_boxes_in_the_last_images(order):
    images = noise((3, 24, 24, 24), "bfloat16").transpose(order)
    boxes = np.float32([[i, 0.5 + i, 2, 9.25, 17 - i] for i in range(3)])
    want, repeats = vision.roi_align(images, boxes, 7, 1, 2), repeats_for(images.size)
    boxes[:, 0] += 3 * (repeats - 1)
    check_repeats(nk.roi_align(repeated(images, repeats), repeated(boxes, repeats_for(want.size)), 7, 1, 2), want)


def test_host_arrays():
    x = np.zeros(PAST, np.int8)
    x[-77:] = short = np.arange(1, 78, dtype=np.int8)
    there = nk.to_device(x)
    check(there[-77:], short)
    assert int(nk.sum(there)) == short.sum()
    nk.add(x, 1, out=x)
    check(x[-77:], short + 1)
    assert x[:-77].min() == x[:-77].max() == 1
