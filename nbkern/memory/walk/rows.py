"""The walk along the output's memory: each thread takes a few packs, and loads them all before it computes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from numba import cuda, types

from nbkern.intrinsics.bits import u32
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.division import DIVISOR, divisor
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.unroll import across, regroup, repeat
from nbkern.memory.walk.access import Mode, Port, reader, singly, writer
from nbkern.memory.walk.nest import Nest
from nbkern.memory.walk.operand import Operand
from nbkern.runtime.kernel import Kernel, Launch

THREADS = 256
BYTES_IN_FLIGHT = 32
"""For each thread. With fewer, a full multiprocessor does not cover the latency of memory."""

MOST_PACKS = 8


def _port(operand: Operand, phase: int, strides: Sequence[int], lengths: Sequence[int], width: int, head: int) -> Port:
    size = operand.itemsize
    if operand.by_value:
        return Port(size, Mode.VALUE)
    gapless = strides[0] == size and all(b == a * n for a, b, n in zip(strides, strides[1:], lengths, strict=False))
    if gapless and (phase + head * size) % (width * size) == 0:
        return Port(size, Mode.FLAT)
    aligned_rows = strides[0] == size and not any(step % (width * size) for step in (phase, *strides[1:]))
    if width == 1 or (aligned_rows and head == 0 and lengths[0] % width == 0):
        return Port(size, Mode.ROW)
    return Port(size, Mode.GATHER if lengths[0] < width else Mode.STEP if strides[0] else Mode.REPEAT)


def _widest_ports(nest: Nest, operands: Sequence[Operand], inputs: int) -> tuple[tuple[Port, ...], int, int]:
    """The ports, the widest pack that every output can store at once, and the elements before the first pack."""
    phases = [operand.phase + offset for operand, offset in zip(operands, nest.offsets, strict=True)]
    width = PACK_BYTES // max(operand.itemsize for operand in operands if not operand.by_value)
    while True:
        head = -phases[inputs] // operands[inputs].itemsize % width
        ports = tuple(
            _port(*each, nest.lengths, width, head) for each in zip(operands, phases, nest.strides, strict=True)
        )
        if head + width <= nest.size and all(port.mode in (Mode.FLAT, Mode.ROW) for port in ports[inputs:]):
            return ports, width, head
        width //= 2


def plan_rows(body: Function, nest: Nest, operands: Sequence[Operand], inputs: int) -> Launch:
    ports, width, head = _widest_ports(nest, operands, inputs)
    if all(port.mode in (Mode.VALUE, Mode.FLAT) for port in ports):
        nest = Nest((nest.size,), ((0,),) * len(ports), nest.offsets)
    streamed = [port.itemsize for port in ports[:inputs] if port.mode not in (Mode.VALUE, Mode.REPEAT)]
    unroll = min(MOST_PACKS, -(-BYTES_IN_FLIGHT // (width * sum(streamed)))) if streamed else 2
    packs, tail = divmod(nest.size - head, width)
    nest = nest.padded()
    threads = min(THREADS, -(-packs // (unroll * WARP)) * WARP)
    return _kernel(body, ports[:inputs], ports[inputs:], width, unroll, len(nest.lengths)).configure(
        -(-packs // (threads * unroll)),
        threads,
        nest.strides,
        tuple(map(divisor, nest.lengths)),
        head,
        packs,
        head + tail,
    )


@lru_cache(maxsize=1024)
def _kernel(
    body: Function, sources: tuple[Port, ...], targets: tuple[Port, ...], width: int, unroll: int, rank: int
) -> Kernel:
    inputs, operands, turns = len(sources), len(sources) + len(targets), tuple(range(unroll))
    read = across(tuple(reader(port, width, rank) for port in sources), 2)
    write = across(tuple(writer(port, width, rank) for port in targets), 3)
    read_one = across(tuple(reader(singly(port), 1, rank) for port in sources), 2)
    write_one = across(tuple(writer(singly(port), 1, rank) for port in targets), 3)
    compute = repeat(body)

    @device
    def load_turn(
        turn: Any, words: Any, strides: Any, lengths: Any, first: Any, step: Any, head: Any, packs: Any
    ) -> Any:
        # A thread past the end reads the last pack again: a branch here would keep the loads apart.
        pack = u32(first + turn * step)
        index = u32(head + (pack if pack < packs else u32(packs - 1)) * width)
        return read(words[:inputs], strides[:inputs], lengths, index)

    @device
    def store_turn(
        turn: Any, loaded: Any, words: Any, strides: Any, lengths: Any, first: Any, step: Any, head: Any, packs: Any
    ) -> None:
        pack = u32(first + turn * step)
        if pack < packs:
            results = regroup(compute(regroup(loaded)))
            write(words[inputs:], strides[inputs:], results, lengths, u32(head + pack * width))

    load_all, store_all = repeat(load_turn), repeat(store_turn, 2)

    @cuda.jit
    def walk_rows(words: Any, strides: Any, lengths: Any, head: Any, packs: Any, edges: Any) -> None:
        thread, step = cuda.threadIdx.x, cuda.blockDim.x
        first = u32(cuda.blockIdx.x * step * unroll + thread)
        loaded = load_all(turns, words, strides, lengths, first, step, head, packs)
        store_all(turns, loaded, words, strides, lengths, first, step, head, packs)
        # The elements before the first pack and after the last are fewer than a warp.
        if width > 1 and first < edges:
            index = u32(first if first < head else first + packs * width)
            results = regroup(compute(regroup(read_one(words[:inputs], strides[:inputs], lengths, index))))
            write_one(words[inputs:], strides[inputs:], results, lengths, index)

    strides = types.UniTuple(types.UniTuple(types.int64, rank), operands)
    return Kernel(walk_rows, operands, (strides, types.UniTuple(DIVISOR, rank), *[types.uint32] * 3), THREADS)
