"""Hopper's route, for 16-bit embeddings: the similarities never leave the registers."""

from functools import lru_cache

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dtypes import FLOAT32, HALVES
from nbkern.elementwise.factor import Factor
from nbkern.linalg.hopper import dense
from nbkern.linalg.hopper.config import LONGEST_SIDE, GemmConfig
from nbkern.linalg.problem import Gemm, Problem, addressable, transposed
from nbkern.linalg.stacks import single
from nbkern.linalg.stand_ins import stand_in
from nbkern.memory.array import Array, copy_into
from nbkern.memory.layout import Layout, dense_layout, layout
from nbkern.runtime.devices import Device
from nbkern.vision.clip import finishers
from nbkern.vision.clip.panels import Panels, Partials, Scale, new

FORWARD_SIDE = 16384
SHAPES = {False: (128, 128, 64, 8, 2, True), True: (128, 128, 64, 8, 1, False)}
"""By whether the sums are promoted."""


def takes(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and a.dtype in HALVES and 0 < a.shape[1] < LONGEST_SIDE


def _new_aligned(dtype: np.dtype, *shape: int) -> Array:
    """The last row has its padding too, since cuBLAS reads an odd last element as part of a pair."""
    pitch = stand_in(dense_layout(shape, dtype), dtype, aligned=True).strides[0]
    return new(dtype, shape[0], pitch // dtype.itemsize)[:, : shape[1]]


def _aligned(x: Array) -> Array:
    return x if addressable(single(x.layout)) else copy_into(_new_aligned(x.dtype, *x.shape), x)


@lru_cache(maxsize=256)
def _plan(gpu: Device, a: Layout, b: Layout, slopes: Layout | None) -> tuple[GemmConfig, Gemm]:
    nothing = layout((1, a.shape[0], b.shape[0]), (0, 0, 0), FLOAT32, 0)
    problem = Problem(single(a), transposed(single(b)), nothing, None, None, None, a.dtype)
    promoted = dense.drifts(problem)
    config = GemmConfig.with_most_stages(*SHAPES[promoted], a.dtype)
    choice = dense.Choice(config, promoted, finisher=finishers.differentiating if slopes else finishers.reducing)
    return config, dense.as_chosen(choice, gpu, problem._replace(c=single(slopes) if slopes else nothing))


def _launch(gemm: Gemm, scale: Scale, own: Array | None, *arrays: Array | None) -> None:
    addresses = [0 if each is None else each.address for each in (*arrays, own)]
    gemm(*addresses[:-1], *Factor(scale, FLOAT32).words, addresses[-1], 0)


class Tiles(Panels):
    backend = "cublas"  # "auto" would spend time on bits that a 16-bit gradient does not have

    def __init__(self, call: Call, a: Array, b: Array, scale: Scale) -> None:
        super().__init__(call, _aligned(a), _aligned(b), scale)

    @property
    def forward_side(self) -> int:
        return FORWARD_SIDE

    def partials(self, a: Array, b: Array, own: Array | None) -> Partials:
        config, gemm = _plan(self.call.stream.device, a.layout, b.layout, None)
        of_rows = new(FLOAT32, -(-len(b) // config.tile_n), len(a))
        of_columns = new(FLOAT32, -(-len(a) // config.tile_m) * config.team_warps, len(b))
        _launch(gemm, self.scale, own, a, b, None, of_rows, of_columns, None)
        return Partials(of_rows, of_columns)

    def slopes(
        self, a: Array, b: Array, rows: Array, columns: Array, own: Array | None, factors: Array
    ) -> tuple[Array, Array]:
        slopes = _new_aligned(self.dtype, len(a), len(b))
        config, gemm = _plan(self.call.stream.device, a.layout, b.layout, slopes.layout)
        parts = new(FLOAT32, -(-len(b) // config.tile_n), len(a))
        _launch(gemm, factors[0, ...], own, a, b, slopes, parts, columns, rows)
        return slopes, parts
