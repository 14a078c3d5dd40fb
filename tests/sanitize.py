"""Runs every route of routes.py under compute-sanitizer, in shards, and fails on any finding."""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Tool(NamedTuple):
    options: str
    sign: str
    """What it must say of the fault that is planted for it."""


TOOLS = {
    "memcheck": Tool("--padding 4096 --destroy-on-device-error kernel", "Invalid __global__ read"),
    "racecheck": Tool("--racecheck-num-workers 2", "Race reported"),
    "initcheck": Tool("", "Uninitialized __global__"),
}
OPTIONS = "--report-api-errors no --error-exitcode 1 --print-limit 2000 --show-backtrace no --max-connections 200"
"""Some driver calls fail by design, such as the one that asks whether host memory is pinned."""
HEADING = "route: "
SHOWN_OF_A_ROUTE, SHOWN_OF_A_SHARD = 6, 36
"""Lines."""


class Outcome(NamedTuple):
    code: int
    output: str
    seconds: float


def findings(output):
    """The first lines of whatever was said during each route."""
    lines = []
    for i, part in enumerate(output.split(HEADING)):
        said = [line for line in part.splitlines() if line.strip("= ") not in ("", "COMPUTE-SANITIZER")]
        if len(said) > bool(i):
            lines += said[: 1 + SHOWN_OF_A_ROUTE]
    return lines[:SHOWN_OF_A_SHARD]


class Session:
    def __init__(self, arguments, sanitizer):
        self.arguments, self.sanitizer, self.failed = arguments, sanitizer, False

    def run(self, tool, *words):
        command = [sys.executable, "-u", str(Path(__file__).with_name("sanitize_shard.py")), *map(str, words)]
        if tool:
            options = f"--tool {tool} {OPTIONS} {TOOLS[tool].options}".split()
            command = ["timeout", "-k", "5", str(self.arguments.patience), self.sanitizer, *options, *command]
        began, quiet = time.monotonic(), {"OPENBLAS_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | quiet
        )
        if self.arguments.logs:
            name = "-".join(map(str, (tool or "compile", *words[:2])))
            (self.arguments.logs / f"{name}.log").write_text(done.stdout)
        return Outcome(done.returncode, done.stdout, time.monotonic() - began)

    def report(self, title, outcome, good, verdict):
        lines = [f"{title}: {verdict}, {outcome.seconds:.0f} s"]
        if not good:
            self.failed = True
            lines += [f"    {line}" for line in findings(outcome.output)]
        print("\n".join(lines) + "\n", end="", flush=True)

    def shard(self, tool, index, count, fills):
        outcome = self.run(tool, "routes", index, count, "--fill", fills, "--only", self.arguments.only, "--tool", tool)
        begun = [part.partition("\n")[0] for part in outcome.output.split(HEADING)[1:]]
        verdict = {0: "clean", 124: f"TIMED OUT in {begun[-1:]}"}.get(outcome.code, "FAILED")
        if tool or outcome.code:
            title = f"{tool or 'with no sanitizer'} {index + 1}/{count}"
            self.report(title, outcome, not outcome.code, f"{len(begun)} routes, {verdict}")

    def planted(self, tool):
        outcome = self.run(tool, "plant", tool)
        seen = outcome.code == 1 and TOOLS[tool].sign in outcome.output
        self.report(f"{tool} of a planted fault", outcome, seen, "found" if seen else "MISSED")

    def what_initcheck_needs_filled(self):
        """Not every version knows that the copy engine's stores write memory."""
        blind = "Uninitialized" in self.run("initcheck", "engine").output
        if blind:
            print("initcheck misses the copy engine's stores, so it is not shown the products that use it", flush=True)
        return "engine" if blind else "none"


def main():
    parser = argparse.ArgumentParser(prog="scripts/sanitize", description=__doc__)
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=f"of {', '.join(TOOLS)}; by default all")
    parser.add_argument("--only", default="", metavar="WORD", help="the routes whose name has this")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="for each shard's whole output")
    parser.add_argument("--patience", type=int, default=240, metavar="SECONDS", help="for each shard")
    arguments = parser.parse_args()
    tools, cores = list(dict.fromkeys(arguments.tools or TOOLS)), min(len(os.sched_getaffinity(0)), 16)
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if unknown := set(tools) - set(TOOLS):
        parser.error(f"there is no tool {unknown.pop()}")
    if not sanitizer:
        parser.error("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    if arguments.logs:
        arguments.logs.mkdir(parents=True, exist_ok=True)
    session, count, began = Session(arguments, sanitizer), max(cores // len(tools), 1), time.monotonic()

    def initcheck(index):
        session.shard("initcheck", index, count, fills.result())

    with ThreadPoolExecutor(cores + len(tools) + 1) as pool:
        compiling = [pool.submit(session.shard, None, index, cores, "all") for index in range(cores)]
        if (planting := session.run(None, "plant", "none")).code:
            sys.exit(planting.output)
        for each in compiling:
            each.result()
        print(f"the kernels are in the cache, {time.monotonic() - began:.0f} s", flush=True)
        fills = "initcheck" in tools and pool.submit(session.what_initcheck_needs_filled)
        jobs = [pool.submit(session.planted, tool) for tool in tools]
        for tool, i in itertools.product(tools, range(count)):
            job = (initcheck, i) if tool == "initcheck" else (session.shard, tool, i, count, "all")
            jobs.append(pool.submit(*job))
        for each in jobs:
            each.result()
    print(f"{'FAILED' if session.failed else 'clean'}, {time.monotonic() - began:.0f} s")
    return int(session.failed)


if __name__ == "__main__":
    sys.exit(main())
