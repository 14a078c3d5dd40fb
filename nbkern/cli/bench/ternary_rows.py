"""`linear` on ternary weights. The targets are against the same weights in x's type, on cuBLAS."""

from functools import partial
from typing import Any

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, copies, library, on, random_array, sampled
from nbkern.linalg.ternary.units import BLOCK
from nbkern.reference import operations as reference


def _in_int4(x: nk.Array, weight: nk.TernaryWeight) -> Contender:
    """The same weights, as codes 7, 8 and 9 with bfloat16 scales."""
    torch = library("torch")
    dense = torch.from_dlpack(weight.dequantize("bfloat16"))
    codes, scales = (dense.sign() + 8).to(torch.uint8), dense.unflatten(1, (-1, BLOCK)).abs().amax(2).T
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    with_zeros = torch.stack([scales, torch.zeros_like(scales)], 2).contiguous()
    sets = [(torch.from_dlpack(x), packed.clone(), BLOCK, with_zeros.clone()) for _ in copies(packed.nbytes)]
    return Contender(torch._weight_int4pack_mm, sets)


def _case(m: int, n: int, k: int, dtype: str) -> Case:
    x, source = random_array((m, k), dtype), random_array((n, k), "bfloat16", 1)
    weight = nk.TernaryWeight.quantize(source)

    def dense() -> Contender:
        library("torch").backends.cuda.matmul.allow_tf32 = False
        sets = [(x, weight.dequantize(dtype)) for _ in copies(n * k * x.itemsize)]
        return on("torch", lambda torch, *operands: torch.nn.functional.linear(*operands), sets)()

    has_int4 = dtype == "bfloat16" and not n % 8
    rows, columns = sampled(m, n)
    return Case(
        Contender(nk.linear, [(x, nk.TernaryWeight.quantize(source)) for _ in copies(weight.nbytes)]),
        {"torch": dense} | ({"torch.int4": partial(_in_int4, x, weight)} if has_int4 else {}),
        lambda result: result[rows, columns],
        lambda: reference.linear(nk.to_host(x[rows]), nk.to_host(weight.dequantize()[columns])),
        device_bytes=weight.nbytes + m * (n + k) * x.itemsize,
        operations=2.0 * m * n * k * (3 if dtype == "float32" else 1),
    )


def _row(area: str, sides: tuple[int, int, int], dtype: str = "bfloat16", **more: Any) -> Row:
    return Row(area, f"{dtype} {' x '.join(map(str, sides))}", partial(_case, *sides, dtype), against="torch", **more)


_UP, _DOWN, _SMALL, _ODD = (14336, 4096), (4096, 14336), (6912, 2560), (11001, 5376)
_TARGETS = {1: 5, 16: 3.5, 128: 1.5, 4096: 0.9}

ROWS = [
    *(_row("Ternary", (m, *each), times_peer=gain) for each in (_UP, _DOWN, _ODD) for m, gain in _TARGETS.items()),
    *(_row("Ternary", (m, *_UP), "float16", times_peer=_TARGETS[m]) for m in (1, 4096)),
    *(_row("Ternary", (m, *_UP), "float32", times_peer=1) for m in (1, 4, 16, 17, 128, 4096)),
    *(
        _row("Ternary sweep", (2**i, n, k), times_peer=0.9, curve=(f"N = {n}, K = {k}", 2**i))
        for n, k in (_UP, _DOWN, _SMALL)
        for i in range(13)
    ),
]
