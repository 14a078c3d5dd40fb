"""The ways in which a thread reaches one operand's pack: `width` elements that are consecutive in the nest."""

import enum
from functools import cache
from typing import Any, NamedTuple

from nbkern.intrinsics.bits import low_bits, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import divide
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.unroll import repeat


class Mode(enum.Enum):
    VALUE = enum.auto()  # a scalar, whose bits are passed in place of an address
    FLAT = enum.auto()  # without gaps and aligned: one access, and no index arithmetic
    ROW = enum.auto()  # packs stay inside aligned rows: one access
    REPEAT = enum.auto()  # constant along a row: a load for each of the two rows that a pack may touch
    STEP = enum.auto()  # any stride along rows no shorter than a pack: a load for each element
    GATHER = enum.auto()  # anything: each element is located on its own


class Port(NamedTuple):
    itemsize: int
    mode: Mode


@cache
def locator(rank: int) -> Function:
    """`locate(strides, lengths, index)` is an element's byte offset and its place along the innermost axis."""

    @device
    def locate(strides: Any, lengths: Any, index: Any) -> Any:
        rest, offset, column = u32(index), 0, u32(index)
        for axis in range(rank - 1):
            rest, place = divide(rest, lengths[axis])
            offset += place * strides[axis]
            column = place if axis == 0 else column
        return offset + rest * strides[rank - 1], column

    return locate


@cache
def reader(port: Port, width: int, rank: int) -> Function:
    """`read(address, strides, lengths, index)` is the pack that starts at element `index`."""
    itemsize, mode = port
    load_pack, load_one, locate, narrow = load(itemsize, width), load(itemsize, 1), locator(rank), low_bits(itemsize)
    lanes = tuple(range(width))

    def each_lane(function: Function) -> Function:
        return repeat(device(function))

    if mode is Mode.VALUE:
        copies = each_lane(lambda lane, bits: bits)
        return device(lambda address, strides, lengths, index: copies(lanes, narrow(address)))
    if mode is Mode.FLAT:
        return device(lambda address, strides, lengths, index: load_pack(address + index * itemsize))
    if mode is Mode.ROW:
        return device(lambda address, strides, lengths, index: load_pack(address + locate(strides, lengths, index)[0]))
    if mode is Mode.GATHER:
        gather = each_lane(
            lambda lane, address, strides, lengths, index: load_one(
                address + locate(strides, lengths, index + lane)[0]
            )[0]
        )
        return device(lambda address, strides, lengths, index: gather(lanes, address, strides, lengths, index))

    if mode is Mode.REPEAT:
        choose = each_lane(lambda lane, split, first, last: first if u32(lane) < split else last)
        pick = device(lambda split, first, last, step: choose(lanes, split, load_one(first)[0], load_one(last)[0]))
    else:
        fetch = each_lane(
            lambda lane, split, first, last, step: load_one((first if u32(lane) < split else last) + lane * step)[0]
        )
        pick = device(lambda split, first, last, step: fetch(lanes, split, first, last - (width - 1) * step, step))

    @device
    def read_two_rows(address: Any, strides: Any, lengths: Any, index: Any) -> Any:
        first, column = locate(strides, lengths, index)
        last = locate(strides, lengths, index + width - 1)[0]
        split = u32(width) if rank == 1 else u32(lengths[0][0] - column)
        return pick(split, address + first, address + last, strides[0])

    return read_two_rows


@cache
def writer(port: Port, width: int, rank: int) -> Function:
    """`write(address, strides, pack, lengths, index)`, for a FLAT or ROW port."""
    itemsize, store_pack, locate = port.itemsize, store(port.itemsize, width), locator(rank)
    if port.mode is Mode.FLAT:
        return device(lambda address, strides, pack, lengths, index: store_pack(address + index * itemsize, pack))
    return device(
        lambda address, strides, pack, lengths, index: store_pack(address + locate(strides, lengths, index)[0], pack)
    )


def singly(port: Port) -> Port:
    """The port that reaches the same operand an element at a time."""
    return port if port.mode in (Mode.VALUE, Mode.FLAT) else Port(port.itemsize, Mode.ROW)
