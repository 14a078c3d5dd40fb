"""`matmul` and `linear`."""

from typing import Any

from nbkern.dispatch.call import Call
from nbkern.elementwise.factor import Factor
from nbkern.linalg.hopper.config import GemmConfig
from nbkern.linalg.recipe import NAMES, recipe
from nbkern.linalg.ternary.weight import TernaryWeight
from nbkern.memory.array import Array, allocate
from nbkern.memory.interchange import tensors_at_hand
from nbkern.runtime.access import claim_again
from nbkern.runtime.context import current


def _product(
    operation: str, a: Any, b: Any, bias: Any, residual: Any, alpha: Any, beta: Any, out: Any, options: tuple[Any, ...]
) -> Any:
    """The commonest call, on Arrays that have nothing to wait for, goes straight to its plan."""
    stream, inputs = current().stream, (a, b) if bias is None else (a, b, bias)
    marks = stream.marks
    plain = simple = out is residual is None and type(alpha) is type(beta) is int and alpha == 1 and not beta
    for x in inputs:
        plain = plain and type(x) is Array and (x.owner.sole is stream or x.owner.is_ready(stream, False))
    if not plain:
        if simple and (arrays := tensors_at_hand((a, b, bias), stream)):
            return _product(operation, arrays[0], arrays[1], arrays[2], residual, alpha, beta, out, options)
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
    """`activation(alpha * a @ b + beta * out + bias + residual)`, for floats, batched and broadcast as NumPy's.

    Sums are float32, or float64 for float64, and the result is rounded once.

    - `alpha` is a number or a device scalar.
    - `beta` is a number. With 0, `out` is not read; any other value needs `out`.
    - `bias` and `residual` broadcast to the result. `activation` is as for `bias_add`.
    - `out_dtype` is float16, bfloat16, float32 or float64. By default it is the operands' type, and bfloat16 for FP8.
    - `precision="tf32"` lets cuBLAS round float32 operands to 10 bits of fraction. nbkern's kernels ignore it, except
      in `conv2d`.
    - `backend` is `"cublas"`, `"tiled"` (the portable kernel), `"nbkern"` (our best kernel) or `"auto"`.
    - `config` is a `GemmConfig`, which runs the warp-specialized kernel in that shape.

    >>> nk.matmul([[1.0, 2.0]], [[3.0, -3.0], [4.0, -4.0]], alpha=2, activation="relu").tolist()
    [[22.0, 0.0]]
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
    """`x @ weight.T + bias` for an `(N, K)` array or `TernaryWeight`, with `matmul`'s keywords.

    With a `TernaryWeight`:

    - `x` is float32, float16 or bfloat16, and the result has its type and place. `out_dtype` is not float64.
    - `x` is never quantized. A block is summed before it is scaled, so an `x` above about 1e33 can overflow where the
      dense product would not.
    - There is no backend `"cublas"`. `"auto"` is `"nbkern"`, except that for a float32 `x` of 1,024 rows or more it
      decodes a weight of up to 128 rows, and takes the dense product.
    - A `config` runs the many-row kernel. `tile_k` must be 128; `tile_m` counts rows of the weight, and `tile_n` rows
      of `x`. Its stages must also fit as dense ones.

    >>> nk.linear([[1.0, 2.0]], [[3.0, 4.0], [0.0, 1.0]], [0.5, 0.5]).tolist()
    [[11.5, 2.5]]
    """
    options = activation, out_dtype, precision, backend, config
    if isinstance(weight, TernaryWeight):
        weight = weight._units
    return _product("linear", x, weight, bias, residual, alpha, beta, out, options)
