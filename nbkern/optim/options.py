"""Checks of the optimizers' options."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbkern.dispatch.scalars import as_scalar

_LARGEST = float(np.finfo(np.float32).max)


def checked_option(operation: str, name: str, value: Any, below: float | None = None) -> float:
    number = as_scalar(value[()] if isinstance(value, np.ndarray) else value)
    if number is None:
        raise TypeError(f"{operation}: {name} is {value!r}; it takes a number")
    if not 0 <= float(number) < (below or _LARGEST):
        takes = f"a number from 0 to below {below}" if below else "a finite number, 0 or more"
        raise ValueError(f"{operation}: {name} is {value}; it takes {takes}")
    return float(number)


def _several(operation: str, name: str, values: Any, count: int, below: float | None = None) -> tuple[float, ...]:
    if not np.iterable(values):
        raise TypeError(f"{operation}: {name} is {values!r}; it takes {count} numbers")
    numbers = tuple(checked_option(operation, f"{name}[{i}]", each, below) for i, each in enumerate(values))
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
        number = checked_option(operation, name, value)
        return (number,) * parameters if name == "weight_decay" else number

    return {name: checked(name, value) for name, value in given.items()}
