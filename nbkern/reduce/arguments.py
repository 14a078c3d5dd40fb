"""Checks that several reductions and losses make."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dtypes import FLOATS, computed_as
from nbkern.memory.array import Array
from nbkern.memory.layout import Layout

_REDUCTIONS = ("none", "sum", "mean")


def held_as(operation: str, name: str, dtype: np.dtype) -> np.dtype:
    """The type that an array of floats is computed in."""
    if dtype not in FLOATS:
        raise TypeError(f"{operation}: {name} has type {dtype}; it takes float16, bfloat16, float32 or float64")
    return computed_as(dtype)


def check_reduction(operation: str, reduction: Any) -> None:
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"{operation}: reduction is {reduction!r}; it takes 'none', 'sum' or 'mean'")


def tuple_targets(call: Call, out: Any, layouts: Sequence[Layout]) -> list[tuple[Any, Any, Layout]]:
    """For each result of several: what `Call.result` takes first."""
    wanted = list(zip(*call.targets(out, len(layouts)), layouts, strict=True))
    for i, (_, target, layout) in enumerate(wanted):
        if target is not None:
            call.require(target, layout.shape, layout.dtype, f"out[{i}]")
    return wanted


def loss_results(
    call: Call, out: Any, loss: Layout, gradient: Layout | None, reads: Sequence[Array], reads_in_step: Sequence[Array]
) -> tuple[Array, list[Array]]:
    """The arrays for the loss and, if there is one, for the gradient. With both, `out` is a pair."""
    everything = [*reads, *reads_in_step]
    if gradient is None:
        return call.checked_result(out, loss, everything), []
    first, second = tuple_targets(call, out, (loss, gradient))
    return call.result(*first, everything), [call.result(*second, reads, reads_in_step)]


def loss_returned(call: Call) -> Any:
    returned = call.finish()
    return tuple(returned) if len(returned) > 1 else returned[0]
