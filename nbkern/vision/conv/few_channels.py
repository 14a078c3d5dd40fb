"""Which convolutions the kernel for first layers takes, and in what tiles."""

import math
from functools import partial

from nbkern.dtypes import HALVES
from nbkern.intrinsics.division import divisor
from nbkern.intrinsics.packs import SECTOR_BYTES
from nbkern.intrinsics.wgmma import ROWS, WARPGROUP
from nbkern.linalg.problem import C, Gemm
from nbkern.linalg.stand_ins import through
from nbkern.memory.layout import Layout, dense_layout, is_channels_last
from nbkern.vision import pixels
from nbkern.vision.addresses import Strides
from nbkern.vision.conv.convolution import CHANNELS_LAST, Convolution
from nbkern.vision.conv.few_channels_kernel import PATCH_UNITS, RESIDENT, STEP_UNITS, UNIT, Grid, Variant, kernel
from nbkern.vision.conv.sheets import sheets
from nbkern.vision.conv.tiling import soonest_tile

MOST_CHANNELS, MOST_UNITS = 28, 64
"""Of a pixel, and of a window."""
MOST_FILTERS, MOST_STEPS_FOR_ALL = 128, 6
"""Of a block. A longer window leaves registers for half of them."""
_CACHED_BYTES = 4 << 20
_LOADED_IN_A_PASS = 500
"""The units that take as long to load as 64 results do to make."""


def _units(conv: Convolution) -> int:
    return -(-conv.x.shape[1] // UNIT)


def takes(conv: Convolution) -> bool:
    narrow = conv.x.dtype == conv.weight.dtype and conv.x.dtype in HALVES
    short = conv.x.shape[1] <= MOST_CHANNELS and _units(conv) * math.prod(conv.weight.shape[2:]) <= MOST_UNITS
    fits = _units(conv) * conv.span(2, 4) * conv.span(3, 16) <= PATCH_UNITS
    return narrow and short and fits and conv.groups == 1


def _tile(conv: Convolution, blocks: int) -> tuple[int, int]:
    width, unit, units = conv.result.shape[3], 2 if is_channels_last(conv.result) else 16, _units(conv)
    widths = {unit * -(-width // (unit * -(-width // most))) for most in (8, 16, 24, 32, 48, 64, 128, 256, 1024)}

    def time(results: int, patch: int) -> float:
        return 1 + -(-results // ROWS) + units * patch / _LOADED_IN_A_PASS

    return soonest_tile(conv, widths, PATCH_UNITS // units, blocks, time)


def _stand_ins(conv: Convolution) -> dict[int, Layout]:
    """A warp would write parts of sectors to planes whose rows do not start at one, which takes longer than a copy."""
    result = conv.result
    whole = (
        result.strides[3] == result.dtype.itemsize and math.gcd(result.phase, *result.strides[:3]) % SECTOR_BYTES == 0
    )
    direct = whole or is_channels_last(result) or result.nbytes <= _CACHED_BYTES
    return {} if direct else {C: dense_layout(result.shape, result.dtype, CHANNELS_LAST)}


def room(conv: Convolution) -> int:
    return sum(each.nbytes for each in _stand_ins(conv).values())


def plan(conv: Convolution, processors: int) -> Gemm:
    return through(conv, _stand_ins(conv), partial(_launch, processors))


def _launch(processors: int, conv: Convolution) -> Gemm:
    x, weight, (images, filters, height, width) = conv.x, conv.weight, conv.result.shape
    units = _units(conv)
    window = units * math.prod(weight.shape[2:])
    steps = -(-window // STEP_UNITS)
    parts = -(-filters // (MOST_FILTERS if steps <= MOST_STEPS_FOR_ALL else MOST_FILTERS // 2))
    kept = -(-filters // (32 * parts)) * 32
    blocks = max(RESIDENT * processors // parts, 1)
    rows, columns = _tile(conv, blocks)
    down, across, patch_columns = -(-height // rows), -(-width // columns), conv.span(3, columns)
    tiles, patch = images * down * across, units * conv.span(2, rows) * patch_columns
    grid = Grid(
        tiles, divisor(parts), divisor(across), divisor(down), rows, divisor(columns), patch, divisor(patch_columns),
        divisor(units), divisor(weight.shape[3]), window, x.shape[1], filters,
    )  # fmt: skip
    ending, outputs = sheets(conv, (0, 2, 3, 1), 8) if is_channels_last(conv.result) else sheets(conv, (0, 2, 1, 3), 2)
    variant = Variant(ending, pixels.pack_across_channels(x, x) >= UNIT, kept, steps)
    fixed = Strides(*x.strides), Strides(*weight.strides), outputs, conv.axis(2), conv.axis(3), grid
    return kernel(variant).configure(parts * min(blocks, tiles), WARPGROUP, *fixed)
