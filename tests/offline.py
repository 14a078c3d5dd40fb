"""Lets operations plan and compile their kernels on a machine with no GPU. Nothing is launched."""

import sys

from cuda.bindings import driver as bindings

from nbkern.intrinsics.records import leaves
from nbkern.linalg.cublas import call
from nbkern.runtime.kernel import Kernel
from nbkern.runtime.simulated_driver import SimulatedDriver


def collect_kernels():
    """From now on, the list that this returns gains each kernel that an operation would launch."""
    driver, kernels = SimulatedDriver(), []
    for name, module in list(sys.modules.items()):
        if name.startswith("nbkern.") and hasattr(module, "cu"):
            module.cu = driver

    driver.cuTensorMapEncodeTiled = driver.cuTensorMapEncodeIm2col = lambda *given: (0, bindings.CUtensorMap())

    def configure(kernel, *grid):
        kernel._fixed.pack(*leaves(grid[2:]))
        return lambda *words: kernels.append(kernel)

    Kernel.configure, call.plan = configure, lambda problem: None
    Kernel.resident_blocks = lambda kernel, threads: 1
    return kernels
