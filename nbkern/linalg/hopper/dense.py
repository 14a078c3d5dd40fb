"""The warp-specialized kernel on dense 16-bit and FP8 matrices."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from numba import types

from nbkern.dtypes import FP8
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.epilogue import FRAME, Epilogue, frame_of
from nbkern.linalg.hopper import cost, results
from nbkern.linalg.hopper.config import GemmConfig, always_promoted
from nbkern.linalg.hopper.exits import RESULT_MAP, Exit
from nbkern.linalg.hopper.main_loop import warp_specialized
from nbkern.linalg.hopper.operands import Operand, loader, multiplier
from nbkern.linalg.hopper.order import order_of
from nbkern.linalg.problem import A, B, C, Gemm, Problem, addressable, by_columns, pitch, transposed, turned
from nbkern.linalg.split_k import in_parts
from nbkern.linalg.stand_ins import stand_in, through
from nbkern.memory.layout import Layout
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Kernel
from nbkern.runtime.tensor_maps import tensor_maps

_LONGEST_RUN = {4: 1 << 10, 2: 1 << 15}
"""By the result's size: the K beyond which the tensor cores' truncation would show in it."""


def drifts(problem: Problem) -> bool:
    return problem.sides[3] > _LONGEST_RUN[problem.c.dtype.itemsize]


def _usable(lines: Layout) -> bool:
    return addressable(lines) or (lines.dtype not in FP8 and addressable(transposed(lines)))


def plan(problem: Problem, config: GemmConfig | None, gpu: Device) -> Gemm:
    """Operands that the copy engine or the tensor cores cannot read are copied first."""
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
    chosen, splits, turn = cost.choose(problem, config, promoted, gpu.multiprocessors)
    planner = partial(_as_chosen, chosen, splits, promoted, pieces[::-1] if turn else pieces, unit, gpu.multiprocessors)
    return turned(problem, planner) if turn else planner(problem)


def _as_chosen(
    config: GemmConfig,
    splits: int,
    promoted: bool,
    pieces: tuple[int, ...],
    unit: float,
    processors: int,
    problem: Problem,
) -> Gemm:
    order, operands, maps, numbers = order_of(config, problem.sides, splits), [], [], []
    blocks = config.cluster * min(order[0][0], processors // config.cluster)
    for which, lines in (A, problem.a), (B, transposed(problem.b)):
        along_k = addressable(lines)
        operands.append(operand := Operand.of(config, which, lines.dtype, along_k, pieces[which], promoted))
        maps.append((_described(lines if along_k else transposed(lines), pieces[which]), operand.boxes(lines.shape[1])))
        numbers.append(operand.run_time(lines))
    for_a, for_b = maps

    def launcher(part: Problem) -> Gemm:
        way = Exit.of(config, part.c)
        kernel = _kernel(config, *operands, promoted, unit, Epilogue.of(part, 2), way)
        launch = kernel.configure(blocks, config.threads, order, (tuple(numbers), frame_of(part)))
        for_c = _described(transposed(part.c) if way.turned else part.c), (way.box,) * way.by_engine

        def gemm(*words: int) -> None:
            launch(
                *words, tensor_maps(words[A], *for_a) + tensor_maps(words[B], *for_b) + tensor_maps(words[C], *for_c)
            )

        return gemm

    return in_parts(problem, splits, launcher)


def _described(matrices: Layout, pieces: int = 1) -> tuple[Any, ...]:
    """For `tensor_maps`. A matrix's pieces follow each other without a gap."""
    (batch, height, length), between, size = matrices.shape, pitch(matrices) or 0, matrices.dtype.itemsize
    between = matrices.strides[1] if pieces > 1 else between + -between % PACK_BYTES
    count = batch if matrices.strides[0] else 1
    apart = matrices.strides[0] if count > 1 and pieces == 1 else height * between
    return (count * pieces, height, length), (apart, between), size


@lru_cache(maxsize=256)
def _kernel(
    config: GemmConfig, a: Operand, b: Operand, promoted: bool, unit: float, epilogue: Epilogue, way: Exit
) -> Kernel:
    return warp_specialized(
        config,
        (loader(a, A, 0), loader(b, B, a.room)),
        multiplier(config, a, b, promoted, unit),
        results.finisher(config, epilogue, promoted, way),
        types.Tuple((types.UniTuple(types.UniTuple(types.int32, 3), 2), FRAME)),
        RESULT_MAP + way.by_engine,
    )
