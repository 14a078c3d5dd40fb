"""Checks and times one row."""

from typing import Any

import nbkern as nk
from nbkern.cli.bench import timing
from nbkern.cli.bench.case import Case, Contender, Row, installed
from nbkern.reference.accuracy import check

_PEER_TOLERANCE = 2e-2
"""Enough to show that a peer computes the same thing."""


def _floor(case: Case) -> float:
    return max(
        case.device_bytes and case.device_bytes / timing.copy_rate(),
        case.bus_bytes and case.bus_bytes / timing.bus_rate(),
        case.operations and case.operations / timing.product_rate(),
    )


def _keeping_results(contender: Contender) -> Contender:
    kept: list[Any] = []
    return Contender(lambda *arguments: kept.append(contender.function(*arguments)), contender.arguments)


def measure(row: Row) -> dict[str, Any]:
    """Times are in microseconds. A peer that is not installed has None."""
    case = row.make()
    expected = case.expected() if callable(case.expected) else case.expected
    contenders = {"nbkern": case.ours} | {name: make() for name, make in case.peers.items() if installed(name)}
    for name, (function, arguments) in contenders.items():
        got = case.sample(function(*arguments[0]))
        check(nk.to_host(got), expected, case.tolerance if name == "nbkern" else _PEER_TOLERANCE)
    del got, expected
    floor, clock = 1e6 * _floor(case), timing.wall_clock if row.wall else timing.device_clock
    if row.keep_results:  # one at a time, so that only one's results fill the memory
        nk.empty_cache()
        times = {name: timing.race({name: _keeping_results(each)}, clock)[name] for name, each in contenders.items()}
    else:
        times = timing.race(contenders | case.overlapped, clock)
    parts = {name: 1e6 * times.pop(name) for name in case.overlapped}
    floor = max([floor, *parts.values()])
    ours, peers = 1e6 * times.pop("nbkern"), {name: 1e6 * seconds for name, seconds in times.items()}
    against = (row.against or min(peers, key=peers.__getitem__)) if peers else None
    fast_enough = (not against or peers[against] / ours >= row.times_peer) and floor / ours >= row.of_floor
    return {
        "clock": "wall" if row.wall else "device",
        "time": ours,
        "floor": floor or None,
        "parts": parts,
        "peers": {name: peers.get(name) for name in case.peers},
        "against": against,
        "curve": row.curve,
        "target": f"{row.of_floor:.0%} of floor" if row.of_floor else f"{row.times_peer:g}x",
        "met": fast_enough if peers or row.of_floor else None,
    }
