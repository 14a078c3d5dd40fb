"""What sanitize.py runs in each process.

The pools would hide faults: an overrun lands in a neighbour, and a block that is used again counts as written. So here
each block comes from cuMemAlloc at its exact size, and is freed once it has been dropped.
"""

import argparse
import sys
import traceback

import pytest
from ledger import keep_no_spares
from numba import cuda
from routes import NAMED, ROUTES, lying_in, takes_nan, uploaded, with_nan
from sanitize import HEADING

import nbkern as nk
from nbkern.dtypes import INT32
from nbkern.intrinsics.bits import i32
from nbkern.intrinsics.packs import store
from nbkern.intrinsics.shared import shared_load, shared_start, shared_store
from nbkern.linalg import tiled
from nbkern.linalg.cublas import call as cublas
from nbkern.runtime.context import current
from nbkern.runtime.driver import check, cu
from nbkern.runtime.kernel import Kernel


class Allocator:
    fills = False
    """Whether new blocks hold NaN, which spoils a result that uses them, but counts as written."""

    def __init__(self, patch):
        keep_no_spares(patch)
        patch.setattr(cu, "cuMemAllocFromPoolAsync", self.allocate)
        patch.setattr(cu, "cuMemFreeAsync", self.free)
        trial = cublas._keeps_nan

        def filled_trial(*given):  # it multiplies whatever the memory holds, by NaN
            with pytest.MonkeyPatch.context() as meanwhile:
                meanwhile.setattr(self, "fills", True)
                return trial(*given)

        patch.setattr(cublas, "_keeps_nan", filled_trial)

    def allocate(self, size, pool, stream):
        code, address = cu.cuMemAlloc(size)
        if self.fills and not code:
            check(cu.cuMemsetD8Async(address, 0xFF, size, stream))
        return code, address

    def free(self, address, stream):
        check(cu.cuCtxSynchronize())
        return cu.cuMemFree(address)


def may_store_by_engine(route):
    product = route.operation in ("matmul", "linear", "conv2d", "patch_embed", "clip_loss")
    return product and ("hopper_gemm" in route.launches or not route.launches)


def one_element_in(like):
    """It ends where its block does."""
    return lying_in(nk.empty(like.itemsize + like.nbytes, "uint8"), like.itemsize, like)


def exercise(route):
    arrays = route.draw()
    want, got = route.expected(arrays), route(uploaded(arrays))
    route.verify(got, want)
    if route.plain:
        inputs = [nk.to_device(each, out=one_element_in(each)) for each in arrays]
        route.verify(route(inputs, [one_element_in(each) for each in got]), want)
    if takes_nan(route):  # some kernels have another path for it
        route.verify(route(uploaded(with_nan(arrays))), route.expected(with_nan(arrays)))


def run_routes(routes, fill, without_cublas=False):
    allocator, failed = Allocator(pytest.MonkeyPatch()), False
    if without_cublas:  # racecheck fails inside some of cuBLAS's kernels, so ours take every product
        cublas.plan = lambda problem, whole_k=False: tiled.plan(problem, current().device) if whole_k else None
        routes = [each for each in routes if "cuBLAS" not in each.name]
    for route in filter(lambda route: route.runs_here, routes):
        print(HEADING + route.name)
        allocator.fills = fill == "all" or (fill == "engine" and may_store_by_engine(route))
        try:
            with route.taken():
                exercise(route)
            nk.synchronize()
        except Exception as error:
            failed = True
            print(f"{type(error).__name__}: {error}\n{''.join(traceback.format_tb(error.__traceback__)[::-1])}")
    return failed


_read_shared, _write_shared, _write = shared_load(INT32, 1), shared_store(INT32, 1), store(4, 1)


@cuda.jit
def forgets_a_barrier(words):
    thread = i32(cuda.threadIdx.x)
    _write_shared(shared_start(), 4 * thread, (thread,))
    _write(words[0] + 4 * thread, _read_shared(shared_start() + 4 * (63 - thread)))


def plant(tool):
    """A fault for the tool to find, of a kind that the pools would hide. For any other it only compiles."""
    Allocator(pytest.MonkeyPatch())
    x, neighbour = nk.zeros(129), nk.zeros(129)
    race = Kernel(forgets_a_barrier, 1, (), 64, shared=256).configure(1, 64)
    nk.relu(x)
    if tool == "memcheck":
        nk.relu(nk.zeros(128).restrided(x.shape, x.strides))
    elif tool == "initcheck":
        del neighbour
        nk.relu(nk.empty(129))
    elif tool == "racecheck":
        race(x.address)
    nk.synchronize()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=["routes", "plant", "engine"])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--fill", choices=["all", "engine", "none"])
    parser.add_argument("--only", default="")
    parser.add_argument("--tool")
    arguments = parser.parse_args()
    if arguments.task == "plant":
        return plant(*arguments.words)
    if arguments.task == "engine":
        return run_routes([NAMED["linear: Hopper"]], "none")
    index, count = map(int, arguments.words)
    chosen = [each for each in ROUTES if arguments.only in each.name][index::count]
    return run_routes(chosen, arguments.fill, arguments.tool == "racecheck")


if __name__ == "__main__":
    sys.exit(int(bool(main())))
