"""A thread makes one bin of one box for many channels, so that it locates each sample once for them all."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import INT32, computed_as
from nbkern.intrinsics.barriers import take_turn
from nbkern.intrinsics.bits import from_bits, i32, u32
from nbkern.intrinsics.convert import truncate
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import add_scaled, added, fmax, fmin, library, quick_inverse, times
from nbkern.intrinsics.packs import LINE_BYTES, load, prefetch, store
from nbkern.intrinsics.records import Divisor, Int32, Int64, record_type
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.shuffle import nested, shuffle_xor
from nbkern.intrinsics.unroll import flatten, recut, repeat
from nbkern.linalg.strips import decoding
from nbkern.runtime.kernel import Kernel
from nbkern.vision.addresses import Strides, far, progression, split
from nbkern.vision.pixels import encoding

THREADS = 256
REGISTERS = 72
_FEW_SAMPLES = 8


class Variant(NamedTuple):
    dtype: np.dtype
    packs: int
    together: int
    """A thread has so many packs of so many channels."""
    team: int
    """The neighbouring threads that share a bin's columns, so that a warp reads along rows."""


class Regions(NamedTuple):
    """Blocks go through all the boxes for one slice of the channels, which stays in the cache, and then the next."""

    size: Int32
    """The threads for a slice."""
    blocks: Divisor
    lanes: Divisor
    """The threads of a bin."""
    padded_columns: Divisor
    """With teams, a warp has whole rows of bins, because each further row of pixels costs a load another cycle."""
    rows: Divisor
    columns: Int32
    channels: Int32
    slice: Int32
    step: Int32
    """The channels from one of a thread's packs to the next."""
    channel_stride: Int32
    """Of the source. With two 32-bit factors, each address takes one instruction."""
    lines: Divisor
    all_lines: Int32
    block_lines: Int32
    """Of the cache: in one image's slice, in all of them, and those of the next slice that each block prefetches."""
    images: Int32
    height: float
    width: float
    box_stride: Int64
    coordinate_stride: Int64
    indexed: Int32
    """Whether a box starts with its image."""
    scale: float
    offset: float
    least_size: float
    samples: float
    """0 is as many as a bin has pixels."""


def _sampling(held: np.dtype) -> tuple[Function, Function, Function]:
    """Along one axis. `divide` cuts a box into bins, `locate` gives one's start and the samples that may count."""
    convert, whole, lesser, greater, inverse = (
        as_plain(held),
        as_plain(INT32),
        fmin(held),
        fmax(held),
        quick_inverse(held),
    )
    floor, ceil, (zero, half, one, few) = (
        library("floor", held),
        library("ceil", held),
        map(held.type, (0, 0.5, 1, _FEW_SAMPLES)),
    )

    @device
    def divide(low: Any, high: Any, count: Any, length: Any, r: Any) -> Any:
        start = low * r.scale - r.offset
        size = greater(high * r.scale - r.offset - start, r.least_size) / convert(count)
        samples = r.samples if r.samples != zero else greater(ceil(size), zero)
        return start, size, samples, inverse(greater(samples, one)), length

    @device
    def locate(bins: Any, index: Any, r: Any) -> Any:
        """However large the box, there are at most two for each pixel of the image, and a few more."""
        origin, size, samples, _, length = bins
        start, first, count = origin + convert(index) * size, zero, samples
        if r.samples == zero and samples > few:
            density = samples * inverse(size)
            first = greater(floor((-one - start) * density) - one, zero)
            count = lesser(ceil((length - start) * density) + one, samples) - first
            count = lesser(greater(count, zero), length + length + few)
        return start, first + half, i32(whole(count))

    @device
    def sample(bins: Any, bin: Any, index: Any) -> Any:
        """Its first pixel, and the weights of that and the next."""
        _, size, samples, share, length = bins
        # The quotient is rounded as torchvision's is, since a sample just outside the image counts for nothing.
        product = (bin[1] + convert(i32(index))) * size
        rough = product * share
        at = bin[0] + (rough + (product - rough * samples) * share)
        inside = lesser(greater(at, zero), length - one)
        pixel, counts = floor(inside), one if (at >= -one) & (at <= length) else zero
        return i32(whole(pixel)), counts - counts * (inside - pixel), counts * (inside - pixel)

    return divide, locate, sample


def _scatterer(count: int, team: int) -> Function:
    """Adds up a team's values, and leaves each member its own part of them."""
    if team == 1:
        return device(lambda values, member: values)
    half, distance, rest = count // 2, team // 2, _scatterer(count // 2, team // 2)
    swap, choose = nested(shuffle_xor, 1), repeat(device(lambda a, b, second: b if second else a), 2)

    @device
    def scatter(values: Any, member: Any) -> Any:
        low, high, upper = values[:half], values[half:], member & distance != 0
        return rest(added(choose(low, high, upper), swap(choose(high, low, upper), distance)), member)

    return scatter


def _column_adder(variant: Variant, sample: Function) -> Function:
    dtype, packs, together, _ = variant
    held, paired = computed_as(dtype), dtype.itemsize == 2 and together > 1
    read, decode = repeat(load(dtype.itemsize << paired, together >> paired)), decoding(dtype, held, paired)
    places, zero = progression(packs), held.type(0)

    @device
    def add_column(values: Any, bins: Any, bin: Any, address: Any, x_weight: Any, row_stride: Any, r: Any) -> Any:
        """Neighbouring samples share rows, and each row is read once."""
        (upcoming, above, below), taken, carried = sample(bins, bin, 0), i32(0), zero
        row = upcoming
        while taken < bin[2] or carried != zero:
            row = i32(row + 1) if carried != zero else upcoming
            weight, carried = carried, zero
            while taken < bin[2] and upcoming == row:
                weight, carried, taken = weight + above, carried + below, i32(taken + 1)
                if taken < bin[2]:
                    upcoming, above, below = sample(bins, bin, taken)
            if weight != zero:
                bits = flatten(read(places(address + far(row, row_stride), u32(r.step) * u32(r.channel_stride))))
                values = add_scaled(values, decode(bits), x_weight * weight)
        return values

    return add_column


@cache
def kernel(variant: Variant) -> Kernel:
    dtype, packs, together, team = variant
    held, kept = computed_as(dtype), packs // team
    (divide, locate, sample), scatter = _sampling(held), _scatterer(packs * together, team)
    add_column, zero, nan, whole = (
        _column_adder(variant, sample),
        held.type(0),
        held.type(np.nan),
        truncate(INT32, held),
    )
    get, number, nothing = load(held.itemsize, 1), from_bits(held), (zero,) * (packs * together)
    coordinates = repeat(device(lambda i, address, stride: number(get(address + i * stride)[0])))
    put_all, places = repeat(store(dtype.itemsize, together), 2), progression(kept)
    in_packs, encode = recut(together), encoding(dtype, kept * together)

    @cuda.jit
    def align_regions(words: Any, r: Any, source: Any, target: Any) -> None:
        part, block = split(cuda.blockIdx.x, r.blocks)
        index = i32(block * cuda.blockDim.x + cuda.threadIdx.x)
        rest, lane = split(min(index, i32(r.size - 1)), r.lanes)
        rest, x = split(rest, r.padded_columns)
        box, y = split(rest, r.rows)
        member, lane = (lane, i32(0)) if team > 1 else (i32(0), lane)
        # The last slice overlaps the one before, so that no channel needs a check.
        channel = i32(min(i32(part * r.slice), i32(r.channels - r.slice)) + lane * together)

        # Each pixel is otherwise first read by a warp that has to wait for it, with all of its other loads.
        line, ahead = i32(block * r.block_lines + cuda.threadIdx.x), i32((part + 1) * r.slice)
        if cuda.threadIdx.x < r.block_lines and line < r.all_lines and ahead < r.channels:
            image_ahead, line = split(line, r.lines)
            prefetch(words[0] + far(image_ahead, source.image) + far(ahead, source.channel) + far(line, LINE_BYTES), 1)

        take_turn()
        at, present = words[1] + far(box, r.box_stride), (index < r.size) & (x < r.columns)
        image = number(get(at)[0]) if r.indexed else zero
        left, top, right, bottom = coordinates(
            (0, 1, 2, 3), at + far(r.indexed, r.coordinate_stride), r.coordinate_stride
        )
        finite = left * zero + top * zero + right * zero + bottom * zero == zero
        valid = finite & (image >= zero) & (i32(whole(image)) < r.images)
        down, across = divide(top, bottom, r.rows[0], r.height, r), divide(left, right, r.columns, r.width, r)
        tall, wide, values, tap = locate(down, y, r), locate(across, x, r), nothing, member
        plane = words[0] + far(whole(image), source.image) + far(channel, source.channel)
        while tap < i32(2 * wide[2] if valid & present else 0):
            column, this, following = sample(across, wide, tap >> 1)
            weight, address = following if tap & 1 else this, plane + far(column + (tap & 1), source.column)
            if weight != zero:
                values = add_column(values, down, tall, address, weight, source.row, r)
            tap = i32(tap + team)

        results = in_packs((encode(times(scatter(values, member), down[3] * across[3] if valid else nan)),))
        to = (
            words[2]
            + far(box, target.image)
            + far(channel, target.channel)
            + far(y, target.row)
            + far(x, target.column)
        )
        if present:
            stride = far(r.step, target.channel)
            put_all(places(to + far(member * kept, stride), stride), results)

    fixed = [record_type(each, held) for each in (Regions, Strides, Strides)]
    return Kernel(align_regions, 3, fixed, THREADS, REGISTERS)
