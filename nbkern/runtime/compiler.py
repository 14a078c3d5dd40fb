"""A `@cuda.jit` function to PTX and to a cubin. None of it needs a GPU."""

import contextlib
import gc
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm

from nbkern.errors import INSTALL_HINT, CudaError
from nbkern.intrinsics.architecture import EARLY_START, HOPPER
from nbkern.intrinsics.barriers import AWAIT_PREVIOUS
from nbkern.intrinsics.tensor_copy import MAP_BYTES

_HOPPER_ALONE = f".target sm_{HOPPER}a"


def load_library(name: str) -> str:
    """Loads one of NVIDIA's libraries and gives its path."""
    try:
        return pathfinder.load_nvidia_dynamic_lib(name).abs_path
    except pathfinder.DynamicLibNotFoundError:
        raise CudaError(f"NVIDIA's {name} library was not found; {INSTALL_HINT}") from None


@cache
def toolchain() -> tuple[Any, ...]:
    """Tells one installed compiler from another. NVVM has no useful version, so its size stands in."""
    load_library("nvJitLink")
    return nvjitlink.version(), os.path.getsize(load_library("nvvm"))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Numba makes objects by the million as it loads and compiles, and the collections they set off find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def compiling_for(architecture: int) -> Iterator[None]:
    """Numba asks the current GPU for its architecture whenever it meets a device function. This answers instead."""
    toolchain()
    with global_compiler_lock, collector_paused():
        ask = dispatcher.get_current_device
        dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=divmod(architecture, 10))
        try:
            yield
        finally:
            dispatcher.get_current_device = ask


def entry_name(kernel: Any) -> str:
    """What the kernel is called in its cubin, and so in profilers. Numba's own name changes from run to run."""
    return f"nbkern_{kernel.py_func.__name__}"


def to_ptx(kernel: Any, signature: Sequence[Any], threads: int, architecture: int) -> str:
    with compiling_for(architecture):
        ptx, _ = cuda.compile_ptx(kernel.py_func, tuple(signature), cc=divmod(architecture, 10), launch_bounds=threads)
    (mangled,) = re.findall(r"\.entry ([\w$]+)", ptx)
    if architecture >= EARLY_START and AWAIT_PREVIOUS not in ptx:  # every kernel is started early
        ptx = re.sub(r"\.entry [^{]*\{", rf"\g<0>\n\t{AWAIT_PREVIOUS}", ptx)
    return ptx.replace(mangled, entry_name(kernel))


def for_hopper(ptx: str, cluster: int, maps: int) -> str:
    """Adds what Numba cannot say: Hopper's own instructions, clusters, and tensor maps as the last parameter."""
    ptx = ptx.replace(f".target sm_{HOPPER}", _HOPPER_ALONE)
    if not maps:
        return ptx
    last = re.findall(r"\.param \.[ub]64 (\w+)\s*\)\s*\.maxntid", ptx)[0]
    ptx = re.sub(rf"\.param \.[ub]64 {last}\b", f".param .align 64 .b8 {last}[{maps * MAP_BYTES}]", ptx)
    ptx = re.sub(rf"ld\.param\.[ub]64\s+(%\w+), \[{last}\];", rf"mov.b64 \1, {last}; cvta.param.u64 \1, \1;", ptx)
    clusters = f"\n.explicitcluster\n.reqnctapercluster {cluster}, 1, 1" * (cluster > 1)
    return re.sub(r"\.maxntid.*", rf"\g<0>\n.minnctapersm 1{clusters}", ptx)


def _whole_program(ptx: str) -> bytes:
    """PTX as a module for link-time optimization. Otherwise nvJitLink leaves `setmaxnreg` out, for others to link."""
    body = re.sub(r"\.common .*", "", ptx.partition(".address_size 64")[2])
    quoted = re.sub(r'["\\\n\t]', lambda special: f"\\{ord(special[0]):02X}", body)
    module = (
        f'target triple = "nvptx64-nvidia-cuda"\ntarget datalayout = "{nvvm.NVVM().data_layout}"\n'
        f'module asm "{quoted}"\n!nvvmir.version = !{{!0}}\n!0 = !{{i32 2, i32 0}}'
    )
    return nvvm.compile_ir(module, arch=f"compute_{HOPPER}a", gen_lto=None)


def to_cubin(ptx: str, architecture: int) -> tuple[bytes, str]:
    """The machine code, and the assembler's report of registers and spills."""
    options = [f"-arch=sm_{architecture}", "-Xptxas=-v", "-no-cache"]
    kind, code = nvjitlink.InputType.PTX, ptx.encode()
    if _HOPPER_ALONE in ptx:
        options = [options[0] + "a", *options[1:], "-lto"]
        kind, code = nvjitlink.InputType.LTOIR, _whole_program(ptx)
    try:
        linker = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError as error:
        release = "{}.{}".format(*nvjitlink.version())
        raise CudaError(f"nvJitLink {release} cannot compile for sm_{architecture} ({error}); upgrade it") from None

    def read(size: Any, fill: Any) -> bytes:
        buffer = bytearray(size(linker))
        fill(linker, buffer)
        return bytes(buffer)

    try:
        nvjitlink.add_data(linker, kind, code, len(code), "kernel")
        nvjitlink.complete(linker)
        cubin = read(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        return cubin, read(nvjitlink.get_info_log_size, nvjitlink.get_info_log).decode()
    except nvjitlink.nvJitLinkError:
        raise CudaError(read(nvjitlink.get_error_log_size, nvjitlink.get_error_log).decode().rstrip("\0")) from None
    finally:
        nvjitlink.destroy(linker)


def spills(report: str) -> bool:
    return any(map(int, re.findall(r"(\d+) bytes spill", report)))
