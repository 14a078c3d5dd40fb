"""The layouts in which other programs store blocks. Codes 0, 1 and 2 are -1, 0 and +1."""

from typing import Any, NamedTuple

from nbkern.linalg.ternary.units import BLOCK

CODE_BYTES, SCALE_BYTES = BLOCK // 4, 2


class Format(NamedTuple):
    paired: bool = False
    """Whether two blocks share a scale. Their codes are then interleaved: a byte has every 32nd of a block's."""
    scale_first: bool = False
    apart: bool = False
    """Whether all the scales are together."""
    has_plus_two: bool = False
    """Otherwise code 3 is zero."""

    @property
    def parts(self) -> int:
        return 2 if self.paired else 1

    @property
    def weights(self) -> int:
        """That share a scale."""
        return BLOCK * self.parts

    @property
    def shifts(self) -> tuple[int, int]:
        """Where in a column's number are its byte's five bits, and the two of its place in the byte."""
        return (0, 5) if self.paired else (2, 0)

    def size(self, weights: int) -> int:
        return weights // 4 + weights // self.weights * SCALE_BYTES

    def places(self, weights: int) -> tuple[int, int, int, int]:
        """The offset of the first codes and the step to the next scale's, and the same for the scales."""
        codes, count = self.weights // 4, weights // self.weights
        if self.apart:
            return count * SCALE_BYTES, codes, 0, SCALE_BYTES
        step = codes + SCALE_BYTES
        return (SCALE_BYTES, step, 0, step) if self.scale_first else (0, step, codes, step)


PLAIN = "tq2_0_g128"
FORMATS = {
    PLAIN: Format(),
    "tq2_0_g128_soa": Format(apart=True),
    "q2_0_g128": Format(scale_first=True, has_plus_two=True),
    "tq2_0": Format(paired=True, has_plus_two=True),
}


def format_for(operation: str, name: Any, k: int) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"{operation}: format is {name!r}; it takes {', '.join(map(repr, FORMATS))}")
    if k % FORMATS[name].weights:
        raise ValueError(f"{operation}: K is {k}; {name} takes a multiple of {FORMATS[name].weights}")
    return FORMATS[name]
