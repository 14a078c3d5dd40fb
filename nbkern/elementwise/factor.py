"""A factor that a kernel applies, such as `grad_scale`: a number, times a device scalar if there is one."""

from functools import cache
from typing import Any

import numpy as np

from nbkern.dispatch.scalars import float_word
from nbkern.elementwise.cast import converted
from nbkern.intrinsics.bits import from_bits
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.packs import load
from nbkern.memory.array import Array


class Factor:
    """`words` are what `factor_reader` takes. They are valid for as long as this object is alive."""

    __slots__ = ("reads", "words")

    def __init__(self, value: float | Array, held: np.dtype, times: float = 1.0) -> None:
        if isinstance(value, Array):
            self.reads = [converted(value, held)]
            self.words = float_word(held)(times), self.reads[0].address
        else:
            self.reads, self.words = [], (float_word(held)(value * times), 0)


@cache
def factor_reader(held: np.dtype) -> Function:
    number, read, one = from_bits(held), load(held.itemsize, 1, True), held.type(1)

    @device
    def factor(words: Any) -> Any:
        scalar = number(read(words[1], words[1] != 0)[0])
        return number(words[0]) * (scalar if words[1] else one)

    return factor
