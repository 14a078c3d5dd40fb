"""Hopper's barriers in shared memory, which count arrivals and bytes, and its other means of keeping step.

A barrier's phase ends when all its arrivals and all the bytes that they announced are in. Phases alternate between
parity 0 and 1, and the one before the first counts as ended.
"""

from functools import cache

from numba import types

from nbkern.intrinsics.architecture import EARLY_START, architecture
from nbkern.intrinsics.block import WARP, SimulatedBlock, Sleepers, exchange, this_thread
from nbkern.intrinsics.define import Function, device, instruction

BARRIER_BYTES = 8
_WORD = types.uint32


class _Twin:
    def __init__(self, arrivals: int) -> None:
        self.arrivals = self.missing = arrivals
        self.bytes = self.parity = 0
        self.waiting = Sleepers()

    def count(self, arrivals: int, more_bytes: int) -> None:
        self.missing -= arrivals
        self.bytes += more_bytes
        if self.missing < 0:
            raise RuntimeError("a barrier had too many arrivals")
        if not self.missing and not self.bytes:
            self.missing, self.parity = self.arrivals, self.parity ^ 1
            self.waiting.wake()

    def wait(self, parity: int) -> None:
        while self.parity == parity:
            self.waiting.sleep()


def simulated_barrier(address: int, block: SimulatedBlock | None = None) -> _Twin:
    return (block or this_thread().block).objects[address]


def _nothing() -> None:
    pass


def _arrive_twin(address: int, rank: int, condition: bool) -> None:
    if condition:
        simulated_barrier(address, this_thread().block.cluster[rank]).count(1, 0)


create = instruction(
    "mbarrier.init.shared::cta.b64 [$0], $1;",
    (_WORD, _WORD),
    lambda address, arrivals: this_thread().block.objects.update({address: _Twin(arrivals)}),
)

publish = instruction("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;", (), _nothing)
"""Shows new barriers to the copy engine and to the other blocks of the cluster."""

arrive = instruction(
    "{.reg .pred go; setp.ne.b32 go, $1, 0; @go mbarrier.arrive.shared::cta.b64 _, [$0];}",
    (_WORD, _WORD),
    lambda address, condition: simulated_barrier(address).count(int(condition), 0),
)

arrive_in_cluster = instruction(
    "{.reg .pred go; .reg .b32 there; setp.ne.b32 go, $2, 0; @go mapa.shared::cluster.u32 there, $0, $1; "
    "@go mbarrier.arrive.shared::cluster.b64 _, [there];}",
    (_WORD, _WORD, _WORD),
    _arrive_twin,
)
"""At the barrier with this address in the block of this rank, if the condition holds."""

announce = instruction(
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
    (_WORD, _WORD),
    lambda address, size: simulated_barrier(address).count(1, size),
)
"""Arrives, and makes the phase wait for so many bytes."""

wait = instruction(
    "{.reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1; @!ended bra AGAIN;}",
    (_WORD, _WORD),
    lambda address, parity: simulated_barrier(address).wait(parity),
)

sync_warp = instruction("bar.warp.sync -1;", (), lambda: exchange(None))

sync_cluster = instruction(
    "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", (), lambda: this_thread().block.cluster_meeting.wait()
)

AWAIT_PREVIOUS = "griddepcontrol.wait;"
await_previous = instruction(AWAIT_PREVIOUS, (), _nothing)
"""Waits for the kernel before this one. A kernel that does not call it has it as its first instruction."""

let_next_start = instruction("griddepcontrol.launch_dependents;", (), _nothing)
"""Once every block has said so, the next kernel may run as far as its `await_previous`."""


@device
def take_turn() -> None:
    """Both, where there is such a thing. What a kernel does before this overlaps the one before it."""
    if architecture() >= EARLY_START:
        await_previous()
        let_next_start()


elected = instruction(
    "{.reg .pred me; elect.sync _|me, -1; selp.u32 $0, 1, 0, me;}",
    (),
    lambda: this_thread().thread_id % WARP == 0,
    _WORD,
)
"""True in one lane, always the same. Unlike a test of the lane, it tells the assembler that there is only one."""


@cache
def set_registers(count: int, more: bool) -> Function:
    """A whole warpgroup gives registers up, or waits for those that another gave up."""
    return instruction(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};", (), _nothing)
