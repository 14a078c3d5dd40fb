"""Strided arrays to and from the GPU. The bus carries runs of bytes; rearranging is left to the GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkern.memory import host_pool
from nbkern.memory.array import Array, copy_into, packed
from nbkern.memory.device_pool import Allocation
from nbkern.memory.interchange import layout_of
from nbkern.memory.lanes import DIRECT_BYTES, download_bytes, upload_bytes, upload_pieces
from nbkern.memory.layout import Layout, dense_layout, dense_like, layout_at, same_steps, side_by_side
from nbkern.memory.rearrange import rearrange
from nbkern.runtime.context import aside

_SPARSEST = 4
"""A view that spans at most this many times its own bytes is sent whole, gaps included: one core packs slower."""


def _same_run(host: np.ndarray, device: Layout) -> bool:
    """Whether both are one run of bytes with the elements in the same places."""
    alike = device.dense and host.dtype == device.dtype and host.shape == device.shape
    return alike and same_steps(host.shape, host.strides, device.strides)


def _sendable(host: np.ndarray) -> tuple[np.ndarray, Layout]:
    """`host` if the bytes that it spans can be sent as they are, or else a copy without gaps."""
    source = layout_of(host)
    ragged = not source.dense and any(stride % host.itemsize for stride in host.strides)
    if ragged or not host.dtype.isnative or source.high - source.low > _SPARSEST * source.nbytes:
        gathered = host_result(dense_like(source))[0]
        rearrange(gathered, host, source.order)
        return gathered, layout_of(gathered)
    return host, source


def _arrived(source: Layout, block: Allocation, start: int = 0) -> Array:
    address = block.address + start - source.low
    return Array(address, layout_at(address, source.shape, source.strides, source.dtype), block)


def upload(host: np.ndarray) -> Array:
    """A device array with the values and axis order of `host`. It may have gaps and broadcast axes as well."""
    host, source = _sendable(host)
    block = Allocation(source.high - source.low)
    if source.size:
        upload_bytes(block.address, host_pool.address_of(host) + source.low, source.high - source.low)
    return _arrived(source, block)


def upload_all(arrays: Sequence[Any]) -> list[Array]:
    """`uploaded` as one transfer, so that many small arrays keep the lanes as busy as a large one."""
    hosts = [_sendable(x) for x in arrays if type(x) is np.ndarray]
    if len(hosts) < 2:
        return uploaded(arrays)
    *starts, size = side_by_side(source for _, source in hosts)
    block, placed = Allocation(size), list(zip(starts, hosts, strict=True))
    upload_pieces(block.address, [(at, at + s.high - s.low, host_pool.address_of(x) + s.low) for at, (x, s) in placed])
    arrivals = (_arrived(source, block, at) for at, (_, source) in placed)
    return [next(arrivals) if type(x) is np.ndarray else x for x in arrays]


def upload_constant(host: np.ndarray) -> Array:
    """An upload that neither waits for the user's work nor becomes part of a graph."""
    with aside():
        return upload(host)


def uploaded(operands: Sequence[Any]) -> list[Any]:
    """With each host array replaced by its upload."""
    return [upload(x) if type(x) is np.ndarray else x for x in operands]


def upload_into(target: Array, host: np.ndarray) -> None:
    if not _same_run(host, target.layout):
        copy_into(target, upload(host))
    elif target.size:
        upload_bytes(target.address, host_pool.address_of(host), target.nbytes)


def host_result(layout: Layout) -> tuple[np.ndarray, bool]:
    """A new array with this dense layout, and whether it is large and its pages have never been touched."""
    if layout.nbytes > DIRECT_BYTES:
        return host_pool.pageable.empty(layout)
    return np.ndarray(layout.shape, layout.dtype, strides=layout.strides), False


def download(source: Array) -> np.ndarray:
    """A new NumPy array with the values and axis order of `source`."""
    source = source if source.layout.dense else packed(source)
    layout = dense_like(source.layout)
    host, fresh = host_result(layout)
    if layout.size:
        download_bytes(host_pool.address_of(host), source.address, layout.nbytes, fresh)
    return host


def download_into(host: np.ndarray, source: Array, fresh: bool = False) -> None:
    if not host.size:
        return
    arranged = dense_layout(host.shape, source.dtype, layout_of(host).order)
    if source.shape != host.shape or not source.layout.follows(arranged.order):
        source = packed(source, arranged)
    if _same_run(host, source.layout):
        download_bytes(host_pool.address_of(host), source.address, source.nbytes, fresh)
    else:
        rearrange(host, download(source), arranged.order)
