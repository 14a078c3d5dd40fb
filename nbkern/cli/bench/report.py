"""Benchmark results as JSON and as a table."""

import json
import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

import nbkern as nk
from nbkern.cli import UsageError
from nbkern.runtime.fingerprint import fingerprint

Report = dict[str, Any]


def resume(path: Path | None) -> Report:
    """The report in `path` if it is of this source on this GPU, or else a new one."""
    # A digest of the source serves where a commit would: it also tells uncommitted edits apart, and needs no git.
    identity = {"source": fingerprint()[:12], "gpu": nk.device_info().name}
    if path and path.exists():
        try:
            earlier = json.loads(path.read_bytes())
            if all(earlier[key] == value for key, value in identity.items()):
                return earlier
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{path} is not a benchmark report; give --json another name") from None
        raise UsageError(f"{path} is of another commit, environment or GPU; delete it or give --json another name")
    return {**identity, "nbkern": nk.__version__, "rows": {}}


def save(report: Report, path: Path) -> None:
    peers = {name: sys.modules[name].__version__ for name in ("torch", "cupy") if name in sys.modules}
    report.setdefault("peer_versions", {}).update(peers)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)


def speed_up(row: dict[str, Any]) -> float | None:
    return row["against"] and row["peers"][row["against"]] / row["time"]


def _microseconds(time: float | None) -> str:
    return "" if time is None else f"{time:,.{0 if time >= 1000 else 1}f}"


def show(report: Report) -> None:
    table = Table(title=f"{report['gpu']}, microseconds", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "Row", "nbkern", "Floor", "Of floor", "Peers", "Speed-up", "Target":
        table.add_column(heading, justify="left" if heading in ("Row", "Peers", "Target") else "right")
    for title, row in report["rows"].items():
        gain, verdict = speed_up(row), {True: "met", False: "[red]MISSED[/]", None: "no peer"}[row["met"]]
        table.add_row(
            title + (" (wall)" if row["clock"] == "wall" else ""),
            _microseconds(row["time"]),
            _microseconds(row["floor"]),
            f"{row['floor'] / row['time']:.0%}" if row["floor"] else "",
            ", ".join(f"{name} {_microseconds(time) or 'absent'}" for name, time in row["peers"].items()),
            f"{gain:.2f}x" if gain else "",
            f"{row['target']}: {verdict}",
        )
    Console(width=None if sys.stdout.isatty() else 200).print(table)
