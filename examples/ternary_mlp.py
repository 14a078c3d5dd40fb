"""A transformer's feed-forward blocks on ternary weights, beside the same weights in bfloat16.

A block is x + down(silu(gate(h)) * up(h)), where h is rms_norm(x). Several run in turn as one graph, as in a model, so
that no weight is still in the cache when it is next used. The default sizes are Llama 3 8B's. The weights are noise.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import nbkern as nk

ROUNDS, REPLAYS = 7, 10


class Block(NamedTuple):
    norm: nk.Array
    gate: Any
    up: Any
    down: Any

    def __call__(self, x: nk.Array) -> nk.Array:
        h = nk.rms_norm(x, self.norm)
        inner = nk.linear(h, self.gate, activation="silu") * nk.linear(h, self.up)
        return nk.linear(inner, self.down, residual=x)

    def dense(self) -> "Block":
        return Block(self.norm, *(weight.dequantize("bfloat16") for weight in self[1:]))


def ternary_blocks(count: int, hidden: int, inner: int, random: np.random.Generator) -> list[Block]:
    """To save drawing them all, the weights are windows into one run of noise."""
    size, starts = hidden * inner, itertools.count()
    noise = nk.to_device(random.standard_normal(size + 3 * count, np.float32))

    def weight(n: int, k: int) -> nk.TernaryWeight:
        return nk.TernaryWeight.quantize(noise[next(starts) :][:size].reshape(n, k) * k**-0.5)

    norm = nk.to_device(np.ones(hidden), "bfloat16")
    return [Block(norm, weight(inner, hidden), weight(inner, hidden), weight(hidden, inner)) for _ in range(count)]


def record(blocks: Sequence[Block], x: nk.Array) -> tuple[nk.Graph, nk.Array]:
    with nk.Graph() as graph:
        for block in blocks:
            x = block(x)
    return graph, x


def seconds_per_replay(graphs: Sequence[nk.Graph]) -> list[float]:
    times: list[list[float]] = [[] for _ in graphs]
    for _, (graph, own) in itertools.product(range(ROUNDS), zip(graphs, times, strict=True)):
        nk.synchronize()
        start = time.perf_counter()
        for _ in range(REPLAYS):
            graph.replay()
        nk.synchronize()
        own.append((time.perf_counter() - start) / REPLAYS)
    return [*map(statistics.median, times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 128, 4096], help="tokens at a time")
    parser.add_argument("--hidden", type=int, default=4096, help="a multiple of 128")
    parser.add_argument("--inner", type=int, default=14336, help="a multiple of 128")
    parser.add_argument("--blocks", type=int, default=8)
    options = parser.parse_args()
    if min(*options.rows, options.hidden, options.inner, options.blocks) < 1:
        parser.error("every size must be at least 1")
    if options.hidden % 128 or options.inner % 128:
        parser.error("--hidden and --inner must be multiples of 128")
    if not nk.is_available() or nk.device_info().simulated:
        sys.exit("This example needs a GPU; `nbkern info` says what is here.")

    random = np.random.default_rng(0)
    ternary = ternary_blocks(options.blocks, options.hidden, options.inner, random)
    models = ternary, [block.dense() for block in ternary]
    small, large = (sum(weight.nbytes for weight in model[0][1:]) / 1e6 for model in models)
    print(f"{nk.device_info().name}. A block's weights take {small:.1f} MB as ternary and {large:.1f} MB as bfloat16.")
    print("Microseconds for a block, and the relative difference between the outputs:")
    print(f"{'rows':>6} {'ternary':>9} {'bfloat16':>9} {'speed-up':>9} {'difference':>11}")
    for rows in options.rows:
        x = nk.to_device(random.standard_normal((rows, options.hidden), np.float32), "bfloat16")
        graphs, outputs = zip(*(record(model, x) for model in models), strict=True)
        ours, dense = (1e6 * each / options.blocks for each in seconds_per_replay(graphs))
        got, want = (np.asarray(each, np.float32) for each in outputs)
        difference = np.linalg.norm(got - want) / np.linalg.norm(want)
        print(f"{rows:6} {ours:9.1f} {dense:9.1f} {dense / ours:8.2f}x {difference:11.1e}")


if __name__ == "__main__":
    main()
