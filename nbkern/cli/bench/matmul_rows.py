"""Products on cuBLAS."""

from functools import partial
from typing import Any

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, library, on, rotation
from nbkern.reference import operations as reference

_COST = {"float16": 1, "bfloat16": 1, "float32": 6, "tf32": 2, "float64": 0}
"""An operation's worth in bfloat16 ones, for the floor."""

_TF32_TOLERANCE = 6e-4
"""It has float16's 10 bits of fraction."""


def _case(kind: str, m: int, n: int, k: int, linear: bool) -> Case:
    dtype, precision = ("float32", "tf32") if kind == "tf32" else (kind, "float32")
    shapes = [(m, k), (n, k), (n,)] if linear else [(m, k), (k, n)]
    sets = rotation(shapes, [dtype] * len(shapes))
    a, b, *bias = map(nk.to_host, sets[0])
    rows, columns = slice(None, None, m // 37), slice(None, None, n // 41)
    if linear:
        ours: Any = partial(nk.linear, activation="relu")
        expected = reference.linear(a[rows], b[columns], bias[0][columns], activation="relu")
    else:
        ours, expected = partial(nk.matmul, precision=precision), reference.matmul(a[rows], b[:, columns])

    def theirs(torch: Any, a: Any, b: Any, bias: Any = None) -> Any:
        return torch._addmm_activation(bias, a, b.T) if linear else a @ b

    def peer() -> Contender:
        library("torch").backends.cuda.matmul.allow_tf32 = kind == "tf32"
        return on("torch", theirs, sets)()

    moved = sum(x.nbytes for x in sets[0]) + m * n * a.itemsize
    return Case(
        Contender(ours, sets),
        {"torch": peer},
        lambda result: result[rows, columns],
        expected,
        device_bytes=moved if _COST[kind] else 0,
        operations=2.0 * m * n * k * _COST[kind],
        tolerance=_TF32_TOLERANCE if kind == "tf32" else None,
    )


def _row(kind: str, m: int, n: int, k: int, linear: bool = False) -> Row:
    name = f"{'linear + bias + ReLU' if linear else 'matmul'}, {kind} {m} x {n} x {k}"
    return Row("GEMM", name, partial(_case, kind, m, n, k, linear))


ROWS = [
    *(_row(kind, side, side, side) for kind in _COST for side in (1024, 2048, 4096)),
    _row("bfloat16", 8192, 8192, 8192),
    _row("bfloat16", 3000, 5000, 1400),
    _row("bfloat16", 4095, 4097, 4099),
    _row("float16", 1025, 1027, 1029),
    _row("float32", 3001, 2003, 1005),
    _row("bfloat16", 12608, 3072, 768, linear=True),
]
