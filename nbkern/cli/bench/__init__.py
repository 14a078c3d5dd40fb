"""`nbkern bench`: each row is checked, then timed beside its peers and its floor."""

import argparse
import sys

from rich.console import Console
from rich.progress import Progress

import nbkern as nk
from nbkern.cli import UsageError, require_writable
from nbkern.cli.bench import report
from nbkern.cli.bench.case import with_words
from nbkern.cli.bench.chart import plot
from nbkern.cli.bench.measure import measure
from nbkern.cli.bench.rows import ROWS
from nbkern.reference.accuracy import AccuracyError


def require_gpu(options: argparse.Namespace) -> None:
    require_writable(options.json)
    require_writable(options.plot)
    if not nk.is_available() or nk.device_info().simulated:
        raise UsageError("timing takes a real GPU; nbkern info says what is here")


def run(options: argparse.Namespace) -> int:
    """Exits with 1 if a result is wrong. A missed target is only reported."""
    if options.seed is not None or options.draws is not None or options.compile:
        raise UsageError("--seed, --draws and --compile go with --sweep")
    chosen = with_words(ROWS, options.words)
    if options.list:
        print(*(row.title for row in chosen), sep="\n")
        return 0
    require_gpu(options)
    results, wrong = report.resume(options.json), 0
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=len(chosen))
        for row in chosen:
            progress.update(task, description=row.title)
            try:
                results["rows"][row.title] = measure(row)
            except AccuracyError as error:
                results["rows"].pop(row.title, None)
                print(f"nbkern bench: {row.title}: check FAILED: {error}", file=sys.stderr)
                wrong = 1
            results["rows"] = {
                each.title: results["rows"][each.title] for each in ROWS if each.title in results["rows"]
            }
            if options.json:
                report.save(results, options.json)
            progress.advance(task)
    report.show(results)
    if options.plot:
        plot(results, options.plot)
    return wrong
