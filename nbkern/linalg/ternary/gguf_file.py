"""Ternary tensors in GGUF files."""

import difflib
import os
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_OPERATION = "TernaryWeight.from_gguf"
_DISPUTED_TYPE = "42"


class _Tensor(NamedTuple):
    type: Any
    shape: tuple[int, ...]
    offset: int
    size: int


def _gguf() -> Any:
    try:
        import gguf
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{_OPERATION} needs nbkern's gguf extra: pip install gguf", name=error.name
        ) from None
    return gguf


@lru_cache(maxsize=1)
def _tensors(path: str, version: tuple[int, ...]) -> dict[str, _Tensor]:
    """Kept, because a model is read a tensor at a time, and its vocabulary takes seconds to parse."""
    got = f"{_OPERATION}: {path}"
    with open(path, "rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError(f"{got} is not a GGUF file: it does not start with 'GGUF'")
    try:
        reader = _gguf().GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        unknown = re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error))
        if not unknown:
            raise ValueError(f"{got} is truncated, damaged or too new; the gguf package says: {error}") from None
        why = ", which several projects use for different layouts" * (unknown[1] == _DISPUTED_TYPE)
        raise ValueError(
            f"{got} has a tensor of type {unknown[1]}{why}, so the gguf package cannot open it; "
            "pass the tensor's bytes and their format to TernaryWeight.from_blocks"
        ) from None
    if reader.byte_order != "I":
        raise ValueError(f"{got} is big-endian; it takes a little-endian file")
    return {
        each.name: _Tensor(each.tensor_type, tuple(each.shape.tolist()[::-1]), each.data_offset, each.n_bytes)
        for each in reader.tensors
    }


def read(path: Any, name: str) -> tuple[np.ndarray, tuple[int, ...] | None]:
    """The tensor as `tq2_0` bytes and its shape, or else as a ternary matrix of floats and None."""
    if not isinstance(path, str | bytes | os.PathLike) or not isinstance(name, str):
        raise TypeError(f"{_OPERATION}: path is {path!r} and name is {name!r}; it takes a file's path and a string")
    path, status = os.fsdecode(path), os.stat(path)
    tensors = _tensors(path, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))
    if name not in tensors:
        near = ", ".join(map(repr, difflib.get_close_matches(name, tensors, 5, 0))) or "none"
        raise ValueError(f"{_OPERATION}: {path} has no tensor named {name!r}; the nearest are {near}")
    kind, shape, offset, size = tensors[name]
    if kind.name not in ("TQ2_0", "TQ1_0"):
        raise TypeError(
            f"{_OPERATION}: {name!r} has type {kind.name}; it takes TQ2_0 or TQ1_0. "
            "TernaryWeight.quantize fits other weights"
        )
    if len(shape) != 2:
        raise ValueError(f"{_OPERATION}: {name!r} has shape {shape}; it takes a matrix")
    data = np.fromfile(path, np.uint8, size, offset=offset)
    return (data, shape) if kind.name == "TQ2_0" else (_gguf().dequantize(data.reshape(shape[0], -1), kind), None)
