"""The exceptions that are nbkern's own. Bad input raises plain ValueError or TypeError."""

INSTALL_HINT = "run: pip install 'numba-cuda[cu13]' 'cuda-toolkit[cublas]', with cu12 for a CUDA 12 driver"


class CudaError(RuntimeError):
    """A `RuntimeError`: the CUDA driver, the compiler or cuBLAS failed, or is missing."""


class NoDeviceError(CudaError):
    """A `CudaError`: no usable GPU was found. The message says why."""


class OutOfMemoryError(MemoryError):
    """A `MemoryError`: an allocation failed, even after pooled memory was released.

    The library stays usable. Inputs and an optimizer's state are intact, but `out` may be partly written.
    """


def check_pickle_format(name: str, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(f"this {name} was pickled in format {version}; this nbkern reads up to {newest}")
