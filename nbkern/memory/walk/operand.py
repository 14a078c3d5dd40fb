"""What a walk needs to know of an operand besides its strides."""

from typing import NamedTuple


class Operand(NamedTuple):
    itemsize: int
    phase: int = 0
    """Its address modulo 16."""
    by_value: bool = False
