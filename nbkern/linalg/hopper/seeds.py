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
from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.intrinsics.shared import shared_load
from nbkern.intrinsics.tensor_copy import WIDEST_BOX, load_box, map_at, show_to_engine, swizzle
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

_read, _copy = shared_load(unsigned(4), 1), load_box(1)


def suits(config: GemmConfig, promoted: bool, splits: int, problem: Problem) -> bool:
    residual, in_boxes = problem.residual, config.tile_n % _COLUMNS == 0 and config.tile_k >= _COLUMNS
    if not (residual and problem.unscaled and in_boxes) or promoted or splits > 1:
        return False
    own_matrices = bool(residual.strides[0]) or residual.shape[0] == 1
    return residual.dtype == problem.dtype != FLOAT32 and addressable(residual) and own_matrices


def _boxes(config: GemmConfig) -> list[tuple[int, int]]:
    """The step of each, and its place in the stage."""
    size = WIDEST_BOX * config.tile_m
    places = (divmod(each, config.stage_bytes // size) for each in range(config.tile_n // _COLUMNS))
    return [(step, place * size) for step, place in places]


def steps(config: GemmConfig) -> int:
    return _boxes(config)[-1][0] + 1


def of(config: GemmConfig, residual: Layout) -> Seeds:
    return Seeds(steps(config), (described(residual), ((WIDEST_BOX, config.tile_m),)))


@device
def _copy_if_due(box: Any, stage: Any, barrier: Any, step: Any, tile: Any, source: Any) -> None:
    if step == box[0]:
        _copy(stage + box[1], source, barrier, tile[COLUMN] + box[2], tile[ROW], tile[OUTER])


_load_nothing = device(lambda stage, barrier, step, context: announce(barrier, 0))


def loaders(config: GemmConfig, plain: Sequence[Function], residual_map: int) -> list[Function]:
    first_steps, boxes = steps(config), tuple((*each, i * _COLUMNS) for i, each in enumerate(_boxes(config)))
    sizes = tuple(WIDEST_BOX * config.tile_m * sum(each[0] == step for each in boxes) for step in range(first_steps))
    copy_all = repeat(_copy_if_due)

    @device
    def load_first(stage: Any, barrier: Any, step: Any, context: Any) -> None:
        announce(barrier, sizes[step])
        copy_all(boxes, stage, barrier, step, context[0], map_at(context[4], residual_map))

    def after(first: Function, load: Function) -> Function:
        @device
        def load_either(stage: Any, barrier: Any, step: Any, context: Any) -> None:
            if step < first_steps:
                first(stage, barrier, step, context)
            else:
                load(stage, barrier, u32(step - first_steps), context)

        return load_either

    return [after(load_first, plain[0]), after(_load_nothing, plain[1])]


def multiplier(config: GemmConfig, plain: Multiplier, dtype: Any) -> Multiplier:
    boxes, group_rows = _boxes(config), wgmma.ROWS * config.slabs
    pairs = tuple(
        (step, start + (wgmma.ROWS * slab + half) * WIDEST_BOX, along)
        for slab in range(config.slabs)
        for step, start in boxes
        for along in range(0, WIDEST_BOX, PACK_BYTES)
        for half in (0, 8)
    )
    decode, in_pairs, as_sums = decoding(dtype, FLOAT32, True), recut(2), recut(len(plain.zeros[0]))

    @device
    def seed_pair(pair: Any, place: Any, at: Any, step: Any) -> Any:
        return decode(_read(u32((at ^ place[2]) + place[1]))) if step == place[0] else pair

    seed_pairs = repeat(seed_pair, 2)

    @device
    def seed(sums: Any, stage: Any, group: Any, step: Any) -> Any:
        g, t = g_and_t()
        row = i32(group * group_rows + (cuda.threadIdx.x >> 5 & 3) * WARP_ROWS + g)
        at = u32(stage + swizzle(u32(row * WIDEST_BOX + 4 * t), WIDEST_BOX))
        sums = as_sums(seed_pairs(in_pairs(sums), pairs, at, step))
        show_to_engine()  # which will refill the stage
        sync_warp()  # one lane frees the stage for all
        return sums

    return plain._replace(seeding=steps(config), seed=seed)
