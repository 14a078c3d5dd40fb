"""Host functions compiled by Numba, kept in the same cache as kernels and called without the GIL."""

import ctypes
from typing import Any

import numba
from llvmlite import binding as llvm

from nbkern.runtime.cache import cached
from nbkern.runtime.compiler import collector_paused
from nbkern.runtime.fingerprint import fingerprint

_SYMBOL = "nbkern_entry"


def host_function(function: Any, words: int) -> Any:
    """`function`, which takes `words` int64s, returns one and never raises, as a ctypes function."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(*processor, jit=True)

    @collector_paused()
    def build() -> bytes:
        compiled = numba.cfunc(numba.int64(*[numba.int64] * words), error_model="numpy", _nrt=False)(function)
        module = llvm.parse_assembly(compiled.inspect_llvm())
        module.get_function(compiled.native_name).name = _SYMBOL
        return machine.emit_object(module)

    code = cached(f"{fingerprint(function, processor)}.o", build)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(_SYMBOL)
    engine.detach()  # never freed: a thread may still be in this code when Python exits
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * words)(address)
