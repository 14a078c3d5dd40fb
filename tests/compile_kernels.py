"""Compiles the kernels of some records with no GPU, and prints what is wrong with any.

usage: compile_kernels.py ARCHITECTURE[,...] SHARE SHARES
"""

import re
import sys
from functools import partial

import numpy as np
from offline import collect_kernels
from records import RECORDS
from support import map_arrays
from test_fuse import FORMULAS

import nbkern as nk
from nbkern.dtypes import BY_NAME, FLOAT64, FLOATS, FP8
from nbkern.runtime.compiler import spills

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


def calls():
    """(name, whether float64 belongs in it, a function that launches kernels)."""
    for record in RECORDS:
        for dtype in record.dtypes:
            if record.compiled and dtype in ("float16", "int8", "bool"):
                continue
            wide = record.result_type(BY_NAME[dtype]) == FLOAT64 or dtype == "float64"
            for sample in record.samples[: record.compiled] if dtype == "bfloat16" else record.samples[:1]:
                args, keywords = map_arrays(nk.to_device, *sample.draw(record, dtype))
                yield f"{record.name} {dtype}", wide, lambda r=record, a=args, k=keywords: r.function(*a, **k)
    for name, formula in FORMULAS.items():
        yield f"fuse {name}", name == "plain powers", lambda f=formula: nk.fuse(f)(nk.empty(100))
    for target in (*FLOATS, *FP8, np.dtype("u1")):
        yield f"cast to {target}", target == FLOAT64, lambda t=target: nk.cast(nk.empty(100), t, saturate=t in FP8)
    for dtype in "uint8", "float16", "float32", "float64":
        for shape in (256, 256), (1255, 257), (5000, 3), (3, 5000):
            yield f"transpose {dtype} {shape}", False, lambda s=shape, t=dtype: nk.copy(nk.empty(s, t).T)
    yield from reductions()
    for dtype in FLOATS:
        yield f"tiled {dtype}", dtype == FLOAT64, lambda t=dtype: nk.matmul(*[nk.empty((128, 128), t)] * 2)


def main(architectures, share, shares):
    launched, done = collect_kernels(), set()
    for name, wide, call in [c for i, c in enumerate(calls()) if i // RUN % int(shares) == int(share)]:
        launched.clear()
        call()
        assert launched, name
        for kernel in set(launched) - done:
            done.add(kernel)
            for architecture in map(int, architectures.split(",")):
                ptx = kernel.ptx(architecture)
                report = kernel.cubin(ptx, architecture)[1]
                assert "bytes spill" in report
                if spills(report):
                    print(f"{name} spills on sm_{architecture}")
                if ".f64" in ptx and not wide:
                    print(f"{name} has float64 on sm_{architecture}")
                if ("griddepcontrol.wait" in ptx) != (architecture >= 90) or "ld.global.nc" in ptx:
                    print(f"{name} may read before the kernel before it has ended, on sm_{architecture}")
                if re.search(r"\b(div|rem)\.[su]64", ptx):
                    print(f"{name} has a 64-bit division on sm_{architecture}")
    print(len(done), "kernels")


if __name__ == "__main__":
    main(*sys.argv[1:])
