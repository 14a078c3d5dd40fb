"""The parts of `Array` that are built on operations: operators, assignment, copies and pickling."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.overlap import same_elements
from nbkern.dispatch.scalars import as_scalar
from nbkern.dtypes import BY_NAME, is_float, unsigned
from nbkern.elementwise import arithmetic, compare
from nbkern.elementwise.cast import cast, caster
from nbkern.elementwise.copy import copy, to_device, to_host
from nbkern.elementwise.formulas import builtin, not_bool
from nbkern.errors import check_pickle_format
from nbkern.linalg.matmul import matmul
from nbkern.memory.array import Array, duplicate
from nbkern.memory.export import at_home

PICKLE_FORMAT = 1

_BINARY: dict[str, Callable[..., Any]] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "pow": arithmetic.power,
    "matmul": matmul,
}
_negative = builtin("negative", lambda x: -x, not_bool("negative"))
_absolute = builtin("abs", lambda x: abs(x))


def _assign(target: Array, value: Any) -> None:
    if type(value) is Array and value.dtype == target.dtype and same_elements(value, target):
        return  # the last step of `a[key] += b`
    call = Call("Array assignment")
    if as_scalar(value) is None:
        value = call.array("the value", value)
        while value.ndim > target.ndim and value.shape[0] == 1:
            value = value[0, ...]
    caster(call.operation, target.dtype).finish(call, (value,), target)


def _copy_to_host(array: Array, out: Any = None) -> Any:
    with at_home(array.owner):
        return to_host(array, out=out)


def _reduce(array: Array) -> tuple[Any, ...]:
    """Plain unsigned integers in C order, so that a pickle depends on nothing but NumPy and `load_array`."""
    order = array.layout.order
    return load_array, (
        PICKLE_FORMAT,
        array.dtype.name,
        order,
        _copy_to_host(array.transpose(order)).view(unsigned(array.itemsize)),
    )


def load_array(version: int, *stored: Any) -> Array:
    """Pickles name this function, so it keeps its name and its module."""
    check_pickle_format("Array", version, PICKLE_FORMAT)
    dtype, order, bits = stored
    return to_device(bits.view(BY_NAME[dtype]).transpose(np.argsort(order)))


def _bind_binary(name: str, operation: Callable[..., Any]) -> None:
    def in_place(self: Array, other: Any) -> Array:
        try:
            return operation(self, other, out=self)
        except TypeError:
            result = operation(self, other)
        # As in NumPy, a wider result of the same kind is rounded back: `a /= np.sqrt(2)`.
        if not (is_float(self.dtype) or np.can_cast(result.dtype, self.dtype, "same_kind")):
            raise TypeError(f"in-place {name}: the result has type {result.dtype}, and the Array has type {self.dtype}")
        return cast(result, self.dtype, out=self)

    setattr(Array, f"__{name}__", lambda self, other: operation(self, other))
    setattr(Array, f"__r{name}__", lambda self, other: operation(other, self))
    setattr(Array, f"__i{name}__", in_place)


def bind() -> None:
    for name, operation in _BINARY.items():
        _bind_binary(name, operation)
    for name in compare.NAMES:
        setattr(Array, f"__{name}__", lambda self, other, name=name: compare.compare(name, self, other))
    others = {
        "__neg__": lambda self: _negative.apply((self,), None),
        "__abs__": lambda self: _absolute.apply((self,), None),
        "__reduce__": _reduce,
        "__copy__": lambda self: duplicate(self),
        "__deepcopy__": lambda self, memo: duplicate(self),
        "_assign": _assign,
        "astype": lambda self, dtype: cast(self, dtype),
        "copy": lambda self: copy(self),
        "copy_to_host": _copy_to_host,
    }
    for name, method in others.items():
        setattr(Array, name, method)
