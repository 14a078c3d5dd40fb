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


def in_use(index: int) -> list[CurrentStream]:
    """Those that are imported."""
    found: list[CurrentStream] = [torch_stream] if torch_probe(index) not in (None, int) else []
    return [*found, cupy_stream] if hasattr(sys.modules.get("cupy"), "cuda") else found


def watch_stream(library: CurrentStream, index: int) -> Callable[[], Any]:
    """A function that gives something true for as long as the library's current stream exists."""
    if library is cupy_stream:
        return weakref.ref(sys.modules["cupy"].cuda.get_current_stream(index))
    return lambda: True  # PyTorch never destroys its streams
