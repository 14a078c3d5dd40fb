"""Convolutions beside cuDNN, patch embedding and the CLIP loss."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, installed, library, on, rotation
from nbkern.cli.bench.matmul_rows import COST, TF32_TOLERANCE
from nbkern.reference import convolution as reference
from nbkern.runtime.offline import is_offline

_AREA, _LAYER_BATCH, _LOGIT_SCALE = "Convolution", 128, 14.0


def use_cudnn_at_its_best(tf32: bool = False) -> None:
    if installed("torch") and not is_offline():
        cudnn = library("torch").backends.cudnn
        cudnn.benchmark, cudnn.allow_tf32 = True, tf32


class _Layer(NamedTuple):
    shape: tuple[int, int, int, int]
    filters: int
    kernel: int
    stride: int = 1
    groups: int = 1
    dtype: str = "float16"
    channels_last: bool = True
    fused: bool = False
    """Whether it has a bias, a residual and a ReLU."""

    @property
    def title(self) -> str:
        groups = "depthwise " if self.groups == self.filters else f"{self.groups} groups, " * (self.groups > 1)
        return (
            f"{groups}{self.kernel} x {self.kernel}{f' / {self.stride}' * (self.stride > 1)}"
            f"{' + bias + residual + ReLU' * self.fused}, {self.dtype} {' x '.join(map(str, self.shape))} to "
            f"{self.filters}{', channels last' * self.channels_last}"
        )


def _inputs(shapes: list[tuple[int, ...]], dtype: str, channels_last: bool) -> list[list[nk.Array]]:
    sets = rotation(shapes, [dtype] * len(shapes))
    for each in sets:
        each[1] = each[1] * math.prod(shapes[1][1:]) ** -0.5
    return [[nk.copy(x, channels_last=channels_last and x.ndim == 4) for x in each] for each in sets]


def _last_image(x: Any) -> nk.Array:
    return nk.asarray(x)[-1:]


def _conv_case(layer: _Layer) -> Case:
    (images, channels, *sides), filters, kernel, stride, groups, dtype, channels_last, fused = layer
    weight, result = (
        (filters, channels // groups, kernel, kernel),
        (images, filters, *((n - 1) // stride + 1 for n in sides)),
    )
    use_cudnn_at_its_best(tf32 := dtype == "tf32")
    sets = _inputs([layer.shape, weight, *[(filters,), result] * fused], "float32" if tf32 else dtype, channels_last)
    sliding: dict[str, Any] = {
        "stride": (stride,) * 2,
        "padding": (kernel // 2,) * 2,
        "dilation": (1, 1),
        "groups": groups,
    }

    def convolve(module: Any, x: Any, w: Any, bias: Any = None, residual: Any = None) -> Any:
        how = {"activation": "relu" if fused else None, "precision": "tf32" if tf32 else "float32"}
        return module.conv2d(x, w, bias, **sliding, **how, residual=residual)

    def theirs(torch: Any, x: Any, w: Any, bias: Any = None, residual: Any = None) -> Any:
        y = torch.nn.functional.conv2d(x, w, bias, **sliding)
        return (y + residual).relu() if fused else y

    peers = {"torch": on("torch", theirs, sets)}
    if fused:
        peers["torch.compile"] = on("torch.compile", theirs, sets)
        peers["torch.cudnn_convolution_add_relu"] = on(
            "torch", lambda torch, x, w, bias, z: torch.cudnn_convolution_add_relu(x, w, z, 1, bias, **sliding), sets
        )
    read = sum(x.nbytes for x in sets[0][1:]) + sets[0][0].nbytes // max(stride // kernel, 1) ** 2
    return Case(
        Contender(partial(convolve, nk), sets),
        peers,
        _last_image,
        lambda: convolve(reference, *(nk.to_host(x if i in (1, 2) else x[-1:]) for i, x in enumerate(sets[0]))),
        read + math.prod(result) * sets[0][0].itemsize,
        operations=2 * math.prod((*result, *weight[1:])) * COST[dtype],
        tolerance=TF32_TOLERANCE if tf32 else None,
    )


def _conv(layer: _Layer, area: str = _AREA, **target: Any) -> Row:
    return Row(area, layer.title, partial(_conv_case, layer), **target)


def _resnet_50() -> list[_Layer]:
    layers, channels, side = [_Layer((_LAYER_BATCH, 3, 224, 224), 64, 7, 2)], 64, 56
    for width, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        small = side // stride
        for inputs, length, *rest in (
            (channels, side, width, 1),
            (width, side, width, 3, stride),
            (width, small, 4 * width, 1),
            (channels, side, 4 * width, 1, stride),
            (4 * width, small, width, 1),
            (width, small, width, 3),
        ):
            layers.append(_Layer((_LAYER_BATCH, inputs, length, length), *rest))  # type: ignore[arg-type]
        channels, side = 4 * width, small
    return list(dict.fromkeys(layers))


def _patch_case(shape: tuple[int, ...], patch: int, width: int) -> Case:
    use_cudnn_at_its_best()
    sets = _inputs([shape, (width, shape[1], patch, patch), (width,)], "float16", False)

    def unfolded(torch: Any, x: Any, w: Any, bias: Any) -> Any:
        patches = x.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
        return torch.nn.functional.linear(patches.flatten(3).flatten(1, 2), w.flatten(1), bias)

    def convolved(torch: Any, x: Any, w: Any, bias: Any) -> Any:
        return torch.nn.functional.conv2d(x, w, bias, patch).flatten(2).transpose(1, 2)

    (x, weight, bias), results = sets[0], shape[0] * math.prod(shape[2:]) // patch**2 * width
    peers = {name: on(name, unfolded, sets) for name in ("torch", "torch.compile")}
    return Case(
        Contender(nk.patch_embed, sets),
        peers | {"torch.conv2d": on("torch", convolved, sets)},
        _last_image,
        lambda: reference.patch_embed(x[-1:], weight, bias),
        x.nbytes + results * x.itemsize,
        operations=2 * results * weight.size // width,
    )


def _patches(shape: tuple[int, ...], patch: int, width: int, **target: Any) -> Row:
    title = f"patch_embed, float16 {' x '.join(map(str, shape))}, patch {patch}, to {width}"
    return Row(_AREA, title, partial(_patch_case, shape, patch, width), **target)


def _clip_case(count: int, width: int, gradients: bool) -> Case:
    """The check is of the loss, against nbkern's own in float64, since the host would take minutes."""
    sets = [
        [a * width**-0.5, (a + 2 * b) * (5 * width) ** -0.5]
        for a, b in rotation([(count, width)] * 2, ["bfloat16"] * 2)
    ]

    def expected() -> np.ndarray:
        a, b = (nk.cast(x, "float64") for x in sets[0])
        return np.asarray(nk.to_host(nk.clip_loss(a, b, _LOGIT_SCALE)))

    def forward(torch: Any, a: Any, b: Any) -> Any:
        logits, labels = (_LOGIT_SCALE * a) @ b.T, torch.arange(count, device=a.device)
        return sum(torch.nn.functional.cross_entropy(each, labels) for each in (logits, logits.T)) / 2

    def with_gradients(name: str) -> Contender:
        function, arguments = on(name, forward, sets)()
        grad = library("torch").autograd.grad
        leaves = [[x.requires_grad_() for x in each] for each in arguments]
        return Contender(lambda *given: ((loss := function(*given)).detach(), *grad(loss, given)), leaves)

    return Case(
        Contender(partial(nk.clip_loss, logit_scale=_LOGIT_SCALE, return_grad=gradients), sets),
        {
            name: partial(with_gradients, name) if gradients else on(name, forward, sets)
            for name in ("torch", "torch.compile")
        },
        lambda result: result[0] if gradients else result,
        expected,
        operations=2 * count * count * width * (3 if gradients else 1),
    )


def _clip(count: int, width: int, gradients: bool = False, **target: Any) -> Row:
    title = f"clip_loss{' with gradients' * gradients}, bfloat16 {count} x {width}"
    return Row(_AREA, title, partial(_clip_case, count, width, gradients), **target)


_PLANAR: dict[str, Any] = {"channels_last": False}

ROWS = [
    _conv(_Layer((64, 128, 56, 56), 128, 3, dtype="float32", **_PLANAR), times_peer=2),
    _conv(_Layer((61, 120, 55, 59), 124, 3, dtype="float32", **_PLANAR), times_peer=2),
    _conv(_Layer((64, 128, 56, 56), 128, 3, dtype="tf32", **_PLANAR)),
    _conv(_Layer((128, 128, 28, 28), 128, 3, fused=True), times_peer=1.1),
    _conv(_Layer((101, 120, 29, 33), 120, 3, fused=True), times_peer=1.1),
    _conv(_Layer((128, 128, 28, 28), 128, 3, **_PLANAR)),
    _conv(_Layer((128, 3, 224, 224), 64, 7, 2, **_PLANAR)),
    _conv(_Layer((128, 144, 56, 56), 144, 3, groups=144)),
    _conv(_Layer((128, 144, 56, 56), 144, 3, groups=144, **_PLANAR)),
    _conv(_Layer((128, 192, 28, 28), 192, 7, groups=192)),
    _conv(_Layer((128, 256, 28, 28), 256, 3, groups=32)),
    _patches((256, 3, 224, 224), 16, 768, times_peer=2),
    _patches((203, 3, 208, 304), 16, 760, times_peer=2),
    _patches((256, 3, 224, 224), 14, 1024),
    _clip(16384, 512, times_peer=2),
    _clip(15001, 504, times_peer=2),
    _clip(16384, 512, True),
    *(_conv(layer, "ResNet-50 layers") for layer in _resnet_50()),
]
