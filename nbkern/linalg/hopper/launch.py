"""What a warp-specialized kernel is given: numbers, and the tensor maps of `b`, `c`, `a` and seeds, in that order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba import types

from nbkern.intrinsics.packs import PACK_BYTES
from nbkern.linalg.epilogue import FRAME, Epilogue, frame_of
from nbkern.linalg.hopper import look_ahead
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.hopper.exits import Exit
from nbkern.linalg.hopper.order import order_of
from nbkern.linalg.problem import RESIDUAL, A, B, C, Gemm, Problem, pitch, transposed
from nbkern.memory.layout import Layout
from nbkern.runtime.kernel import Kernel
from nbkern.runtime.tensor_maps import tensor_maps

NUMBERS = types.UniTuple(types.int32, 3)
OPERANDS_AT = 0
"""In `given`, where each operand has numbers for its loader."""

Maps = tuple[Any, ...]
"""What `tensor_maps` takes after an address."""


class Seeds(NamedTuple):
    """Of a residual that a tile's first steps load."""

    steps: int
    maps: Maps


NO_SEEDS = Seeds(0, ((), ()))


def given_type(a: Any = NUMBERS, b: Any = NUMBERS) -> Any:
    return types.Tuple((types.Tuple((a, b)), FRAME, look_ahead.SHARES))


def described(matrices: Layout, pieces: int = 1) -> tuple[Any, ...]:
    """For `tensor_maps`. A matrix's pieces follow each other without a gap."""
    (batch, height, length), between, size = matrices.shape, pitch(matrices) or 0, matrices.dtype.itemsize
    between = matrices.strides[1] if pieces > 1 else between + -between % PACK_BYTES
    count = batch if matrices.strides[0] else 1
    apart = matrices.strides[0] if count > 1 and pieces == 1 else height * between
    return (count * pieces, height, length), (apart, between), size


def launcher(
    config: GemmConfig,
    splits: int,
    processors: int,
    kernel_for: Callable[[Epilogue, Exit], Kernel],
    numbers: Sequence[tuple[Any, ...]],
    maps: Sequence[Maps],
    part: Problem,
    seeds: Seeds = NO_SEEDS,
    streamed: dict[int, int] | None = None,
) -> Gemm:
    """For a `part` as `in_parts` makes it. `streamed` has the bytes to look ahead in, by their word."""
    (outer, *sides), way, (for_a, for_b) = part.sides, Exit.of(config, part.c), maps
    order = order_of(config, (outer // splits, *sides), splits, seeds.steps)
    blocks = config.cluster * min(order[0][0], processors // config.cluster)
    kernel = kernel_for(Epilogue.of(part, 2), way)
    shares = look_ahead.shares(streamed or {}, order[0][0], order[0][1], blocks // config.cluster)
    launch = kernel.configure(blocks, config.threads, order, (tuple(numbers), frame_of(part), shares))
    for_c = described(transposed(part.c) if way.turned else part.c), (way.box,) * way.by_engine

    def gemm(*words: int) -> None:
        maps = tensor_maps(words[B], *for_b) + tensor_maps(words[C], *for_c) + tensor_maps(words[A], *for_a)
        launch(*words, maps + tensor_maps(words[RESIDUAL], *seeds.maps) if seeds.steps else maps)

    return gemm
