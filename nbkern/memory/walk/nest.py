"""The loop nest of a walk: as few axes as possible, in the first output's memory order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nbkern.memory.layout import Shape

MOST_ELEMENTS = (1 << 31) - (1 << 16)
"""In one launch, so that indices are 32-bit even where the last block overshoots."""

_RANKS = (1, 2, 3, 4, 6, 8, 16, 32)


@dataclass(frozen=True)
class Nest:
    """Axes run from innermost to outermost. `strides` and `offsets` are in bytes, for each operand."""

    lengths: Shape
    strides: tuple[Shape, ...]
    offsets: Shape

    @property
    def size(self) -> int:
        return math.prod(self.lengths)

    def select(self, axes: Sequence[int]) -> "Nest":
        strides = tuple(tuple(own[axis] for axis in axes) for own in self.strides)
        return Nest(tuple(self.lengths[axis] for axis in axes), strides, self.offsets)

    def nearest_first(self) -> "Nest":
        """With the axes that any operand steps along closely inside, so that all stay within the L2 cache."""
        axes = range(1, len(self.lengths))
        return self.select([0, *sorted(axes, key=lambda axis: min(abs(own[axis]) or math.inf for own in self.strides))])

    def padded(self) -> "Nest":
        """With unit axes added outside, so that only a few ranks are ever compiled."""
        extra = next(rank for rank in _RANKS if rank >= len(self.lengths)) - len(self.lengths)
        return Nest(self.lengths + (1,) * extra, tuple(own + (0,) * extra for own in self.strides), self.offsets)

    def pieces(self) -> Iterator["Nest"]:
        """Itself, cut along its outermost axis into nests that each fit a launch."""
        if self.size <= MOST_ELEMENTS:
            yield self
            return
        *inner, outer = self.lengths
        step = max(1, MOST_ELEMENTS // math.prod(inner))
        step -= step % 16 if step > 16 else 0  # keeps every piece as aligned as the first
        for start in range(0, outer, step):
            offsets = tuple(at + start * own[-1] for at, own in zip(self.offsets, self.strides, strict=True))
            piece = replace(self, lengths=(*inner, min(step, outer - start)), offsets=offsets)
            yield from (piece.select(range(len(inner))) if inner and piece.lengths[-1] == 1 else piece).pieces()


def simplest_nest(shape: Shape, strides: Sequence[Shape], lead: int) -> Nest:
    """The nest in which operand `lead` runs forward through memory."""
    offsets = [0] * len(strides)
    lengths: list[int] = []
    columns: list[list[int]] = []
    for axis in sorted((a for a, length in enumerate(shape) if length > 1), key=lambda a: abs(strides[lead][a])):
        column = [own[axis] for own in strides]
        if column[lead] < 0:
            offsets = [at + (shape[axis] - 1) * stride for at, stride in zip(offsets, column, strict=True)]
            column = [-stride for stride in column]
        if columns and column == [stride * lengths[-1] for stride in columns[-1]]:
            lengths[-1] *= shape[axis]
        else:
            lengths.append(shape[axis])
            columns.append(column)
    return Nest(tuple(lengths) or (1,), tuple(zip(*columns or [[0] * len(strides)], strict=True)), tuple(offsets))
