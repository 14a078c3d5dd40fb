"""Which convolutions the kernel for small groups takes, and in what tiles."""

import math

from nbkern.dtypes import HALVES
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.division import divisor
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.problem import A, B, C, Gemm
from nbkern.linalg.stand_ins import through
from nbkern.memory.layout import Layout, dense_layout, is_channels_last
from nbkern.vision.addresses import Strides
from nbkern.vision.conv.convolution import CHANNELS_LAST, Convolution, permuted
from nbkern.vision.conv.gathers import readable
from nbkern.vision.conv.groups_kernel import PATCH_BYTES, PIXELS, TOGETHER, UNIT, WARP_FILTERS, Grid, Variant, kernel
from nbkern.vision.conv.sheets import sheets
from nbkern.vision.conv.tiling import soonest_tile

MOST_STEPS = 63
"""Units of a window. Each takes two registers of weights."""
WHOLE_BOX = 32
"""Multiples of so many channels go well through the copy engine."""
_WARPS = 4, 3, 5, 6, 7, 8, 2, 1
_LOADED_IN_A_PASS = 24
"""The pixels that take as long to load as a pass does to multiply."""


def _slab(conv: Convolution) -> tuple[int, int]:
    """The warps of a block, and the most units of a pixel that one needs. They are those that load and idle least."""
    filters, width = conv.weight.shape[:2]
    each = filters // conv.groups
    options: list[tuple[float, int, int]] = []
    for warps in _WARPS[: -2 if filters > 2 * WARP_FILTERS else None]:
        starts = range(0, filters, slab := warps * WARP_FILTERS)
        units = max((min(start + slab, filters) - 1) // each - start // each + 1 for start in starts) * width // UNIT
        options.append((len(starts) * (units * UNIT / width * each + slab) * (1 + 0.01 * len(options)), warps, units))
    return min(options)[1:]


def _most_pixels(units: int) -> int:
    return PATCH_BYTES // ((units | 1) * PACK_BYTES)


def takes(conv: Convolution) -> bool:
    (filters, width, *window), narrow = conv.weight.shape, conv.result.dtype in HALVES
    whole = conv.groups > 1 and width % UNIT == filters // conv.groups % UNIT == 0 and width % WHOLE_BOX != 0
    if not (narrow and whole and 1 < width // UNIT * math.prod(window) <= MOST_STEPS):
        return False
    warps, units = _slab(conv)
    return units <= warps * WARP and conv.span(2, 4) * conv.span(3, 4) <= _most_pixels(units)


def _time(results: int, patch: int) -> float:
    return 2 + -(-results // PIXELS) + patch / _LOADED_IN_A_PASS


def _stand_ins(conv: Convolution) -> dict[int, Layout]:
    x, weight, result = conv[:3]
    usable = {
        A: x.dtype == result.dtype and readable(permuted(x, CHANNELS_LAST)),
        B: weight.dtype == result.dtype and weight.follows(CHANNELS_LAST) and not weight.phase,
        C: is_channels_last(result),
    }
    copied = (place for place, fine in usable.items() if not fine)
    return {place: dense_layout(conv.arrays[place].shape, result.dtype, CHANNELS_LAST) for place in copied}


def room(conv: Convolution) -> int:
    return sum(each.nbytes for place, each in _stand_ins(conv).items() if place != B)


def plan(conv: Convolution) -> Gemm:
    return through(conv, _stand_ins(conv), _launch)


def _launch(conv: Convolution) -> Gemm:
    (images, filters, height, width), (_, group, *window) = conv.result.shape, conv.weight.shape
    (warps, units), (ending, outputs) = _slab(conv), sheets(conv, (0, 2, 3, 1), TOGETHER)
    chosen = kernel(Variant(ending, math.prod(window), group // UNIT, filters // conv.groups % WARP_FILTERS == 0))
    slabs = -(-filters // (warps * WARP_FILTERS))
    blocks = max(chosen.resident_blocks(warps * WARP) // slabs, 1)
    widths = {-(-width // -(-width // most)) for most in (4, 8, 12, 16, 24, 32, 64)}
    rows, columns = soonest_tile(conv, widths, _most_pixels(units), blocks, _time)
    down, across, patch_columns = -(-height // rows), -(-width // columns), conv.span(3, columns)
    grid = Grid(
        images * down * across, divisor(slabs), divisor(across), divisor(down), rows, divisor(columns),
        conv.span(2, rows) * patch_columns, divisor(patch_columns), divisor(units), (units | 1) * PACK_BYTES,
        divisor(window[1]), divisor(filters // conv.groups), conv.x.shape[1], filters,
    )  # fmt: skip
    fixed = Strides(*conv.x.strides), outputs, conv.axis(2), conv.axis(3), grid
    return chosen.configure(slabs * min(blocks, grid.tiles), warps * WARP, *fixed)
