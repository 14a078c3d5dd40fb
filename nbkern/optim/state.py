"""The stored form of an optimizer's state. Every release reads all earlier formats."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkern.dtypes import FLOAT32, FLOAT64, INT64
from nbkern.memory.layout import Layout
from nbkern.optim.options import checked_options

FORMAT = 1
_ALGORITHMS = ("SGD", "Adam", "AdamW")


class State(NamedTuple):
    steps: int
    options: dict[str, Any]
    moments: dict[str, list[np.ndarray]]


def write(algorithm: str, params: Sequence[Layout], state: State) -> dict[str, np.ndarray]:
    most = max(len(each.shape) for each in params)
    integers = {
        "format_version": FORMAT,
        "algorithm": _ALGORITHMS.index(algorithm),
        "step": state.steps,
        "shapes": [each.shape + (-1,) * (most - len(each.shape)) for each in params],
    }
    return (
        {name: np.array(value, INT64) for name, value in integers.items()}
        | {name: np.array(value, FLOAT64) for name, value in state.options.items()}
        | {f"{name}.{i}": each for name, arrays in state.moments.items() for i, each in enumerate(arrays)}
    )


def read(
    stored: Any, algorithm: str, params: Sequence[Layout], options: Collection[str], moments: Collection[str]
) -> State:
    """Checks all of it against an optimizer that has these parameters, and options and moments of these names."""
    operation = f"{algorithm}.load_state_dict"
    if not isinstance(stored, Mapping):
        raise TypeError(f"{operation}: the state is a {type(stored).__name__}; it takes what state_dict() gave")

    def entry(name: str) -> np.ndarray:
        if name not in stored:
            raise ValueError(f"{operation}: the state has no {name!r}; it takes all that state_dict() gave")
        return np.asarray(stored[name])

    def count(name: str, least: int) -> int:
        value = entry(name)
        if value.shape or value.dtype.kind not in "iu" or not least <= int(value) < 2**63:
            raise ValueError(f"{operation}: the state's {name} is {value}; it takes an integer, {least} or more")
        return int(value)

    if (version := count("format_version", 1)) > FORMAT:
        raise ValueError(
            f"{operation}: the state has format {version}, and this nbkern reads up to {FORMAT}; upgrade it"
        )
    if (source := dict(enumerate(_ALGORITHMS)).get(count("algorithm", 0), "another optimizer")) != algorithm:
        raise ValueError(f"{operation}: the state is from {source}; it takes one from {algorithm}")
    shapes = [tuple(n for n in row if n != -1) for row in np.atleast_2d(entry("shapes")).tolist()]
    if len(shapes) != len(params):
        raise ValueError(f"{operation}: the state is for {len(shapes)} parameters, and this one has {len(params)}")
    for i, (shape, param) in enumerate(zip(shapes, params, strict=True)):
        if shape != param.shape:
            raise ValueError(f"{operation}: the state is for a params[{i}] of shape {shape}, not {param.shape}")
    chosen = checked_options(operation, len(params), {name: entry(name) for name in options})
    if "momentum" in chosen and bool(chosen["momentum"]) != bool(moments):
        raise ValueError(f"{operation}: the state has momentum {chosen['momentum']}; make the SGD with that momentum")

    def moment(name: str, param: Layout) -> np.ndarray:
        values = entry(name)
        if values.shape != param.shape or values.dtype.newbyteorder("=") != FLOAT32:
            raise ValueError(
                f"{operation}: the state's {name} is {values.dtype} {values.shape}; it takes float32 {param.shape}"
            )
        return values

    arrays = {name: [moment(f"{name}.{i}", param) for i, param in enumerate(params)] for name in moments}
    return State(count("step", 0), chosen, arrays)
