"""One launch for a list of images of different sizes."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.intrinsics.powers import power_within
from nbkern.intrinsics.records import leaves, packer, record_type
from nbkern.memory.array import Array
from nbkern.memory.layout import Layout
from nbkern.memory.transfer import upload_constant
from nbkern.vision.pixels import held_for
from nbkern.vision.windows.axis import Windows
from nbkern.vision.windows.plan import remembered_plan
from nbkern.vision.windows.tile import Tiling, Variant
from nbkern.vision.windows.tile_kernel import kernel
from nbkern.vision.windows.tiling import general_variant, tiles

_SOURCE_START, _TARGET_START, _FIRST_BLOCK = -3, -2, -1
"""A tiling's last fields, which depend on more than an image's layout."""
_SHEETS = 4


_packer = cache(lambda result: packer(record_type(Tiling, held_for(result))))


@lru_cache(maxsize=4096)
def _row(windows: Windows, source: Layout, target: Layout, share: float, variant: Variant) -> tuple[bytes, int] | None:
    """An image's part of the table, and its number of blocks."""
    tiled = tiles(windows, source, target, share, variant)
    return tiled and (_packer(target.dtype).pack(*leaves(tiled.tiling)), tiled.blocks)


def run_listed(
    call: Call,
    windows_of: Callable[[Layout], Windows],
    sources: Sequence[tuple[int, Layout]],
    result: Array,
    *words: int,
) -> None:
    """Each source is the address and the layout of a batch of one, and makes one image of `result`."""
    target, processors, first = result[:1].layout, call.stream.device.multiprocessors, sources[0][1]
    variant = general_variant(windows_of(first), first, target, _SHEETS)
    share, rows, places = processors / power_within(len(sources)), [], []
    for i, (address, source) in enumerate(sources):
        windows, to = windows_of(source), result.address + i * result.strides[0]
        if row := _row(windows, source, target, share, variant):
            rows.append(row[0])
            places.append((address, to, row[1]))
        else:
            remembered_plan(windows, source, result[i : i + 1].layout, processors)(address, to, *words)
    if not rows:
        return
    table = np.frombuffer(bytearray().join(rows), np.int64).reshape(len(rows), -1)
    starts, ends, blocks = np.array(places).T
    table[:, _SOURCE_START] += starts
    table[:, _TARGET_START], table[:, _FIRST_BLOCK] = ends, blocks.cumsum() - blocks
    image_of_block = np.repeat(np.arange(len(rows), dtype=np.uint32), blocks)
    both = upload_constant(np.concatenate([table.view(np.uint32).ravel(), image_of_block]))
    call.use("its table", both.owner, False)
    launch = kernel(variant, True).configure(len(image_of_block), variant.budget.threads)
    launch(0, 0, *words, both.address, both.address + table.nbytes)
