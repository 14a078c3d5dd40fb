"""A residual as the sums' first values. It comes through the ring in a tile's first steps, so no warp waits for it."""

from collections.abc import Sequence
from typing import Any

from numba import cuda

from nbkern.dtypes import FLOAT32, unsigned
from nbkern.intrinsics import wgmma
from nbkern.intrinsics.barriers import announce, sync_warp
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.mma import g_and_t
from nbkern.intrinsics.shared import shared_load
from nbkern.intrinsics.tensor_copy import WIDEST_BOX, load_box, map_at, swizzled
from nbkern.intrinsics.unroll import recut, repeat
from nbkern.linalg.hopper.config import WARP_ROWS, GemmConfig
from nbkern.linalg.hopper.launch import Seeds, described
from nbkern.linalg.hopper.main_loop import Multiplier
from nbkern.linalg.hopper.order import COLUMN, OUTER, ROW
from nbkern.linalg.problem import Problem, addressable
from nbkern.linalg.strips import decoding
from nbkern.memory.layout import Layout

_COLUMNS = WIDEST_BOX // 2
"""Of a box."""

_swizzled, _read, _copy = device(swizzled), shared_load(unsigned(4), 1), load_box(1)


def suits(config: GemmConfig, promoted: bool, splits: int, problem: Problem) -> bool:
    residual = problem.residual
    if (
        not (residual and problem.unscaled)
        or promoted
        or splits > 1
        or config.tile_n % _COLUMNS
        or config.tile_k < _COLUMNS
    ):
        return False
    return (
        residual.dtype == problem.dtype != FLOAT32
        and addressable(residual)
        and bool(residual.strides[0] or residual.shape[0] == 1)
    )


def _boxes(config: GemmConfig) -> list[tuple[int, int]]:
    """The step of each, and its place in the stage."""
    size = WIDEST_BOX * config.tile_m
    places = (divmod(each, config.stage_bytes // size) for each in range(config.tile_n // _COLUMNS))
    return [(step, place * size) for step, place in places]


def steps(config: GemmConfig) -> int:
    return _boxes(config)[-1][0] + 1


def of(config: GemmConfig, residual: Layout) -> Seeds:
    return Seeds(steps(config), (described(residual), ((WIDEST_BOX, config.tile_m),)))


def loaders(config: GemmConfig, plain: Sequence[Function], residual_map: int) -> list[Function]:
    first_steps, size, count = steps(config), WIDEST_BOX * config.tile_m, len(plain)

    @device
    def copy(box: Any, stage: Any, barrier: Any, step: Any, tile: Any, source: Any) -> None:
        if step == box[0]:
            _copy(stage + box[1], source, barrier, tile[COLUMN] + box[2], tile[ROW], tile[OUTER])

    def seeding(which: int, load: Function) -> Function:
        boxes = tuple((*each, i * _COLUMNS) for i, each in enumerate(_boxes(config)))[which::count]
        sizes = tuple(size * sum(each[0] == step for each in boxes) for step in range(first_steps))
        copy_all = repeat(copy) if boxes else device(lambda boxes, stage, barrier, step, tile, source: None)
        boxes = boxes or ((0, 0, 0),)

        @device
        def load_either(stage: Any, barrier: Any, step: Any, context: Any) -> None:
            if step < first_steps:
                announce(barrier, sizes[step])
                copy_all(boxes, stage, barrier, step, context[0], map_at(context[4], residual_map))
            else:
                load(stage, barrier, u32(step - first_steps), context)

        return load_either

    return [seeding(*each) for each in enumerate(plain)]


def multiplier(config: GemmConfig, plain: Multiplier, dtype: Any) -> Multiplier:
    boxes, group_rows = _boxes(config), wgmma.ROWS * config.slabs
    pairs = tuple(
        (
            boxes[column // _COLUMNS][0],
            boxes[column // _COLUMNS][1] + (wgmma.ROWS * slab + half) * WIDEST_BOX,
            column % _COLUMNS * 2,
        )
        for slab in range(config.slabs)
        for column in range(0, config.tile_n, 8)
        for half in (0, 8)
    )
    decode, in_pairs, as_sums = decoding(dtype, FLOAT32, True), recut(2), recut(len(plain.zeros[0]))
    seed_pairs = repeat(
        device(
            lambda pair, place, at, step: decode(_read(u32((at ^ place[2]) + place[1]))) if step == place[0] else pair
        ),
        2,
    )

    @device
    def seed(sums: Any, stage: Any, group: Any, step: Any) -> Any:
        g, t = g_and_t()
        row = i32(group * group_rows + (cuda.threadIdx.x >> 5 & 3) * WARP_ROWS + g)
        at = u32(stage + _swizzled(u32(row * WIDEST_BOX + 4 * t), WIDEST_BOX))
        sums = as_sums(seed_pairs(in_pairs(sums), pairs, at, step))
        sync_warp()  # one lane frees the stage for all
        return sums

    return plain._replace(seeding=steps(config), seed=seed)
