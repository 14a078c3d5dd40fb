"""The current streams of other libraries. nbkern imports none of them."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from nbkern.runtime.driver import DEFAULT_STREAM

CurrentStream = Callable[[int], int]
"""From a GPU's index to the stream that a library would work on now."""


def default_stream(index: int) -> int:
    return DEFAULT_STREAM


def named_stream(handle: int, index: int) -> int:
    return handle


def torch_stream(index: int) -> int:
    # torch.cuda.current_stream() alone takes longer than a launch.
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(index) or DEFAULT_STREAM


def cupy_stream(index: int) -> int:
    return sys.modules["cupy"].cuda.get_current_stream(index).ptr or DEFAULT_STREAM


def torch_probe(index: int) -> Callable[[], Any] | None:
    """A quick function that gives PyTorch's current stream, or 0 for the default. None until PyTorch is imported."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "cuda") or not hasattr(torch, "_C"):
        return None
    return partial(torch._C._cuda_getCurrentRawStream, index) if hasattr(torch._C, "_cuda_getDevice") else int


def in_use(index: int) -> dict[CurrentStream, Any]:
    """The libraries that are imported, each with its object for its current stream if that needs keeping alive."""
    found: dict[CurrentStream, Any] = {}
    if torch_probe(index) not in (None, int):
        found[torch_stream] = None  # PyTorch never destroys its streams
    cupy: Any = sys.modules.get("cupy")
    if hasattr(cupy, "cuda"):
        found[cupy_stream] = cupy.cuda.get_current_stream(index)
    return found
