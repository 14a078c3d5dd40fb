"""The warp-specialized kernel on dense 16-bit and FP8 matrices."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from numba import types

from nbkern.dtypes import FP8
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.epilogue import FRAME, Epilogue, frame_of
from nbkern.linalg.hopper import cost, results
from nbkern.linalg.hopper.config import WARP_ROWS, GemmConfig, always_promoted
from nbkern.linalg.hopper.main_loop import warp_specialized
from nbkern.linalg.hopper.operands import Operand, loader, multiplier
from nbkern.linalg.hopper.order import order_of
from nbkern.linalg.problem import A, B, C, Gemm, Problem, addressable, by_columns, pitch, transposed, turned
from nbkern.linalg.split_k import in_parts
from nbkern.linalg.stand_ins import stand_in, through
from nbkern.memory.layout import Layout
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Kernel
from nbkern.runtime.tensor_maps import tensor_map

_LONGEST_RUN = {4: 1 << 10, 2: 1 << 15}
"""By the result's size: the K beyond which the tensor cores' truncation would show in it."""


def drifts(problem: Problem) -> bool:
    return problem.sides[3] > _LONGEST_RUN[problem.c.dtype.itemsize]


def _usable(lines: Layout) -> bool:
    return addressable(lines) or (lines.dtype not in FP8 and addressable(transposed(lines)))


def plan(problem: Problem, config: GemmConfig | None, gpu: Device) -> Gemm:
    """Operands that the copy engine or the tensor cores cannot read are copied first."""
    if by_columns(problem.c):
        return turned(problem, lambda other: plan(other, config, gpu))
    stand_ins, fp8 = {}, problem.dtype in FP8
    for which, lines in (A, problem.a), (B, transposed(problem.b)):
        dtype = lines.dtype if fp8 else problem.dtype
        if lines.dtype != dtype or not _usable(lines):
            new = stand_in(lines, dtype, by_columns(lines) and not fp8, aligned=True)
            stand_ins[which] = new if which == A else transposed(new)
    return through(problem, stand_ins, lambda usable: on_usable(usable, config, gpu))


def on_usable(
    problem: Problem, config: GemmConfig | None, gpu: Device, pieces: tuple[int, int] = (1, 1), unit: float = 1
) -> Gemm:
    """For float32, each matrix of an operand is so many bfloat16 `pieces`, whose products are multiplied by `unit`."""
    config = config and replace(config, dtype=problem.dtype)
    promoted = always_promoted(problem.dtype) or drifts(problem)
    chosen, splits = cost.choose(problem, config, promoted, gpu.multiprocessors)
    order = order_of(chosen, problem.sides, splits)
    blocks = chosen.cluster * min(order[0][0], gpu.multiprocessors // chosen.cluster)
    operands, described, batch_steps = [], [], []
    for which, lines, count in (A, problem.a, pieces[A]), (B, transposed(problem.b), pieces[B]):
        along_k = addressable(lines)
        operands.append(operand := Operand.of(chosen, which, lines.dtype, along_k, count, promoted))
        box = operand.tile.width, operand.tile.box_rows // operand.blocks
        described.append(_described(lines if along_k else transposed(lines), *box, count))
        batch_steps.append(count if lines.strides[0] else 0)
    for_a, for_b = described

    def launcher(part: Problem) -> Gemm:
        by_engine = results.sent_by_engine(part.c)
        kernel = _kernel(chosen, *operands, promoted, unit, Epilogue.of(part, 2), by_engine)
        launch = kernel.configure(blocks, chosen.threads, order, (tuple(batch_steps), frame_of(part)))
        for_c = by_engine and _described(part.c, results.box_width(chosen, part.c.dtype), WARP_ROWS)

        def gemm(*words: int) -> None:
            maps = tensor_map(words[A], for_a) + tensor_map(words[B], for_b)
            launch(*words, maps + tensor_map(words[C], for_c) if for_c else maps)

        return gemm

    return in_parts(problem, splits, launcher)


def _described(matrices: Layout, width: int, rows: int, pieces: int = 1) -> tuple[Any, ...]:
    """For `tensor_map`. A matrix's pieces follow each other without a gap."""
    (batch, height, length), between, size = matrices.shape, pitch(matrices) or 0, matrices.dtype.itemsize
    between = matrices.strides[1] if pieces > 1 else between + -between % PACK_BYTES
    count = batch if matrices.strides[0] else 1
    apart = matrices.strides[0] if count > 1 and pieces == 1 else height * between
    return (count * pieces, height, length), (apart, between), size, width, rows


@lru_cache(maxsize=256)
def _kernel(
    config: GemmConfig, a: Operand, b: Operand, promoted: bool, unit: float, epilogue: Epilogue, by_engine: bool
) -> Kernel:
    return warp_specialized(
        config,
        (loader(a, A, 0), loader(b, B, a.room)),
        multiplier(config, a, b, promoted, unit),
        results.finisher(config, epilogue, promoted, by_engine),
        types.Tuple((types.UniTuple(types.int32, 2), FRAME)),
        2 + by_engine,
    )
