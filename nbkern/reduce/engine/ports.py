"""How a thread reaches a pack of `width` values in one array, and decodes or encodes them.

A place is `(address, step, gap)`: the pack at `offset` starts at `address + offset * step`, and its values are `gap`
bytes apart.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dtypes import FLOAT32, HALVES, unsigned
from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.convert import decoder, encoder
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.narrow import pair_encoder
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.unaligned import load_unaligned
from nbkern.intrinsics.unroll import across, flatten, recut, regroup, repeat

INDEX = np.dtype("V1")
"""The type of an array that is not in memory: each element's address is its value."""


class Port(NamedTuple):
    dtype: np.dtype
    together: int = 1
    """How many values go in one access."""
    unit_step: bool = False
    """Whether the step is the size of an element, and so need not be read."""
    unit_gap: bool = False
    fill: int = 0
    """The bits that a void pack's elements get. Left undefined, they would hold registers from the kernel's start."""
    unaligned: bool = False
    """Whether a pack is read by `load_unaligned`."""
    last: bool = False
    """Whether the cache should drop it first."""


def bits_of(padding: Any, dtype: np.dtype) -> int:
    """The `fill` for a number. Minus infinity is an integer type's least value."""
    if dtype == INDEX:
        return 0
    if padding == -np.inf and dtype.kind in "iub":
        padding = np.iinfo(dtype).min if dtype.kind == "i" else 0
    return int(np.array(padding, dtype).view(unsigned(dtype.itemsize)))


@cache
def _addresser(port: Port) -> Function:
    size, unit_step, unit_gap = port.dtype.itemsize, port.unit_step, port.unit_gap

    @device
    def address(lane: Any, place: Any, offset: Any) -> Any:
        return place[0] + offset * (size if unit_step else place[1]) + lane * (size if unit_gap else place[2])

    return address


@cache
def reader(port: Port, width: int) -> Function:
    """`read(place, offset, valid)` is the pack's values."""
    address, lanes = _addresser(port), tuple(range(0, width, port.together))
    if port.dtype == INDEX:
        addresses = repeat(address)
        return device(lambda place, offset, valid: addresses(lanes, place, offset))
    access = load_unaligned if port.unaligned else load(port.dtype.itemsize, port.together, True, port.fill, port.last)
    decode = repeat(decoder(port.dtype))
    fetch = repeat(device(lambda lane, place, offset, valid: access(address(lane, place, offset), valid)))
    return device(lambda place, offset, valid: decode(flatten(fetch(lanes, place, offset, valid))))


@cache
def writer(port: Port, width: int, source: np.dtype) -> Function:
    """`write(place, values, offset, valid)`, for values of type `source`."""
    address, lanes = _addresser(port), tuple(range(0, width, port.together))
    if port.dtype in HALVES and source == FLOAT32 and port.together > 1:  # one instruction rounds and packs two
        in_pairs, encode_pairs = recut(2), repeat(pair_encoder(port.dtype))
        size, count, encode = 4, port.together // 2, device(lambda values: encode_pairs(in_pairs((values,))))
    else:
        size, count, encode = port.dtype.itemsize, port.together, repeat(encoder(port.dtype, source))
    access, cut = store(size, count, True, port.last), recut(count)
    put = repeat(device(lambda lane, bits, place, offset, valid: access(address(lane, place, offset), bits, valid)), 2)

    @device
    def write(place: Any, values: Any, offset: Any, valid: Any) -> None:
        put(lanes, cut((encode(values),)), place, offset, valid)

    return write


@cache
def element_reader(ports: tuple[Port, ...], width: int, along: bool) -> Function:
    """`read(places, offset, valid)` is a pack of elements, each `((valid, offset, lane), *values)`.

    If the pack lies `along` a line its lanes count up. Otherwise it has one element of each of `width` lines.
    """
    read = across(tuple(reader(port, width) for port in ports))
    ahead = tuple(range(width)) if along else (0,) * width
    spots = repeat(device(lambda lane, offset, valid: (valid, offset, u32(lane))))
    return device(lambda places, offset, valid: regroup((spots(ahead, offset, valid), *read(places, offset, valid))))


@cache
def tile_reader(ports: tuple[Port, ...], width: int, along: bool, count: int) -> Function:
    """`read(places, first, stride, limit)` is `count` packs of elements, `stride` apart, valid below `limit`."""
    read, turns = element_reader(ports, width, along), tuple(range(count))

    @device
    def read_turn(turn: Any, places: Any, first: Any, stride: Any, limit: Any) -> Any:
        offset = u32(first + turn * stride)
        return read(places, offset, offset < limit)

    read_turns = repeat(read_turn)
    return device(lambda places, first, stride, limit: read_turns(turns, places, first, stride, limit))
