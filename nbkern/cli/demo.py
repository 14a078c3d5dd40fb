"""`nbkern demo`: photographs go to the GPU, through 8 x 8 DCT compression and back, and are resized and cropped."""

import argparse
import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import nbkern as nk
from nbkern.cli import UsageError, images, require_writable
from nbkern.cli.vision_stage import Stage, checked_pictures, look, size_within
from nbkern.reference import dct
from nbkern.reference.accuracy import AccuracyError

_SIMULATED_PIXELS = 64 * 64
_RESIZED, _SIMULATED_RESIZED = 224, 16
"""The longer side."""


@nk.fuse
def centered(pixel: Any) -> Any:
    return np.float32(pixel) - 128


@nk.fuse
def quantized(coefficient: Any, step: Any) -> Any:
    return step * math.floor(coefficient / step + 0.5)


@contextlib.contextmanager
def _timed(times: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    nk.synchronize()
    times[name] = time.perf_counter() - start


def compress(image: np.ndarray, stage: Stage) -> tuple[nk.Array, nk.Array, np.ndarray]:
    """The coefficients, their rounded values and the restored image."""
    height, width, channels = image.shape
    down, across = -(-height // 8), -(-width // 8)
    with stage("upload"):
        basis, steps = nk.to_device(dct.BASIS, "float32"), nk.to_device(dct.STEPS, "float32")
        pixels = nk.empty((8 * down, 8 * across, channels), "uint8")
        nk.to_device(image, out=pixels[:height, :width])
    with stage("cut into blocks (copy, fuse)"):
        pixels[height:, :width] = pixels[height - 1, :width]
        pixels[:, width:] = pixels[:, width - 1 : width]
        by_block = pixels.reshape(down, 8, across, 8, channels).transpose(4, 0, 2, 1, 3)
        blocks = centered(nk.copy(by_block)).reshape(-1, 64)
    with stage("transform (matmul)"):
        coefficients = nk.matmul(blocks, basis.T)
    with stage("quantize (fuse)"):
        kept = quantized(coefficients, steps)
    with stage("transform back (matmul)"):
        # The extra half makes the cast, which drops the fraction, round to nearest.
        nk.matmul(kept, basis, bias=nk.zeros(64) + 128.5, out=blocks)
    with stage("reassemble (cast, copy)"):
        nk.copy(nk.cast(blocks, "uint8", saturate=True).reshape(by_block.shape), out=by_block)
    with stage("download"):
        result = nk.to_host(pixels[:height, :width])
    return coefficients, kept, result


def _middle(image: np.ndarray, side: int) -> np.ndarray:
    top, left = (max(0, (length - side) // 2) for length in image.shape[:2])
    return image[top : top + side, left : left + side]


def _show(name: str, image: np.ndarray, simulated: bool) -> list[tuple[str, np.ndarray]]:
    print(f"\n{name}, {image.shape[1]} x {image.shape[0]}", flush=True)
    times: dict[str, float] = {}
    timed, size = partial(_timed, times), size_within(image, _SIMULATED_RESIZED if simulated else _RESIZED)
    if not simulated:
        compress(image, timed)
        look(image, size, timed)
        print(f"  {'first run, with any compiling':32}{1e3 * sum(times.values()):10.3f} ms")
    (coefficients, kept, result), (resized, regions) = compress(image, timed), look(image, size, timed)
    for stage, seconds in (*times.items(), ("total", sum(times.values()))):
        print(f"  {stage:32}{1e3 * seconds:10.3f} ms")
    rounded = nk.to_host(kept)
    error = dct.check_compression(image, nk.to_host(coefficients), rounded, result)
    pictures = checked_pictures(image, nk.to_host(resized), nk.to_host(regions))
    noise = np.mean(np.square(result - image.astype(np.float32)))
    quality = f"PSNR {10 * math.log10(255**2 / noise):.1f} dB" if noise else "no loss"
    summary = f"{np.count_nonzero(rounded) / rounded.size:.1%} of coefficients kept, {quality}"
    print(f"  {summary}\n  check passed: coefficients within {error:.1e} of float64, and every pixel rounded right")
    print("  the resized image and its regions match float64 too")
    return [(name, image), (summary, result), *pictures]


def run(options: argparse.Namespace) -> int:
    require_writable(options.out)
    images.require_picture_format(options.out)
    photographs = [(path.name, images.read_rgb(path)) for path in options.images]
    if options.out.exists() and any(map(options.out.samefile, options.images)):
        raise UsageError(f"{options.out} is one of the images; give --out another name")
    try:
        gpu = nk.device_info()
    except nk.NoDeviceError as error:
        print(f"Running on the simulator: {str(error).partition('. Set')[0]}.", flush=True)
        # Numba chooses the simulator when it is imported, so that takes a new process.
        command = [sys.executable, "-m", "nbkern", "demo", f"--out={options.out}", "--", *options.images]
        return subprocess.call(command, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"})

    if not photographs:
        from skimage import data

        photographs = [("astronaut (NASA)", data.astronaut())]
    print(f"nbkern {nk.__version__} on {gpu.name}")
    if gpu.simulated:
        side = max(8, math.isqrt(_SIMULATED_PIXELS // len(photographs)) // 8 * 8)
        print(f"Every thread runs in Python here, so this takes only the middle {side} x {side} pixels.")
        photographs = [(name, _middle(image, side)) for name, image in photographs]
    try:
        panels = [_show(name, image, gpu.simulated) for name, image in photographs]
    except AccuracyError as error:
        print(f"nbkern demo: check FAILED: {error}", file=sys.stderr)
        return 1
    images.save_panels(panels, options.out)
    print(f"\nSaved {options.out}")
    return 0
