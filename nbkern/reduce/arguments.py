"""Checks that several reductions and losses make."""

from collections.abc import Sequence
from typing import Any

from nbkern.dispatch.call import Call
from nbkern.memory.array import Array
from nbkern.memory.layout import Layout

_REDUCTIONS = ("none", "sum", "mean")


def check_reduction(operation: str, reduction: Any) -> None:
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"{operation}: reduction is {reduction!r}; it takes 'none', 'sum' or 'mean'")


def loss_results(
    call: Call, out: Any, loss: Layout, gradient: Layout | None, reads: Sequence[Array], reads_in_step: Sequence[Array]
) -> tuple[Array, list[Array]]:
    """The arrays for the loss and, if there is one, for the gradient. With both, `out` is a pair."""
    everything = [*reads, *reads_in_step]
    if gradient is None:
        return call.checked_result(out, loss, everything), []
    first, second = call.checked_targets(out, (loss, gradient))
    return call.result(*first, everything), [call.result(*second, reads, reads_in_step)]


def loss_returned(call: Call) -> Any:
    returned = call.finish()
    return tuple(returned) if len(returned) > 1 else returned[0]
