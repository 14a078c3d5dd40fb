"""The exceptions that are nbkern's own. Bad input raises plain ValueError or TypeError."""


class CudaError(RuntimeError):
    """The CUDA driver, the compiler or cuBLAS failed."""


class NoDeviceError(CudaError):
    """No usable GPU was found."""


class OutOfMemoryError(MemoryError):
    """An allocation failed. The library stays usable."""


def check_pickle_format(name: str, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(f"this {name} was pickled in format {version}; this nbkern reads up to {newest}")
