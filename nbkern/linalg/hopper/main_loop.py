"""The pipeline: producers fill a ring of stages, consumers empty it, and barriers hand each stage back and forth."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import cuda

from nbkern.dtypes import FLOAT32
from nbkern.intrinsics import barriers
from nbkern.intrinsics.barriers import (
    BARRIER_BYTES,
    arrive,
    arrive_in_cluster,
    create,
    elected,
    publish,
    sync_cluster,
    wait,
)
from nbkern.intrinsics.bits import i32, u32
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.shared import shared_start
from nbkern.intrinsics.shuffle import shuffle_index
from nbkern.intrinsics.tensor_copy import await_stores
from nbkern.intrinsics.unroll import across, folded
from nbkern.linalg.epilogue import alpha_reader, called_off
from nbkern.linalg.hopper.config import PRODUCER_REGISTERS, GemmConfig
from nbkern.linalg.hopper.order import ORDER, locator
from nbkern.linalg.problem import WORDS
from nbkern.runtime.kernel import Kernel

_no_look_ahead = device(lambda done, words, given: None)


class Multiplier(NamedTuple):
    zeros: Any
    add: Function
    """`(sums, stage, warpgroup in the team, step)` to new sums. At step 0 the old ones do not count."""
    settle: Function
    """Waits for the last sums."""
    lags: bool
    """Whether `add` returns with its own stage in use, and only the one before it free."""
    seeding: int = 0
    seed: Function = device(lambda sums, stage, group, step: sums)
    """Takes the place of `add` in a tile's first steps, of which there are `seeding`, and frees the stage at once."""


class Finisher(NamedTuple):
    """Each function also takes `(tile, warp, words, given, maps)`, as one tuple."""

    prepare: Function
    """Runs before the tile's first step or, if `send` needs the registers until then, during its last."""
    finish: Function
    """`(sums, what prepare gave, alpha)` to results that are still to be sent, of which there are `parts`."""
    send: Function
    """`(results, part)`. One part goes after each of the next tile's first steps."""
    parts: int
    no_results: Any
    overwrites: bool = False
    """Whether `finish` needs the sums' own registers, which the next tile then cannot simply take over."""


def follower(stages: int) -> Function:
    """A place in a ring, which is a stage and the parity of the lap, to the next."""

    @device
    def following(place: Any) -> Any:
        last = place[0] == stages - 1
        return u32(0 if last else place[0] + 1), u32(place[1] ^ u32(last))

    return following


def warp_specialized(
    config: GemmConfig,
    loaders: Sequence[Function],
    multiplier: Multiplier,
    finisher: Finisher,
    given: Any,
    maps: int,
    look_ahead: Function = _no_look_ahead,
) -> Kernel:
    """A kernel of `(words, order, given, maps)`, where `given` is whatever the hooks need, of that Numba type.

    Each loader, `(stage, barrier, step, (tile, rank, words, given, maps))`, runs on one thread, and arrives once.
    """
    stages, stage_bytes, cluster, barriers_at = config.stages, config.stage_bytes, config.cluster, config.barriers_at
    consumers, team_warps, ping_pong = config.consumer_warps, config.team_warps, config.ping_pong
    teams, fills, producers = consumers // team_warps, len(loaders), min(config.producer_warps, len(loaders))
    empty_at = barriers_at + stages * BARRIER_BYTES
    turn_at = empty_at + stages * BARRIER_BYTES
    zeros, add, settle, lags, seeding, seed = multiplier
    prepare, finish, send, parts, no_results, overwrites = finisher
    locate, read_alpha, await_all_stores = locator(config), alpha_reader(FLOAT32), await_stores(0)
    hands_over, following = config.hands_over_registers, follower(stages)
    give_registers = barriers.set_registers(PRODUCER_REGISTERS, False)
    take_registers = barriers.set_registers(config.registers, True)

    def by_its_producer(load: Function) -> Function:
        @device
        def maybe(owner: Any, producer: Any, stage: Any, barrier: Any, step: Any, context: Any) -> None:
            if owner == producer:
                load(stage, barrier, step, context)

        return maybe

    load_all, owners = across(tuple(map(by_its_producer, loaders))), tuple(i % producers for i in range(fills))

    @device
    def after(place: Any, steps: Any) -> Any:
        ahead = u32(place[0] + steps)
        return u32(ahead % u32(stages)), u32(place[1] + u32(ahead // u32(stages)) & 1)

    @device
    def barrier_of(first: Any, stage: Any) -> Any:
        return u32(shared_start() + first + stage * BARRIER_BYTES)

    @device
    def first_tile() -> Any:
        """And the distance to the block's next, and its rank in the cluster."""
        block = u32(cuda.blockIdx.x)
        return u32(block // u32(cluster)), u32(u32(cuda.gridDim.x) // u32(cluster)), u32(block % u32(cluster))

    @device
    def produce(producer: Any, tiles: Any, words: Any, order: Any, given: Any, maps: Any) -> None:
        (index, stride, rank), place = first_tile(), (u32(0), u32(0))
        while index < tiles:
            context, step = (locate(index, rank, order), rank, words, given, maps), u32(0)
            while step < order[0][1]:
                wait(barrier_of(empty_at, place[0]), place[1] ^ 1)
                stage = u32(shared_start() + place[0] * stage_bytes)
                load_all(owners, producer, stage, barrier_of(barriers_at, place[0]), step, context)
                if producer == producers - 1:
                    look_ahead(u32(u32(index + stride) * order[0][1] + step), words, given)
                place, step = following(place), u32(step + 1)
            index = u32(index + stride)
        for _ in range(stages * (cluster > 1)):  # the block must outlive the other's arrivals at its barriers
            wait(barrier_of(empty_at, place[0]), place[1] ^ 1)
            place = following(place)

    @device
    def release(stage: Any, condition: Any) -> None:
        """Each warp does, in each block: a stage is written by both."""
        lane = u32(cuda.threadIdx.x & 31)
        if cluster > 1:
            arrive_in_cluster(barrier_of(empty_at, stage), lane, condition and lane < cluster)
        else:
            arrive(barrier_of(empty_at, stage), condition and lane == 0)

    @device
    def seed_step(state: Any, step: Any, group: Any) -> Any:
        sums, place = state
        wait(barrier_of(barriers_at, place[0]), place[1])
        sums = seed(sums, u32(shared_start() + place[0] * stage_bytes), group, step)
        release(place[0], True)
        return sums, following(place)

    seed_all, seed_steps = folded(seed_step), tuple(range(seeding or 1))

    @device
    def send_rest(results: Any, sent: Any, context: Any) -> None:
        while sent < parts:
            send(results, sent, context)
            sent = u32(sent + 1)

    @device
    def consume(warp: Any, tiles: Any, words: Any, order: Any, given: Any, maps: Any) -> None:
        (index, stride, rank), steps = first_tile(), order[0][1]
        team, group = (u32(warp >> 2), u32(0)) if ping_pong else (u32(0), u32(warp >> 2))
        index, place, turn = u32(index + team * stride), after((u32(0), u32(0)), team * steps), u32(team == 0)
        alpha, sums, results, sent, tile = read_alpha(words), zeros, no_results, u32(parts), locate(index, rank, order)
        while True:
            before, step, last, more = u32(0), u32(0), (tile, warp, words, given, maps), index < tiles
            tile = locate(min(index, order[0][0] - 1), rank, order)  # one lap more sends the last tile's results
            context = tile, warp, words, given, maps
            if not parts:
                prepared = prepare(context)
            if overwrites or seeding or not lags:
                sums = zeros
            if ping_pong and more:  # a team that ran ahead would take another's lap for its own
                wait(barrier_of(turn_at, team), turn)
                turn = u32(turn ^ 1)
            if seeding:
                if not more:
                    send_rest(results, sent, last)
                    break
                (sums, place), step = seed_all((sums, place), seed_steps, group), u32(seeding)
            while more and step < steps:
                wait(barrier_of(barriers_at, place[0]), place[1])
                sums = add(sums, u32(shared_start() + place[0] * stage_bytes), group, step)
                release(before if lags else place[0], step > seeding or not lags)
                if sent < parts:
                    send(results, sent, last)
                    sent = u32(sent + 1)
                before, place, step = place[0], following(place), u32(step + 1)
            send_rest(results, sent, last)
            if not more:
                break
            if ping_pong:
                arrive(barrier_of(turn_at, 0 if team == teams - 1 else team + 1), cuda.threadIdx.x & 31 == 0)
                place = after(place, (teams - 1) * steps)
            if parts:
                prepared = prepare(context)
            sums = settle(sums)
            if lags:
                release(before, True)
            results, sent = finish(sums, prepared, alpha, context), u32(0)
            index = u32(index + teams * stride)
        await_all_stores()  # they read shared memory, which goes with the block

    @cuda.jit
    def hopper_gemm(words: Any, order: Any, given: Any, maps: Any) -> None:
        warp = u32(shuffle_index(i32(cuda.threadIdx.x >> 5), 0))  # which tells the assembler that a warp agrees on it
        if cuda.threadIdx.x == 0:
            for stage in range(stages):
                create(barrier_of(barriers_at, stage), fills)
                create(barrier_of(empty_at, stage), team_warps * cluster)
            for team in range(teams):
                create(barrier_of(turn_at, team), team_warps)
            publish()
        if cluster > 1:
            sync_cluster()
        else:
            cuda.syncthreads()
        tiles = u32(0 if called_off(words) else order[0][0])
        if warp >= consumers:
            if hands_over:
                give_registers()
            if warp < consumers + producers and elected():
                produce(u32(warp - consumers), tiles, words, order, given, maps)
        else:
            if hands_over:
                take_registers()
            consume(warp, tiles, words, order, given, maps)

    return Kernel(
        hopper_gemm, WORDS, (ORDER, given), config.threads, shared=config.shared_bytes, cluster=cluster, maps=maps
    )
