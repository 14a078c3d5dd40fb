"""ResNet-18 in float16 and channels-last, with BatchNorm folded and random weights, as one graph."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, library, random_array, random_photographs
from nbkern.cli.bench.conv_rows import use_cudnn_at_its_best
from nbkern.reference import convolution, operations, vision

_AREA, _CLASSES, _WIDTHS = "Whole models", 1000, (64, 64, 128, 128, 256, 256, 512, 512)
_RECIPE: dict[str, Any] = {"size": 256, "crop": 224, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_TOLERANCE = 3e-3
"""Each of 20 layers rounds to float16."""


def _weights() -> list[nk.Array]:
    """Each layer's weight and bias, in the order of their use."""
    shapes: list[tuple[int, ...]] = [(64, 3, 7, 7)]
    for before, width in zip((64, *_WIDTHS), _WIDTHS, strict=False):
        shapes += [(width, before, 3, 3), *[(width, before, 1, 1)] * (width != before), (width, width, 3, 3)]
    weights = []
    for seed, shape in enumerate([*shapes, (_CLASSES, _WIDTHS[-1])]):
        weight = random_array(shape, "float16", seed) * math.prod(shape[1:]) ** -0.5
        weights += [nk.copy(weight, channels_last=len(shape) == 4), random_array(shape[:1], "float16", seed) * 0.1]
    return weights


def _resnet(conv2d: Callable[..., Any], pooling: Any, linear: Callable[..., Any], x: Any, *weights: Any) -> Any:
    """In any library. `conv2d` takes nbkern's arguments."""
    layers = iter(zip(weights[::2], weights[1::2], strict=True))
    x = pooling.max_pool2d(conv2d(x, *next(layers), 2, 3, activation="relu"), 3, 2, 1)
    for width in _WIDTHS:
        stride = width // x.shape[1]
        inner = conv2d(x, *next(layers), stride, 1, activation="relu")
        skipped = conv2d(x, *next(layers), stride, 0) if stride > 1 else x
        x = conv2d(inner, *next(layers), 1, 1, activation="relu", residual=skipped)
    return linear(pooling.adaptive_avg_pool2d(x, 1)[:, :, 0, 0], *next(layers))


def _torch_graph(name: str, arrays: Sequence[nk.Array]) -> Callable[[], Any]:
    torch = library("torch")
    functions, tensors = torch.nn.functional, [torch.from_dlpack(each) for each in arrays]

    def conv2d(
        x: Any, w: Any, bias: Any, stride: int, padding: int, activation: Any = None, residual: Any = None
    ) -> Any:
        if activation and name != "torch.compile":
            sliding = (stride,) * 2, (padding,) * 2, (1, 1), 1
            if residual is None:
                return torch.cudnn_convolution_relu(x, w, bias, *sliding)
            return torch.cudnn_convolution_add_relu(x, w, residual, 1, bias, *sliding)
        y = functions.conv2d(x, w, bias, stride, padding)
        return (y if residual is None else y + residual).relu() if activation else y

    def model(*given: Any) -> Any:
        return _resnet(conv2d, functions, functions.linear, *given)

    use_cudnn_at_its_best()
    torch.compiler.reset()
    run, graph = torch.compile(model, dynamic=False) if name == "torch.compile" else model, torch.cuda.CUDAGraph()
    run(*tensors)
    with torch.cuda.graph(graph):
        logits = run(*tensors)
    return lambda: (graph.replay(), logits, tensors)[1]


def _from_photographs(name: str, arrays: Sequence[nk.Array], photographs: np.ndarray) -> Contender:
    torch, transforms, replay = (
        library("torch"),
        library("torchvision.transforms.v2.functional"),
        _torch_graph(name, arrays),
    )
    x = torch.from_dlpack(arrays[0])
    mean, std = (torch.tensor(_RECIPE[each], device="cuda")[:, None, None] for each in ("mean", "std"))

    def prepare(pixels: Any) -> None:
        resized = transforms.resize(pixels.permute(0, 3, 1, 2).float(), _RECIPE["size"])
        x.copy_((transforms.center_crop(resized, _RECIPE["crop"]) / 255 - mean) / std)

    def classify() -> Any:
        prepare(torch.from_numpy(photographs).cuda())
        return (logits := replay()), logits.argmax(1).cpu()

    return Contender(classify, [()])


def _case(batch: int, from_host: bool) -> Case:
    photographs = random_photographs((batch, 375, 500, 3))
    prepare = partial(nk.preprocess, photographs, **_RECIPE, dtype="float16")
    arrays = [prepare(out=nk.empty((batch, 3, 224, 224), "float16", channels_last=True)), *_weights()]
    with nk.Graph() as graph:
        logits = _resnet(nk.conv2d, nk, nk.linear, *arrays)

    def expected() -> np.ndarray:
        given = map(nk.to_host, (arrays[0][-1:], *arrays[1:]))
        return _resnet(convolution.conv2d, vision, operations.linear, *given)

    def ours() -> Any:
        if from_host:
            prepare(out=arrays[0])
        graph.replay()
        return (logits, nk.to_host(nk.argmax(logits, 1))) if from_host else logits

    def peer(name: str) -> Contender:
        return (
            _from_photographs(name, arrays, photographs) if from_host else Contender(_torch_graph(name, arrays), [()])
        )

    return Case(
        Contender(ours, [()]),
        {name: partial(peer, name) for name in ("torch.compile", "torch.cudnn_convolution_relu")},
        lambda result: nk.asarray(result[0] if from_host else result)[-1:],
        expected,
        tolerance=_TOLERANCE,
    )


ROWS = [
    Row(_AREA, "ResNet-18, batch 1", partial(_case, 1, False), times_peer=1.2, wall=True),
    Row(_AREA, "ResNet-18, batch 256", partial(_case, 256, False), times_peer=1.2, wall=True),
    Row(_AREA, "ResNet-18, 256 photographs on the host to labels", partial(_case, 256, True), times_peer=2, wall=True),
]
