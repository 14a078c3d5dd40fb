"""A first layer for the implicit product: each row of a window becomes one tap, with the channels of all its pixels."""

from collections.abc import Callable

from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.problem import Gemm
from nbkern.memory.device_pool import Allocation
from nbkern.memory.layout import Layout, layout
from nbkern.vision.conv.convolution import Convolution, Slide
from nbkern.vision.conv.unfold import Digit, pitch_of, unfolding

MOST_CHANNELS = 8
_UNIT = PACK_BYTES // 2
"""Of elements, that a window starts at a multiple of."""


def _room_for_pixel(conv: Convolution) -> int:
    channels = conv.x.shape[1]
    return next(room for room in range(channels, channels + _UNIT) if room * conv.across.stride % _UNIT == 0)


def _steps(conv: Convolution) -> int:
    """Along a row with its padding, in strides."""
    return conv.result.shape[3] - 1 + -(-conv.weight.shape[3] // conv.across.stride)


def _rows(like: Layout, run: int, columns: int, step: int, pitch: int) -> Layout:
    (count, _, rows, _), size = like.shape, like.dtype.itemsize
    return layout((count, run, rows, columns), (rows * pitch * size, size, pitch * size, step * size), like.dtype, 0)


def folded(conv: Convolution) -> Convolution | None:
    """The same convolution, of copies in which the pixels are padded with zeros, and whose windows overlap."""
    taps = conv.weight.shape[3]
    if (
        conv.x.shape[1] > MOST_CHANNELS
        or conv.groups > 1
        or conv.across.dilation > 1
        or taps < max(conv.across.stride, 2)
    ):
        return None
    run, step = taps * _room_for_pixel(conv), conv.across.stride * _room_for_pixel(conv)
    whole = pitch_of(run, conv.weight.dtype.itemsize) // conv.weight.dtype.itemsize
    x = _rows(conv.x, run, conv.result.shape[3], step, _steps(conv) * step)
    return conv._replace(x=x, weight=_rows(conv.weight, whole, 1, whole, whole), across=Slide())


def plan(conv: Convolution, processors: int, planner: Callable[[Convolution], Gemm]) -> Gemm:
    copies, room, launches = folded(conv), _room_for_pixel(conv), []
    assert copies
    for each, steps, together, before in (
        (conv.x, _steps(conv), conv.across.stride, conv.across.before),
        (conv.weight, 1, conv.weight.shape[3], 0),
    ):
        (count, channels, height, _), (image, channel, row, column) = each.shape, each.strides
        rows = Digit(count, image), Digit(height, row), Digit(steps, together * column, 0, together)
        columns = Digit(together, column, 0, 1), Digit(room, channel)
        launches.append(unfolding(each, (0, -before), rows, columns, processors, channels))
    gemm, sizes = planner(copies), [each.shape[0] * each.strides[0] for each in copies[:2]]

    def launch(*words: int) -> None:
        held = [*map(Allocation, sizes)]
        for unfold, source, target in zip(launches, words, held, strict=False):
            unfold(source, target.address)
        gemm(held[0].address, held[1].address, *words[2:])

    return launch
