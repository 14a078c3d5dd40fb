"""Kernels, compiled on first use and launched through the driver: Numba's own launch takes five times as long."""

import ctypes
import re
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from numba import types

from nbkern.errors import INSTALL_HINT, CudaError
from nbkern.intrinsics.define import SIMULATED
from nbkern.intrinsics.records import leaves, packer
from nbkern.intrinsics.tensor_copy import MAP_BYTES
from nbkern.runtime import compiler
from nbkern.runtime.cache import cached
from nbkern.runtime.context import PARAMETER_SLOTS, current, local
from nbkern.runtime.devices import Device
from nbkern.runtime.driver import check, cu, failure, version
from nbkern.runtime.fingerprint import fingerprint
from nbkern.runtime.forks import kept_across_forks
from nbkern.runtime.streams import beside_captures

if SIMULATED:
    from nbkern.runtime.simulator import simulate

Launch = Callable[..., None]

_MOST_REGISTERS = 128
_SHARED_LIMIT = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_functions: dict[tuple[str, Device], Any] = {}
_loading = kept_across_forks(threading.RLock())


def in_sequence(launches: Sequence[Launch]) -> Launch:
    """One launch that gives its words to each of these."""

    def launch_all(*words: int) -> None:
        for each in launches:
            each(*words)

    return launches[0] if len(launches) == 1 else launch_all


def _module(cubin: bytes) -> Any:
    returned = cu.cuModuleLoadData(cubin)
    if returned[0] and (found := version() // 1000) < (needed := compiler.toolchain()[0][0]):
        raise CudaError(f"a driver for CUDA {found} cannot load what CUDA {needed} compiles; {INSTALL_HINT}")
    return check(returned)


class Kernel:
    """A `@cuda.jit` function for blocks of at most `threads`.

    Its first parameter is a tuple of `words` int64s that change from call to call, such as addresses. The others,
    of the types `fixed`, are bound by `configure`. It gets at most `registers`, or as few more as avoid spills.

    A block has `shared` bytes at `shared_start()`, and is one of a `cluster`. With `maps`, the last parameter is that
    many tensor maps, and they come after the words of a launch.
    """

    def __init__(
        self,
        function: Any,
        words: int,
        fixed: Sequence[Any],
        threads: int,
        registers: int | None = None,
        *,
        shared: int = 0,
        cluster: int = 1,
        maps: int = 0,
    ) -> None:
        self.function, self.words, self.threads, self.registers = function, words, threads, registers
        self.shared, self.cluster, self.maps = shared, cluster, maps
        self.signature = (types.UniTuple(types.int64, words), *fixed, *[types.int64] * bool(maps))
        # Every parameter gets an 8-byte slot, so that one table of pointers serves all kernels.
        self._fixed = packer(tuple(fixed))
        if (slots := words + self._fixed.size // 8) > PARAMETER_SLOTS:
            raise ValueError(f"too many arrays and axes for one kernel: {slots} parameters")
        self._handles: dict[Device, Any] = {}
        # A CUlaunchConfig (grid, block, shared memory; stream and attributes), then the parameters.
        self._call = struct.Struct(f"<32s24s{words}q{self._fixed.size}s{f'{maps * MAP_BYTES}s' * bool(maps)}")

    def ptx(self, architecture: int) -> str:
        ptx = compiler.to_ptx(self.function, self.signature, self.threads, architecture)
        return compiler.for_hopper(ptx, self.cluster, self.maps) if "wgmma" in ptx else ptx

    def cubin(self, ptx: str, architecture: int) -> tuple[bytes, str]:
        """The machine code, and the assembler's report."""
        limits = (self.registers, *range(self.registers + 8, _MOST_REGISTERS, 8)) if self.registers else ()
        for registers in (each for each in limits if each < 65536 // self.threads):
            cubin, report = compiler.to_cubin(re.sub(r"\.maxntid.*", f".maxnreg {registers}", ptx), architecture)
            if not compiler.spills(report):
                return cubin, report
        return compiler.to_cubin(ptx, architecture)

    def _require(self, needed: int, most: int, what: str, device: Device) -> None:
        if needed > most:
            name = compiler.entry_name(self.function)
            raise CudaError(f"the kernel {name} needs {needed:,} {what}, and {device.name} allows {most:,}")

    def _load(self, device: Device) -> Any:
        if device in self._handles:
            return self._handles[device]
        self._require(self.shared, device.most_shared, "bytes of shared memory", device)
        actual, assumed = device.architecture, device.assumed
        key = fingerprint(
            self.function,
            self.signature,
            self.threads,
            self.registers,
            self.shared,
            self.cluster,
            self.maps,
            assumed,
            actual,
            compiler.toolchain(),
        )
        with _loading, beside_captures():
            if (key, device) not in _functions:
                cubin = cached(f"{key}.cubin", lambda: self.cubin(self.ptx(assumed), actual)[0])
                function = check(cu.cuModuleGetFunction(_module(cubin), compiler.entry_name(self.function).encode()))
                if self.shared:
                    check(cu.cuFuncSetAttribute(function, _SHARED_LIMIT, self.shared))
                _functions[key, device] = ctypes.byref(ctypes.c_char.from_address(int(function)))
        return self._handles.setdefault(device, _functions[key, device])

    def resident_blocks(self, threads: int) -> int:
        """How many the current GPU runs at once."""
        device = current().device
        if SIMULATED:
            return device.multiprocessors * self.threads // threads
        function = ctypes.addressof(self._load(device)._obj)
        return device.multiprocessors * check(
            cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, self.shared)
        )

    def _pack_with_maps(self, *parts: Any) -> None:
        """They go last, where they may run past their slot."""
        self._call.pack_into(*parts[:-2], parts[-1], parts[-2])

    def configure(self, blocks: int, threads: int, *fixed: Any) -> Launch:
        """A function that takes the words and queues the kernel, on the stream that `current` last gave."""
        device = current().device
        self._require(blocks, device.most_blocks, "blocks", device)
        if SIMULATED:
            count = self.words
            return lambda *words: simulate(
                self, blocks, threads, local.state.stream.handle, (words[:count], *fixed, *words[count:])
            )
        grid, tail = struct.pack("<7I", blocks, 1, 1, threads, 1, 1, self.shared), (self._fixed.pack(*leaves(fixed)),)
        pack: Any = self._pack_with_maps if self.maps else self._call.pack_into
        handle = self._load(device)

        def launch(*words: int) -> None:
            state = local.state
            function = handle if state.device is device else self._load(state.device)
            head = state.buffer, 0, grid, state.stream.in_config
            pack(*head + words + tail)
            code = state.submit(state.config, function, state.parameters, None)
            if code:
                raise failure(code)

        return launch
