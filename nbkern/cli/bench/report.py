"""Benchmark results as JSON, as a table and as a chart."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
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


def _fastest_peer(row: dict[str, Any]) -> tuple[float, str] | None:
    return min(((time, name) for name, time in row["peers"].items() if time), default=None)


def _microseconds(time: float | None) -> str:
    return "" if time is None else f"{time:,.{0 if time >= 1000 else 1}f}"


def show(report: Report) -> None:
    table = Table(title=f"{report['gpu']}, microseconds", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "Row", "nbkern", "Floor", "Of floor", "Peers", "Speed-up", "Target":
        table.add_column(heading, justify="left" if heading in ("Row", "Peers", "Target") else "right")
    for title, row in report["rows"].items():
        peer, verdict = _fastest_peer(row), {True: "met", False: "[red]MISSED[/]", None: "no peer"}[row["met"]]
        table.add_row(
            title + (" (wall)" if row["clock"] == "wall" else ""),
            _microseconds(row["time"]),
            _microseconds(row["floor"]),
            f"{row['floor'] / row['time']:.0%}" if row["floor"] else "",
            ", ".join(f"{name} {_microseconds(time) or 'absent'}" for name, time in row["peers"].items()),
            f"{peer[0] / row['time']:.2f}x" if peer else "",
            f"{row['target']}: {verdict}",
        )
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def plot(report: Report, path: Path) -> None:
    """Each row's speed-up over its fastest peer."""
    gains = {title: peer[0] / row["time"] for title, row in report["rows"].items() if (peer := _fastest_peer(row))}
    if not gains:
        raise UsageError("the chart shows speed-ups, and no peer is installed: install PyTorch or CuPy")
    figure = Figure(figsize=(10, 1.2 + 0.25 * len(gains)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a78b5" if report["rows"][title]["met"] else "#c8553d" for title in gains]
    bars = axes.barh(list(gains), [gain - 1 for gain in gains.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{gain:.2f}x" for gain in gains.values()], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(0.5, *gains.values()) / 1.4, max(2, *gains.values()) * 1.5), ylim=(len(gains), -1))
    axes.set(xlabel="speed-up over the fastest peer (red: target missed)", title=report["gpu"])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)
    figure.savefig(path, dpi=110)
