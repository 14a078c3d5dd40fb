"""A trial's call and its peer's, on each kind of argument."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import nbkern as nk
from nbkern.cli.bench.case import library
from nbkern.cli.sweep.trial import Function, Input, Trial, leaves
from nbkern.dtypes import BY_NAME

Call = Callable[[], Any]


def bound(trial: Trial, function: Function, *arguments: Any) -> Call:
    return function(*arguments) if trial.prepares else partial(function, *arguments)


def each_array(function: Function, nested: Any) -> Any:
    return [each_array(function, each) for each in nested] if type(nested) in (list, tuple) else function(nested)


@cache
def _capture_stream() -> Any:
    return library("torch").cuda.Stream()


def _replay(graph: Any, kept: Any) -> Any:
    graph.replay()
    return kept


class Arguments:
    """The inputs' values, which every interface gets in the same layouts."""

    def __init__(self, trial: Trial, device: str = "cuda") -> None:
        self.trial, self.torch, self.device = trial, library("torch"), device
        self._buffers = [self._fill(each) for each in leaves(trial.inputs)]

    def _fill(self, wanted: Input) -> Any:
        torch = self.torch
        noise, dtype = torch.randn(wanted.buffer_size, device=self.device), getattr(torch, wanted.dtype)
        if wanted.values:
            return wanted.values(torch, noise).to(dtype)
        return (noise if dtype.is_floating_point else noise.abs_().mul_(64).clamp_(max=255)).to(dtype)

    def _views(self, convert: Function, buffers: Any = None) -> list[Any]:
        remaining = iter(buffers or self._buffers)
        return self.trial.arguments(lambda wanted: wanted.view(convert(next(remaining))))

    def _tensors(self) -> list[Any]:
        return self._views(lambda buffer: buffer.clone() if self.trial.prepares else buffer)

    def exact(self) -> Any:
        """The peer's result in the next wider type."""
        wider = {2: self.torch.float32, 4: self.torch.float64}
        inputs = self._views(lambda x: x.to(wider.get(x.itemsize) if x.is_floating_point() else None, copy=True))
        with self.torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            return bound(self.trial, self.trial.theirs, self.torch, *inputs)()

    def peer(self, compiled: bool = False) -> Call:
        theirs = partial(self.trial.theirs, self.torch)
        if compiled:
            self.torch.compiler.reset()
            theirs = self.torch.compile(theirs, dynamic=False)
        return bound(self.trial, theirs, *self._tensors())

    def on_tensors(self) -> Call:
        return bound(self.trial, self.trial.ours, *self._tensors())

    def on_arrays(self) -> Call:
        return bound(self.trial, self.trial.ours, *self._views(nk.to_device))

    def on_host(self) -> tuple[Call, Call]:
        """Ours and the peer's, which uploads the inputs and downloads the results."""
        trial, torch, buffers = self.trial, self.torch, [each.cpu() for each in self._buffers]
        arrays = self._views(lambda x: x.view(torch.uint8).numpy().view(BY_NAME[str(x.dtype)[6:]]), buffers)
        tensors = self._views(lambda x: x, buffers)

        def theirs() -> Any:
            results = trial.theirs(torch, *each_array(lambda x: x.to(self.device), tensors))
            return results if trial.from_host else each_array(torch.Tensor.cpu, results)

        return partial(trial.ours, *arrays), theirs

    def recorded(self, count: int) -> tuple[Call, Call]:
        """The replays of our graph and the peer's, each of `count` calls."""
        ours, theirs, torch = self.on_arrays(), self.peer(), self.torch
        with nk.Graph() as graph:
            first = [ours() for _ in range(count)][0]  # noqa: RUF015  # all of them are recorded
        their_graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):  # torch.cuda.graph would collect garbage, which takes far longer
            theirs()
            their_graph.capture_begin(capture_error_mode="relaxed")
            try:
                for _ in range(count):
                    theirs()
            finally:
                their_graph.capture_end()
        their_graph.replay()  # the first takes longer
        torch.cuda.synchronize()
        return partial(_replay, graph, first), partial(_replay, their_graph, theirs)
