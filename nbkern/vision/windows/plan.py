"""Chooses the kernel for some windows."""

from functools import lru_cache

from nbkern.memory.layout import Layout
from nbkern.runtime.kernel import Launch, in_sequence
from nbkern.vision.windows.axis import Windows
from nbkern.vision.windows.direct import plan_direct
from nbkern.vision.windows.tile_kernel import kernel
from nbkern.vision.windows.tiling import tiles


def plan_windows(windows: Windows, source: Layout, target: Layout, processors: int) -> Launch:
    """For arrays of four axes that are not empty. The launch takes the words that `pixels` names."""
    if tiled := tiles(windows, source, target, processors):
        return kernel(tiled.variant, False).configure(tiled.blocks, tiled.threads, tiled.tiling)
    return in_sequence(plan_direct(windows, source, target, processors))


remembered_plan = lru_cache(maxsize=1024)(plan_windows)
"""For callers other than a `Windowed`, which keeps its own plans."""
