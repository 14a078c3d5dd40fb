"""Which route a convolution takes, and in how many parts."""

import math
from collections.abc import Callable
from functools import partial

from nbkern.dtypes import FLOAT32, FLOAT64
from nbkern.intrinsics.mma import OLDEST_MMA
from nbkern.linalg.cuts import in_turn
from nbkern.linalg.problem import Gemm
from nbkern.linalg.second_pass import then_map
from nbkern.runtime.devices import Device
from nbkern.vision.conv import columns, direct, few_channels, groups, implicit
from nbkern.vision.conv.convolution import Convolution
from nbkern.vision.conv.gathers import by_rows

MOST_WORKSPACE = 256 << 20
MOST_RESULTS = 1 << 29
"""In one launch, so that indices are 32-bit."""
_HALO = 1.1
"""Allows for the pixels that neighbouring parts both need. A part that is still too large is cut again."""
SMALL_GROUP = 64
"""Its channels in, times its channels out. The tensor cores would multiply little but zeros."""
FEW_CHANNELS = 4
"""Too few to fill the copy engine's boxes."""
LONGEST_DIRECT_SUM = 1 << 15
"""Longer windows have too few threads to share them, and would lose accuracy."""
LEAST_SPLIT_WORK = 1 << 26
"""Multiplications in float32 that repay the launches which the pieces take."""


def _on_hopper(gpu: Device) -> bool:
    return gpu.has_wgmma


def _has_mma(gpu: Device) -> bool:
    return gpu.assumed >= OLDEST_MMA


def _route(operation: str, conv: Convolution, gpu: Device) -> tuple[Callable[[], Gemm], int]:
    """What makes its plan, and the bytes of workspace that grow with the images."""
    (filters, channels, _, _), depth, dtype = conv.weight.shape, math.prod(conv.weight.shape[1:]), conv.result.dtype
    short, hopper = depth <= LONGEST_DIRECT_SUM, _on_hopper(gpu) and dtype != FLOAT64 and not columns.in_place(conv)
    small = channels == 1 or channels * filters // conv.groups <= SMALL_GROUP
    if _has_mma(gpu) and groups.takes(conv):
        return partial(groups.plan, conv), groups.room(conv)
    if short and small and (conv.groups > 1 or filters < 8):
        return partial(direct.plan, conv), 0
    if hopper and few_channels.takes(conv) and not by_rows(conv):
        return partial(few_channels.plan, conv, gpu.multiprocessors), few_channels.room(conv)
    if short and channels <= FEW_CHANNELS and dtype == FLOAT32 and conv.across.stride < conv.weight.shape[3]:
        return partial(direct.plan, conv), 0
    pays = dtype != FLOAT32 or conv.tf32 or (short and conv.result.size * depth >= LEAST_SPLIT_WORK)
    if hopper and pays and (channels > FEW_CHANNELS or by_rows(conv)) and implicit.takes(conv):
        return partial(implicit.plan, conv, gpu), implicit.room(conv)
    return partial(columns.plan, operation, conv, gpu), columns.room(conv, gpu)


def plan(operation: str, gpu: Device, conv: Convolution) -> Gemm:
    """For a result that is not empty."""
    if not conv.weight.size:
        return then_map(conv.product(conv.x, conv.weight, conv.outputs), None)
    for axis in 2, 3:  # leaves out the pixels after the last window
        conv = conv.cut(axis, 0, conv.result.shape[axis])[0]
    make, room = _route(operation, conv, gpu)
    (images, _, rows, width), parts = conv.result.shape, max(room / MOST_WORKSPACE, conv.result.size / MOST_RESULTS)
    axis = 0 if images > 1 else 2 if rows > 1 and 8 * rows >= width else 3
    length = conv.result.shape[axis]
    if parts <= 1 or length == 1:
        return make()
    step = -(-length // math.ceil(parts * _HALO))
    cuts = (conv.cut(axis, start, min(start + step, length)) for start in range(0, length, step))
    return in_turn(cuts, partial(plan, operation, gpu))
