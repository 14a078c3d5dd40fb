"""A thread makes one bin of one box for many channels, so that it locates each sample once for all of them."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from nbkern.dtypes import INT32, computed_as
from nbkern.intrinsics.bits import from_bits, i32
from nbkern.intrinsics.convert import truncate
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import added, fmax, fmin, library, times
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.records import Divisor, Int32, Int64, record_type
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.shuffle import nested, shuffle_xor
from nbkern.intrinsics.unroll import flatten, pairwise, recut, repeat
from nbkern.linalg.strips import decoding
from nbkern.runtime.kernel import Kernel
from nbkern.vision.pixels import encoding, far, progression, split
from nbkern.vision.windows.direct import Strides

THREADS = 128
REGISTERS = 64


class Variant(NamedTuple):
    dtype: np.dtype
    adaptive: bool
    packs: int
    together: int
    """A thread has so many packs of so many channels."""
    team: int
    """The neighbouring threads that share a bin's columns, so that a warp reads along rows."""


class Regions(NamedTuple):
    """Blocks go through all the boxes for one slice of the channels, which stays in the cache, and then the next."""

    size: Int32
    """Of threads, for a slice."""
    blocks: Divisor
    lanes: Divisor
    """The threads of a bin."""
    columns: Divisor
    rows: Divisor
    channels: Int32
    slice: Int32
    turns: Int32
    """The slices that a thread takes, one after another."""
    pack_stride: Int64
    """From one of a thread's packs to the next."""
    target_pack: Int64
    images: Int32
    height: Int32
    width: Int32
    box_stride: Int64
    coordinate_stride: Int64
    indexed: Int32
    """Whether a box starts with its image."""
    scale: float
    offset: float
    least_size: float
    samples: Int32


def _sampling(held: np.dtype, adaptive: bool) -> tuple[Function, Function]:
    """Along one axis: a bin's samples and the number of its taps, and then one tap's pixel and weight."""
    convert, lesser, greater, whole = as_plain(held), fmin(held), fmax(held), as_plain(INT32)
    floor, ceil, (zero, half, one) = library("floor", held), library("ceil", held), map(held.type, (0, 0.5, 1))

    @device
    def position(bin: Any, sample: Any) -> Any:
        """The quotient is rounded as torchvision's is, since a sample just outside the image counts for nothing."""
        start, size, samples, inverse = bin[:4]
        product = (sample + half) * size
        rough = product * inverse
        return start + (rough + (product - rough * samples) * inverse)

    clamped = device(lambda at, length: lesser(greater(at, zero), length - one))
    pixel_under = device(lambda bin, sample, length: floor(clamped(position(bin, sample), length)))

    @device
    def locate(low: Any, high: Any, index: Any, bins: Any, length: Any, r: Any) -> Any:
        start = low * r.scale - r.offset
        size = greater(high * r.scale - r.offset - start, r.least_size) / convert(i32(bins))
        samples = ceil(size) if adaptive else convert(r.samples)
        bin = start + convert(index) * size, size, samples, one / greater(samples, one)
        if not adaptive:
            return (*bin, zero), i32(2 * r.samples)
        first = pixel_under(bin, zero, length)
        end = lesser(pixel_under(bin, samples - one, length) + one, length - one) + one
        return (*bin, first), i32(whole(end - first)) if samples > zero else i32(0)

    @device
    def share(at: Any, pixel: Any, length: Any) -> Any:
        counts = (at >= -one) & (at <= length)
        return greater(one - abs(clamped(at, length) - pixel), zero) if counts else zero

    @device
    def fixed_tap(bin: Any, tap: Any, length: Any) -> Any:
        """Each sample has two."""
        at = position(bin, convert(i32(tap >> 1)))
        pixel = floor(clamped(at, length)) + (one if tap & 1 else zero)
        return i32(whole(pixel)), share(at, pixel, length)

    @device
    def share_of(step: Any, nearest: Any, bin: Any, pixel: Any, length: Any) -> Any:
        sample = nearest + step
        return share(position(bin, sample), pixel, length) if (sample >= zero) & (sample < bin[2]) else zero

    shares, steps, total = repeat(share_of), tuple(map(held.type, range(-2, 3))), pairwise(device(lambda a, b: a + b))

    @device
    def adaptive_tap(bin: Any, tap: Any, length: Any) -> Any:
        """Each pixel is one, however large the box. Samples are over half a pixel apart, so at most five reach it."""
        pixel = bin[4] + convert(tap)
        nearest = clamped(floor((pixel - bin[0]) * (bin[2] / bin[1])), bin[2])
        return i32(whole(pixel)), total(shares(steps, nearest, bin, pixel, length))

    return locate, adaptive_tap if adaptive else fixed_tap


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


@cache
def kernel(variant: Variant) -> Kernel:
    dtype, adaptive, packs, together, team = variant
    held, size, count, kept = computed_as(dtype), dtype.itemsize, packs * together, packs // team
    (locate, tap), scatter, convert = _sampling(held, adaptive), _scatterer(count, team), as_plain(held)
    zero, nan, whole = held.type(0), held.type(np.nan), truncate(INT32, held)
    nothing, each_kept = (zero,) * count, tuple(range(kept))
    get, number, paired = load(held.itemsize, 1), from_bits(held), size == 2 and together > 1
    read, decode = load(size << paired, together >> paired), decoding(dtype, held, paired)
    coordinates = repeat(device(lambda i, address, stride: number(get(address + i * stride)[0])))
    each_read, places = repeat(read), progression(packs)
    read_all = device(lambda address, stride: flatten(each_read(places(address, stride))))
    add_products = repeat(device(lambda so_far, value, weight: so_far + value * weight), 2)
    put, in_packs, encode = store(size, together), recut(together), encoding(dtype, kept * together)
    put_all = repeat(device(lambda i, pack, address, stride: put(address + i * stride, pack)), 2)

    @cuda.jit
    def align_regions(words: Any, r: Any, source: Any, target: Any) -> None:
        part, block = split(cuda.blockIdx.x, r.blocks)
        index = i32(block * cuda.blockDim.x + cuda.threadIdx.x)
        rest, lane = split(min(index, i32(r.size - 1)), r.lanes)
        rest, x = split(rest, r.columns)
        box, y = split(rest, r.rows)
        member, lane = (lane, i32(0)) if team > 1 else (i32(0), lane)

        at = words[1] + box * r.box_stride
        image = number(get(at)[0]) if r.indexed else zero
        left, top, right, bottom = coordinates((0, 1, 2, 3), at + r.indexed * r.coordinate_stride, r.coordinate_stride)
        valid = (left * zero + top * zero + right * zero + bottom * zero == zero) & (image >= zero)
        valid &= i32(whole(image)) < r.images
        height, width = convert(r.height), convert(r.width)
        tall, rows = locate(top, bottom, y, r.rows[0], height, r)
        wide, columns = locate(left, right, x, r.columns[0], width, r)

        origin, factor = words[0] + far(whole(image), source.image), tall[3] * wide[3] if valid else nan
        to = (
            words[2]
            + far(box, target.image)
            + far(y, target.row)
            + far(x, target.column)
            + far(member * kept, r.target_pack)
        )
        first, end = i32(part * r.turns * r.slice), min(i32((part + 1) * r.turns * r.slice), r.channels)
        while first < end:
            # The last slice overlaps the one before, so that no channel needs a check.
            channel = i32(min(first, i32(r.channels - r.slice)) + lane * together)
            plane, values, i = origin + far(channel, source.channel), nothing, member
            while valid and i < columns:
                (column, x_weight), j = tap(wide, i, width), i32(0)
                while j < rows and x_weight != zero:
                    row, y_weight = tap(tall, j, height)
                    if y_weight != zero:
                        bits = read_all(plane + far(row, source.row) + far(column, source.column), r.pack_stride)
                        values = add_products(values, decode(bits), x_weight * y_weight)
                    j = i32(j + 1)
                i = i32(i + team)
            results = in_packs((encode(times(scatter(values, member), factor)),))
            if index < r.size:
                put_all(each_kept, results, to + far(channel, target.channel), r.target_pack)
            first = i32(first + r.slice)

    return Kernel(
        align_regions, 3, [record_type(each, held) for each in (Regions, Strides, Strides)], THREADS, REGISTERS
    )
