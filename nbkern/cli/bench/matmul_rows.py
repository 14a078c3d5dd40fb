"""Products: by default, and on nbkern's own kernels. PyTorch's are cuBLAS's."""

import math
from functools import partial
from typing import Any, NamedTuple

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, library, on, rotation, sampled
from nbkern.intrinsics.architecture import OLDEST_FP8
from nbkern.reference import operations as reference

_FP8 = "float8_e4m3fn"
COST = {"float16": 1, "bfloat16": 1, "float32": 6, "tf32": 2, "float64": 0, _FP8: 0.5}
"""An operation's worth in bfloat16 ones, for the floor."""

TF32_TOLERANCE = 6e-4
"""It has float16's 10 bits of fraction."""


class _Product(NamedTuple):
    sides: tuple[int, ...]
    """M, N and K, after any batch."""
    kind: str = "bfloat16"
    linear: bool = True
    """Whether `b` is the transpose of an (N, K) array."""
    epilogue: str = ""
    weight_type: str = ""

    def __str__(self) -> str:
        types = f"{self.kind} x {self.weight_type}" if self.weight_type else self.kind
        return f"{'linear' if self.linear else 'matmul'}{self.epilogue}, {types} {' x '.join(map(str, self.sides))}"


_RELU, _GELU, _RESIDUAL = " + bias + ReLU", " + bias + GELU", " + bias + residual"


def _in_torch(product: _Product, one: Any, torch: Any, a: Any, b: Any, *terms: Any) -> Any:
    functional = torch.nn.functional
    if product.kind == _FP8:
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)
    if product.epilogue == _RELU:
        return torch._addmm_activation(terms[0], a, b)
    if product.epilogue:
        result = functional.linear(a, b.T, terms[0])
        return functional.gelu(result) if product.epilogue == _GELU else result + terms[1]
    return a @ (b.to(a.dtype) if product.weight_type else b)


def _case(product: _Product, backend: str) -> Case:
    (*batch, m, n, k), kind, tf32 = product.sides, product.kind, product.kind == "tf32"
    terms = [(n,)] * bool(product.epilogue) + [(m, n)] * (product.epilogue == _RESIDUAL)
    shapes, dtype = (
        [(*batch, m, k), (*batch, n, k) if product.linear else (*batch, k, n), *terms],
        "float32" if tf32 else kind,
    )
    sets = rotation(shapes, [dtype, product.weight_type or dtype, *[dtype] * len(terms)])
    for each in sets if product.linear else ():
        each[1] = each[1].transpose(*range(len(batch)), -1, -2)
    activation = {_RELU: "relu", _GELU: "gelu"}.get(product.epilogue)

    def call(matmul: Any, a: Any, b: Any, bias: Any = None, residual: Any = None) -> Any:
        precision = "tf32" if tf32 else "float32"
        return matmul(a, b, bias=bias, residual=residual, activation=activation, precision=precision, backend=backend)

    def peer(name: str) -> Contender:
        torch = library("torch")
        torch.backends.cuda.matmul.allow_tf32 = tf32
        return on(name, partial(_in_torch, product, torch.ones((), device="cuda")), sets)()

    rows, columns = sampled(m, n)
    parts = (..., rows, slice(None)), (..., columns), columns, (rows, columns)
    peers = ["torch", "torch.compile"] if activation == "gelu" or len(terms) > 1 else ["torch"]
    moved = sum(x.nbytes for x in sets[0]) + math.prod(batch) * m * n * max(sets[0][0].itemsize, 2)
    return Case(
        Contender(partial(call, nk.matmul), sets),
        {name: partial(peer, name) for name in peers},
        lambda result: result[..., rows, columns],
        lambda: call(reference.matmul, *(nk.to_host(x[part]) for x, part in zip(sets[0], parts, strict=False))),
        device_bytes=moved if COST[kind] else 0,
        operations=2.0 * math.prod(product.sides) * COST[kind],
        tolerance=TF32_TOLERANCE if tf32 else None,
    )


def _row(product: _Product, area: str = "GEMM", label: str = "", backend: str = "auto", **target: Any) -> Row:
    return Row(area, f"{label}{product}", partial(_case, product, backend), **target)


_CUBE, _FEED_FORWARD = (4096,) * 3, (14336, 4096)

_MODELS = {
    "Llama 3 8B, QKV": _Product((2048, 6144, 4096)),
    "Llama 3 8B, up": _Product((2048, 14336, 4096)),
    "Llama 3 8B, down": _Product((2048, 4096, 14336)),
    "Llama 3 8B, 64 tokens": _Product((64, 14336, 4096)),
    "Llama 3 8B, 256 tokens": _Product((256, 4096, 4096)),
    "Llama 3 8B, 8 logits": _Product((8, 128256, 4096)),
    "Llama 2 7B, 1 token": _Product((1, 4096, 11008), "float16"),
    "Llama 2 7B, 777 tokens": _Product((777, 11008, 4096), "float16"),
    "Llama 3 70B, output": _Product((8192, 8192, 8192)),
    "GPT-2 large, up": _Product((1500, 5120, 1280), epilogue=_GELU),
    "GPT-J, 777 tokens": _Product((777, 16384, 4096), epilogue=_GELU),
    "ViT-L, 8 images": _Product((4616, 1024, 4096), epilogue=_RESIDUAL),
    "GPT-2, logits": _Product((4096, 50257, 768)),
    "GPT-2, input gradient": _Product((8192, 768, 3072), linear=False),
    "ViT-B, QKV": _Product((12608, 2304, 768)),
    "ViT-B, projection": _Product((12608, 768, 768)),
    "ViT-B, one image": _Product((197, 3072, 768), "float16"),
    "ViT-L, down": _Product((8224, 1024, 4096), "float16"),
    "ViT-B, scores": _Product((384, 197, 197, 64)),
    "ViT-B, values": _Product((384, 197, 64, 197), linear=False),
    "attention, scores": _Product((96, 1024, 1024, 64)),
    "attention, values": _Product((32, 2048, 128, 2048), linear=False),
    "attention, one query": _Product((256, 1, 2048, 128)),
    "ResNet-50, 1 x 1": _Product((100352, 512, 128), "float16"),
    "odd": _Product((3000, 5000, 1400), linear=False),
    "odd, unaligned": _Product((4095, 4097, 4099), linear=False),
    "odd, small": _Product((1025, 1027, 1029), "float16", linear=False),
}

ROWS = [
    _row(_Product(_CUBE), label="own kernel, ", backend="nbkern", times_peer=1),
    _row(_Product(_CUBE, _FP8), label="own kernel, ", backend="nbkern", times_peer=0.95, oldest=OLDEST_FP8),
    _row(_Product(_CUBE, "float32", False), times_peer=2),
    _row(_Product((12608, 3072, 768), epilogue=_GELU), times_peer=1.4),
    _row(_Product((1, *_FEED_FORWARD)), of_floor=0.9),
    _row(_Product((1, 11001, 5003)), of_floor=0.9),
    *(_row(_Product((m, *_FEED_FORWARD))) for m in (8, 16)),
    *(
        _row(_Product((m, *_FEED_FORWARD), "float32", weight_type=each))
        for each in ("bfloat16", "")
        for m in (1, 8, 16)
    ),
    _row(_Product((12608, 3072, 768), epilogue=_RELU)),
    _row(_Product((12608, 768, 3072), epilogue=_RESIDUAL)),
    *(_row(_Product(sides, "float32", False)) for sides in ((1024,) * 3, (2048,) * 3, (3001, 2003, 1005))),
    *(_row(_Product(_CUBE, kind, False)) for kind in ("float16", "tf32", "float64")),
    _row(_Product(_CUBE, "float32", False), label="portable kernel, ", backend="tiled", times_peer=0),
    *(_row(product, "Models", f"{name}: ") for name, product in _MODELS.items()),
    *(_row(product, "Own kernels", f"{name}: ", "nbkern") for name, product in _MODELS.items()),
]
