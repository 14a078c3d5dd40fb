"""The weights that a lane takes in one step. They go from memory straight into its registers."""

from typing import Any, NamedTuple

import numpy as np

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.bits import i32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import device
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.unroll import regroup, repeat
from nbkern.linalg.strips import Strips, joined, strips
from nbkern.memory.layout import Layout


class Operand(NamedTuple):
    dtype: np.dtype
    packed: bool


class Share(NamedTuple):
    """A lane's weights in one step: for each of `lines` columns, `runs` of `run` neighbours along K.

    So many neighbouring `lanes` have the same columns.
    """

    along_k: bool
    lanes: int
    lines: int
    runs: int
    run: int

    @property
    def step(self) -> int:
        return self.lanes * self.runs * self.run

    @property
    def width(self) -> int:
        return WARP // self.lanes * self.lines

    def starts(self, count: int) -> tuple[int, ...]:
        """Of its strips of this length along K, from its first element."""
        return tuple(self.lanes * self.run * run + i for run in range(self.runs) for i in range(0, self.run, count))


def runs_along_k(weights: Layout) -> bool:
    """For (batch, n, k)."""
    return weights.shape[1] == 1 or abs(weights.strides[2]) <= abs(weights.strides[1])


def reader(operand: Operand, share: Share, lines: tuple[int, ...], streamed: bool) -> Strips:
    """`read(address, strides, lines_left, depth_left)` gets a lane's part of these lines, and `decode` their values."""
    size, packed = operand.dtype.itemsize, operand.packed
    if streamed and not share.along_k:
        (read, decode), depths = strips(operand.dtype, FLOAT32, len(lines), packed, True), share.starts(1)
        across = repeat(
            device(lambda k, at, strides, lines, left: read(at + k * strides[2], strides[1], lines * (k < left)))
        )
        decode_all = repeat(decode)
        return Strips(
            device(lambda at, strides, lines_left, depth_left: across(depths, at, strides, lines_left, depth_left)),
            device(lambda bits: regroup(decode_all(bits))),
        )
    count = min(share.run, PACK_BYTES // size)
    read, decode = strips(operand.dtype, FLOAT32, count, packed, streamed)
    along = joined(read, share.starts(count))

    @device
    def read_line(line: Any, at: Any, strides: Any, lines_left: Any, depth_left: Any) -> Any:
        left = i32(depth_left if line < lines_left else 0)
        return along(at + line * strides[1], size if packed else strides[2], left)

    each = repeat(read_line)
    return Strips(
        device(lambda at, strides, lines_left, depth_left: each(lines, at, strides, lines_left, depth_left)),
        repeat(decode),
    )
