"""Users' own elementwise operations."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from nbkern.dispatch.checks import refuse_fp8
from nbkern.dtypes import BOOL, Kind, computed_as, is_float, promote
from nbkern.elementwise.engine import Body, Map
from nbkern.elementwise.formulas import formula_body
from nbkern.runtime.formula import Formula

_INSIDE = ".py_func"


def _seen(kind: Kind, common: np.dtype) -> Kind:
    """Floats are computed in one type. Integers and bools stay what they are, to serve as counts and masks."""
    if kind is bool:
        return BOOL
    if kind is int:
        return int
    return computed_as(common) if isinstance(kind, type) or is_float(kind) else kind


def _result(kind: Kind, common: np.dtype) -> np.dtype:
    return common if is_float(common) and np.dtype(kind) != BOOL else np.dtype(kind)


def _signature(function: FunctionType) -> inspect.Signature:
    """Without the annotations, which may name what only a type checker imports."""
    return inspect.signature(FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__))


class Fused:
    """A scalar function as one broadcasting kernel. Call it with arrays and numbers, and optionally `out=`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.py_func: Any = getattr(function, "py_func", function)
        if not isinstance(self.py_func, FunctionType):
            raise TypeError(f"fuse: function is a {type(function).__name__}; it takes a function made by def or lambda")
        functools.update_wrapper(self, self.py_func, updated=())
        self.name: str = self.py_func.__name__
        self._signature = _signature(self.py_func)
        self.parameters = tuple(self._signature.parameters)
        ordinary = all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in self._signature.parameters.values())
        if not self.parameters or not ordinary or "out" in self.parameters:
            raise TypeError(
                f"fuse: {self.name} has the parameters {self._signature}; it takes a function with one or more "
                "positional parameters, none of them named out"
            )
        self._map = Map(self.name, self.parameters, self._specialize)

    @functools.cached_property
    def formula(self) -> Formula:
        """Made at the first call, when the helpers and constants that the function names exist."""
        return Formula(self.py_func)

    def _specialize(self, kinds: Sequence[Kind]) -> Body:
        refuse_fp8(self.name, self.parameters, kinds)
        common = promote(kinds)
        seen = [_seen(kind, common) for kind in kinds]
        try:
            several, results = self.formula.results(seen)
        except TypeError:
            vars(self).pop("formula", None)  # so that defining a missing name mends it
            raise
        body = formula_body(self.formula, kinds, seen, [_result(kind, common) for kind in results], several)
        # Inside the kernel a Python integer adapts to any integer array that it meets, and would wrap around.
        integers = [kind for kind in kinds if isinstance(kind, np.dtype) and kind.kind in "iu"]
        return body._replace(integers_fit=min(integers, key=lambda dtype: np.iinfo(dtype).max, default=None))

    def __call__(self, *inputs: Any, out: Any = None, **named: Any) -> Any:
        if named or len(inputs) != len(self.parameters):
            try:
                bound = self._signature.bind(*inputs, **named)
            except TypeError as error:
                raise TypeError(f"{self.name}{self._signature}: {error}") from None
            bound.apply_defaults()
            inputs = bound.args
        return self._map.apply(inputs, out)

    def __repr__(self) -> str:
        return f"<nbkern.fuse {self.name}{self._signature}>"

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        """As its function: by name, or by value where cloudpickle chooses that."""
        if named := _decorating(self.py_func):  # the function's own name leads to the decorator's result
            name = named.__qualname__
            if named is self and protocol < 4:  # these follow a dotted name by pickling each step, so would loop
                return name
            self.py_func.__qualname__ = name + _INSIDE
        return load_fused, (self.py_func,)


def _decorating(function: Callable[..., Any]) -> Any:
    """The `Fused` that has taken this function's place in its module, or None."""
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.removesuffix(_INSIDE).split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, Fused) and found.py_func is function else None


def load_fused(function: Callable[..., Any]) -> Fused:
    """Pickles name this function, so it keeps its name and its module."""
    return _decorating(function) or Fused(function)


def fuse(function: Callable[..., Any]) -> Fused:
    """Turns a scalar Python function into one broadcasting kernel, which takes the function's arguments and `out=`.

    The function may use `math`, branches, loops and other functions. If it returns a tuple, so does the kernel, and
    `out` is a tuple too. Literals adapt to the arrays, so float32 stays float32.

    >>> leaky = nk.fuse(lambda x, slope: x if x > 0 else slope * x)
    >>> leaky(np.float32([-2, 3]), 0.25).tolist()
    [-0.5, 3.0]
    """
    return Fused(function)
