"""Checks a call of `matmul` or `linear`, and makes it a problem."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from nbkern.dispatch.checks import refuse_fp8
from nbkern.dispatch.scalars import float_word
from nbkern.dtypes import BFLOAT16, FLOAT32, FLOAT64, FLOATS, FP8, as_dtype, computed_as, promote
from nbkern.elementwise.activations import check_activation, scalar_function
from nbkern.intrinsics.architecture import OLDEST_FP8
from nbkern.intrinsics.define import SIMULATED
from nbkern.linalg.choice import BACKENDS, choose
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.problem import Gemm, Problem, transposed
from nbkern.linalg.second_pass import then_map
from nbkern.linalg.stacks import as_batch
from nbkern.linalg.ternary import choice as ternary
from nbkern.linalg.ternary.units import TERNARY
from nbkern.memory.layout import Layout, Shape, broadcast_shape, broadcast_strides, broadcasts_to, dense_layout, layout
from nbkern.runtime.devices import Device

NAMES = {"matmul": ("a", "b"), "linear": ("x", "weight")}


class _Options(NamedTuple):
    activation: Any
    out_dtype: Any
    precision: str
    backend: str
    config: GemmConfig | None


def check_precision(operation: str, precision: Any) -> None:
    if not isinstance(precision, str) or precision not in ("float32", "tf32"):
        raise ValueError(f"{operation}: precision is {precision!r}; it takes 'float32' or 'tf32'")


def check_term(operation: str, name: str, term: Layout | None, shape: Shape) -> None:
    if term:
        refuse_fp8(operation, (name,), (term.dtype,))
        if not broadcasts_to(term.shape, shape):
            raise ValueError(f"{operation}: {name} has shape {term.shape}; it takes one that broadcasts to {shape}")


def _check_options(operation: str, options: _Options, gpu: Device) -> None:
    activation, _, precision, backend, config = options
    check_activation(operation, activation)
    check_precision(operation, precision)
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"{operation}: backend is {backend!r}; it takes {', '.join(map(repr, BACKENDS))}")
    if config is None:
        return
    if not isinstance(config, GemmConfig):
        raise TypeError(f"{operation}: config is {config!r}; it takes a GemmConfig or None")
    if backend not in ("auto", "nbkern"):
        raise ValueError(f"{operation}: backend is {backend!r}; with a config it takes 'auto' or 'nbkern'")
    if not gpu.has_wgmma and not SIMULATED:
        raise ValueError(f"{operation}: config is for compute capability 9.0, and this GPU has {gpu.assumed / 10}")


def _types(operation: str, a: np.dtype, b: np.dtype, out_dtype: Any, gpu: Device) -> tuple[np.dtype, np.dtype]:
    """Of the operands as they are multiplied, and of the result."""
    got, fp8 = f"{operation}: {NAMES[operation][0]} has type {a} and {NAMES[operation][1]} {b}", a in FP8
    if fp8 != (b in FP8):
        raise TypeError(f"{got}; it takes FP8 for both or for neither: cast one of them")
    if fp8 and gpu.assumed < OLDEST_FP8 and not SIMULATED:
        raise TypeError(
            f"{got}; FP8 takes compute capability 8.9, and this GPU has {gpu.assumed / 10}: cast them to bfloat16"
        )
    operands = a if fp8 else promote((a, b))
    if not fp8 and operands not in FLOATS:
        raise TypeError(f"{got}; it takes floats")
    if out_dtype is None:
        return operands, BFLOAT16 if fp8 else operands
    result = as_dtype(f"{operation}: out_dtype", out_dtype)
    if result not in FLOATS:
        raise TypeError(f"{operation}: out_dtype is {result}; it takes {', '.join(map(str, FLOATS))}")
    return FLOAT64 if result == FLOAT64 else operands, result


def _batch(operation: str, a: Layout, b: Layout) -> Shape:
    got = f"{operation}: {NAMES[operation][0]} has shape {a.shape} and {NAMES[operation][1]} has shape {b.shape}"
    if operation == "linear":
        if len(b.shape) not in (1, 2) or a.shape[-1:] != b.shape[-1:]:
            raise ValueError(f"{got}; it takes (..., K) and (N, K)")
    elif not a.shape or not b.shape:
        raise ValueError(f"{got}; it takes arrays with at least one axis")
    elif a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"{got}; it takes equal inner lengths, not {a.shape[-1]} and {b.shape[-2:][0]}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise ValueError(f"{got}; it takes batch axes that broadcast together")
    return batch


def _as_stack(array: Layout, batch: Shape, sides: tuple[int | None, int | None]) -> Layout:
    """Broadcast to the batch and these sides. One that is None is an axis that the array lacks."""
    strides = iter(broadcast_strides(array, (*batch, *(side for side in sides if side is not None))))
    steps = tuple(0 if length is None else next(strides) for length in (*batch, *sides))
    return layout((*batch, *(1 if side is None else side for side in sides)), steps, array.dtype, array.phase)


class Recipe:
    """All that follows from the inputs' layouts and the options."""

    def __init__(
        self, operation: str, gpu: Device, a: Layout, b: Layout, bias: Layout | None, residual: Layout | None,
        scaled: bool, given: tuple[Any, ...],
    ) -> None:  # fmt: skip
        options = _Options(*given)
        _check_options(operation, options, gpu)
        if b.dtype == TERNARY:
            self._planner = ternary.planner(a.dtype, options.out_dtype, options.backend, options.config, gpu)
        else:
            self._planner = partial(choose, operation, options.backend, options.config, gpu)
        operands, dtype = _types(operation, a.dtype, a.dtype if b.dtype == TERNARY else b.dtype, options.out_dtype, gpu)
        batch, b = _batch(operation, a, b), transposed(b) if operation == "linear" and len(b.shape) == 2 else b
        m, n, k = a.shape[-2] if len(a.shape) > 1 else None, b.shape[-1] if len(b.shape) > 1 else None, a.shape[-1]
        shape = (*batch, *(side for side in (m, n) if side is not None))
        self.fresh = dense_layout(shape, dtype)
        """The layout of a new result."""
        self.summed = computed_as(operands)
        self.word = float_word(self.summed)
        self.one = self.word(1)
        check_term(operation, "bias", bias, shape)
        check_term(operation, "residual", residual, shape)
        scalar_function(operation, options.activation, self.summed)
        if options.config and operands == FLOAT64:
            raise TypeError(f"{operation}: an operand or out_dtype is float64; with a config it takes narrower types")
        if options.config and b.dtype != TERNARY:
            replace(options.config, dtype=operands)
        self._batch, self._sides = batch, (m, n)
        a, b = _as_stack(a, batch, (m, k)), _as_stack(b, batch, (k, n))
        bias, residual = (each and _as_stack(each, batch, (m, n)) for each in (bias, residual))
        tf32 = options.precision == "tf32" and operands == FLOAT32
        self._problem = Problem(a, b, self.fresh, None, bias, residual, operands, options.activation, scaled, tf32)

    @lru_cache(maxsize=1024)  # noqa: B019  # the cache is what keeps plans bounded
    def gemm(self, result: Layout, adds_old: bool) -> Gemm:
        if not result.size:
            return lambda *words: None
        c = _as_stack(result, self._batch, self._sides)
        problem = self._problem._replace(c=c, old=c if adds_old else None)
        if not problem.a.size:
            return then_map(problem, None)
        return as_batch(problem, self._planner)


_remembered = lru_cache(maxsize=1024)(Recipe)


def recipe(*given: Any) -> Recipe:
    try:
        return _remembered(*given)
    except TypeError:
        pass  # perhaps an option cannot be hashed; the checks will name it
    return Recipe(*given)
