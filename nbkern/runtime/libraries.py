"""The current streams of other libraries. nbkern imports none of them."""

import sys
import weakref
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
    torch = sys.modules["torch"]
    # torch.cuda.current_stream() alone takes longer than a launch.
    return (torch.cuda._initialized and torch._C._cuda_getCurrentRawStream(index)) or DEFAULT_STREAM


def cupy_stream(index: int) -> int:
    return sys.modules["cupy"].cuda.get_current_stream(index).ptr or DEFAULT_STREAM


def _torch_imported() -> bool:
    return hasattr(getattr(sys.modules.get("torch"), "cuda", None), "_initialized")


def torch_probe(index: int) -> Callable[[], int] | None:
    """A quick function that gives PyTorch's current stream, or 0 for the default. None until PyTorch uses a GPU."""
    if not (_torch_imported() and sys.modules["torch"].cuda._initialized):  # it may be a build that cannot
        return None
    return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, index)


def torch_arrival() -> Callable[[], Any]:
    """A quick function that turns true when PyTorch is a step closer to using a GPU."""
    if _torch_imported():
        return partial(getattr, sys.modules["torch"].cuda, "_initialized")
    return partial(sys.modules.__contains__, "torch")


def in_use() -> list[CurrentStream]:
    """Those that are imported."""
    found: list[CurrentStream] = [torch_stream] if _torch_imported() else []
    return [*found, cupy_stream] if hasattr(sys.modules.get("cupy"), "cuda") else found


def watch_stream(library: CurrentStream, index: int) -> Callable[[], Any]:
    """A function that gives something true for as long as the library's current stream exists."""
    if library is cupy_stream:
        return weakref.ref(sys.modules["cupy"].cuda.get_current_stream(index))
    return lambda: True  # PyTorch never destroys its streams
