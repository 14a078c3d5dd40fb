"""The faults in a kernel that the simulator has to show."""

import numpy as np
import pytest
from conftest import SIMULATED
from numba import cuda

import nbkern as nk
from nbkern.intrinsics.block import SimulatedBlock
from nbkern.intrinsics.packs import load, store
from nbkern.runtime.kernel import Kernel

pytestmark = pytest.mark.skipif(not SIMULATED, reason="a GPU would hang, or hide the fault")

THREADS, read, write = 64, load(4, 1), store(4, 1)


def run(kernel, threads=THREADS):
    x = nk.to_device(np.zeros(threads, "u4"))
    Kernel(cuda.jit(kernel), 1, (), threads).configure(1, threads)(x.address)
    return nk.to_host(x)


def count_threads(words):
    """It sees the launch before it, if that one's threads were left waiting."""
    write(words[0], (cuda.blockDim.x,))


@pytest.mark.parametrize("writer", [0, THREADS - 1])
@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_barrier_shows_whichever_thread_writes(writer, waits):
    def broadcast(words):
        i = cuda.threadIdx.x
        cuda.syncthreads()
        if i == writer:
            write(words[0] + 4 * i, (7,))
        if waits:
            cuda.syncthreads()
        write(words[0] + 4 * i, read(words[0] + 4 * writer))

    assert all((run(broadcast) == 7).all() for _ in range(8)) == waits


def test_a_barrier_that_a_thread_skips():
    def skip(words):
        if cuda.threadIdx.x:
            cuda.syncthreads()

    with pytest.raises(RuntimeError, match=f"{THREADS - 1} threads wait for ever"):
        run(skip)
    assert run(count_threads, 32)[0] == 32


def test_an_error_names_its_thread_while_the_others_wait():
    def stumble(words):
        read(words[0] + (cuda.threadIdx.x == 40))
        cuda.syncthreads()

    with pytest.raises(RuntimeError, match=r"tid=\[40, 0, 0\].*misaligned"):
        run(stumble)
    assert run(count_threads, 32)[0] == 32


def test_the_engine_minds_accesses_without_a_fence():
    block = SimulatedBlock(64, 1024, [], None)
    block.unfenced[40].add(512 >> 4)
    block.let_engine_in(0, 512)
    with pytest.raises(RuntimeError, match="before a thread's fence"):
        block.let_engine_in(512, 16)
