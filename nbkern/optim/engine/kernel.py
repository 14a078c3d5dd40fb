"""The multi-tensor kernel."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, types

from nbkern.dtypes import FLOAT32, INT64
from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import PACK_BYTES, load
from nbkern.intrinsics.scalar import as_plain
from nbkern.intrinsics.unroll import across, flatten, regroup, repeat, stay_rolled
from nbkern.reduce.engine.ports import Port, tile_reader, writer
from nbkern.runtime.kernel import Kernel

THREADS = 256
BYTES_IN_FLIGHT = 96
"""For each thread: more than a walk's, since a block first waits for the table."""
MOST_ELEMENTS = 32
SINGLE_TURNS = 4

ROW_HEAD = 4
"""A row of the table starts with its size, its first block, its index, and whether it is aligned for packs."""

_no_state = device(lambda elements, outputs: ())
_no_conclusion = device(lambda state, settings, block: None)
_place_all = repeat(device(lambda address, itemsize, start: (address + start * itemsize, 0, 0)), 2)


@dataclass(frozen=True, eq=False)
class Sweep:
    """Device functions for a row whose first `read` arrays are read, and whose last `written` are written."""

    read: int
    written: int
    words: int
    prepare: Function
    """`(words, the row's index)` to the settings. If the first is false, nothing is done."""
    compute: Function
    """`((_, *inputs), settings)` to an element's outputs."""
    gather: Function = _no_state
    """`(a thread's elements, their outputs)` to its state. Those past the end are zeros."""
    conclude: Function = _no_conclusion
    """`(state, settings, the block's number)`. Every thread calls it."""
    held: np.dtype = FLOAT32
    """The type of the outputs that `compute` gives."""


class Chunk(NamedTuple):
    width: int
    turns: int

    @property
    def size(self) -> int:
        return THREADS * self.width * self.turns


def chunk_for(sweep: Sweep, dtypes: tuple[np.dtype, ...]) -> Chunk:
    width = PACK_BYTES // max(each.itemsize for each in dtypes)
    per_turn = width * sum(each.itemsize for each in dtypes[: sweep.read])
    return Chunk(width, min(max(1, BYTES_IN_FLIGHT // per_turn), MOST_ELEMENTS // width))


def _chunk_sweeper(sweep: Sweep, dtypes: tuple[np.dtype, ...], width: int, turns: int) -> Function:
    ports = tuple(Port(each, width, True, True) for each in dtypes)
    read, written, stride = sweep.read, len(dtypes) - sweep.written, THREADS * width
    read_tile, compute = tile_reader(ports[:read], width, True, turns), repeat(repeat(sweep.compute))
    write = across(tuple(writer(port, width, sweep.held) for port in ports[written:]), 2)
    write_tile = repeat(
        device(lambda pack, outputs, places: write(places, regroup(outputs), pack[0][0][1], pack[0][0][0])), 2
    )
    writes, gather = sweep.written > 0, sweep.gather

    @device
    def sweep_chunk(places: Any, count: Any, settings: Any) -> Any:
        tile = read_tile(places[:read], u32(cuda.threadIdx.x * width), stride, count)
        outputs = compute(tile, settings)
        if writes:
            write_tile(tile, outputs, places[written:])
        return gather(flatten(tile), flatten(outputs))

    return sweep_chunk


def _single_sweeper(sweep: Sweep, dtypes: tuple[np.dtype, ...], chunk: Chunk) -> Function:
    """An element at a time. With no state to carry it loops, since a whole chunk of several arrays takes twice the
    registers that packs do, and more predicates than there are."""
    if sweep.gather is not _no_state:
        return _chunk_sweeper(sweep, dtypes, 1, chunk.width * chunk.turns)
    sweep_part, itemsizes = _chunk_sweeper(sweep, dtypes, 1, SINGLE_TURNS), tuple(each.itemsize for each in dtypes)

    @device
    def sweep_parts(places: Any, count: Any, settings: Any) -> Any:
        done = u32(0)
        while done < count:
            stay_rolled()
            sweep_part(_place_all(regroup(places)[0], itemsizes, done), u32(count - done), settings)
            done = u32(done + THREADS * SINGLE_TURNS)
        return ()

    return sweep_parts


@lru_cache(maxsize=256)
def kernel(sweep: Sweep, dtypes: tuple[np.dtype, ...]) -> Kernel:
    """Its words are the addresses of the table and of each block's row number, and then the sweep's."""
    width, turns = chunk = chunk_for(sweep, dtypes)
    size, row_bytes = chunk.size, 8 * (ROW_HEAD + len(dtypes))
    prepare, conclude = sweep.prepare, sweep.conclude
    in_packs, singly = _chunk_sweeper(sweep, dtypes, width, turns), _single_sweeper(sweep, dtypes, chunk)
    load_number, load_word, signed = load(4, 1), load(8, 1), as_plain(INT64)
    read_row, fields = repeat(device(lambda at, row: signed(load_word(row + at)[0]))), tuple(range(0, row_bytes, 8))
    itemsizes = tuple(each.itemsize for each in dtypes)

    @cuda.jit
    def sweep_rows(words: Any, blocks_before: Any) -> None:
        block = cuda.blockIdx.x
        row = read_row(fields, words[0] + load_number(words[1] + 4 * block)[0] * row_bytes)
        settings = prepare(words[2:], row[2])
        if not settings[0]:
            return
        start = (block - row[1]) * size
        places, count = _place_all(row[ROW_HEAD:], itemsizes, start), u32(min(row[0] - start, size))
        aligned = row[3] != 0 and count & width - 1 == 0
        state = in_packs(places, count, settings) if aligned else singly(places, count, settings)
        conclude(state, settings, blocks_before + block)

    return Kernel(sweep_rows, 2 + sweep.words, (types.int64,), THREADS)
