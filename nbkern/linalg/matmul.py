"""`matmul` and `linear`."""

from typing import Any

from nbkern.dispatch.call import Call
from nbkern.elementwise.factor import Factor
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.recipe import NAMES, recipe
from nbkern.linalg.ternary.weight import TernaryWeight
from nbkern.memory.array import Array, allocate
from nbkern.runtime.access import claim_again
from nbkern.runtime.context import current


def _product(
    operation: str, a: Any, b: Any, bias: Any, residual: Any, alpha: Any, beta: Any, out: Any, options: tuple[Any, ...]
) -> Any:
    """The commonest call, on Arrays that have nothing to wait for, goes straight to its plan."""
    stream, inputs = current().stream, (a, b) if bias is None else (a, b, bias)
    marks = stream.marks
    plain = out is residual is None and type(alpha) is type(beta) is int and alpha == 1 and not beta
    for x in inputs:
        plain = plain and type(x) is Array and (x.owner.sole is stream or x.owner.is_ready(stream, False))
    if not plain:
        return _dispatch(operation, a, b, bias, residual, alpha, beta, out, options)
    bias_layout, bias_at = (None, 0) if bias is None else (bias.layout, bias.address)
    how = recipe(operation, stream.device, a.layout, b.layout, bias_layout, None, False, options)
    result = allocate(how.fresh, stream)
    how.gemm(how.fresh, False)(a.address, b.address, result.address, 0, bias_at, 0, how.one, 0, 0, 0)
    if stream.marks != marks:
        claim_again(stream, [(x.owner, False) for x in inputs])
    return result


def _dispatch(
    operation: str, a: Any, b: Any, bias: Any, residual: Any, alpha: Any, beta: Any, out: Any, options: tuple[Any, ...]
) -> Any:
    call, names = Call(operation), NAMES[operation]
    a, b = call.input(names[0], a), call.input(names[1], b)
    terms = [None if x is None else call.input(name, x) for name, x in (("bias", bias), ("residual", residual))]
    (bias, residual), layouts = terms, [None if x is None else x.layout for x in terms]
    alpha, beta = call.factor("alpha", alpha), call.number("beta", beta)
    how = recipe(operation, call.stream.device, a.layout, b.layout, *layouts, type(alpha) is Array, options)
    if beta and out is None:
        raise ValueError(f"{operation}: beta is {beta}, and there is no out to scale; without out it takes 0")
    reads = [x for x in (a, b, bias, alpha) if type(x) is Array]
    result = call.checked_result(out, how.fresh, reads, () if residual is None else (residual,), bool(beta))
    old, factor = result if beta else None, Factor(alpha, how.summed)
    addresses = [0 if x is None else x.address for x in (a, b, result, old, bias, residual)]
    how.gemm(result.layout, bool(beta))(*addresses, *factor.words, how.word(beta) if beta else 0, 0)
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
    config: GemmConfig | None = None,
    out: Any = None,
) -> Any:
    """`activation(alpha * a @ b + beta * out + bias + residual)`, batched and broadcast as NumPy's `matmul`.

    With `beta=0`, `out` is not read. `precision="tf32"` lets float32 operands be rounded to 10 bits of fraction.
    `backend` is "cublas", "tiled" (the portable kernel), "nbkern" (our best kernel) or "auto". A `config` chooses the
    warp-specialized kernel, in that shape. FP8 operands give bfloat16 by default.
    """
    options = activation, out_dtype, precision, backend, config
    return _product("matmul", a, b, bias, residual, alpha, beta, out, options)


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
    config: GemmConfig | None = None,
    out: Any = None,
) -> Any:
    """`x @ weight.T + bias` for an (N, K) array or `TernaryWeight`, with `matmul`'s keywords."""
    options = activation, out_dtype, precision, backend, config
    if isinstance(weight, TernaryWeight):
        weight = weight._units
    return _product("linear", x, weight, bias, residual, alpha, beta, out, options)
