"""`nbkern info`."""

import argparse
import importlib.util
import os
import platform
from collections.abc import Iterator
from importlib import metadata

import nbkern as nk
from nbkern.runtime import cache
from nbkern.runtime.compiler import load_library
from nbkern.runtime.driver import check, cu

_PACKAGES = ("numpy", "numba", "numba-cuda", "cuda-bindings", "ml_dtypes")
_LIBRARIES = {"nvvm": "NVVM", "nvJitLink": "nvJitLink", "cublasLt": "cuBLASLt"}
OPTIONAL = {
    "demo": (("PIL", "skimage"), "run: pip install pillow scikit-image"),
    "bench": (("rich", "matplotlib"), "run: pip install matplotlib rich"),
    "peers": (("torch", "cupy"), "nbkern bench compares with them if they are installed"),
}
"""Modules, and what to do without them. Naming the packages is right wherever nbkern itself came from."""


def _required() -> Iterator[tuple[str, str, bool]]:
    """(what, its state, whether it works)."""
    try:
        gpu = nk.device_info()
    except nk.CudaError as error:
        yield "GPU", str(error), False
    else:
        capability, memory = (
            "{}.{}".format(*gpu.compute_capability),
            f"{gpu.free_memory / 2**30:.1f} of {gpu.total_memory / 2**30:.1f} GiB free",
        )
        yield (
            "GPU",
            f"{gpu.name}, compute capability {capability}, {gpu.multiprocessors} multiprocessors, {memory}",
            True,
        )
        if gpu.simulated:
            return
        version = check(cu.cuDriverGetVersion())
        yield "driver", f"CUDA {version // 1000}.{version % 1000 // 10}", True
    for library, label in _LIBRARIES.items():
        try:
            yield label, load_library(library), True
        except nk.CudaError as error:
            yield label, str(error), False


def _cache() -> str:
    folder = cache.directory()
    sizes = [path.stat().st_size for path in folder.glob("*")]
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    warning = "; not writable, so every run compiles (set NBKERN_CACHE_DIR)"
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return f"{folder}: {len(sizes)} files, {sum(sizes) / 2**20:.1f} MiB{'' if writable else warning}"


def run(options: argparse.Namespace) -> int:
    """Exits with 1 if nbkern cannot run here."""
    required = list(_required())
    lines = [("nbkern", nk.__version__), *((label, state) for label, state, _ in required)]
    lines += [("Python", platform.python_version()), *((name, metadata.version(name)) for name in _PACKAGES)]
    for label, (modules, advice) in OPTIONAL.items():
        missing = [name for name in modules if not importlib.util.find_spec(name)]
        lines.append((label, f"missing {' and '.join(missing)}; {advice}" if missing else "installed"))
    for label, state in (*lines, ("cache", _cache())):
        print(f"{label:15}{state}")
    return 0 if all(works for _, _, works in required) else 1
