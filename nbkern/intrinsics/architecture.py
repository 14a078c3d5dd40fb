"""The architecture being compiled for, as a constant that kernels can branch on."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.cuda import cgutils

from nbkern.intrinsics.define import typed

OLDEST = 75
OLDEST_FP8 = 89
HOPPER = 90
"""The only one with `wgmma`."""
EARLY_START = 90
"""The first whose kernels can start before the one before them has ended."""


def _emit(context: Any, builder: ir.IRBuilder, values: Sequence[Any]) -> Any:
    name = context.insert_string_const_addrspace(builder, "__CUDA_ARCH")
    reflect = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(ir.IntType(32), [name.type]), "__nvvm_reflect"
    )
    return builder.udiv(builder.call(reflect, [name]), ir.IntType(32)(10))


# Numba compiles a device function once for all architectures, so the choice is left to NVVM, which drops the
# branch not taken. The simulator plays the oldest GPU and so runs the portable branches.
architecture = typed(types.int32, (), _emit, lambda: OLDEST)
