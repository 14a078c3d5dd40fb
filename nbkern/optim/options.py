"""Checks of the optimizers' options."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from nbkern.dispatch.scalars import non_negative


def _several(operation: str, name: str, values: Any, count: int, **bound: float) -> tuple[float, ...]:
    if not np.iterable(values) or isinstance(values, Mapping | Set):
        raise TypeError(f"{operation}: {name} is {values!r}; it takes a list of {count} numbers")
    numbers = tuple(non_negative(operation, f"{name}[{i}]", each, **bound) for i, each in enumerate(values))
    if len(numbers) != count:
        raise ValueError(f"{operation}: {name} has {len(numbers)} numbers; it takes {count}")
    return numbers


def checked_options(operation: str, parameters: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """As floats, with a `weight_decay` for each parameter."""

    def checked(name: str, value: Any) -> Any:
        if name == "betas":
            return _several(operation, name, value, 2, below=1)
        if name == "weight_decay" and np.iterable(value):
            return _several(operation, name, value, parameters)
        number = non_negative(operation, name, value)
        return (number,) * parameters if name == "weight_decay" else number

    return {name: checked(name, value) for name, value in given.items()}
