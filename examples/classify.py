"""Names what is in photographs, with a pretrained ResNet-18 or ViT-Tiny. The model is one graph of nbkern calls."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tqdm import tqdm

import nbkern as nk

Weights = dict[str, np.ndarray]
Layer = tuple[nk.Array, nk.Array]
"""A weight and a bias."""

LABELS = "microsoft/resnet-50"
BATCH_NORM_EPS, LAYER_NORM_EPS, HEAD_SIZE = 1e-5, 1e-6, 64


def fold(weights: Weights, dtype: str, conv: str, norm: str) -> Layer:
    """A convolution and the BatchNorm after it, as one."""
    factor = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"].astype(float) + BATCH_NORM_EPS)
    weight = nk.to_device(weights[f"{conv}.weight"] * factor[:, None, None, None], dtype)
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * factor
    return nk.copy(weight, channels_last=True), nk.to_device(bias, dtype)


def stem(images: nk.Array, layer: Layer) -> nk.Array:
    """A ResNet's first layers."""
    return nk.max_pool2d(nk.conv2d(images, *layer, stride=2, padding=3, activation="relu"), 3, 2, 1)


class ResNet:
    """timm's, with basic blocks."""

    repository, channels_last = "timm/resnet18.a1_in1k", True

    def __init__(self, weights: Weights, dtype: str) -> None:
        folded = partial(fold, weights, dtype)
        self.stem = folded("conv1", "bn1")
        self.blocks: list[tuple[Layer, Layer, Layer | None]] = []
        for block in sorted(name.removesuffix(".conv1.weight") for name in weights if name.endswith(".conv1.weight")):
            shrinks = f"{block}.downsample.0.weight" in weights
            shortcut = folded(f"{block}.downsample.0", f"{block}.downsample.1") if shrinks else None
            first, second = (folded(f"{block}.conv{i}", f"{block}.bn{i}") for i in (1, 2))
            self.blocks.append((first, second, shortcut))
        self.head = [nk.to_device(weights[f"fc.{name}"], dtype) for name in ("weight", "bias")]

    def __call__(self, images: nk.Array) -> nk.Array:
        x = stem(images, self.stem)
        for first, second, shortcut in self.blocks:
            inner = nk.conv2d(x, *first, stride=2 if shortcut else 1, padding=1, activation="relu")
            skipped = nk.conv2d(x, *shortcut, stride=2) if shortcut else x
            x = nk.conv2d(inner, *second, padding=1, residual=skipped, activation="relu")
        return nk.linear(nk.adaptive_avg_pool2d(x, 1)[:, :, 0, 0], *self.head)


class VisionTransformer:
    """timm's, with a class token."""

    repository, channels_last = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", False

    def __init__(self, weights: Weights, dtype: str) -> None:
        def layer(name: str) -> Layer:
            return nk.to_device(weights[f"{name}.weight"], dtype), nk.to_device(weights[f"{name}.bias"], dtype)

        self.patches, self.norm, self.head = layer("patch_embed.proj"), layer("norm"), layer("head")
        self.class_token, self.positions = (nk.to_device(weights[name], dtype) for name in ("cls_token", "pos_embed"))
        names, depth = (
            ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2"),
            sum(name.endswith("qkv.weight") for name in weights),
        )
        self.blocks = [[layer(f"blocks.{i}.{name}") for name in names] for i in range(depth)]

    def __call__(self, images: nk.Array) -> nk.Array:
        count, (_, tokens, width) = len(images), self.positions.shape
        x = nk.empty((count, tokens, width), images.dtype)
        x[:, :1] = self.class_token
        nk.patch_embed(images, *self.patches, out=x[:, 1:])
        x = x + self.positions
        for first_norm, qkv, projection, second_norm, up, down in self.blocks:
            joined = nk.linear(nk.layer_norm(x, *first_norm, eps=LAYER_NORM_EPS), *qkv)
            q, k, v = joined.reshape(count, tokens, 3, -1, min(width, HEAD_SIZE)).transpose(2, 0, 3, 1, 4)
            attention = nk.softmax(nk.matmul(q, k.transpose(0, 1, 3, 2), alpha=q.shape[-1] ** -0.5))
            x = nk.linear((attention @ v).transpose(0, 2, 1, 3).reshape(x.shape), *projection, residual=x)
            inner = nk.linear(nk.layer_norm(x, *second_norm, eps=LAYER_NORM_EPS), *up, activation="gelu")
            x = nk.linear(inner, *down, residual=x)
        return nk.linear(nk.layer_norm(x[:, 0], *self.norm, eps=LAYER_NORM_EPS), *self.head)


MODELS: dict[str, Any] = {"resnet18": ResNet, "vit": VisionTransformer}


class Classifier:
    """For batches of up to `batch` photographs. `folder` has timm's model.safetensors and config.json."""

    def __init__(self, name: str, folder: Path | None, dtype: str, batch: int) -> None:
        weights, config = (
            folder / file if folder else Path(hf_hub_download(MODELS[name].repository, file))
            for file in ("model.safetensors", "config.json")
        )
        self.recipe, model = json.loads(config.read_text())["pretrained_cfg"], MODELS[name](load_file(weights), dtype)
        self.inputs = nk.zeros((batch, *self.recipe["input_size"]), dtype, channels_last=model.channels_last)
        with nk.Graph() as self.graph:
            self.logits = model(self.inputs)
            self.probabilities = nk.softmax(nk.cast(self.logits, "float32"))

    def __call__(self, photographs: Sequence[np.ndarray]) -> np.ndarray:
        recipe, side = self.recipe, self.inputs.shape[-1]
        nk.preprocess(
            photographs,
            int(side / recipe["crop_pct"]),
            crop=side,
            mean=recipe["mean"],
            std=recipe["std"],
            mode=recipe["interpolation"],
            dtype=self.inputs.dtype,
            out=self.inputs[: len(photographs)],
        )
        self.graph.replay()
        return nk.to_host(self.probabilities[: len(photographs)])


def readable(paths: Sequence[Path], batch: int) -> Iterator[dict[int, np.ndarray]]:
    """Batches of photographs, by their place in `paths`. The others are reported."""
    with ThreadPoolExecutor() as pool, tqdm(total=len(paths), unit="image", delay=1, disable=None) as progress:
        for start in range(0, len(paths), batch):
            photographs = {}
            for i, reading in enumerate([pool.submit(nk.read_image, path) for path in paths[start : start + batch]]):
                try:
                    photographs[start + i] = reading.result()
                except OSError as error:
                    tqdm.write(f"skipped: {error}", sys.stderr)
                progress.update()
            if photographs:
                yield photographs


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The exit status is 1 if a file was skipped.")
    parser.add_argument("images", metavar="IMAGE", type=Path, nargs="+", help="a file, or a folder of them")
    parser.add_argument("--model", choices=MODELS, default="resnet18")
    parser.add_argument(
        "--weights",
        metavar="FOLDER",
        type=Path,
        help="with model.safetensors and config.json (default: from Hugging Face)",
    )
    parser.add_argument(
        "--labels", metavar="FILE", type=Path, help=f"JSON with id2label (default: {LABELS}'s config.json)"
    )
    parser.add_argument("--dtype", choices=("float16", "bfloat16", "float32"), default="float16")
    parser.add_argument("--batch", type=int, default=64, help="photographs at a time")
    parser.add_argument("--top", type=int, default=5, help="labels for each")
    options = parser.parse_args(arguments)
    if min(options.batch, options.top) < 1:
        parser.error("--batch and --top must be at least 1")
    if not nk.is_available():
        sys.exit("This example needs a GPU; `nbkern info` says what is here.")

    paths = [file for each in options.images for file in (sorted(each.iterdir()) if each.is_dir() else []) or [each]]
    batch, done = min(options.batch, len(paths)), 0
    try:
        labels = json.loads((options.labels or Path(hf_hub_download(LABELS, "config.json"))).read_text())["id2label"]
        classify = Classifier(options.model, options.weights, options.dtype, batch)
        names = [labels[str(i)] for i in range(classify([np.zeros((1, 1, 3), np.uint8)]).shape[1])]
    except KeyError as error:
        sys.exit(f"cannot load {options.model}: its weights, config or labels lack {error}")
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        sys.exit(f"cannot load {options.model}: {error}")
    for photographs in readable(paths, batch):
        for i, probabilities in zip(photographs, classify(list(photographs.values())), strict=True):
            tqdm.write(os.fsencode(paths[i]).decode(errors="replace"))
            for best in np.argsort(-probabilities)[: options.top]:
                tqdm.write(f"{probabilities[best]:8.1%}  {names[best]}")
        done += len(photographs)
    return int(done < len(paths))


if __name__ == "__main__":
    sys.exit(main())
