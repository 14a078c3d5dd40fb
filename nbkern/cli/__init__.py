"""The `nbkern` command."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from nbkern._version import __version__
from nbkern.cli.info import OPTIONAL
from nbkern.errors import CudaError, OutOfMemoryError


class UsageError(Exception):
    """Something that the user can mend. It is shown without a traceback."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbkern", description="Fast GPU kernels for Numba CUDA.")
    parser.add_argument("--version", action="version", version=f"nbkern {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the GPU, the versions and the cache, and what is missing")

    demo = commands.add_parser("demo", help="compress photographs on the GPU and check the result")
    demo.add_argument("images", nargs="*", type=Path, metavar="IMAGE", help="default: a photograph from scikit-image")
    demo.add_argument("--out", type=Path, default=Path("nbkern-demo.png"), metavar="FILE", help="default: %(default)s")

    bench = commands.add_parser("bench", help="check operations, then time them beside their peers")
    bench.add_argument("words", nargs="*", metavar="WORD", help="run the rows whose area or name has any of these")
    bench.add_argument("--list", action="store_true", help="name the rows and run nothing")
    bench.add_argument("--json", type=Path, metavar="FILE", help="save the report")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="save a chart of the report")
    bench.add_argument(
        "--sweep",
        action="store_true",
        help="time random cases of every operation beside its peer, worst first; the words then choose operations",
    )
    bench.add_argument("--seed", type=int, metavar="N", help="of the sweep; default: a fresh one")
    bench.add_argument("--draws", type=int, metavar="N", help="the sweep's cases of each operation; default: 20")
    bench.add_argument("--compile", action="store_true", help="make torch.compile a peer in the sweep, which is slow")

    ptx = commands.add_parser("ptx", help="print the PTX of benchmark rows' kernels; it needs no GPU")
    ptx.add_argument("words", nargs="+", metavar="WORD", help="the rows whose area or name has any of these")
    ptx.add_argument("--arch", required=True, metavar="sm_XX", help="from sm_75 to sm_120")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    module = "sweep" if vars(options).get("sweep") else options.command
    return reporting(options.command, lambda: importlib.import_module(f"nbkern.cli.{module}").run(options))


def reporting(command: str, work: Callable[[], int]) -> int:
    """The exit code of `work`, or 2 and a message if it fails in a way that the user can mend."""
    try:
        return work()
    except ModuleNotFoundError as error:
        if (extra := "bench" if command == "ptx" else command) not in OPTIONAL:
            raise
        problem = f"{error.name} is missing; {OPTIONAL[extra][1]}"
    except (UsageError, CudaError, OutOfMemoryError, OSError) as error:
        problem = str(error)
    print(f"nbkern {command}: {problem}", file=sys.stderr)
    return 2


def require_writable(path: Path | None) -> None:
    """Fails before the work rather than after it."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise UsageError(f"cannot write {path}: it takes a file's name in a folder that exists")
