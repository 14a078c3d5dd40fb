"""The warp-specialized kernel on 16-bit and FP8 matrices, which are dense or gathered."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from nbkern.dtypes import FLOAT32, FP8
from nbkern.linalg.epilogue import Epilogue
from nbkern.linalg.hopper import cost, gather, look_ahead, results, seeds
from nbkern.linalg.hopper.config import GemmConfig, always_promoted
from nbkern.linalg.hopper.exits import RESULT_MAP, Exit
from nbkern.linalg.hopper.launch import NUMBERS, given_type, launcher
from nbkern.linalg.hopper.main_loop import Finisher, warp_specialized
from nbkern.linalg.hopper.operands import Operand, loader, multiplier
from nbkern.linalg.problem import RESIDUAL, A, B, Gemm, Problem, addressable, by_columns, transposed, turned
from nbkern.linalg.split_k import in_parts
from nbkern.linalg.stand_ins import stand_in, through
from nbkern.memory.layout import Layout
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Kernel

_LONGEST_RUN = {4: 1 << 10, 2: 1 << 15}
"""By the result's size: the K beyond which the tensor cores' truncation would show in it."""


class Choice(NamedTuple):
    config: GemmConfig
    promoted: bool
    splits: int = 1
    pieces: tuple[int, ...] = (1, 1)
    unit: float = 1
    gathers: gather.Gathers = (None, None)
    finisher: Callable[[GemmConfig, Epilogue, bool, Exit], Finisher] = results.finisher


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
    return through(problem, stand_ins, partial(on_usable, config, gpu))


def on_usable(
    config: GemmConfig | None,
    gpu: Device,
    problem: Problem,
    pieces: tuple[int, ...] = (1, 1),
    unit: float = 1,
    gathers: gather.Gathers = (None, None),
) -> Gemm:
    """For float32, each matrix of an operand is so many bfloat16 `pieces`, whose products are multiplied by `unit`.

    Operands that are still float32 are rounded to TF32. Of a gathered one, the problem has only the shape and the type.
    """
    config = config and replace(config, dtype=problem.dtype)
    promoted = problem.a.dtype != FLOAT32 and (always_promoted(problem.dtype) or drifts(problem))
    chosen, splits, turn = cost.choose(problem, config, promoted, gpu.multiprocessors, gathers)
    order = slice(None, None, -1 if turn else 1)
    planner = partial(as_chosen, Choice(chosen, promoted, splits, pieces[order], unit, gathers[order]), gpu)
    return turned(problem, planner) if turn else planner(problem)


def as_chosen(choice: Choice, gpu: Device, problem: Problem) -> Gemm:
    config, promoted, splits, pieces, _, gathers, _ = choice
    operands, maps, numbers = [], [], []
    for lines, which, windows in zip((problem.a, transposed(problem.b)), (A, B), gathers, strict=True):
        operand = Operand.of(config, which, lines.dtype, addressable(lines), pieces[which], promoted)
        operands.append(operand := windows.fitted(operand) if windows else operand)
        maps.append((*(windows.maps(operand, lines) if windows else operand.maps(lines)), lines.dtype == FLOAT32))
        numbers.append(windows.run_time(operand, lines) if windows else operand.run_time(lines))
    seeded = problem.residual if seeds.suits(config, promoted, splits, problem) else None
    streamed = {which: each.streamed for which, each in enumerate(gathers) if each and each.streamed}
    streamed |= {RESIDUAL: seeded.nbytes} if seeded and seeded.follows((0, 1, 2)) else {}
    kernel_for = partial(_kernel, choice._replace(splits=1, gathers=()), *operands, bool(seeded), tuple(streamed))
    launch = partial(launcher, config, splits, gpu.multiprocessors, kernel_for, numbers, maps, streamed=streamed)
    if seeded:
        return launch(problem._replace(residual=None), seeds.of(config, seeded))
    return in_parts(problem, splits, launch)


@lru_cache(maxsize=256)
def _kernel(
    choice: Choice, a: Operand, b: Operand, seeded: bool, streamed: tuple[int, ...], epilogue: Epilogue, way: Exit
) -> Kernel:
    config, maps_of_a, maps = choice.config, RESULT_MAP + way.by_engine, RESULT_MAP + way.by_engine + 2
    load_a, load_b = (gather.loader if each.gathered else loader for each in (a, b))
    loaders = [load_a(a, A, 0, maps_of_a), load_b(b, B, a.room, 0)]
    multiply = multiplier(config, a, b, choice.promoted, choice.unit)
    if seeded:
        loaders, multiply = seeds.loaders(config, loaders, maps), seeds.multiplier(config, multiply, a.tile.dtype)
    given = given_type(*(gather.WALK if each.gathered else NUMBERS for each in (a, b)))
    finisher = choice.finisher(config, epilogue, choice.promoted, way)
    ahead = (look_ahead.prefetcher(streamed),) if streamed else ()
    return warp_specialized(config, loaders, multiply, finisher, given, maps + seeded, *ahead)
