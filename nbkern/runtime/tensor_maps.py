"""Descriptions of batches of matrices, and of windows of images, for Hopper's copy engine."""

import ctypes
from functools import lru_cache
from typing import Any

from nbkern.intrinsics.define import SIMULATED
from nbkern.intrinsics.tensor_copy import MAP_BYTES, TensorMap, WindowMap
from nbkern.runtime.driver import check, cu


@lru_cache(maxsize=4096)
def tensor_maps(
    address: int, described: tuple[Any, ...], boxes: tuple[tuple[int, int], ...], tf32: bool = False
) -> Any:
    """The fields of a `TensorMap` or `WindowMap` for each box. With `tf32` the engine rounds what it loads.

    Maps are joined with `+`, and go to a kernel by value.
    """
    plain = tuple(
        (WindowMap if len(described[0]) == 4 else TensorMap)._make((address, *described, *box)) for box in boxes
    )
    return plain if SIMULATED else b"".join(_encoded(each, tf32) for each in plain)


def _encoded(plain: TensorMap | WindowMap, tf32: bool) -> bytes:
    columns = plain.width // plain.itemsize
    steps: tuple[int, ...]
    if isinstance(plain, WindowMap):
        encode, steps = cu.cuTensorMapEncodeIm2col, (1, *plain.steps[::-1], 1)
        box: tuple[Any, ...] = plain.lower[::-1], plain.upper[::-1], columns, plain.rows
    else:
        encode, steps = cu.cuTensorMapEncodeTiled, (1, 1, 1)
        box = ([cu.cuuint32_t(each) for each in (columns, plain.rows, 1)],)
    encoded = encode(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{'TFLOAT' if tf32 else 'UINT'}{8 * plain.itemsize}"),
        len(plain.shape),
        plain.address,
        [cu.cuuint64_t(each) for each in plain.shape[::-1]],
        [cu.cuuint64_t(each) for each in plain.strides[::-1]],
        *box,
        [cu.cuuint32_t(each) for each in steps],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{plain.width}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(check(encoded).getPtr(), MAP_BYTES)
