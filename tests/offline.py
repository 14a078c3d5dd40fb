"""Lets operations plan and compile their kernels on a machine with no GPU. Nothing is launched."""

from nbkern.intrinsics.architecture import HOPPER
from nbkern.linalg.cublas import call
from nbkern.runtime import offline


def collect_kernels():
    """Gives the offline driver, to watch. cuBLAS declines every product, so that each gets a kernel to compile."""
    call.plan = lambda problem, whole_k=False: None
    return offline.start(HOPPER)
