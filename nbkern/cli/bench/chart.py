"""A report's speed-ups as a picture: a curve for the rows that differ only in M, and a bar for each of the others."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nbkern.cli import UsageError
from nbkern.cli.bench.report import Report, speed_up

_BLUE, _RED, _ORANGE = "#2a78b5", "#c8553d", "#e09f3e"
_CURVES_HEIGHT = 3.8


def _draw_bars(figure: Any, rows: dict[str, Any]) -> None:
    axes, gains = figure.subplots(), [speed_up(row) or 1 for row in rows.values()]
    colours = [_BLUE if row["met"] else _RED for row in rows.values()]
    bars = axes.barh(list(rows), [gain - 1 for gain in gains], left=1, color=colours)
    axes.bar_label(bars, [f"{gain:.2f}x" for gain in gains], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(0.5, *gains) / 1.4, max(2, *gains) * 1.5), ylim=(len(gains), -1))
    axes.set_xlabel("speed-up over the peer (red: target missed)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)


def _draw_curves(figure: Any, rows: dict[str, Any]) -> None:
    titles = dict.fromkeys(row["curve"][0] for row in rows.values())
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, title in zip(panels, titles, strict=True):
        points = {row["curve"][1]: row for row in rows.values() if row["curve"][0] == title}
        times = [{"nbkern": row["time"], **row["peers"]} for row in points.values()]
        against = next(iter(points.values()))["against"]
        for name in times[0]:
            colour = {"nbkern": _BLUE, against: "black"}.get(name, _ORANGE)
            gains = [each[against] / each[name] for each in times]
            axes.loglog(list(points), gains, "-" if name == against else ".-", base=2, color=colour, label=name)
        axes.set(title=title, xlabel="M", xticks=list(points)[::2])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter(lambda gain, _: f"{gain:g}x" if gain >= 1 else f"1/{1 / gain:g}x")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(f"speed-up over {against}")
    panels[0].legend()


def plot(report: Report, path: Path) -> None:
    rows = {title: row for title, row in report["rows"].items() if speed_up(row)}
    if not rows:
        raise UsageError("the chart shows speed-ups, and no peer is installed: install PyTorch or CuPy")
    bars, points = ({title: row for title, row in rows.items() if bool(row["curve"]) == on} for on in (False, True))
    parts = [(_draw_bars, bars, 1.2 + 0.25 * len(bars)), (_draw_curves, points, _CURVES_HEIGHT)]
    parts = [part for part in parts if part[1]]
    heights = [height for _, _, height in parts]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    figure.suptitle(report["gpu"])
    areas = figure.subfigures(len(parts), squeeze=False, height_ratios=heights)
    for area, (draw, own, _) in zip(areas.flat, parts, strict=True):
        draw(area, own)
    figure.savefig(path, dpi=110)
