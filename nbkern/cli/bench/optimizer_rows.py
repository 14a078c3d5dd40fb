"""Optimizer steps, and operations on lists of arrays."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, installed, library, random_array
from nbkern.reference import operations, optimizers
from nbkern.runtime.offline import is_offline

Shapes = Sequence[tuple[int, ...]]

_LOSS_SCALE = 1024.0
_OPTIONS: dict[str, dict[str, Any]] = {"AdamW": {"lr": 0.1}, "SGD": {"lr": 100.0, "momentum": 0.9}}


def _transformer(layers: int, width: int, vocabulary: int) -> Shapes:
    """GPT-2's parameters, without its positions and last norm."""
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [(vocabulary, width), *[*matrices, *(shape[:1] for shape in matrices), *[(width,)] * 4] * layers]


def _arrays(shapes: Shapes, dtype: str, seed: int) -> list[nk.Array]:
    """Each in memory of its own."""
    sizes = [math.prod(shape) for shape in shapes]
    noise, starts = random_array([sum(sizes)], dtype, seed), np.cumsum([0, *sizes]).tolist()
    return [
        noise[start : start + size].copy().reshape(shape)
        for start, size, shape in zip(starts, sizes, shapes, strict=False)
    ]


def _tensors(arrays: Sequence[nk.Array]) -> list[Any]:
    return [library("torch").from_dlpack(each.copy()).clone() for each in arrays]


def _wrapped(arrays: Sequence[nk.Array]) -> list[nk.Array]:
    return list(map(nk.asarray, _tensors(arrays)))


def _their_step(name: str, params: list[Any], grads: list[Any]) -> Contender:
    torch = library("torch")
    optimizer, copies = (
        getattr(torch.optim, name)(params, fused=True, **_OPTIONS[name]),
        [each.half() for each in params],
    )
    wide = [torch.empty_like(each) for each in params]
    for param, grad in zip(params, wide, strict=True):
        param.grad = grad
    found, unscale = torch.zeros((), device="cuda"), torch.full((), 1 / _LOSS_SCALE, device="cuda")
    optimizer.found_inf = found

    def step() -> Any:
        found.zero_()
        torch._foreach_copy_(wide, grads)
        torch._amp_foreach_non_finite_check_and_unscale_(wide, found, unscale)
        optimizer.step()
        torch._foreach_copy_(copies, params)
        return copies[1]

    return Contender(step, [()])


def _step(name: str, shapes: Shapes, convert: Callable[[Any], Any] = list) -> Case:
    convert = list if is_offline() else convert  # tensors need a real GPU, and get the same kernels
    start, gradients = _arrays(shapes, "float32", 0), _arrays(shapes, "float16", 1)
    params, copies = convert([each.copy() for each in start]), convert([each.astype("float16") for each in start])
    optimizer, grads = getattr(nk, name)(params, copies=copies, **_OPTIONS[name]), convert(gradients)
    unscale = nk.to_device(np.float32(1 / _LOSS_SCALE))

    def step() -> Any:
        optimizer.step(grads, grad_scale=unscale, skip=nk.any_nonfinite(grads))
        return copies[1]

    def expected() -> np.ndarray:
        unscaled = nk.to_host(gradients[1]).astype(float) / _LOSS_SCALE
        return getattr(optimizers, name.lower())(nk.to_host(start[1]), [unscaled], **_OPTIONS[name])

    # Each gradient is read twice. Parameters and moments are read and written, and copies written.
    moved = sum(each.size for each in start) * (2 * 2 + 8 * (3 if name == "AdamW" else 2) + 2)
    peers = {"torch": lambda: _their_step(name, _tensors(start), _tensors(gradients))}
    return Case(Contender(step, [()]), dict(peers), lambda result: result, expected, device_bytes=moved)


def _norm(shapes: Shapes) -> Case:
    arrays = _arrays(shapes, "float32", 0)
    peers = {"torch": lambda: Contender(library("torch").nn.utils.get_total_norm, [[_tensors(arrays)]])}
    expected, moved = lambda: operations.global_norm(map(nk.to_host, arrays)), sum(each.nbytes for each in arrays)
    return Case(Contender(nk.global_norm, [[arrays]]), dict(peers), lambda result: result, expected, device_bytes=moved)


def _cast(shapes: Shapes) -> Case:
    arrays = _arrays(shapes, "float32", 0)
    out = [each.astype("bfloat16") for each in arrays]
    peers = {"torch": lambda: Contender(library("torch")._foreach_copy_, [[_tensors(out), _tensors(arrays)]])}
    ours, moved = Contender(partial(nk.cast_many, out=out), [[arrays, "bfloat16"]]), 6 * sum(each.size for each in out)
    return Case(ours, dict(peers), lambda results: results[1], arrays[1].copy_to_host, device_bytes=moved)


_GPT2 = _transformer(12, 768, 50257)
_SCATTERED = [(int(size),) for size in np.geomspace(1, 100_000, 3000)[::-1]]

ROWS = [
    Row("Optimizers", "AdamW, 124M in 145 arrays", partial(_step, "AdamW", _GPT2), times_peer=1.7),
    *(
        Row("Optimizers", f"AdamW, 124M in 145 {name}", partial(_step, "AdamW", _GPT2, convert), wall=True)
        for name, convert in (("tensors", _tensors), ("tensors through asarray", _wrapped))
        if installed("torch")
    ),
    Row("Optimizers", "AdamW, 26M in 3000 arrays", partial(_step, "AdamW", _SCATTERED), wall=True),
    Row("Optimizers", "SGD with momentum, 124M in 145 arrays", partial(_step, "SGD", _GPT2)),
    Row("Optimizers", "global_norm, 124M in 145 arrays", partial(_norm, _GPT2)),
    Row("Optimizers", "cast_many, 124M in 145 arrays", partial(_cast, _GPT2)),
]
