"""`matmul` and `linear`."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.scalars import as_scalar
from nbkern.dtypes import FLOAT32, FLOAT64, FLOATS, as_dtype, computed_as, promote
from nbkern.elementwise.activations import RELU, activated, check_activation
from nbkern.elementwise.cast import caster
from nbkern.elementwise.formulas import refuse_fp8
from nbkern.linalg.plan import plan
from nbkern.memory.array import Array, allocate, copy_into
from nbkern.memory.layout import Layout, Shape, broadcasts_to, dense_layout, layout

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


@lru_cache(maxsize=1024)
def _shapes(operation: str, names: tuple[str, str], a: Layout, b: Layout) -> _Shapes:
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
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"{got}; it takes batch axes that broadcast together") from None
    sides = (length for length, dropped in zip((a.shape[-2], b.shape[-1]), restored, strict=True) if not dropped)
    return _Shapes(a, b, (*batch, *sides), restored, dtype)


def _as_stack(result: Array, restored: tuple[bool, bool]) -> Array:
    if restored[1]:
        result = result[..., None]
    return result[..., None, :] if restored[0] else result


def _converted(operation: str, source: Array, to: Layout) -> Array:
    result = allocate(to)
    caster(operation, to.dtype).run([source], [result])
    return result


def _multiply(
    operation: str, a: Array, b: Array, c: Array, bias: Array | None, alpha: float, beta: float, *settings: Any
) -> None:
    """What the backends do by themselves; see `Problem`."""
    dtype, relu, tf32, backend = settings
    for_a, for_b, for_c, gemm, relu_left = plan(
        a.layout, b.layout, c.layout, dtype, bias is not None, relu, tf32, backend
    )
    a, b = _converted(operation, a, for_a) if for_a else a, _converted(operation, b, for_b) if for_b else b
    if bias is not None and not (bias.dtype == c.dtype and bias.layout.dense and bias.layout.phase == 0):
        bias = _converted(operation, bias, dense_layout(bias.shape, c.dtype))
    into = c if for_c is None else _converted(operation, c, for_c) if beta else allocate(for_c)
    gemm(a.address, b.address, into.address, 0 if bias is None else bias.address, alpha, beta)
    if relu_left:
        RELU.run([into], [c])
    elif into is not c:
        copy_into(c, into)


def _epilogue(activation: Any) -> Any:
    return lambda product, alpha, beta, old, bias, residual: activation(alpha * product + beta * old + bias + residual)


def _side(call: Call, name: str, value: Any, shape: Shape) -> Array | None:
    if value is None:
        return None
    array = call.input(name, value)
    refuse_fp8(call.operation, (name,), (array.dtype,))
    if not broadcasts_to(array.shape, shape):
        raise ValueError(f"{call.operation}: {name} has shape {array.shape}; it takes one that broadcasts to {shape}")
    return array


def _scale(call: Call, name: str, value: Any) -> float | Array:
    if type(value) is int or type(value) is float or as_scalar(value) is not None:
        return float(value)
    array = call.array(name, value)
    on_device = isinstance(array, Array)
    if array.size != 1 or (on_device and name == "beta"):
        takes = "a number" if name == "beta" else "a number or a device scalar"
        raise TypeError(f"{call.operation}: {name} is an array of shape {array.shape}; it takes {takes}")
    return array.reshape(()) if isinstance(array, Array) else float(array.item())


def _product(
    call: Call, names: tuple[str, str], a: Array, b: Array, bias: Any, alpha: Any, beta: Any, activation: Any,
    residual: Any, out_dtype: Any, precision: str, backend: str, out: Any,
) -> Any:  # fmt: skip
    operation = call.operation
    check_activation(operation, activation)
    if precision not in ("float32", "tf32"):
        raise ValueError(f"{operation}: precision is {precision!r}; it takes 'float32' or 'tf32'")
    if backend not in _BACKENDS:
        raise ValueError(f"{operation}: backend is {backend!r}; it takes {', '.join(map(repr, _BACKENDS))}")
    shapes = _shapes(operation, names, a.layout, b.layout)
    shape, dtype = shapes.result, shapes.dtype if out_dtype is None else as_dtype(f"{operation}: out_dtype", out_dtype)
    if dtype not in FLOATS:
        raise TypeError(f"{operation}: out_dtype is {dtype}; it takes {', '.join(map(str, FLOATS))}")
    bias, residual = _side(call, "bias", bias, shape), _side(call, "residual", residual, shape)
    alpha, beta, target = _scale(call, "alpha", alpha), float(_scale(call, "beta", beta)), call.target(out)
    if target is not None:
        call.require(target, shape, dtype)
    elif beta:
        raise ValueError(f"{operation}: beta is {beta}, and there is no out to scale; without out it takes 0")

    operands = FLOAT64 if dtype == FLOAT64 else shapes.dtype
    tf32 = precision == "tf32" and operands == FLOAT32
    if any(shapes.restored):
        a, b = Array(a.address, shapes.a, a.owner), Array(b.address, shapes.b, b.owner)
    sides = [each for each in (bias, residual, alpha) if type(each) is Array]
    fused = (
        a.size > 0
        and (activation is None or activation == "relu")
        and residual is None
        and type(alpha) is float
        and (dtype == operands or dtype == computed_as(operands))
        and (bias is None or (bias.shape == shapes.b.shape[-1:] and promote((bias.dtype, dtype)) == dtype))
    )
    reads, in_step = ([a, b, *sides], []) if fused else ([], sides)
    result = call.result(out, target, dense_layout(shape, dtype), reads, in_step, keep=bool(beta))
    if not result.size:
        return call.finish()[0]
    if fused:
        stack = _as_stack(result, shapes.restored)
        _multiply(operation, a, b, stack, bias, float(alpha), beta, operands, activation == "relu", tf32, backend)
        return call.finish()[0]

    product: Any = computed_as(operands).type(0)
    if a.size:
        product = allocate(dense_layout(shape, computed_as(operands)))
        _multiply(operation, a, b, _as_stack(product, shapes.restored), None, 1, 0, operands, False, tf32, backend)
    terms = (0.0 if each is None else each for each in (result if beta else None, bias, residual))
    activated(operation, _EPILOGUE, _epilogue, activation, dtype).run([product, alpha, beta, *terms], [result])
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
    return _product(call, ("a", "b"), a, b, bias, alpha, beta, activation, residual, out_dtype, precision, backend, out)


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
    return _product(call, ("x", "weight"), x, weight.T, bias, *settings)
