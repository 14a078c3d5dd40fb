"""Compiles the kernels of some records with no GPU, and prints what is wrong with any.

usage: compile_kernels.py ARCHITECTURE[,...] SHARE SHARES
"""

import re
import sys
from functools import partial

import numpy as np
from offline import collect_kernels
from records import RECORDS
from support import forget_plans, map_arrays
from test_fuse import FORMULAS

import nbkern as nk
from nbkern.dtypes import BY_NAME, FLOAT64, FLOATS, FP8
from nbkern.runtime.compiler import spills
from nbkern.runtime.context import current
from nbkern.runtime.fingerprint import fingerprint
from nbkern.runtime.kernel import Kernel
from nbkern.vision.clip import tiles

EVERY, HOPPER_ONLY = {75, 80, 86, 89, 90, 100, 120}, {90}
EITHER = EVERY - {75}, EVERY - {90}
"""Variants for other types take turns at the two main architectures."""

MOST_SHARED = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""KiB, for a block."""

RUN = 4
"""Neighbouring calls share device functions, which a process compiles once."""


def reductions():
    """Each operation on long lines, and the engine's other regimes."""
    x, labels = partial(nk.empty, dtype="bfloat16"), nk.empty(512, "int64")
    for length in 4096, 4099, 40_001, 128_000:
        wide = x((512, length))
        yield f"layer_norm {length}", False, partial(nk.layer_norm, wide, x(length), x(length))
        yield f"cross_entropy {length}", False, partial(nk.cross_entropy, wide, labels, return_grad=True)
    for name, call in {
        "softmax": partial(nk.softmax, x(1 << 22)),
        "softmax across": partial(nk.softmax, x((3000, 64)), 0),
        "sum across": partial(nk.sum, x((3000, 64)), 0),
        "argmax": partial(nk.argmax, x(1 << 22)),
        "focal": partial(nk.sigmoid_focal_loss, x(1 << 22), x(1 << 22), reduction="sum", return_grad=True),
        "AdamW": lambda: nk.AdamW([nk.empty(9)], copies=[x(9)]).step([x(9)]),
        "SGD": lambda: nk.SGD([x(9)], 1, 0.9).step([x(9)]),
        "cast_many": partial(nk.cast_many, [x(9)], "float32", found_inf=nk.empty((), "bool")),
        "any_nonfinite": partial(nk.any_nonfinite, [x(9)]),
        "global_norm": partial(nk.global_norm, [x(9)]),
    }.items():
        yield name, False, call


def products():
    x, fp8 = partial(nk.empty, dtype="bfloat16"), nk.empty((4096, 4096), "float8_e4m3fn")
    big, wide = x((4096, 4096)), nk.empty((4096, 4096))
    for name, call in {
        "large tiles": partial(nk.matmul, wide, wide, backend="tiled"),
        "one row": partial(nk.linear, x(4096), big, backend="nbkern"),
        "few rows": partial(nk.linear, wide[:16], big, backend="nbkern"),
        "few rows by columns": partial(nk.matmul, wide[:8, :4095], wide[:4095], backend="nbkern"),
    }.items():
        yield name, False, call, EVERY
    for name, call in {
        "plain": partial(nk.linear, big, big, backend="nbkern"),
        "GELU": partial(nk.linear, x((12608, 768)), x((3072, 768)), x(3072), activation="gelu"),
        "residual": partial(
            nk.matmul, big.T, big, bias=x(4096), residual=big, config=nk.GemmConfig(128, 256, cluster=2)
        ),
        "transposed": partial(nk.linear, x((4616, 4096)), big[:1024], x(1024), activation="gelu"),
        "odd result": partial(nk.linear, big, x((4099, 4096))),
        "parts of K": partial(nk.linear, big[:64], big[:64], out_dtype="float32"),
        "FP8": partial(nk.linear, fp8, fp8),
        "float32": partial(nk.matmul, wide, wide),
    }.items():
        yield f"warp-specialized {name}", False, call, HOPPER_ONLY


def ternary():
    x, small = partial(nk.empty, dtype="bfloat16"), nk.empty((1, 256), "bfloat16")
    up, down, tiny = map(nk.TernaryWeight.quantize, (x((14336, 4096)), x((4096, 14336)), small))
    for name, (call, suited) in {
        "one row": (partial(nk.linear, x(4096), up, activation="silu"), EVERY),
        "16 rows": (partial(nk.linear, nk.empty((16, 14336), "float16"), down, x(4096)), {75, 90}),
        "one float32 row": (partial(nk.linear, nk.empty(4096), up), HOPPER_ONLY),
        "float32": (partial(nk.linear, nk.empty((128, 4096)), up), HOPPER_ONLY),
        "many rows": (partial(nk.linear, x((4096, 14336)), down, residual=x((4096, 4096))), {80, 90}),
        "quantize": (partial(nk.TernaryWeight.quantize, small), EITHER[0]),
        "dequantize": (tiny.dequantize, EITHER[1]),
        "to_blocks": (tiny.to_blocks, EITHER[1]),
    }.items():
        yield f"ternary {name}", False, call, suited


def vision():
    planar, last = nk.empty((64, 64, 56, 56), "float16"), nk.empty((64, 128, 56, 56), "float16", channels_last=True)
    photographs, boxes = nk.empty((64, 375, 500, 3), "uint8"), nk.empty((999, 5))
    for i, (name, call) in enumerate(
        {
            "bicubic": partial(nk.interpolate, planar, 131, mode="bicubic"),
            "adaptive pooling": partial(nk.adaptive_avg_pool2d, planar, 5),
            "bilinear, channels last": partial(nk.interpolate, last, 99, mode="bilinear"),
            "pooling by teams": partial(nk.max_pool2d, last[:1], 28),
            "preprocess": partial(nk.preprocess, photographs, 256, dtype="float16"),
            "preprocess of a list": partial(nk.preprocess, list(photographs[:2]), 256),
            "roi_align": partial(nk.roi_align, planar, boxes, 7),
        }.items()
    ):
        yield name, False, call, EITHER[i % 2]


def convolutions():
    def images(*shape, dtype="float16"):
        return nk.empty(shape, dtype, channels_last=True)

    def on_tiles(slopes):
        tiles._plan(current().device, embeddings, embeddings, slopes)[1](*[0] * 10)

    x, embeddings = images(128, 128, 28, 28), nk.empty((512, 512), "bfloat16").layout
    fused = {"bias": nk.empty(128, "float16"), "padding": 1, "residual": x, "activation": "relu"}
    for name, (call, suited) in {
        "fused": (partial(nk.conv2d, x, images(128, 128, 3, 3), **fused), HOPPER_ONLY),
        "float32": (partial(nk.conv2d, nk.empty((64, 24, 56, 56)), nk.empty((128, 24, 3, 3))), HOPPER_ONLY),
        "first layer": (partial(nk.conv2d, images(64, 3, 224, 224), images(64, 3, 7, 7), None, 2, 3), HOPPER_ONLY),
        "depthwise": (partial(nk.conv2d, x, images(128, 1, 3, 3), groups=128, **fused), EVERY),
        "small groups": (partial(nk.conv2d, x, images(128, 8, 3, 3), groups=16, **fused), EVERY - {75}),
        "clip_loss": (partial(on_tiles, None), HOPPER_ONLY),
        "clip_loss's gradients": (partial(on_tiles, embeddings), HOPPER_ONLY),
    }.items():
        yield f"convolution {name}", False, call, suited


def calls():
    """(name, whether float64 belongs in it, a function that launches kernels, the architectures that it is for)."""
    for i, record in enumerate(RECORDS):
        for j, dtype in enumerate(record.dtypes):
            if record.compiled and dtype in ("float16", "int8", "bool"):
                continue
            wide, main = record.result_type(BY_NAME[dtype]) == FLOAT64 or dtype == "float64", dtype == "bfloat16"
            for sample in record.samples[: record.compiled] if main else record.samples[:1]:
                args, keywords = map_arrays(nk.to_device, *sample.draw(record, dtype))
                call = partial(record.function, *args, **keywords)
                yield f"{record.name} {dtype}", wide, call, EVERY if main else EITHER[(i + j) % 2]
    for i, (name, formula) in enumerate(FORMULAS.items()):
        yield f"fuse {name}", name == "plain powers", lambda f=formula: nk.fuse(f)(nk.empty(100)), EITHER[i % 2]
    for target in (*FLOATS, *FP8, np.dtype("u1")):
        yield (
            f"cast to {target}",
            target == FLOAT64,
            partial(nk.cast, nk.empty(100), target, saturate=target in FP8),
            EVERY,
        )
    for i, dtype in enumerate(("uint8", "float16", "float32", "float64")):
        for shape in (256, 256), (1255, 257), (5000, 3), (3, 5000):
            yield f"transpose {dtype} {shape}", False, partial(nk.copy, nk.empty(shape, dtype).T), EITHER[i % 2]
    yield from ((*each, EVERY) for each in reductions())
    yield from products()
    yield from ternary()
    yield from vision()
    yield from convolutions()


def faults(kernel, architecture, wide):
    ptx = kernel.ptx(architecture)
    report = kernel.cubin(ptx, architecture)[1]
    assert "bytes spill" in report
    if fingerprint(kernel.function, kernel.signature) != fingerprint(kernel.function, kernel.signature):
        yield "is never found in the cache"
    if spills(report):
        yield "spills"
    if "Potential Performance Loss" in report:
        yield "loses performance"
    if (
        kernel.shared + max(map(int, re.findall(r"(\d+) bytes smem", report)), default=0)
        > MOST_SHARED[architecture] << 10
    ):
        yield "needs too much shared memory"
    if ".f64" in ptx and not wide:
        yield "has float64"
    if ("griddepcontrol.wait" in ptx) != (architecture >= 90) or "ld.global.nc" in ptx:
        yield "may read before the kernel before it has ended"
    if re.search(r"\b(div|rem)\.[su]64", ptx):
        yield "has a 64-bit division"
    # With fewer at the start, the consumers would wait for ever for the registers that they are promised.
    if "setmaxnreg" in ptx and f"Used {65536 // kernel.threads // 8 * 8} registers" not in report:
        yield "starts with too few registers"


def main(architectures, share, shares):
    driver, done = collect_kernels(), set()
    gpu = current().device
    for name, wide, call, suited in [c for i, c in enumerate(calls()) if i // RUN % int(shares) == int(share)]:
        for architecture in suited.intersection(map(int, architectures.split(","))):
            gpu.assumed = architecture
            forget_plans()
            with driver.watching() as steps:
                call()
            launched = [step for step in steps if isinstance(step, Kernel)]
            assert launched, name
            for kernel in [each for each in dict.fromkeys(launched) if (each, architecture) not in done]:
                done.add((kernel, architecture))
                for fault in faults(kernel, architecture, wide):
                    print(f"{name} {fault}, on sm_{architecture}")
    print(len(done), "kernels")


if __name__ == "__main__":
    main(*sys.argv[1:])
