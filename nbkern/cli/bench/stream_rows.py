"""Graphs, and uploads that overlap the work on them."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nbkern as nk
from nbkern.cli.bench import timing
from nbkern.cli.bench.case import Case, Contender, Row, library, random_array

_CALLS = 100


def _chain(module: Any, x: Any, y: Any, product: bool) -> Any:
    for _ in range(_CALLS // 2):
        x = module.relu(module.matmul(x, y) if product else module.add(x, y))
    return x


def _replaying(graph: Any, result: Any, *inputs: Any) -> Contender:
    return Contender(lambda *kept_alive: graph.replay() or result, [inputs])


def _graph(shape: tuple[int, ...], product: bool) -> Case:
    x = random_array(shape, "float32")
    y = nk.to_device(np.eye(shape[0], dtype="f4")[::-1]) if product else random_array(shape, "float32", 1)

    def in_torch() -> Contender:
        torch = library("torch")
        tensors, graph = [torch.from_dlpack(each.copy()) for each in (x, y)], torch.cuda.CUDAGraph()
        _chain(torch, tensors[0], tensors[1], product)
        with torch.cuda.graph(graph):
            result = _chain(torch, tensors[0], tensors[1], product)
        return _replaying(graph, result, *tensors)

    with nk.Graph() as graph:
        result = _chain(nk, x, y, product)

    def expected() -> np.ndarray:
        want, other = nk.to_host(x).astype(float), nk.to_host(y)
        for _ in range(_CALLS // 2):
            want = np.maximum(want @ other if product else want + other, 0)
        return want

    return Case(_replaying(graph, result), {"torch": in_torch}, lambda result: result, expected)


def _fed(count: int, size: int, pinned: bool) -> Case:
    """The work on a batch is a run of kernels that takes about as long as its upload."""
    batch = nk.pinned_empty(size // 4) if pinned else np.empty(size // 4, np.float32)
    nk.to_host(random_array(batch.shape, "float32"), out=batch)
    resident, work, total = nk.to_device(batch), random_array([1 << 24], "float32"), nk.empty(1024)

    def loop(batches: Callable[[], Any], passes: int) -> nk.Array:
        total[...] = 0
        for each in batches():
            for _ in range(passes):
                nk.gelu(work)
            nk.add(total, each[-1024:], out=total)
        return total

    def compute(passes: int) -> Contender:
        return Contender(loop, [(partial(itertools.repeat, resident, count), passes)])

    transfer = Contender(loop, [(lambda: map(nk.to_device, itertools.repeat(batch, count)), 0)])
    trial = timing.race({"transfer": transfer, "compute": compute(20)}, timing.wall_clock)
    passes = max(round(20 * trial["transfer"] / trial["compute"]), 1)

    def in_torch() -> Contender:
        """On a side stream, a batch ahead: the usual prefetcher."""
        torch = library("torch")
        host, side_stream = torch.from_numpy(batch), torch.cuda.Stream()

        def start() -> Any:
            with torch.cuda.stream(side_stream):
                return host.cuda(non_blocking=True)

        def batches() -> Any:
            coming = start()
            for left in reversed(range(count)):
                torch.cuda.current_stream().wait_stream(side_stream)
                arrived, coming = coming, start() if left else None
                yield arrived

        return Contender(loop, [(batches, passes)])

    ours = Contender(loop, [(lambda: nk.prefetch(itertools.repeat(batch, count)), passes)])
    want = count * batch[-1024:].astype(float)
    parts = {"transfer": transfer, "compute": compute(passes)}
    return Case(ours, {"torch": in_torch}, lambda result: result, want, overlapped=parts)


ROWS = [
    Row("Graphs", "100 small elementwise calls", partial(_graph, (1024,), False), times_peer=1, wall=True),
    Row("Graphs", "100 elementwise calls on 37 x 1001", partial(_graph, (37, 1001), False), times_peer=1, wall=True),
    Row("Graphs", "50 small products, each with a ReLU", partial(_graph, (32, 32), True), wall=True),
    *(
        Row("Prefetch", f"{count} batches of {name}", partial(_fed, count, size, pinned), of_floor=1 / 1.15, wall=True)
        for count, name, size, pinned in [
            (40, "128 MiB", 128 << 20, False),
            (100, "38.5 MB", 38_535_168, False),
            (100, "38.5 MB, pinned", 38_535_168, True),
        ]
    ),
]
