"""Small matrices that are spread over a warp's registers."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda, types

from nbkern.dtypes import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32
from nbkern.intrinsics.bits import i32
from nbkern.intrinsics.block import WARP, exchange, in_common, this_thread
from nbkern.intrinsics.define import Function, device, instruction, typed

OLDEST_MMA = 80
KEPT_BITS = 0xFFFFE000
"""Of each operand. They hold any float16 or bfloat16."""

TYPE_NAMES = {FLOAT32: "tf32", FLOAT16: "f16", BFLOAT16: "bf16", E4M3: "e4m3", E5M2: "e5m2"}

_FOUR, _TWO = types.UniTuple(types.float32, 4), types.UniTuple(types.float32, 2)
_TEXT = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$0,$1,$2,$3};"


def items_of(builder: ir.IRBuilder, *tuples: Any) -> list[Any]:
    return [builder.extract_value(each, i) for each in tuples for i in range(each.type.count)]


def with_sums(builder: ir.IRBuilder, text: str, count: int, sums: Any, more: Sequence[Any]) -> Any:
    """The operands are the new sums, then the words `more` and, tied to the new sums, the old ones if there are any."""
    old = [] if sums is None else items_of(builder, sums)
    constraints = ",".join([*["=f"] * count, *["r"] * len(more), *map(str, range(len(old))), "~{memory}"])
    prototype = ir.FunctionType(ir.LiteralStructType([ir.FloatType()] * count), [each.type for each in (*more, *old)])
    # A whole warp must run one and the same instruction, so it must never be copied into the arms of a branch.
    new = builder.call(
        ir.InlineAsm(prototype, text, constraints, True), [*more, *old], attrs=("convergent", "nounwind")
    )
    result = ir.ArrayType(ir.FloatType(), count)(None)
    for i in range(count):
        result = builder.insert_value(result, builder.extract_value(new, i), i)
    return result


def _emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
    operands = [builder.bitcast(each, ir.IntType(32)) for each in items_of(builder, *values[1:])]
    return with_sums(builder, _TEXT, 4, values[0], operands)


def _twin(sums: Any, a: Any, b: Any) -> Any:
    lanes = (np.array(exchange((*a, *b)), np.float32).view(np.uint32) & KEPT_BITS).view(np.float32).reshape(8, 4, 6)
    group, place = divmod(this_thread().thread_id % WARP, 4)
    rows, columns = lanes[group, :, :4].reshape(8, 2).T, lanes[2 * place : 2 * place + 2, :, 4:].reshape(2, 8).T
    return tuple(((rows.astype(float) @ columns).ravel() + sums).astype(np.float32))


mma = typed(_FOUR, (_FOUR, _FOUR, _TWO), _emit, _twin)
"""`mma(sums, a, b)` adds a 16 x 8 by 8 x 8 product, on the tensor cores.

With g and t as `divmod(lane, 4)`, a lane has, in this order:

- of a, (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4);
- of b, (t, g) and (t + 4, g);
- of the sums, (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
"""


@device
def g_and_t() -> Any:
    return i32(cuda.threadIdx.x >> 2 & 7), i32(cuda.threadIdx.x & 3)


def operand_names(first: int, count: int) -> str:
    return f"{{{', '.join(f'${first + i}' for i in range(count))}}}"


def spread_matrix(lanes: Sequence[Sequence[int]], dtype: np.dtype, rows: int) -> np.ndarray:
    """On the simulator: the matrix of 8 or 16 rows that a warp's pairs make, as `narrow_mma` reads them."""
    pairs = np.array(lanes, np.uint32).view(dtype).reshape(8, 4, -1, rows // 8, 2)
    return pairs.transpose(3, 0, 2, 1, 4).reshape(rows, -1).astype(float)


def own_sums(sums: np.ndarray) -> np.ndarray:
    """On the simulator: a lane's part of a warp's 16 rows."""
    g, t = divmod(this_thread().thread_id % WARP, 4)
    return sums.reshape(2, 8, -1, 4, 2)[:, g, :, t].transpose(1, 0, 2).ravel()


@cache
def narrow_mma(dtype: np.dtype, depth: int, step: int) -> Function:
    """`f(sums, a, b)` adds a 16 x depth by depth x 8 product of 16-bit matrices. The sums lie as for `mma`.

    For each 8 of the depth, a lane has the pairs at (g, 2t) and (g + 8, 2t) of a, and the pair at (2t, g) of b.
    An instruction takes a `step` of 16, or on compute capability 7.5, where only float16 works, of 8.
    """
    name, sums, count, each = TYPE_NAMES[dtype], operand_names(0, 4), depth // 8, step // 8
    text = "".join(
        f"mma.sync.aligned.m16n8k{step}.row.col.f32.{name}.{name}.f32 "
        f"{sums}, {operand_names(4 + 2 * i, 2 * each)}, {operand_names(4 + 2 * count + i, each)}, {sums};"
        for i in range(0, count, each)
    )

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
        return with_sums(builder, text, 4, values[0], items_of(builder, *values[1:]))

    def twin(old: Any, *operands: Any) -> Any:
        a, b = zip(*exchange(operands), strict=True)
        whole = in_common("mma", WARP, lambda: spread_matrix(a, dtype, 16) @ spread_matrix(b, dtype, 8).T)
        return tuple((own_sums(whole) + old).astype(np.float32))

    return typed(
        _FOUR, (_FOUR, types.UniTuple(types.uint32, 2 * count), types.UniTuple(types.uint32, count)), emit, twin
    )


def _transpose_twin(pair: int) -> int:
    matrix = np.array(exchange(pair), np.uint32).view(np.uint16).reshape(8, 8)
    return int(matrix.T.copy().view(np.uint32).flat[this_thread().thread_id % WARP])


transpose = instruction("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", (types.uint32,), _transpose_twin, types.uint32)
"""Of an 8 x 8 matrix of 16-bit elements, of which a lane has (g, 2t) and (g, 2t + 1)."""
