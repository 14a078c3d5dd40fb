"""Checks and times one draw, through each interface."""

import math
from collections.abc import Iterator
from typing import Any

import nbkern as nk
from nbkern.cli.bench import timing
from nbkern.cli.bench.case import Contender, library
from nbkern.cli.sweep.draws import Draw
from nbkern.cli.sweep.interfaces import Arguments, Call, bound
from nbkern.cli.sweep.trial import leaves
from nbkern.cli.sweep.verify import require_accuracy, types_of
from nbkern.runtime.context import current
from nbkern.runtime.driver import check, cu

LIMITS = {"tiny": 1.25, "large": 1.1}

_MOST_HOST_BYTES = 16 << 20
_SHORT_GRAPH = 10
_SLOW_SECONDS = 0.02
_PEAK = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH


class PeerError(Exception):
    """PyTorch cannot make the call."""


def _first_call(call: Call) -> tuple[Any, int]:
    """Its results, and the bytes that it takes from the pool beyond them."""
    pool = current().device.pool
    nk.synchronize()
    check(cu.cuMemPoolSetAttribute(pool, _PEAK, cu.cuuint64_t(0)))
    before = int(check(cu.cuMemPoolGetAttribute(pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)))
    results = call()
    peak = int(check(cu.cuMemPoolGetAttribute(pool, _PEAK)))
    return results, max(0, peak - before - sum(x.nbytes for x in leaves(results)))


def _race(ours: Call, theirs: Call, limit: float) -> tuple[float, float]:
    """A glance, and if that finds ours behind, a longer look."""
    contenders = {"ours": Contender(ours, [()]), "theirs": Contender(theirs, [()])}
    once = timing.wall_clock(contenders["theirs"], 1)
    if once > _SLOW_SECONDS and (our_time := timing.wall_clock(contenders["ours"], 1)) < once / 2:
        return our_time, once
    times = timing.race(contenders, timing.wall_clock, 3, 1e-3)
    if 0.97 * limit < times["ours"] / times["theirs"] < 1.3 * limit:
        times = timing.race(contenders, timing.wall_clock, 5, 4e-3)
    return times["ours"], times["theirs"]


def measure(draw: Draw, compiled: bool) -> Iterator[dict[str, Any]]:
    """A case for each interface. Times are in microseconds."""
    trial, torch = draw.trial(), library("torch")
    torch.manual_seed(draw.seed)
    arguments = Arguments(trial)
    try:
        exact, peer = arguments.exact(), arguments.peer()
        their_types = types_of(peer())
    except RuntimeError as error:
        raise PeerError(str(error).partition("\n")[0]) from None
    size = draw.size
    large, count = size == "large", 1 if size == "large" or trial.prepares else _SHORT_GRAPH
    has_floor = "graph" in trial.interfaces and not trial.prepares  # what is prepared has bytes of its own
    for interface in trial.interfaces:
        on_host = interface == "NumPy"
        if on_host and trial.nbytes > _MOST_HOST_BYTES and not trial.from_host and draw.number % 20 != 1:
            continue  # the peer takes a second over each
        if interface in ("NumPy", "graph"):
            ours, theirs = arguments.on_host() if on_host else arguments.recorded(count)
        else:
            ours, theirs = arguments.on_arrays() if interface == "Array" else arguments.on_tensors(), peer
        results, workspace = _first_call(ours)
        require_accuracy(results, exact, their_types, lambda: arguments.peer()())
        moved = trial.nbytes + sum(x.nbytes for x in leaves(results))
        del results
        limit = LIMITS[size] if large or (size == "tiny" and interface == "Array") else None
        calls = count if interface == "graph" else 1
        time, their_time = (each / calls for each in _race(ours, theirs, limit or math.inf))
        floor = max(moved / timing.copy_rate(), trial.operations / timing.product_rate())
        if compiled and large and interface == "Array" and not trial.prepares and time > LIMITS["large"] * floor:
            (theirs := arguments.peer(compiled=True))()
            their_time = min(their_time, _race(ours, theirs, LIMITS["large"])[1])
        del ours, theirs
        yield {
            "operation": draw.operation,
            "draw": draw.number,
            "call": str(trial),
            "interface": interface,
            "size": size,
            "time": 1e6 * time,
            "peer": 1e6 * their_time,
            "floor": 1e6 * floor if large and has_floor and not on_host else None,
            "limit": limit,
            "bytes": moved,
            "workspace": workspace,
        }


def compile_for(draw: Draw) -> None:
    """Makes the call on zeros, which leaves its kernels in the cache."""
    trial = draw.trial()
    bound(trial, trial.ours, *trial.arguments(lambda each: each.view(nk.zeros(each.buffer_size, each.dtype))))()
    nk.empty_cache()
