"""What the loss needs of a square panel of similarities, and the route that serves every GPU and type.

The logits are the products times the scale, rounded. An item's `own` logit is on the diagonal.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dtypes import computed_as, promote
from nbkern.elementwise.cast import converted
from nbkern.elementwise.formulas import builtin
from nbkern.intrinsics.define import device
from nbkern.intrinsics.numbers import added
from nbkern.linalg.recipe import recipe
from nbkern.memory.array import Array, allocate, copy_into
from nbkern.memory.layout import dense_layout
from nbkern.reduce.engine.fold import Fold, termwise
from nbkern.reduce.engine.plan import run

SIDE = 8192

Scale = float | Array
"""An array has no axes, and the type that sums are held in."""


class Partials(NamedTuple):
    """Logarithms, whose exponentials add up to those of the panel's logits that are not an item's own."""

    of_rows: Array
    of_columns: Array
    """Each has a column for each row of the panel, or for each of its columns."""


def new(dtype: np.dtype, *shape: int) -> Array:
    return allocate(dense_layout(shape, dtype))


def multiply(call: Call, a: Array, b: Array, out: Array, adding: bool = False, backend: str = "auto") -> None:
    options = None, out.dtype, "float32", backend, None
    how = recipe("matmul", call.stream.device, a.layout, b.layout, None, None, False, options)
    old, beta = (out.address, how.one) if adding else (0, 0)
    how.gemm(out.layout, adding)(a.address, b.address, out.address, old, 0, 0, how.one, 0, beta, 0)


def _diagonal(panel: Array) -> Array:
    return panel.restrided(panel.shape[:1], (sum(panel.strides),))


def _probability(logit: Any, whole: Any) -> Any:
    return math.exp(min(logit - whole, 0))


_SCALED = builtin("clip_loss", lambda product, scale: product * scale)
_MASKED = builtin("clip_loss", lambda own: -math.inf)
_SLOPES = builtin(
    "clip_loss", lambda logit, row, column, unit: unit * (_probability(logit, row) + _probability(logit, column))
)


@cache
def _dot(held: np.dtype) -> Fold:
    term = device(lambda element, line, settings: (element[1] * element[2],))
    return Fold((held.type(0),), termwise(term, added), added, padding=(0, 0))


class Panels:
    """Each panel is a product, and is stored."""

    backend = "auto"
    """For the products of the slopes and the embeddings."""

    def __init__(self, call: Call, a: Array, b: Array, scale: Scale) -> None:
        self.call, self.a, self.b, self.scale = call, a, b, scale
        self.dtype = promote((a.dtype, b.dtype))
        self.held = computed_as(self.dtype)

    @property
    def forward_side(self) -> int:
        return SIDE

    def _products(self, a: Array, b: Array) -> Array:
        panel = new(self.held, len(a), len(b))
        multiply(self.call, a, b.T, panel)
        return panel

    def partials(self, a: Array, b: Array, own: Array | None) -> Partials:
        """Of some rows of each. On the diagonal, it fills `own`."""
        logits = self._products(a, b)
        _SCALED.run((logits, self.scale), (logits,))
        if own is not None:
            copy_into(own, _diagonal(logits))
            _MASKED.run((own,), (_diagonal(logits),))
        return Partials(logits.T, logits)

    def slopes(
        self, a: Array, b: Array, rows: Array, columns: Array, own: Array | None, factors: Array
    ) -> tuple[Array, Array]:
        """The sum of each logit's two probabilities, given the logarithms of its row's and column's totals; or `own`.

        `factors` is the scale, and a unit that the sums are multiplied by. The second result adds up to the sum of the
        slopes times the products.
        """
        products, slopes, parts = self._products(a, b), new(self.held, len(a), len(b)), new(self.held, 1, len(b))
        _SCALED.run((products, factors[:1]), (slopes,))
        _SLOPES.run((slopes, rows[:, None], columns, factors[1:]), (slopes,))
        if own is not None:
            copy_into(_diagonal(slopes), own)
        run(self.call, _dot(self.held), (0,), (products, slopes, parts))
        return converted(slopes, self.dtype), parts
