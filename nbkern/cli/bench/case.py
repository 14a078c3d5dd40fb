"""What a benchmark row is made of."""

import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import nbkern as nk
from nbkern.cli import UsageError
from nbkern.dtypes import BY_NAME
from nbkern.intrinsics.architecture import OLDEST
from nbkern.runtime.offline import is_offline

_NOISE = (1 << 22) + 7
_ROTATED_BYTES = 256 << 20
"""Several times the largest L2 cache."""


class Contender(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Sequence[Any]]
    """Calls take these in turn."""


@dataclass
class Case:
    ours: Contender
    peers: dict[str, Callable[[], Contender]]
    """By name. Each is made only if its library, the first word of the name, is installed."""
    sample: Callable[[Any], Any]
    """The part of a result that is checked."""
    expected: np.ndarray | Callable[[], np.ndarray]
    """A function is called only to check, before any contender: `nbkern ptx` makes cases too, and cannot wait."""
    device_bytes: int = 0
    bus_bytes: int = 0
    operations: float = 0
    """Counted as bfloat16 ones."""
    overlapped: dict[str, Contender] = field(default_factory=dict)
    """Its parts, each alone. The longest is its floor."""
    tolerance: float | None = None


@dataclass
class Row:
    area: str
    name: str
    make: Callable[[], Case] = field(repr=False)
    times_peer: float = 0.97
    of_floor: float = 0
    wall: bool = False
    keep_results: bool = False
    against: str | None = None
    """The peer that the target and the speed-up refer to, if not the fastest."""
    curve: tuple[str, int] | None = None
    """For a row that is charted as a point: its chart's title, and its M."""
    oldest: int = OLDEST
    """The first architecture that can run it."""

    @property
    def title(self) -> str:
        return f"{self.area}: {self.name}"


def with_words(rows: Sequence[Row], words: Sequence[str]) -> list[Row]:
    """Those whose title has any of the words, or with no words all."""
    words = [word.lower() for word in words]
    for word in words:
        if not any(word in row.title.lower() for row in rows):
            raise UsageError(f"no row has the word {word!r}; nbkern bench --list names them")
    return [row for row in rows if not words or any(word in row.title.lower() for word in words)]


def installed(peer: str) -> bool:
    return importlib.util.find_spec(peer.partition(".")[0]) is not None


@cache
def library(name: str) -> Any:
    return importlib.import_module(name)


@cache
def _noise() -> nk.Array:
    return nk.to_device(np.random.default_rng(0).standard_normal(_NOISE, np.float32))


def random_array(shape: Sequence[int], dtype: str, seed: int = 0) -> nk.Array:
    """Normal noise. It repeats after a few million elements, because the host would take seconds to draw it all."""
    size, start = math.prod(shape), seed * 104_729 % _NOISE
    repeated = nk.cast(_noise(), dtype, out=nk.empty((-(-(start + size) // _NOISE), _NOISE), dtype))
    return nk.copy(repeated.reshape(-1)[start : start + size]).reshape(shape)


def random_photographs(shape: Sequence[int]) -> np.ndarray:
    """On the host. Offline they are zeros, whose pages are never touched."""
    return np.zeros(shape, np.uint8) if is_offline() else np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def sampled(m: int, n: int) -> tuple[slice, slice]:
    """The rows and columns of a product that are checked."""
    return slice(None, None, -(-m // 37)), slice(None, None, -(-n // 41))


def copies(nbytes: int) -> range:
    """Enough of something this large that none is still in the L2 cache when its turn comes again."""
    return range(min(-(-_ROTATED_BYTES // nbytes), 64))


def rotation(shapes: Sequence[Sequence[int]], dtypes: Sequence[str]) -> list[list[nk.Array]]:
    """`copies` of a set of inputs."""
    kinds = list(zip(shapes, dtypes, strict=True))
    turns = copies(sum(math.prod(shape) * BY_NAME[dtype].itemsize for shape, dtype in kinds))
    return [[random_array(*kind, turn * len(kinds) + i) for i, kind in enumerate(kinds)] for turn in turns]


def on(name: str, function: Callable[..., Any], sets: Sequence[Sequence[nk.Array]]) -> Callable[[], Contender]:
    """A peer that runs `function(library, *inputs)` on the same memory. "torch.compile" compiles it first."""

    def make() -> Contender:
        module = library(name.partition(".")[0])

        def bound(*inputs: Any) -> Any:
            return function(module, *inputs)

        if name == "torch.compile":
            module.compiler.reset()
        run = module.compile(bound, dynamic=False) if name == "torch.compile" else bound
        return Contender(run, [[module.from_dlpack(array) for array in each] for each in sets])

    return make
