"""`nbkern bench --sweep`: random calls of every operation beside PyTorch's, the worst first."""

import argparse
import contextlib
import faulthandler
import json
import multiprocessing
import os
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

import nbkern as nk
from nbkern.cli import UsageError
from nbkern.cli.bench import require_gpu
from nbkern.cli.bench.case import installed, library
from nbkern.cli.bench.conv_rows import use_cudnn_at_its_best
from nbkern.cli.sweep.dice import SIZES
from nbkern.cli.sweep.draws import DRAWS, Draw
from nbkern.cli.sweep.measure import PeerError, compile_for, measure

_SHOWN = 40
_BYTES_PER_COMPILER = 4 << 30
_PATIENCE_SECONDS = 120
_STDERR = 2
"""The progress bar replaces `sys.stderr`."""


def chosen_draws(options: argparse.Namespace) -> list[Draw]:
    if unknown := [word for word in options.words if word not in DRAWS]:
        raise UsageError(f"the sweep has no operation {unknown[0]!r}; --sweep --list names them")
    if (count := len(SIZES) if options.draws is None else options.draws) < 1:
        raise UsageError(f"--draws is {count}; it takes 1 or more")
    seed = random.randrange(10**6) if options.seed is None else options.seed
    return [Draw(seed, name, number) for name in options.words or DRAWS for number in range(count)]


@contextlib.contextmanager
def _deadline() -> Iterator[None]:
    faulthandler.dump_traceback_later(2 * _PATIENCE_SECONDS, exit=True, file=_STDERR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _compile_in_time(draw: Draw) -> None:
    with _deadline():
        compile_for(draw)


def compile_all(draws: Sequence[Draw]) -> None:
    """On every core. A draw that fails here fails again when it is measured, or else is compiled then."""
    workers = min(len(draws), len(os.sched_getaffinity(0)), max(1, nk.device_info().free_memory // _BYTES_PER_COMPILER))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        wait([pool.submit(_compile_in_time, draw) for draw in reversed(draws)])


def _ratio(case: dict[str, Any]) -> float:
    return case["time"] / case["peer"]


def show(report: dict[str, Any]) -> None:
    cases = sorted((each for each in report["cases"] if each["limit"]), key=lambda each: -_ratio(each) / each["limit"])
    table = Table(title=f"{report['gpu']}, seed {report['seed']}, microseconds", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "Operation", "Call", "Through", "nbkern", "Peer", "Floor", "Time / peer's":
        table.add_column(heading, justify="left" if heading in ("Operation", "Call", "Through") else "right")
    for case in cases[:_SHOWN]:
        times = (f"{case[name]:,.1f}" if case[name] else "" for name in ("time", "peer", "floor"))
        ratio = f"{'[red]' * (_ratio(case) > case['limit'])}{_ratio(case):.2f}"
        table.add_row(case["operation"], case["call"].replace("[", r"\["), case["interface"], *times, ratio)
    console = Console(width=None if sys.stdout.isatty() else 200)
    console.print(table)
    for size in "large", "tiny":
        if ratios := sorted(_ratio(each) for each in cases if each["size"] == size):
            limit = next(each["limit"] for each in cases if each["size"] == size)
            console.print(
                f"{len(ratios)} {size} cases take a median {ratios[len(ratios) // 2]:.2f} of the peer's time; "
                f"{sum(ratio > limit for ratio in ratios)} take more than {limit:g}."
            )
    if greediest := max(report["cases"], key=lambda each: each["workspace"] - each["bytes"], default=None):
        console.print(
            f"The most workspace beyond a call's own {greediest['bytes'] >> 20:,} MiB is in {greediest['operation']}, "
            f"draw {greediest['draw']}, which takes {greediest['workspace'] >> 20:,} MiB."
        )
    console.print(f"{len(report['wrong'])} draws failed, and {len(report['skipped'])} were skipped.")


def _save(report: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(report, indent=1) + "\n")


def _note(report: dict[str, Any], kind: str, draw: Draw, trouble: str) -> None:
    report[kind].append(problem := f"{draw.operation}, draw {draw.number}: {draw.trial()}: {trouble}")
    print(f"nbkern bench: {'FAILED' if kind == 'wrong' else kind}: {problem}", file=sys.stderr)


@contextlib.contextmanager
def watched(draw: Draw, report: dict[str, Any], path: Path | None) -> Iterator[None]:
    """A thread that waits for a stuck GPU cannot be interrupted, so another gives the report and ends the process."""

    def give_up() -> None:
        try:
            faulthandler.dump_traceback(_STDERR)
            Console(file=sys.__stderr__).show_cursor()
            _note(report, "wrong", draw, f"it has not finished in {_PATIENCE_SECONDS} seconds")
            _save(report, path)
            show(report)
            sys.stdout.flush()
        finally:
            os._exit(1)

    (timer := threading.Timer(_PATIENCE_SECONDS, give_up)).start()
    try:
        with _deadline():  # the timer needs the GIL
            yield
    finally:
        timer.cancel()


def _add_cases(report: dict[str, Any], draw: Draw, compiled: bool) -> None:
    try:
        report["cases"].extend(measure(draw, compiled))
    except Exception as error:  # one failure must not lose the rest
        lacking = isinstance(error, PeerError | nk.OutOfMemoryError | library("torch").OutOfMemoryError)
        _note(report, "skipped" if lacking else "wrong", draw, f"{type(error).__name__}: {error}")
    if draw.size == "large":  # each library would keep what the other needs
        nk.empty_cache()
        library("torch").cuda.empty_cache()


def run(options: argparse.Namespace) -> int:
    """Exits with 1 if a result is wrong."""
    draws = chosen_draws(options)
    if options.list:
        print(*dict.fromkeys(draw.operation for draw in draws), sep="\n")
        return 0
    if options.plot:
        raise UsageError("--plot charts the benchmark's rows; it does not go with --sweep")
    require_gpu(options)
    if options.json and options.json.exists():
        raise UsageError(f"{options.json} exists; delete it or give --json another name")
    if not (installed("torch") and installed("torchvision")):
        raise UsageError("the sweep's peer and oracle are PyTorch and torchvision; install both")
    print(f"nbkern bench: seed {draws[0].seed}", file=sys.stderr)
    compile_all(draws)
    use_cudnn_at_its_best()
    report: dict[str, Any] = {"gpu": nk.device_info().name, "seed": draws[0].seed}
    report |= {"cases": [], "wrong": [], "skipped": []}
    for draw in track(draws, "sweep", console=Console(stderr=True), transient=True):
        with watched(draw, report, options.json):
            _add_cases(report, draw, options.compile)
    _save(report, options.json)
    show(report)
    return int(bool(report["wrong"]))
