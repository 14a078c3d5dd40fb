"""`nbkern ptx`: the kernels of benchmark rows, planned and compiled for a GPU that need not be there."""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence

from nbkern.cli import UsageError, reporting
from nbkern.linalg.cublas import call as cublas
from nbkern.linalg.problem import Gemm, Problem
from nbkern.runtime import compiler, offline
from nbkern.runtime.context import current
from nbkern.runtime.kernel import Kernel

_NUMBA_ENVIRONMENTS = re.compile(r"^\.common .*NumbaEnv.*\n", re.MULTILINE)
"""Unused globals with long names, one for each device function, in an order that changes from run to run."""


def run(options: argparse.Namespace) -> int:
    """The work is done in a new process, because this one may be on the simulator or have started a GPU."""
    known = {f"sm_{each}": each for each in offline.MODELS}
    if (arch := "sm_90" if options.arch == "sm_90a" else options.arch) not in known:
        raise UsageError(f"--arch is {options.arch!r}; it takes {', '.join(known)}")
    environment = os.environ | {
        "NUMBA_ENABLE_CUDASIM": "0",
        "NBKERN_ARCHITECTURE": "",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),  # so that it finds this nbkern
    }
    command = [sys.executable, "-P", "-m", __name__, str(known[arch]), *options.words]
    code = subprocess.run(command, env=environment).returncode
    return code if code >= 0 else 128 - code


def stand_in_for_cublas(driver: offline.OfflineDriver) -> None:
    """Only a GPU can say what cuBLAS has no kernel for, so here it takes all that it is offered."""

    def plan(problem: Problem, whole_k: bool = False) -> Gemm:
        batch, *sides = problem.sides
        step = f"cuBLAS multiplies {problem.dtype} {' x '.join(map(str, [batch] * (batch > 1) + sides))}"

        def gemm(*words: int) -> None:
            driver.queue(step, current().stream.handle)

        return gemm

    cublas.plan = plan


def show(architecture: int, words: Sequence[str]) -> int:
    # Here, so that only one of the two processes loads the benchmark's libraries.
    from nbkern.cli.bench.case import with_words
    from nbkern.cli.bench.rows import ROWS

    rows, driver = with_words(ROWS, words), offline.start(architecture)
    compiler.toolchain()
    stand_in_for_cublas(driver)
    gpu, numbers = driver.model, dict[Kernel, int]()
    print(
        f"// sm_{architecture}, planned for NVIDIA's {gpu.name}: {gpu.multiprocessors} multiprocessors, "
        f"each with {gpu.shared_kib} KiB of shared memory"
    )
    for row in rows:
        print(f"\n// {row.title}")
        if architecture < row.oldest:
            print(f"// - it takes sm_{row.oldest} or newer")
            continue
        function, arguments = row.make().ours
        function(*arguments[0])  # a first call may also upload tables and constants
        with driver.watching() as steps:
            function(*arguments[0])
        new = [step for step in dict.fromkeys(steps) if isinstance(step, Kernel) and step not in numbers]
        numbers |= {kernel: number for number, kernel in enumerate(new, len(numbers) + 1)}
        for step in dict.fromkeys(steps):
            if isinstance(step, Kernel):
                print(
                    f"// - kernel {numbers[step]}, {compiler.entry_name(step.function)}{', above' * (step not in new)}"
                )
            else:
                print(f"// - {step}")
        for kernel in new:
            print(
                f"\n// Kernel {numbers[kernel]}\n{_NUMBA_ENVIRONMENTS.sub('', kernel.ptx(architecture)).strip()}",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    for interruption in signal.SIGPIPE, signal.SIGINT:  # quietly, as when the output goes to `head`
        signal.signal(interruption, signal.SIG_DFL)
    sys.exit(reporting("ptx", lambda: show(int(sys.argv[1]), sys.argv[2:])))
