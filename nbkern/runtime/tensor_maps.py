"""Descriptions of batches of matrices for Hopper's copy engine."""

import ctypes
from functools import lru_cache
from typing import Any

from nbkern.intrinsics.define import SIMULATED
from nbkern.intrinsics.tensor_copy import MAP_BYTES, TensorMap
from nbkern.runtime.driver import check, cu


@lru_cache(maxsize=4096)
def tensor_maps(address: int, described: tuple[Any, ...], boxes: tuple[tuple[int, int], ...]) -> Any:
    """The fields of a `TensorMap` for each box. Maps are joined with `+`, and go to a kernel by value."""
    plain = tuple(TensorMap._make((address, *described, *box)) for box in boxes)
    return plain if SIMULATED else b"".join(map(_encoded, plain))


def _encoded(plain: TensorMap) -> bytes:
    encoded = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * plain.itemsize}"),
        3,
        plain.address,
        [cu.cuuint64_t(each) for each in plain.shape[::-1]],
        [cu.cuuint64_t(each) for each in plain.strides[1::-1]],
        [cu.cuuint32_t(each) for each in (plain.width // plain.itemsize, plain.rows, 1)],
        [cu.cuuint32_t(1)] * 3,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{plain.width}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(check(encoded).getPtr(), MAP_BYTES)
