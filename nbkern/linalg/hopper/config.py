"""The shape of the warp-specialized kernel, and what follows from it."""

import contextlib
import math
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from nbkern.dtypes import BY_NAME, FLOAT32, FP8, HALVES, as_dtype
from nbkern.intrinsics.barriers import BARRIER_BYTES
from nbkern.intrinsics.block import WARP
from nbkern.intrinsics.tensor_copy import WIDEST_BOX
from nbkern.intrinsics.wgmma import DEPTH_BYTES, ROWS, padded
from nbkern.linalg.pieces import PIECES

_TYPES = (*HALVES, *FP8, FLOAT32)
MOST_SHARED_BYTES = 227 * 1024
MOST_STAGES = 8

WARP_ROWS = 16
SLOT_BYTES = WARP_ROWS * WIDEST_BOX
"""A warp's results leave through slots of this size."""

LONGEST_SIDE = 1 << 30
"""The copy engine's coordinates are 32-bit."""

PRODUCER_REGISTERS = 24
_MOST_SLOTS = 4
_LARGEST_TILE = 256
_REGISTER_FILE = 512
"""For a thread of each warpgroup together."""


def operand_size(dtype: np.dtype) -> int:
    """The bytes of an element as the tensor cores read it."""
    return min(dtype.itemsize, 2)


def always_promoted(dtype: np.dtype) -> bool:
    """Whether this type's sums must leave the tensor cores after each stage, since those drop low bits."""
    return dtype not in HALVES


@dataclass(frozen=True)
class GemmConfig:
    """The warp-specialized kernel's shape. Without one a cost model chooses; nothing is tuned at run time.

    A block computes `tile_m` x `tile_n` results at a time, from a ring of `stages` that each hold `tile_k` of K.

    - `tile_m` is up to 256: a multiple of 64 for each warpgroup that shares the tile. For some results that are stored
      by columns the kernel computes the transpose, and `tile_m` then runs along N.
    - `tile_n` is a multiple of 16, up to 256.
    - `tile_k` is 16, 32, 64 or 128; for FP8, twice those.
    - `stages` is 1 to 8.
    - `producer_warps` is 1 to 4. Two load at most; four also hand their registers to the consumers.
    - `consumer_warps` is 4, 8 or 12.
    - `cluster=2` makes pairs of blocks share their loads of `b`.
    - With `ping_pong`, each consumer warpgroup takes whole tiles, and finishes one while another multiplies.
    - `dtype` is the operands' type for the checks and for `shared_bytes`. A float32 stage is three times as large.

    A config that exceeds the registers or the shared memory is a `ValueError` that gives both figures. A call checks it
    again for its own types and K, and refuses it on any GPU but compute capability 9.0.

    >>> nk.GemmConfig(tile_n=256, stages=3).threads
    384
    """

    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 64
    stages: int = 4
    producer_warps: int = 4
    consumer_warps: int = 8
    cluster: int = 1
    ping_pong: bool = False
    dtype: Any = "bfloat16"
    other_registers: ClassVar[int] = 32
    """What a consumer needs beside its sums."""

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)[:-1]):
            value, flag = getattr(self, name), name == "ping_pong"
            if not isinstance(value, Integral | np.bool_) or (flag and value not in (0, 1)):
                raise TypeError(f"GemmConfig: {name} is {value!r}; it takes {'a bool' if flag else 'an integer'}")
            object.__setattr__(self, name, bool(value) if flag else int(value))
        dtype = as_dtype("GemmConfig: dtype", self.dtype)
        if dtype not in _TYPES:
            raise TypeError(f"GemmConfig: dtype is {dtype}; the tensor cores take {', '.join(map(str, _TYPES))}")
        object.__setattr__(self, "dtype", dtype.name)
        self._require("stages", range(1, MOST_STAGES + 1))
        self._require("producer_warps", range(1, 5))
        self._require("consumer_warps", range(4, 13, 4), ", which are whole warpgroups")
        if self.ping_pong:
            self._require("consumer_warps", [8, 12], " for ping_pong")
        self._require("cluster", [1, 2])
        rows = ROWS * self.team_warps // 4
        self._require("tile_m", range(rows, _LARGEST_TILE + 1, rows), f": a multiple of {ROWS} for each warpgroup")
        self._require("tile_n", range(16, _LARGEST_TILE + 1, 16))
        self._require("tile_k", [DEPTH_BYTES * each // self.itemsize for each in (1, 2, 4, 8)], f" for {self.dtype}")
        self.block_columns(always_promoted(dtype))
        if self.shared_bytes > MOST_SHARED_BYTES:
            raise ValueError(
                f"GemmConfig: {self.stages} stages of {self.tile_m} x {self.tile_n} x {self.tile_k} {self.dtype} need "
                f"{self.shared_bytes:,} bytes of shared memory; a block has {MOST_SHARED_BYTES:,}"
            )

    @classmethod
    def with_most_stages(cls, m: int, n: int, k: int, warps: int, cluster: int, ping_pong: bool, dtype: Any) -> Self:
        """For so many consumer warps."""
        make = partial(cls, m, n, k, producer_warps=4 if warps > 4 else 1, consumer_warps=warps)
        for stages in range(MOST_STAGES, 1, -1):
            with contextlib.suppress(ValueError):
                return make(stages, cluster=cluster, ping_pong=ping_pong, dtype=dtype)
        return make(1, cluster=cluster, ping_pong=ping_pong, dtype=dtype)

    def _require(self, name: str, allowed: Any, why: str = "") -> None:
        if getattr(self, name) not in allowed:
            listed = ", ".join(map(str, allowed if len(allowed) <= 4 else (*allowed[:2], "...", allowed[-1])))
            raise ValueError(f"GemmConfig: {name} is {getattr(self, name)}; it takes {listed}{why}")

    @property
    def threads(self) -> int:
        """The threads in a block."""
        return WARP * (self.producer_warps + self.consumer_warps)

    @property
    def shared_bytes(self) -> int:
        """A block's shared memory: the stages, the slots for results, and the barriers."""
        return self.barriers_at + self._barrier_bytes

    @property
    def itemsize(self) -> int:
        return operand_size(BY_NAME[self.dtype])

    @property
    def pieces(self) -> int:
        return PIECES if self.dtype == FLOAT32.name else 1

    def corners(self, columns: int) -> list[tuple[int, int]]:
        """Of the blocks of 64 rows and so many columns that make up a warpgroup's part of a tile."""
        return [(ROWS * slab, column) for slab in range(self.slabs) for column in range(0, self.tile_n, columns)]

    @property
    def team_warps(self) -> int:
        """The consumer warps that share a tile."""
        return 4 if self.ping_pong else self.consumer_warps

    @property
    def slabs(self) -> int:
        """The runs of 64 rows that a warpgroup has."""
        return self.tile_m // (WARP_ROWS * self.team_warps)

    @property
    def stage_bytes(self) -> int:
        return self.pieces * sum(padded(side * self.tile_k * self.itemsize) for side in (self.tile_m, self.tile_n))

    @property
    def _barrier_bytes(self) -> int:
        return BARRIER_BYTES * (2 * self.stages + self.consumer_warps // 4)

    @property
    def slots_at(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def slots(self) -> int:
        """For each consumer warp."""
        room = MOST_SHARED_BYTES - self.slots_at - self._barrier_bytes
        return min(max(room // (self.consumer_warps * SLOT_BYTES), 1), _MOST_SLOTS)

    @property
    def barriers_at(self) -> int:
        return self.slots_at + self.consumer_warps * self.slots * SLOT_BYTES

    @property
    def hands_over_registers(self) -> bool:
        """Only a whole warpgroup can give its registers up."""
        return self.producer_warps == 4 and self.consumer_warps > 4

    @property
    def _first_registers(self) -> int:
        """Of every thread, as the block starts."""
        return min(_REGISTER_FILE // (self.consumer_warps // 4 + 1) // 8 * 8, 255)

    @property
    def registers(self) -> int:
        """Of a consumer thread."""
        gained = (self._first_registers - PRODUCER_REGISTERS) // (self.consumer_warps // 4) // 8 * 8
        return self._first_registers + gained * self.hands_over_registers

    @property
    def sums(self) -> int:
        """Of a consumer thread."""
        return self.slabs * self.tile_n // 2

    def spare_registers(self, promoted: bool) -> int:
        return self.registers - self.sums - promoted * self.block_columns(promoted) // 2 - self.other_registers

    def block_columns(self, promoted: bool) -> int:
        """The columns of one `wgmma`. Promoted sums need room for a second copy of them."""
        for columns in self.tile_n, self.tile_n // math.gcd(2, self.tile_n // 16):
            at_once = columns // 2 + self.other_registers
            needed = self.sums + promoted * columns // 2 + self.other_registers
            if needed <= self.registers and at_once <= self._first_registers:
                return columns
        why = ", as FP8, float32 and a long K are summed in two steps" * promoted
        needs, has = f"{needed} registers{why}", self.registers
        if needed <= has:
            needs, has = f"{at_once} registers from the start", self._first_registers
        raise ValueError(
            f"GemmConfig: a thread of a {self.tile_m} x {self.tile_n} tile on {self.team_warps} warps needs {needs}; "
            f"beside {self.producer_warps} producer warps, {self.consumer_warps} consumer warps have {has}"
        )


@dataclass(frozen=True)
class Tf32Config(GemmConfig):
    """For float32 that is rounded as it is loaded, instead of being split."""

    @property
    def itemsize(self) -> int:
        return FLOAT32.itemsize

    @property
    def pieces(self) -> int:
        return 1

    def block_columns(self, promoted: bool) -> int:
        return super().block_columns(False)
