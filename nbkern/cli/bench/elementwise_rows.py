"""Elementwise operations and copies, on round shapes and on odd ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, on, rotation
from nbkern.reference import operations as reference

Function = Callable[..., Any]


def _sample(result: Any) -> Any:
    """A few thousand elements from all over the result."""
    array = nk.asarray(result)
    return array[
        tuple(slice(None, None, -max(1, length // int(4000 ** (1 / array.ndim))) | 1) for length in array.shape)
    ]


def _case(functions: Sequence[Function], shapes: Sequence[Any], dtype: str, view: Function, cupy: bool) -> Case:
    ours, theirs, exact = functions
    sets = [[view(each[0]), *each[1:]] for each in rotation(shapes, [dtype] * len(shapes))]
    result, inputs = ours(*sets[0]), sets[0]
    shape = result.shape

    def expected() -> np.ndarray:
        spread = (x.reshape(-1, 1, 1) if x.ndim < inputs[0].ndim else x for x in inputs)  # a bias for each channel
        return exact(*(nk.to_host(_sample(nk.copy(x, out=nk.empty(shape, x.dtype)))) for x in spread))

    peers = {name: on(name, theirs, sets) for name in ("torch", "torch.compile", *["cupy"] * cupy)}
    moved = result.nbytes + sum(x.nbytes for x in inputs)
    return Case(Contender(ours, sets), peers, _sample, expected, device_bytes=moved)


def _row(
    name: str,
    functions: Sequence[Function],
    dtype: str,
    *shapes: Any,
    view: Function = lambda x: x,
    cupy: bool = False,
    **target: Any,
) -> Row:
    size = " x ".join(map(str, shapes[0]))
    return Row("Elementwise", f"{name}, {dtype} {size}", partial(_case, functions, shapes, dtype, view, cupy), **target)


def _contiguous(module: Any, x: Any) -> Any:
    return x.contiguous() if module.__name__ == "torch" else module.ascontiguousarray(x)


_ADD = nk.add, lambda module, a, b: a + b, reference.add
_GELU = nk.gelu, lambda torch, x: torch.nn.functional.gelu(x), reference.gelu
_SILU = nk.silu, lambda torch, x: torch.nn.functional.silu(x), reference.silu
_BIAS = (
    lambda x, bias: nk.bias_add(x, bias, activation="relu"),
    lambda torch, x, bias: (x + bias[:, None, None]).relu_(),
    lambda x, bias: reference.relu(reference.add(x, bias)),
)
_COPY = nk.copy, _contiguous, np.asarray
_CAST = lambda x: nk.cast(x, "bfloat16"), lambda torch, x: x.bfloat16(), np.asarray

ROWS = [
    _row("add", _ADD, "float32", [2**27], [2**27], cupy=True, of_floor=0.97),
    _row(
        "add, one input misaligned",
        _ADD,
        "float32",
        [2**27 + 4],
        [2**27 + 3],
        view=lambda x: x[1:],
        cupy=True,
        of_floor=0.97,
    ),
    _row("add, one input transposed", _ADD, "float16", (7000, 9000), (9000, 7000), view=lambda x: x.T),
    _row("gelu", _GELU, "bfloat16", [2**27], times_peer=1),
    _row("gelu", _GELU, "bfloat16", (12345, 10007), times_peer=1),
    _row("silu", _SILU, "float16", (12345, 10007)),
    _row("cast to bfloat16", _CAST, "float32", [10**8 + 1]),
    _row("bias_add + ReLU", _BIAS, "float16", (64, 256, 56, 56), [256], of_floor=0.93),
    _row("bias_add + ReLU", _BIAS, "float16", (67, 251, 55, 55), [251], of_floor=0.93),
    _row("bias_add + ReLU", _BIAS, "float16", (512, 2048, 7, 7), [2048], of_floor=0.93),
    _row(
        "bias_add + ReLU, channels last",
        _BIAS,
        "float16",
        (64, 56, 56, 256),
        [256],
        view=lambda x: x.transpose(0, 3, 1, 2),
        of_floor=0.93,
    ),
    _row("copy(x.T)", _COPY, "float32", (8192, 8192), view=lambda x: x.T, cupy=True, of_floor=0.9),
    _row("copy(x.T)", _COPY, "float32", (8191, 8203), view=lambda x: x.T, cupy=True, of_floor=0.9),
    _row("copy(x.T)", _COPY, "float16", (10001, 12003), view=lambda x: x.T),
    _row("copy to NCHW", _COPY, "float32", (256, 299, 299, 3), view=lambda x: x.transpose(0, 3, 1, 2), cupy=True),
    _row("copy of a window", _COPY, "float16", (10001, 12003), view=lambda x: x[3:-5, 7:-9]),
]
