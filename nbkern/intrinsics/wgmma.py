"""Hopper's tensor cores: a warpgroup adds a product of tiles in shared memory to 64 rows of sums in registers.

A thread holds half as many sums as there are columns. Its sum `i` is in row
`16 * warp + lane // 4 + 8 * (i // 2 % 2)` and column `8 * (i // 4) + 2 * (lane % 4) + i % 2`.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from nbkern.intrinsics.block import WARP, exchange, in_common, this_thread
from nbkern.intrinsics.define import Function, instruction, typed
from nbkern.intrinsics.mma import TYPE_NAMES, items_of, operand_names, own_sums, spread_matrix, with_sums
from nbkern.intrinsics.shared import SHARED_ALIGNMENT
from nbkern.intrinsics.tensor_copy import swizzled

WARPGROUP = 4 * WARP
ROWS = 64
DEPTH_BYTES = 32
"""Of K, in one instruction."""

_BEGIN = "wgmma.fence.sync.aligned;"
_LOCALS = ".reg .pred add; .reg .b64 a, b; .reg .b32 low, a_unit, b_unit;"
_SWIZZLES = {128: 1, 64: 2, 32: 3}


class Tile(NamedTuple):
    """`lines` rows of A or columns of B, each `depth` long, in shared memory, as boxes that are `width` bytes wide."""

    dtype: np.dtype
    lines: int
    depth: int
    along_k: bool
    """Whether the rows of a box run along K. For FP8 and TF32 they must."""
    width: int

    @property
    def box_rows(self) -> int:
        return self.lines if self.along_k else self.depth

    @property
    def box_bytes(self) -> int:
        return self.box_rows * self.width

    @property
    def bytes(self) -> int:
        return self.lines * self.depth * self.dtype.itemsize

    def offset(self, line: Any, k: Any) -> Any:
        """Of an element, before swizzling."""
        row, along = (line, k) if self.along_k else (k, line)
        box, within = divmod(along * self.dtype.itemsize, self.width)
        return box * self.box_bytes + row * self.width + within

    def descriptor(self, register: str, offset: int) -> str:
        """PTX for the two words that describe the tile that starts `offset` bytes after the unit in `register`."""
        between_boxes = 1 if self.along_k else self.box_bytes >> 4
        low, high = (offset >> 4) + (between_boxes << 16), 8 * self.width >> 4 | _SWIZZLES[self.width] << 30
        return f"add.u32 low, {register}_unit, {low}; mov.b64 {register}, {{low, {high}}};"

    def read(self, address: int, lines: int) -> np.ndarray:
        """On the simulator."""
        offsets = self.offset(np.arange(lines)[:, None], np.arange(self.depth))
        return this_thread().block.memory.view(self.dtype)[
            swizzled(address + offsets, self.width) // self.dtype.itemsize
        ]


def padded(size: int) -> int:
    """The room for a tile, so that the next starts where the swizzle does."""
    return size + -size % SHARED_ALIGNMENT


def _multiply(a_type: np.dtype, b: Tile, columns: int, a: str, layouts: str) -> str:
    """One instruction, after which the next ones add."""
    return (
        f"wgmma.mma_async.sync.aligned.m{ROWS}n{columns}k{DEPTH_BYTES // a_type.itemsize}.f32."
        f"{TYPE_NAMES[a_type]}.{TYPE_NAMES[b.dtype]} {operand_names(0, columns // 2)}, {a}, b, add, 1, 1{layouts}; "
        "setp.eq.b32 add, 0, 0;"
    )


@cache
def products(a: Tile, b: Tile, columns: int, pairs: tuple[tuple[int, int], ...], onto: bool) -> Function:
    """`f(a_address, b_address)` starts summing the products of the tiles at each of `pairs` of offsets from there.

    With `onto` it also takes sums, and a condition under which they are added. The result is not there until `settled`.
    """
    count, step = columns // 2, DEPTH_BYTES // a.dtype.itemsize
    held = types.UniTuple(types.float32, count)
    layouts = "" if a.dtype.itemsize != 2 else f", {int(not a.along_k)}, {int(not b.along_k)}"
    multiply = _multiply(a.dtype, b, columns, "a", layouts)
    steps = (
        f"{a.descriptor('a', in_a + a.offset(0, k))} {b.descriptor('b', in_b + b.offset(0, k))} {multiply}"
        for in_a, in_b in pairs
        for k in range(0, a.depth, step)
    )
    text = (
        f"{{{_LOCALS} bfe.u32 a_unit, ${count}, 4, 14; bfe.u32 b_unit, ${count + 1}, 4, 14;"
        f"setp.ne.b32 add, {f'${count + 2}' if onto else 0}, 0;\n" + "\n".join(steps) + "}"
    )

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        return with_sums(builder, text, count, values[2] if onto else None, [*values[:2], *values[3:]])

    def twin(a_address: int, b_address: int, sums: Any = 0, add: bool = False) -> Any:
        def whole() -> np.ndarray:
            tiles = ((a.read(a_address + i, ROWS), b.read(b_address + j, columns)) for i, j in pairs)
            return np.sum([left.astype(float) @ right.astype(float).T for left, right in tiles], axis=0)

        by_warp = in_common("products", WARPGROUP, whole).reshape(4, -1)
        own = own_sums(by_warp[this_thread().thread_id % WARPGROUP // WARP])
        return (own + sums if add else own).astype(np.float32)

    return typed(held, (types.uint32, types.uint32, *(held, types.uint32) * onto), emit, twin)


@cache
def products_of_registers(b: Tile, columns: int, offsets: tuple[int, ...]) -> Function:
    """`f(a, b_address)` is `begin` and `products`, where each warp has its 16 rows of `a` as for `narrow_mma`."""
    count, step = columns // 2, DEPTH_BYTES // b.dtype.itemsize
    steps = (
        b.descriptor("b", offset + b.offset(0, k))
        + _multiply(b.dtype, b, columns, operand_names(count + 1 + k // 4, 4), f", {int(not b.along_k)}")
        for offset in offsets
        for k in range(0, b.depth, step)
    )
    text = f"{{{_LOCALS} bfe.u32 b_unit, ${count}, 4, 14; setp.ne.b32 add, 0, 0; {_BEGIN}\n" + "\n".join(steps) + "}"

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        return with_sums(builder, text, count, None, [values[1], *items_of(builder, values[0])])

    def twin(pairs: Any, b_address: int) -> Any:
        lanes = exchange(pairs)

        def whole() -> np.ndarray:
            a = spread_matrix(lanes, b.dtype, 16)
            return np.sum([a @ b.read(b_address + each, columns).astype(float).T for each in offsets], axis=0)

        return own_sums(in_common("products of registers", WARP, whole)).astype(np.float32)

    parameters = types.UniTuple(types.uint32, b.depth // 4), types.uint32
    return typed(types.UniTuple(types.float32, count), parameters, emit, twin)


begin = instruction(_BEGIN, (), lambda: None)
"""Comes between a thread's own use of the sums and `products`."""

commit = instruction("wgmma.commit_group.sync.aligned;", (), lambda: None)
"""Closes a group of `products`."""

await_all_but_last = instruction("wgmma.wait_group.sync.aligned 1;", (), lambda: exchange(None))


@cache
def settled(columns: int) -> Function:
    """Waits for every group, and gives the sums. They pass through so that no use of them moves before the wait."""
    held = types.UniTuple(types.float32, columns // 2)

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        return with_sums(builder, "wgmma.wait_group.sync.aligned 0;", columns // 2, values[0], ())

    return typed(held, (held,), emit, lambda sums: exchange(None) and sums)
