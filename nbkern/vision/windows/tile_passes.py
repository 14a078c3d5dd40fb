"""A tile's passes: down the columns from memory into shared memory, and along the rows from there.

The first reads whole rows in packs, whatever the windows are, and shrinks what the second has to pick from.
"""

from typing import Any

from numba import cuda

from nbkern.dtypes import unsigned
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import only_if
from nbkern.intrinsics.packs import PACK_BYTES, store
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.shared import shared_load, shared_store
from nbkern.intrinsics.unroll import recut, repeat, stay_rolled
from nbkern.vision import pixels
from nbkern.vision.addresses import far, progression, split, stepped
from nbkern.vision.windows.axis import Filter
from nbkern.vision.windows.rules import rule
from nbkern.vision.windows.tile import ENTRY_BYTES, SPARE_BYTES, Variant, load_entry


def down_the_columns(variant: Variant) -> Function:
    kind, source, target, width, together, depth, breadth, *_ = variant
    held, table = pixels.held_for(target), variant.tables[0]
    (_, _, gather, _, divided), convert = rule(kind, target), as_plain(held)
    read, decode = pixels.reader(source, held, tuple(range(0, width, together)), together, kind.identity)
    size, held_size, weighted, taps = source.itemsize, held.itemsize, kind.weighted, tuple(range(depth))
    get, (zero, one), nothing = shared_load(held, 1), map(held.type, (0, 1)), (held.type(kind.identity),) * width
    count = PACK_BYTES // held_size
    put, in_packs, starts = shared_store(held, count), recut(count), tuple(range(0, width * held_size, PACK_BYTES))
    put_all = repeat(device(lambda start, pack, place: put(place, start, pack)), 2)

    @device
    def weight(tap: Any, place: Any, step: Any, left: Any) -> Any:
        return get(u32(place + tap * step))[0] if weighted else one if i32(tap) < left else zero

    @device
    def fetch(address: Any, weight: Any, left: Any) -> Any:
        return read(address, size, weight != zero if width == together else only_if(left, weight != zero))

    weights_of, fetch_all, decode_all, rows_from = repeat(weight), repeat(fetch, 2), repeat(decode), progression(depth)

    @device
    def first_pass(t: Any, shared: Any, address: Any, length: Any, rows: Any) -> None:
        item, p = i32(cuda.threadIdx.x), t.first
        while item < p.items:
            row, pack = split(item, p.lanes)
            start, left = stepped(address, pack, width * size), i32(length - pack * width)
            while row < rows and left > 0:
                stay_rolled()
                offset, count, place, counted = load_entry(u32(shared + table + row * ENTRY_BYTES))
                at, weights_at, values = start + i32(offset), u32(shared + p.weights + row * held_size), nothing
                while True:
                    weights = weights_of(taps, weights_at, p.weight_step, count)
                    bits = fetch_all(rows_from(at, p.step), weights, left)
                    values, count = gather(values, decode_all(bits), weights), i32(count - depth)
                    if breadth or count <= 0:
                        break
                    at, weights_at = stepped(at, depth, p.step), u32(weights_at + depth * p.weight_step)
                values = values if weighted else divided(values, convert(counted))
                put_all(starts, in_packs((values,)), u32(place + pack * width * held_size))
                row = i32(row + p.groups)
            item = i32(item + cuda.blockDim.x)

    return first_pass


def _row_combiner(variant: Variant) -> tuple[Function, Function]:
    """`prepare` gives what does not change down a column. `combine` gives the values of a row in each sheet."""
    kind, _, target, *_, breadth, sheets, _ = variant
    held, gather, spare = pixels.held_for(target), rule(kind, target).gather, variant.sheet_bytes
    weighted, has_zeros, each_tap = kind.weighted, kind is Filter.CUBIC, tuple(range(breadth))
    get, (zero, one), nothing = shared_load(held, 1), map(held.type, (0, 1)), (held.type(kind.identity),) * sheets
    each_sheet = tuple(sheet * (spare + SPARE_BYTES) for sheet in range(sheets))
    get_each = repeat(device(lambda sheet, place: get(u32(place + sheet))[0]))

    @device
    def tap_of(tap: Any, t: Any, shared: Any, place: Any, count: Any, weights_at: Any) -> Any:
        weight = get(u32(weights_at + tap * t.second.weight_step))[0] if weighted else one
        there = (i32(tap) < count) & (weight != zero)
        return i32(place + tap * t.second.step if there else shared + spare), only_if(t.pitch, there), weight

    taps_of, weights_of = repeat(tap_of), repeat(device(lambda tap: tap[2]))
    get_all = repeat(device(lambda tap, row: get_each(each_sheet, i32(tap[0] + row * tap[1]))))
    if breadth:
        prepare = device(lambda t, shared, place, count, at: taps_of(each_tap, t, shared, place, count, at))
        return prepare, device(lambda taps, t, row: gather(nothing, get_all(taps, row), weights_of(taps)))

    @device
    def combine(prepared: Any, t: Any, row: Any) -> Any:
        (first, count, at), values, p = prepared, nothing, t.second
        place = u32(first + row * t.pitch)
        while count > 0:
            weight = get(at)[0] if weighted else one
            if not has_zeros or weight != zero:  # 0 times infinity would be NaN
                values = gather(values, (get_each(each_sheet, place),), (weight,))
            place, at, count = u32(place + p.step), u32(at + p.weight_step), i32(count - 1)
        return values

    return device(lambda t, shared, place, count, at: (place, count, at)), combine


def along_the_rows(variant: Variant) -> Function:
    kind, source, target, *_, sheets, budget = variant
    (prepare, combine), held, table = _row_combiner(variant), pixels.held_for(target), variant.tables[1]
    divided, convert, held_size, weighted = rule(kind, target).divided, as_plain(held), held.itemsize, kind.weighted
    finish, statistics = (
        pixels.finisher(source, target, 1),
        pixels.statistics_reader(source, target),
    )
    put, each_sheet, rows_from = store(target.itemsize, 1, True), tuple(range(sheets)), progression(sheets)

    @device
    def write(sheet: Any, value: Any, to: Any, scaling: Any, apart: Any, left: Any) -> None:
        put(to, finish((value,), scaling), i32(sheet * apart) < left)

    stage, keep, size = variant.stage, shared_store(unsigned(target.itemsize), 1), target.itemsize
    staged = bool(budget.stage)

    @device
    def put_aside(sheet: Any, value: Any, place: Any, scaling: Any, stride: Any) -> None:
        keep(u32(place + sheet * stride), stage, finish((value,), scaling))

    write_all, put_all_aside = repeat(write, 3), repeat(put_aside, 2)

    @device
    def second_pass(t: Any, shared: Any, words: Any, address: Any, plane: Any, rows: Any, columns: Any) -> None:
        item, p, a, apart = i32(cuda.threadIdx.x), t.second, t.arrays, i32(t.sheet_rows[0])
        while item < p.items:
            row, lane = split(item, p.lanes)
            outer, inner = split(lane, t.inner)
            column, channel = (outer, inner) if t.channels_inner else (inner, outer)
            if column < columns:
                place, count, _, counted = load_entry(u32(shared + table + column * ENTRY_BYTES))
                place = i32(place + channel * a.channel_step * held_size)
                prepared = prepare(t, shared, place, count, u32(shared + p.weights + column * held_size))
                scaling = statistics(words, plane + channel)
                to = address + far(row, a.target_row) + far(column, a.target_column) + far(channel, a.target_channel)
                while row < min(apart, rows):
                    stay_rolled()
                    values = combine(prepared, t, row)
                    values = values if weighted else divided(values, convert(counted))
                    if staged:
                        aside = u32(shared + (address & PACK_BYTES - 1) + row * t.stage_row + lane * size)
                        put_all_aside(each_sheet, values, aside, scaling, i32(apart * t.stage_row))
                    else:
                        rows_to = rows_from(to, far(apart, a.target_row))
                        write_all(each_sheet, values, rows_to, scaling, apart, i32(rows - row))
                    row, to = i32(row + p.groups), to + far(p.groups, a.target_row)
            item = i32(item + cuda.blockDim.x)

    return second_pass


def out_in_packs(variant: Variant) -> Function:
    """Writes a staged tile. Stores that cover only part of a sector are much slower than whole ones."""
    size, stage = variant.target.itemsize, variant.stage
    get_pack, put_pack, get, put = (
        shared_load(unsigned(4), 4),
        store(4, 4),
        shared_load(unsigned(size), 1),
        store(size, 1),
    )

    @device
    def third_pass(t: Any, shared: Any, address: Any, rows: Any, columns: Any) -> None:
        item, a, length = i32(cuda.threadIdx.x), t.arrays, i32(columns * t.arrays.channels * size)
        runs, length = (i32(1), i32(rows * length)) if length == a.target_row else (rows, length)
        while item < i32(runs * t.stage_packs[0]):
            stay_rolled()
            run, pack = split(item, t.stage_packs)
            start, first = (
                address + far(run, a.target_row),
                u32(shared + stage + (address & PACK_BYTES - 1) + run * t.stage_row),
            )
            at = i32(pack * PACK_BYTES - (first & PACK_BYTES - 1))
            end = i32(at + PACK_BYTES)
            if at >= 0 and end <= length:
                put_pack(start + at, get_pack(u32(first + at)))
            else:
                at = max(at, i32(0))
                while at < min(end, length):
                    stay_rolled()
                    put(start + at, get(u32(first + at)))
                    at = i32(at + size)
            item = i32(item + cuda.blockDim.x)

    return third_pass
