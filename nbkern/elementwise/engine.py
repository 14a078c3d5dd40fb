"""The map engine: broadcasting, types and plans for any elementwise operation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.scalars import KINDS, as_scalar, word_maker
from nbkern.dispatch.shortcut import remember
from nbkern.dtypes import Kind
from nbkern.elementwise.streaming import might_stream, should_stream, stream_through
from nbkern.intrinsics.define import Function
from nbkern.memory.array import Array, allocate
from nbkern.memory.interchange import layout_of, tensors_at_hand
from nbkern.memory.layout import Layout, Shape, broadcast_shape, broadcast_strides, broadcasts_to, dense_layout, layout
from nbkern.memory.transfer import uploaded
from nbkern.memory.walk.plan import plan_walk
from nbkern.runtime.access import claim_again
from nbkern.runtime.context import current
from nbkern.runtime.kernel import Launch

_SEVERAL = (tuple, list)
_DIRECT = {Array, *KINDS}


class Body(NamedTuple):
    """An operation made specific to its operands' types."""

    function: Function
    """From a tuple of the inputs' bits to a tuple of the results' bits."""
    stored: tuple[np.dtype, ...]
    results: tuple[np.dtype, ...]
    several: bool = False
    """Whether the results are returned as a tuple."""
    integers_fit: np.dtype | None = None
    """The type that Python integers have to fit, if not the one they are stored as."""


class _Plan(NamedTuple):
    launch: Launch
    scalars: tuple[tuple[int, Callable[[Any], int]], ...]
    """The inputs that go by value, and what makes each a word."""
    hazards: tuple[tuple[int, int, int, bool], ...]
    """For each input: the distances from `out` between which they overlap, and whether a distance of 0 is safe."""


def _memory_order(sources: Sequence[Layout], shape: Shape) -> Shape:
    """The axis order of the first input that is least broadcast."""
    spread = [layout(shape, broadcast_strides(each, shape), each.dtype, 0) for each in sources]
    fullest = max(spread, key=lambda each: sum(map(bool, each.strides)), default=None)
    return fullest.order if fullest else tuple(range(len(shape)))


class Map:
    """An elementwise operation. `specialize` gives its body for the inputs' types, or refuses them."""

    def __init__(self, name: str, parameters: Sequence[str], specialize: Callable[[tuple[Kind, ...]], Body]) -> None:
        self.name, self.parameters, self._specialize = name, tuple(parameters), specialize
        self._bodies: dict[tuple[Any, ...], Body] = {}
        self._results: dict[tuple[Any, ...], tuple[Body, Shape, Shape]] = {}
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._shortcuts: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def apply(self, inputs: Sequence[Any], out: Any, ordered: bool = False) -> Any:
        """The operation on a user's arguments. `ordered` means that a `Call` is seeing to their streams.

        A call like an earlier one, on Arrays and scalars, has passed every check that does not involve addresses.
        """
        stream = current().stream
        marks = stream.marks
        key: tuple[Any, ...]
        if type(out) is Array and (out.owner.sole is stream or ordered or out.owner.is_ready(stream, True)):
            key = (Array if out.readonly else out.layout,)
        else:
            key = (type(out),)
        words = []
        for x in inputs:
            if type(x) is Array and (x.owner.sole is stream or ordered or x.owner.is_ready(stream, False)):
                key += (x.layout,)
                words.append(x.address)
            else:
                key += (type(x),)
                words.append(x)
        plan = self._shortcuts.get(key)
        if plan is None:
            if arrays := tensors_at_hand((*inputs, out), stream):
                result = self.apply(arrays[:-1], arrays[-1])
                return result if arrays[-1] is out else out
            return self._first_or_foreign(inputs, out, key)
        launch, scalars, new, hazards = plan
        if scalars:
            for i, to_word in scalars:
                words[i] = to_word(words[i])
        if new:
            out = allocate(new, stream)
        address = out.address
        for i, nearest, farthest, in_place in hazards:
            if nearest < words[i] - address < farthest and not (in_place and words[i] == address):
                return self.dispatch(Call(self.name), inputs, out)
        words.append(address)
        launch(*words)
        if stream.marks != marks:
            claim_again(stream, [*((x.owner, False) for x in inputs if type(x) is Array), (out.owner, True)])
        return out

    def _first_or_foreign(self, inputs: Sequence[Any], out: Any, key: tuple[Any, ...]) -> Any:
        call = Call(self.name)
        if Array not in key and (out is None or type(out) is Array) and _DIRECT.issuperset(map(type, inputs)):
            returned = self.dispatch(call, inputs, out)
            if type(returned) is Array:
                plan = self._plan(key[1:], (returned.layout,))
                new, hazards = (returned.layout, ()) if out is None else (None, plan.hazards)
                remember(self._shortcuts, key, (plan.launch, plan.scalars, new, hazards))
            return returned
        return self.finish(call, self._operands(call, inputs), out)

    def finish(self, call: Call, operands: Sequence[Any], out: Any) -> Any:
        """The rest of a `call` that has made arrays of its inputs, which then take the same shortcut."""
        if isinstance(out, _SEVERAL) or call.on_host is None or (call.saw_host and might_stream(operands)):
            return self.dispatch(call, operands, out)
        target = None if out is None else call.target(out)
        if type(target) is np.ndarray:
            return self.dispatch(call, operands, out)
        returned = self.apply(uploaded(operands) if call.saw_host else operands, target, True)
        if target is not None:
            call.release()
            return out
        if type(returned) is not tuple:
            call.deliver(returned, None, None)
            return call.finish()[0]
        for result in returned:
            call.deliver(result, None, None)
        return tuple(call.finish())

    def _operands(self, call: Call, inputs: Sequence[Any]) -> list[Any]:
        operands = []
        for i, x in enumerate(inputs):
            scalar = as_scalar(x)
            operands.append(call.array(self.parameters[i], x) if scalar is None else scalar)
        return operands

    def dispatch(self, call: Call, inputs: Sequence[Any], out: Any) -> Any:
        """The operation with every check, as part of `call`."""
        operands = self._operands(call, inputs)
        sources = tuple([layout_of(x) if isinstance(x, Array | np.ndarray) else type(x) for x in operands])
        body, shape, order = self._results.get(sources) or remember(self._results, sources, self._analyze(sources))
        outs, targets = call.targets(out, len(body.results) if body.several else None)
        for target in targets:
            if target is not None and target.shape != shape and broadcasts_to(shape, target.shape):
                shape, order = target.shape, tuple(range(target.ndim))
        layouts = []
        for target, dtype in zip(targets, body.results, strict=True):
            if target is not None:
                call.require(target, shape, dtype)
                order = layout_of(target).order
            layouts.append(dense_layout(shape, dtype, order))
        if call.saw_host and should_stream(call, operands, targets, layouts):
            returned = stream_through(call, self.run, operands, outs, targets, layouts)
        else:
            operands = uploaded(operands)
            arrays = [x for x in operands if type(x) is Array]
            wanted = zip(outs, targets, layouts, strict=True)
            self.run(operands, [call.result(*each, reads_in_step=arrays) for each in wanted])
            returned = call.finish()
        return tuple(returned) if body.several else returned[0]

    def run(self, operands: Sequence[Any], results: Sequence[Array]) -> None:
        """The kernel alone, on device arrays and scalars that are known to be right."""
        sources = tuple([x.layout if type(x) is Array else type(x) for x in operands])
        plan = self._plan(sources, tuple([each.layout for each in results]))
        words = [x.address if type(x) is Array else x for x in (*operands, *results)]
        for i, to_word in plan.scalars:
            words[i] = to_word(words[i])
        plan.launch(*words)

    def launcher(self, sources: Sequence[Any], target: Layout) -> Launch:
        """`run` for these layouts and classes of scalars. It takes addresses, and the bits of the scalars."""
        return self._plan(tuple(sources), (target,)).launch

    def _body(self, sources: Sequence[Any]) -> Body:
        kinds = tuple(each.dtype if type(each) is Layout else KINDS[each] for each in sources)
        key = tuple(map(repr, kinds))  # np.dtype(float) == float, but they promote differently
        return self._bodies.get(key) or remember(self._bodies, key, self._specialize(kinds))

    def _analyze(self, sources: Sequence[Any]) -> tuple[Body, Shape, Shape]:
        arrays = {name: each for name, each in zip(self.parameters, sources, strict=True) if type(each) is Layout}
        shape = broadcast_shape(*(each.shape for each in arrays.values()))
        if shape is None:
            listed = ", ".join(f"{name} has shape {each.shape}" for name, each in arrays.items())
            raise ValueError(f"{self.name}: {listed}; it takes shapes that broadcast together")
        return self._body(sources), shape, _memory_order(list(arrays.values()), shape)

    def _plan(self, sources: tuple[Any, ...], targets: tuple[Layout, ...]) -> _Plan:
        plan = self._plans.get(sources + targets)
        if plan:
            return plan
        body, first = self._body(sources), targets[0]
        scalars, hazards, inputs = [], [], []
        for i, (name, source, stored) in enumerate(zip(self.parameters, sources, body.stored, strict=True)):
            if type(source) is Layout:
                hazards.append((i, first.low - source.high, first.high - source.low, source is first))
            else:
                must_fit = stored if body.integers_fit is None else body.integers_fit
                scalars.append((i, word_maker(f"{self.name}: {name}", KINDS[source], stored, must_fit)))
            inputs.append(source if type(source) is Layout else stored)
        plan = _Plan(plan_walk(body.function, inputs, targets), tuple(scalars), tuple(hazards))
        return remember(self._plans, sources + targets, plan)
