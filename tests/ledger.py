"""An account of the blocks that nbkern takes from the driver."""

import gc

from routes import forget_all_plans

import nbkern as nk
from nbkern.memory import device_pool
from nbkern.runtime.driver import cu


class _NoSpares(dict):
    def setdefault(self, key, spares):
        return spares  # the pool takes this for an eviction


def keep_no_spares(patch):
    """From now on each allocation goes to the driver, and each dropped block goes back to it."""
    patch.setattr(device_pool, "_spares", _NoSpares(device_pool._spares))
    nk.empty_cache()


class Ledger:
    def __init__(self, patch):
        self.live = {}
        """Sizes by address, of the blocks taken since it began."""
        allocate, free = cu.cuMemAllocFromPoolAsync, cu.cuMemFreeAsync

        def allocating(size, *where):
            code, address = allocate(size, *where)
            if not code:
                self.live[int(address)] = size
            return code, address

        def freeing(address, stream):
            self.live.pop(address, None)
            return free(address, stream)

        patch.setattr(cu, "cuMemAllocFromPoolAsync", allocating)
        patch.setattr(cu, "cuMemFreeAsync", freeing)

    def leaked(self):
        """The sizes of the blocks that stay when every cache is emptied."""
        forget_all_plans()
        nk.empty_cache()
        if self.live:
            gc.collect()
            nk.empty_cache()
        return list(self.live.values())
