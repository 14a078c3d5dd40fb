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
    """`(N, H, W, C)`. The pieces of float32 are further images."""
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
        return operand._replace(tile=tile._replace(width=self.box * tile.dtype.itemsize), gathered=True)

    def maps(self, operand: Operand, lines: Layout) -> Maps:
        (count, *shape), courses = self.images.shape, (self.down, self.across)
        strides = tuple(each if each > 0 and not each % PACK_BYTES else PACK_BYTES for each in self.images.strides[:3])
        corners = zip(
            *((each.start, each.upper(n), each.stride) for each, n in zip(courses, shape, strict=False)), strict=True
        )
        described = (count * operand.pieces, *shape), strides, self.images.dtype.itemsize, *corners
        return described, operand.boxes(lines.shape[1])

    def run_time(self, operand: Operand, lines: Layout) -> _Walk:
        boxes, batch = divisor(-(-self.run // self.box)), (self.batch_lines, self.batch_channels)
        return _Walk(self.down, self.across, boxes, self.images.shape[0], *batch, *operand.run_time(lines)[1:])


Gathers = tuple[Gather | None, ...]
"""For `a` and for `b`."""


def loader(operand: Operand, which: int, offset: int, first_map: int) -> Function:
    tile, blocks, pieces = operand.tile, operand.blocks, tuple(range(operand.pieces))
    rows, width, box_bytes, piece_bytes = tile.lines // blocks, tile.width, tile.box_bytes, padded(tile.bytes)
    channels, boxes = width // tile.dtype.itemsize, tuple(range(tile.bytes // box_bytes))
    size, side, copy, count = (
        len(pieces) * tile.bytes,
        ROW if which == A else COLUMN,
        load_box(blocks, True),
        len(boxes),
    )

    @device
    def copy_piece(piece: Any, to: Any, source: Any, barrier: Any, place: Any, images: Any) -> None:
        channel, x, y, image, across, down = place
        copy(to + piece * piece_bytes, source, barrier, channel, x, y, image + piece * images, across, down)

    copy_pieces = repeat(copy_piece)

    @device
    def copy_box(box: Any, to: Any, source: Any, barrier: Any, first: Any, corner: Any, walk: Any) -> None:
        tap, part = divide(first + box, walk.boxes)
        down, across = divide(tap, walk.across.taps)
        inside, (channel, x, y, image) = down < walk.down.taps[0], corner
        down = u32(down if inside else 0)  # past the end of K, an image that is not there gives zeros
        channel = i32(channel + part * channels + down * walk.down.channels + across * walk.across.channels)
        place = (
            channel,
            x,
            y,
            i32(image if inside else LONGEST_SIDE),
            i32(across * walk.across.pixels),
            i32(down * walk.down.pixels),
        )
        copy_pieces(pieces, u32(to + box * box_bytes), source, barrier, place, walk.images)

    copy_boxes = repeat(copy_box)

    @device
    def load(stage: Any, barrier: Any, step: Any, context: Any) -> None:
        place, rank, _, given, maps = context
        walk, own = given[OPERANDS_AT][which], i32(rank * rows if blocks > 1 else 0)
        rest, column = divide(place[BATCH] * walk.batch_lines + place[side] + own, walk.across.windows)
        image, row = divide(rest, walk.down.windows)
        x, y = i32(walk.across.start + column * walk.across.stride), i32(walk.down.start + row * walk.down.stride)
        first, last = u32(u32(place[FIRST_K]) // u32(channels) + step * count), place[side] >= walk.last_line
        announce(barrier, walk.last_size if last else size)
        corner = i32(place[BATCH] * walk.batch_channels), x, y, i32(image)
        copy_boxes(
            boxes, u32(stage + offset + own * width), map_at(maps, first_map + last), barrier, first, corner, walk
        )

    return load
