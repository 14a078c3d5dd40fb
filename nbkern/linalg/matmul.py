"""`matmul` and `linear`."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dtypes import FLOAT32, FLOAT64, FLOATS, as_dtype, computed_as, promote
from nbkern.elementwise.activations import RELU, activated, check_activation
from nbkern.elementwise.cast import caster
from nbkern.elementwise.formulas import refuse_fp8
from nbkern.linalg.plan import Plan, plan
from nbkern.memory.allocation import zeroed
from nbkern.memory.array import Array, allocate, copy_into
from nbkern.memory.layout import Layout, Shape, broadcast_shape, broadcasts_to, dense_layout, layout

_BACKENDS = ("auto", "cublas", "nbkern", "tiled")
_EPILOGUE = ("the product", "alpha", "beta", "out", "bias", "residual")


class _Shapes(NamedTuple):
    a: Layout
    b: Layout
    """The operands with at least two axes each."""
    result: Shape
    restored: tuple[bool, bool]
    """Whether the result's row axis and its column axis were dropped, for a vector operand."""
    dtype: np.dtype


def _shapes(operation: str, a: Layout, b: Layout) -> _Shapes:
    names = ("x", "weight") if operation == "linear" else ("a", "b")
    refuse_fp8(operation, names, (a.dtype, b.dtype))
    dtype = promote((a.dtype, b.dtype))
    if dtype not in FLOATS:
        raise TypeError(f"{operation}: {names[0]} has type {a.dtype} and {names[1]} {b.dtype}; it takes floats")
    got = f"{operation}: {names[0]} has shape {a.shape} and {names[1]} has shape {b.shape}"
    if not a.shape or not b.shape:
        raise ValueError(f"{got}; it takes arrays with at least one axis")
    restored = len(a.shape) == 1, len(b.shape) == 1
    a = layout((1, *a.shape), (0, *a.strides), a.dtype, a.phase) if restored[0] else a
    b = layout((*b.shape, 1), (*b.strides, 0), b.dtype, b.phase) if restored[1] else b
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"{got}; it takes equal inner lengths, not {a.shape[-1]} and {b.shape[-2]}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise ValueError(f"{got}; it takes batch axes that broadcast together")
    sides = (length for length, dropped in zip((a.shape[-2], b.shape[-1]), restored, strict=True) if not dropped)
    return _Shapes(a, b, (*batch, *sides), restored, dtype)


def _as_stack(result: Array, restored: tuple[bool, bool]) -> Array:
    if restored[1]:
        result = result[..., None]
    return result[..., None, :] if restored[0] else result


def _corner(stand_in: Array, of: Array) -> Array:
    """The part of a stand-in that is not padding."""
    sides = of.shape[-2:]
    return stand_in.restrided(stand_in.shape[: -len(sides)] + sides, stand_in.strides)


def _stand_in(operation: str, source: Array, to: Layout) -> Array:
    result = allocate(to) if to.shape[-2:] == source.shape[-2:] else zeroed(to)
    caster(operation, to.dtype).run([source], [_corner(result, source)])
    return result


def _multiply(
    operation: str, steps: Plan, a: Array, b: Array, c: Array, bias: Array | None, alpha: float, beta: float
) -> None:
    """What the backends do by themselves; see `Problem`."""
    for_a, for_b, for_c, gemm, relu_left = steps
    a, b = _stand_in(operation, a, for_a) if for_a else a, _stand_in(operation, b, for_b) if for_b else b
    into = c if for_c is None else _stand_in(operation, c, for_c) if beta else allocate(for_c)
    if bias is not None and bias.layout is not (row := dense_layout(into.shape[-1:], c.dtype)):
        bias = _stand_in(operation, bias, row)
    gemm(a.address, b.address, into.address, 0 if bias is None else bias.address, alpha, beta)
    if relu_left:
        RELU.run([_corner(into, c)], [c])
    elif into is not c:
        copy_into(c, _corner(into, c))


def _epilogue(activation: Any) -> Any:
    return lambda product, alpha, beta, old, bias, residual: activation(alpha * product + beta * old + bias + residual)


class _Recipe(NamedTuple):
    """All that follows from the layouts and the options of a call."""

    shapes: _Shapes
    result: Layout
    operands: np.dtype
    tf32: bool
    fused: bool
    """Whether the backend does everything. If not, the map engine finishes its unrounded product."""


@lru_cache(maxsize=1024)
def _recipe(
    operation: str, a: Layout, b: Layout, bias: Layout | None, residual: Layout | None, plain_alpha: bool,
    activation: Any, out_dtype: Any, precision: str,
) -> _Recipe:  # fmt: skip
    shapes = _shapes(operation, a, b)
    dtype = shapes.dtype if out_dtype is None else out_dtype
    if dtype not in FLOATS:
        raise TypeError(f"{operation}: out_dtype is {dtype}; it takes {', '.join(map(str, FLOATS))}")
    for name, side in ("bias", bias), ("residual", residual):
        if side:
            refuse_fp8(operation, (name,), (side.dtype,))
            if not broadcasts_to(side.shape, shapes.result):
                raise ValueError(
                    f"{operation}: {name} has shape {side.shape}; it takes one that broadcasts to {shapes.result}"
                )
    operands = FLOAT64 if dtype == FLOAT64 else shapes.dtype
    fused = (
        a.size > 0
        and plain_alpha
        and activation in (None, "relu")
        and residual is None
        and dtype in (operands, computed_as(operands))
        and (bias is None or (bias.shape == shapes.b.shape[-1:] and promote((bias.dtype, dtype)) == dtype))
    )
    return _Recipe(
        shapes, dense_layout(shapes.result, dtype), operands, precision == "tf32" and operands == FLOAT32, fused
    )


def _product(
    call: Call, a: Array, b: Array, bias: Any, alpha: Any, beta: Any, activation: Any, residual: Any, out_dtype: Any,
    precision: str, backend: str, out: Any,
) -> Any:  # fmt: skip
    operation = call.operation
    if activation is not None:
        check_activation(operation, activation)
    if precision not in ("float32", "tf32"):
        raise ValueError(f"{operation}: precision is {precision!r}; it takes 'float32' or 'tf32'")
    if backend not in _BACKENDS:
        raise ValueError(f"{operation}: backend is {backend!r}; it takes {', '.join(map(repr, _BACKENDS))}")
    out_dtype = None if out_dtype is None else as_dtype(f"{operation}: out_dtype", out_dtype)
    bias = None if bias is None else call.input("bias", bias)
    residual = None if residual is None else call.input("residual", residual)
    alpha, beta = call.factor("alpha", alpha), call.number("beta", beta)
    shapes, fresh, operands, tf32, fused = _recipe(
        operation, a.layout, b.layout, getattr(bias, "layout", None), getattr(residual, "layout", None),
        type(alpha) is float, activation, out_dtype, precision,
    )  # fmt: skip
    if out is not None:
        target, sides = call.target(out), [each for each in (bias, residual, alpha) if type(each) is Array]
        call.require(target, fresh.shape, fresh.dtype)
        result = call.result(out, target, fresh, [a, b, *sides] if fused else [], sides, keep=bool(beta))
    elif beta:
        raise ValueError(f"{operation}: beta is {beta}, and there is no out to scale; without out it takes 0")
    else:
        result = call.result(None, None, fresh)
    if shapes.a is not a.layout or shapes.b is not b.layout:
        a, b = Array(a.address, shapes.a, a.owner), Array(b.address, shapes.b, b.owner)

    how = tf32, backend, call.stream.device
    if fused and fresh.size:
        c = _as_stack(result, shapes.restored)
        steps = plan(a.layout, b.layout, c.layout, operands, bias is not None, activation == "relu", *how)
        _multiply(operation, steps, a, b, c, bias, alpha, beta)
    elif fresh.size:
        product: Any = computed_as(operands).type(0)
        if a.size:
            product = allocate(dense_layout(fresh.shape, computed_as(operands)))
            c = _as_stack(product, shapes.restored)
            steps = plan(a.layout, b.layout, c.layout, operands, False, False, *how)
            _multiply(operation, steps, a, b, c, None, 1, 0)
        terms = (0.0 if each is None else each for each in (result if beta else None, bias, residual))
        activated(operation, _EPILOGUE, _epilogue, activation, fresh.dtype).run(
            [product, alpha, beta, *terms], [result]
        )
    return call.finish()[0]


def matmul(
    a: Any,
    b: Any,
    *,
    alpha: Any = 1,
    beta: float = 0,
    bias: Any = None,
    activation: Any = None,
    residual: Any = None,
    out_dtype: Any = None,
    precision: str = "float32",
    backend: str = "auto",
    out: Any = None,
) -> Any:
    """`activation(alpha * a @ b + beta * out + bias + residual)`, batched and broadcast as NumPy's `matmul`.

    With `beta=0`, `out` is not read. `precision="tf32"` lets float32 operands be rounded to 10 bits of fraction.
    `backend` is "cublas", "tiled" (the portable kernel), "nbkern" (our best kernel) or "auto".
    """
    call = Call("matmul")
    a, b = call.input("a", a), call.input("b", b)
    return _product(call, a, b, bias, alpha, beta, activation, residual, out_dtype, precision, backend, out)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    alpha: Any = 1,
    beta: float = 0,
    activation: Any = None,
    residual: Any = None,
    out_dtype: Any = None,
    precision: str = "float32",
    backend: str = "auto",
    out: Any = None,
) -> Any:
    """`x @ weight.T + bias` for a `weight` of shape (N, K), with `matmul`'s keywords."""
    call = Call("linear")
    x, weight = call.input("x", x), call.input("weight", weight)
    if weight.ndim not in (1, 2) or x.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear: x has shape {x.shape} and weight has shape {weight.shape}; it takes (..., K) and (N, K)"
        )
    settings = alpha, beta, activation, residual, out_dtype, precision, backend, out
    return _product(call, x, weight.T, bias, *settings)
