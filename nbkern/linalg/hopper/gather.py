"""An operand whose lines are windows of channels-last images. The copy engine gathers them, a tap at a time."""

from typing import Any, NamedTuple

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics.barriers import announce
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import divide, divisor
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.records import Divisor, Int32, record_type
from nbkern.intrinsics.tensor_copy import load_box, map_at
from nbkern.intrinsics.unroll import repeat
from nbkern.intrinsics.wgmma import padded
from nbkern.linalg.hopper.config import LONGEST_SIDE
from nbkern.linalg.hopper.launch import OPERANDS_AT, Maps
from nbkern.linalg.hopper.operands import Operand
from nbkern.linalg.hopper.order import BATCH, COLUMN, FIRST_K, ROW
from nbkern.linalg.problem import A
from nbkern.memory.layout import Layout

_CORNERS, _STRIDES, _OFFSETS = range(-128, 128), range(1, 9), range(256)
"""What the engine's fields hold."""


class Course(NamedTuple):
    """Of windows along one axis of the images, and of the taps in a window."""

    windows: Divisor
    stride: Int32
    start: Int32
    taps: Divisor
    pixels: Int32
    channels: Int32
    """From a tap to the next."""

    def upper(self, length: int) -> int:
        return self.start + (self.windows[0] - 1) * self.stride + 1 - length

    def fits(self, length: int) -> bool:
        corners = self.start in _CORNERS and self.upper(length) in _CORNERS
        return corners and self.stride in _STRIDES and (self.taps[0] - 1) * self.pixels in _OFFSETS


def course(windows: int, stride: int, start: int, taps: int, pixels: int, channels: int = 0) -> Course:
    return Course(divisor(windows), stride if windows > 1 else 1, start, divisor(taps), pixels * (taps > 1), channels)


class _Walk(NamedTuple):
    down: Course
    across: Course
    boxes: Divisor
    """In a tap."""
    images: Int32
    batch_lines: Int32
    batch_channels: Int32
    last_line: Int32
    last_size: Int32


WALK = record_type(_Walk, FLOAT32)


class Gather(NamedTuple):
    """Along K go the taps down, the taps across, and then `run` channels, which zeros make up to whole boxes."""

    images: Layout
    """`(N, H, W, C)`, or `(N, taps, C)` for filters, which are one window each. Pieces are further images."""
    down: Course
    across: Course
    run: int
    box: int
    """Its channels."""
    batch_lines: int = 0
    batch_channels: int = 0
    """From a matrix of the batch to the next."""
    streamed: int = 0
    """The images' bytes, if the lines go through all of them in order."""

    @property
    def depth(self) -> int:
        return self.down.taps[0] * self.across.taps[0] * (self.run + -self.run % self.box)

    @property
    def fits(self) -> bool:
        """Whether the engine can go along these courses."""
        return self.down.fits(self.images.shape[1]) and self.across.fits(self.images.shape[2])

    def fitted(self, operand: Operand) -> Operand:
        tile = operand.tile
        return operand._replace(
            tile=tile._replace(width=self.box * tile.dtype.itemsize), gathered=len(self.images.shape)
        )

    def maps(self, operand: Operand, lines: Layout) -> Maps:
        (count, *shape), size, boxes = self.images.shape, self.images.dtype.itemsize, operand.boxes(lines.shape[1])
        # An axis of length 1 may have any stride, and the driver checks it all the same.
        strides = tuple(each if each > 0 and not each % PACK_BYTES else PACK_BYTES for each in self.images.strides[:-1])
        if len(shape) == 2:  # a matrix for each tap, which the engine loads faster
            return ((shape[0], count * operand.pieces, shape[1]), strides[::-1], size), boxes
        down, across = self.down, self.across
        corners = (down.start, across.start), (down.upper(shape[0]), across.upper(shape[1]))
        return ((count * operand.pieces, *shape), strides, size, *corners, (down.stride, across.stride)), boxes

    def run_time(self, operand: Operand, lines: Layout) -> _Walk:
        boxes, batch = divisor(-(-self.run // self.box)), (self.batch_lines, self.batch_channels)
        return _Walk(self.down, self.across, boxes, self.images.shape[0], *batch, *operand.run_time(lines)[1:])


Gathers = tuple[Gather | None, ...]
"""For `a` and for `b`."""


@device
def _first_window(line: Any, channel: Any, walk: Any) -> Any:
    rest, column = divide(line, walk.across.windows)
    image, row = divide(rest, walk.down.windows)
    x, y = i32(walk.across.start + column * walk.across.stride), i32(walk.down.start + row * walk.down.stride)
    return channel, x, y, i32(image)


def _copier(blocks: int, of_windows: bool) -> Function:
    """`f(shared, map, barrier, corner, further channels, tap, further images, walk)`. Past the last tap it is zeros."""
    copy = load_box(blocks, of_windows)

    @device
    def copy_filters(
        to: Any, source: Any, barrier: Any, corner: Any, part: Any, tap: Any, images: Any, walk: Any
    ) -> None:
        copy(to, source, barrier, part, corner[3] + images, tap)

    @device
    def copy_windows(
        to: Any, source: Any, barrier: Any, corner: Any, part: Any, tap: Any, images: Any, walk: Any
    ) -> None:
        (down, across), (channel, x, y, image) = divide(tap, walk.across.taps), corner
        inside = down < walk.down.taps[0]
        down, image = u32(down if inside else 0), i32(image + images if inside else LONGEST_SIDE)
        channel = i32(channel + part + down * walk.down.channels + across * walk.across.channels)
        copy(to, source, barrier, channel, x, y, image, across * walk.across.pixels, down * walk.down.pixels)

    return copy_windows if of_windows else copy_filters


def loader(operand: Operand, which: int, offset: int, first_map: int) -> Function:
    tile, blocks, side, of_windows = operand.tile, operand.blocks, ROW if which == A else COLUMN, operand.gathered == 4
    rows, width, size, count = (
        tile.lines // blocks,
        tile.width,
        operand.pieces * tile.bytes,
        tile.bytes // tile.box_bytes,
    )
    channels, copy = width // tile.dtype.itemsize, _copier(blocks, of_windows)
    boxes = tuple(
        (offset + piece * padded(tile.bytes) + box * tile.box_bytes, box, piece)
        for box in range(count)
        for piece in range(operand.pieces)
    )

    @device
    def copy_box(box: Any, stage: Any, source: Any, barrier: Any, first: Any, corner: Any, walk: Any) -> None:
        tap, part = divide(first + box[1], walk.boxes)
        copy(u32(stage + box[0]), source, barrier, corner, i32(part * channels), tap, i32(box[2] * walk.images), walk)

    copy_boxes = repeat(copy_box)

    @device
    def load(stage: Any, barrier: Any, step: Any, context: Any) -> None:
        place, rank, _, given, maps = context
        walk, own = given[OPERANDS_AT][which], i32(rank * rows if blocks > 1 else 0)
        line, channel = (
            i32(place[BATCH] * walk.batch_lines + place[side] + own),
            i32(place[BATCH] * walk.batch_channels),
        )
        corner = _first_window(line, channel, walk) if of_windows else (i32(0), i32(0), i32(0), line)
        first, last = u32(u32(place[FIRST_K]) // u32(channels) + step * count), place[side] >= walk.last_line
        announce(barrier, walk.last_size if last else size)
        copy_boxes(boxes, u32(stage + own * width), map_at(maps, first_map + last), barrier, first, corner, walk)

    return load
