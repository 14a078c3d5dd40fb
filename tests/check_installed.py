"""For scripts/check-install: the installed nbkern compiles kernels with its environment's own libraries and no GPU."""

import sys
from importlib import metadata

from offline import collect_kernels

import nbkern as nk
from nbkern.runtime.compiler import load_library, spills
from nbkern.runtime.context import current

assert nk.__version__ == metadata.version("nbkern")
for path in nk.__file__, *map(load_library, ("nvvm", "nvJitLink", "cublasLt")):
    assert path.startswith(sys.prefix), path

driver = collect_kernels()
x = nk.empty((4096, 4096), "bfloat16")


def compiled(call, architecture):
    """The PTX of the call's last kernel."""
    current().device.assumed = architecture
    with driver.watching() as launched:
        call()
    ptx = launched[-1].ptx(architecture)
    cubin, report = launched[-1].cubin(ptx, architecture)
    assert cubin.startswith(b"\x7fELF") and not spills(report) and "Performance Loss" not in report, report
    return ptx


for architecture in 75, 120:
    compiled(lambda: nk.gelu(x), architecture)
assert "wgmma" in compiled(lambda: nk.linear(x, x, backend="nbkern"), 90)
