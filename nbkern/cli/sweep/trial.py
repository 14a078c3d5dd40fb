"""One random call of an operation, described without any array."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbkern.dtypes import BY_NAME

Function = Callable[..., Any]


class Input(NamedTuple):
    """An array argument, as a view of a flat buffer."""

    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...] = ()
    """Its axes from the outermost in memory, if not in C order."""
    margin: int = 0
    """Elements after each of its innermost lines."""
    offset: int = 0
    values: Function | None = None
    """From PyTorch and flat normal noise to the buffer's values."""

    @property
    def _stored(self) -> list[int]:
        stored = [self.shape[axis] for axis in self.order or range(len(self.shape))]
        return [*stored[:-1], *(length + self.margin for length in stored[-1:])]

    @property
    def buffer_size(self) -> int:
        return self.offset + math.prod(self._stored)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BY_NAME[self.dtype].itemsize

    def view(self, buffer: Any) -> Any:
        """Of a NumPy array, an `Array` or a tensor."""
        x = buffer[self.offset :].reshape(self._stored)
        x = x[..., : -self.margin] if self.margin else x
        places = [self.order.index(axis) for axis in range(len(self.order))]
        return (x.permute if hasattr(x, "permute") else x.transpose)(places) if self.order else x

    def __str__(self) -> str:
        notes = {"order": "".join(map(str, self.order)), "margin": self.margin, "offset": self.offset}
        words = (f"{name} {value}" for name, value in notes.items() if value)
        return " ".join([f"{self.dtype}[{','.join(map(str, self.shape))}]", *words])


class Trial(NamedTuple):
    ours: Function
    """Of the inputs."""
    theirs: Function
    """Of PyTorch and the inputs."""
    inputs: Sequence[Input | list[Input]]
    options: Any = ""
    operations: float = 0
    """Counted as bfloat16 ones."""
    prepares: bool = False
    """Whether `ours` and `theirs` only set up, and return what is timed. That may change the inputs."""
    interfaces: tuple[str, ...] = ("Array", "graph", "tensor", "NumPy")
    from_host: bool = False
    """Whether NumPy inputs give a result on the GPU."""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in leaves(self.inputs))

    def arguments(self, make: Callable[[Input], Any]) -> list[Any]:
        return [list(map(make, each)) if isinstance(each, list) else make(each) for each in self.inputs]

    def __str__(self) -> str:
        words = [
            f"{len(each)} arrays of {sum(math.prod(x.shape) for x in each):,} in all, from {each[0]}"
            if isinstance(each, list)
            else str(each)
            for each in self.inputs
        ]
        options = self.options
        if isinstance(options, dict):
            options = " ".join(f"{name}={value}" for name, value in options.items())
        return ", ".join([*words, *[options] * bool(options)])


def leaves(nested: Any) -> list[Any]:
    return [leaf for each in nested for leaf in leaves(each)] if type(nested) in (list, tuple) else [nested]
