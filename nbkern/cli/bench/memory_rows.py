"""Transfers of pageable memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, library, on, random_array
from nbkern.reference import operations as reference
from nbkern.runtime.offline import is_offline

_MIB = 1 << 20


def _sample(result: Any) -> Any:
    return result[7::4099]


def _host_noise(size: int) -> np.ndarray:
    """In NumPy's own memory, as a user's array would be. Offline it is zeros, whose pages are never touched."""
    if is_offline():
        return np.zeros(size // 4, np.float32)
    return nk.to_host(random_array([size // 4], "float32")).copy()


def from_host(
    ours: Callable[..., Any], peers: dict[str, Callable[..., Any]], exact: Callable[..., Any], size: int
) -> Case:
    x = _host_noise(size)

    def peer(name: str) -> Contender:
        return Contender(partial(peers[name], library(name)), [[x]])

    return Case(
        Contender(ours, [[x]]),
        {name: partial(peer, name) for name in peers},
        _sample,
        lambda: exact(_sample(x)),
        bus_bytes=size,
    )


def _upload(size: int) -> Case:
    peers = {"torch": lambda torch, x: torch.from_numpy(x).cuda(), "cupy": lambda cupy, x: cupy.asarray(x)}
    return from_host(nk.to_device, peers, np.asarray, size)


def _gelu(size: int) -> Case:
    peers = {
        "torch": lambda torch, x: torch.nn.functional.gelu(torch.from_numpy(x).cuda()).cpu().numpy(),
        "cupy": lambda cupy, x: ((d := cupy.asarray(x)) * library("cupyx.scipy.special").ndtr(d)).get(),
    }
    return from_host(nk.gelu, peers, reference.gelu, size)


def _download(size: int) -> Case:
    sets = [[random_array([size // 4], "float32")]]
    peers = {"torch": on("torch", lambda torch, x: x.cpu(), sets), "cupy": on("cupy", lambda cupy, x: x.get(), sets)}
    return Case(Contender(nk.to_host, sets), peers, _sample, lambda: nk.to_host(_sample(sets[0][0])), bus_bytes=size)


_row = partial(Row, "Memory", wall=True)
ROWS = [
    _row("upload 1 GiB", partial(_upload, 1024 * _MIB), times_peer=4),
    _row("upload 32 MiB", partial(_upload, 32 * _MIB), times_peer=3),
    _row("upload 3 MB", partial(_upload, 3_000_000)),
    _row("download 1 GiB", partial(_download, 1024 * _MIB), times_peer=8),
    _row("download 32 MiB", partial(_download, 32 * _MIB), times_peer=8),
    _row("download 3 MB", partial(_download, 3_000_000)),
    _row("download 1 GiB, results kept", partial(_download, 1024 * _MIB), times_peer=4, keep_results=True),
    _row("download 32 MiB, results kept", partial(_download, 32 * _MIB), times_peer=4, keep_results=True),
    _row("gelu, NumPy in and out, 256 MiB", partial(_gelu, 256 * _MIB), times_peer=8),
]
