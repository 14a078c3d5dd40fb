"""The raw strided copy."""

from functools import lru_cache

from nbkern.intrinsics.define import device
from nbkern.memory.layout import Layout
from nbkern.memory.walk.plan import plan_walk
from nbkern.runtime.kernel import Launch

unchanged = device(lambda elements: elements)


@lru_cache(maxsize=1024)
def copy_bits(source: Layout, target: Layout) -> Launch:
    """A function that takes the two addresses and queues the copy."""
    return plan_walk(unchanged, [source], [target])
