"""SGD, Adam and AdamW."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.scalars import non_negative
from nbkern.dtypes import BOOL, FLOAT32, HALVES, INT64
from nbkern.elementwise.cast import converted
from nbkern.elementwise.copy import to_device
from nbkern.elementwise.factor import Factor
from nbkern.intrinsics.define import Function
from nbkern.memory.allocation import zeroed
from nbkern.memory.array import Array
from nbkern.memory.export import at_home
from nbkern.memory.interchange import asarray
from nbkern.memory.layout import dense_layout
from nbkern.optim import rules, state
from nbkern.optim.engine.columns import (
    Column,
    Places,
    arrays_like,
    input_column,
    listed,
    require_floats,
    require_separate,
    require_shapes,
)
from nbkern.optim.engine.plan import Planned
from nbkern.optim.options import checked_options
from nbkern.runtime.context import current


def _kept(call: Call, name: str, given: Any, dtypes: Sequence[np.dtype]) -> Column:
    """Arrays that every step writes."""
    arrays = []
    for i, each in enumerate(listed(call.operation, name, given)):
        target = call.required_target(each, f"{name}[{i}]")
        if not isinstance(target, Array):
            raise TypeError(f"{call.operation}: {name}[{i}] is on the host; it takes device arrays (see to_device)")
        if target.dtype not in dtypes:
            takes = ", ".join(map(str, dtypes))
            raise TypeError(f"{call.operation}: {name}[{i}] has type {target.dtype}; it takes one of {takes}")
        arrays.append(asarray(each))
    return Column(arrays)


def _arranged_as(values: np.ndarray, moment: Array) -> np.ndarray:
    order = moment.layout.order
    return np.asarray(values.transpose(order), FLOAT32, "C").transpose(np.argsort(order))


class Optimizer:
    """What the optimizers share. All that a step depends on is on the device, so it can be recorded in a graph."""

    __slots__ = (
        "__weakref__", "_begin", "_checked", "_columns", "_memory", "_moments", "_options", "_params", "_recipe",
        "_settings", "_steps",
    )  # fmt: skip
    _name: ClassVar[str]

    def __init__(self, params: Any, copies: Any, **options: Any) -> None:
        name = self._name
        self._require_no_recording("making one")
        call = Call(name)
        self._params = _kept(call, "params", params, (FLOAT32, *HALVES))
        count = len(self._params.arrays)
        if not count:
            raise ValueError(f"{name}: params is empty; it takes at least one array")
        copied = [] if copies is None else [_kept(call, "copies", copies, HALVES)]
        for column in copied:
            require_shapes(name, "copies", column.layouts, "params", self._params.layouts)
        written = [*self._params.arrays, *(copied[0].arrays if copied else ())]
        require_separate(
            name, [f"{kind}[{i}]" for kind in ("params", "copies") for i in range(count)], Column(written).places
        )
        self._options = checked_options(name, count, options)
        rule, moments = self._rule(self._options)
        self._moments = {each: Column(arrays_like(self._params, FLOAT32, zeroed)) for each in moments}
        self._columns = [self._params, *self._moments.values(), *copied]
        self._recipe = rules.stepping(rule, len(moments), bool(copied))
        self._steps = zeroed(dense_layout((), INT64))
        self._settings = to_device(rules.settings_for(self._options))
        everything = [self._steps, self._settings, *(x for column in self._columns for x in column.arrays)]
        self._memory = list(dict.fromkeys(each.owner for each in everything))
        self._begin = rules.BEGIN_STEP.configure(1, 1)
        self._checked: Places | None = None
        call.release()

    @staticmethod
    def _rule(options: dict[str, Any]) -> tuple[Function, tuple[str, ...]]:
        """The update, and the names of the moments."""
        raise NotImplementedError

    def _require_no_recording(self, what: str) -> None:
        if current().stream.recording:
            raise RuntimeError(f"{self._name}: {what} cannot be recorded in a graph; do it before or between replays")

    @property
    def lr(self) -> float:
        """The learning rate. A new one holds for all later steps, those of recorded graphs included.

        The other options change only by `load_state_dict`.
        """
        return self._options["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        lr = non_negative(self._name, "lr", value)
        with at_home(self._settings.owner):
            self._require_no_recording("a change of lr")
            self._settings[rules.LR] = lr
        self._options["lr"] = lr

    @property
    def steps(self) -> int:
        """How many steps have been made and not skipped. It waits for them."""
        self._require_no_recording("reading steps")
        return int(self._steps)

    def step(self, grads: Any, *, grad_scale: Any = 1.0, skip: Any = None) -> None:
        """Updates the parameters, moments and copies from `grads * grad_scale`, in one pass, with no wait.

        `grads` has an array of any float type for each parameter. If `skip` is true nothing changes, the step count
        included. Both it and `grad_scale` may be device scalars.

        >>> optimizer, grads = nk.SGD([nk.zeros(1)], lr=1), [nk.zeros(1) + np.inf]
        >>> optimizer.step(grads, skip=nk.any_nonfinite(grads))
        >>> optimizer.steps
        0
        """
        call = Call(f"{self._name}.step")
        grads = listed(call.operation, "grads", grads)
        if type(None) in map(type, grads):
            raise TypeError(
                f"{call.operation}: grads[{list(map(type, grads)).index(type(None))}] is None; it takes a gradient for "
                "each parameter, so leave frozen ones out of params"
            )
        gradients = input_column(call, "grads", grads)
        if gradients.places is not self._checked:
            require_shapes(call.operation, "grads", gradients.layouts, "params", self._params.layouts)
            require_floats(call.operation, "grads", gradients.layouts)
            self._checked = gradients.places
        scale = Factor(call.factor("grad_scale", grad_scale), FLOAT32)
        skip = False if skip is None else call.factor("skip", skip, "a bool or a device scalar")
        flag = converted(skip, BOOL) if isinstance(skip, Array) else None
        if flag is not None or not skip:
            call.use_all("params", self._memory, True)
            planned, settings = Planned(call, self._recipe, [gradients, *self._columns]), self._settings.address
            self._begin(settings, self._steps.address, 0 if flag is None else flag.address, *scale.words)
            planned.run(settings)
        call.release()

    def state_dict(self) -> dict[str, np.ndarray]:
        """The options, the step count and the moments, as a flat dict of NumPy arrays. The parameters are not in it.

        Save it with `np.savez(file, **state)`. Later versions of nbkern will open it.
        """
        self._require_no_recording("state_dict")
        moments = {name: [x.copy_to_host() for x in column.arrays] for name, column in self._moments.items()}
        return state.write(self._name, self._params.layouts, state.State(self.steps, self._options, moments))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes, bit for bit, from `state_dict`'s result or `np.load` of it. It takes the options too.

        Other keys are ignored. A state from another algorithm, other shapes or a newer format, or with momentum for an
        SGD without it or the reverse, is a `ValueError`, and nothing changes.

        >>> optimizer = nk.SGD([nk.zeros(1)], lr=1)
        >>> optimizer.load_state_dict(nk.SGD([nk.zeros(1)], lr=0.5).state_dict())
        >>> optimizer.lr
        0.5
        """
        self._require_no_recording("load_state_dict")
        steps, options, moments = state.read(state_dict, self._name, self._params.layouts, self._options, self._moments)
        # Each is arranged first: the GPU would need memory for that, and might run out with half of them loaded.
        arranged = [
            (_arranged_as(values, moment), moment)
            for name, column in self._moments.items()
            for values, moment in zip(moments[name], column.arrays, strict=True)
        ]
        with at_home(self._settings.owner):
            for values, moment in arranged:
                to_device(values, out=moment)
            to_device(np.array(steps, INT64), out=self._steps)
            to_device(rules.settings_for(options), out=self._settings)
        self._options = options

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self._name}: a copy would not update the same parameters; save its state_dict() instead")


class SGD(Optimizer):
    """`v = momentum * v + g + weight_decay * p`, and then `p -= lr * v`, as `torch.optim.SGD`.

    - `params` is a list or iterator of float32 or 16-bit device arrays, such as `model.parameters()`, which are updated
      in place. The optimizer keeps the memory that they have when it is made, so move or convert a model first.
    - `weight_decay` may be a list, with a value for each parameter.
    - `copies` is a list of 16-bit arrays that each step sets to the new parameters. Fill them before the first.

    Moments are float32. A step can be recorded in a graph. Making an optimizer, setting `lr`, reading `steps`, and
    saving or loading cannot.

    >>> p = nk.to_device(np.float32([1, 2]))
    >>> nk.SGD([p], lr=0.5).step([np.float32([1, -1])])
    >>> nk.to_host(p).tolist()
    [0.5, 2.5]
    """

    __slots__ = ()
    _name = "SGD"

    def __init__(
        self, params: Any, lr: float, momentum: float = 0, weight_decay: Any = 0, *, copies: Any = None
    ) -> None:
        super().__init__(params, copies, lr=lr, momentum=momentum, weight_decay=weight_decay)

    @staticmethod
    def _rule(options: dict[str, Any]) -> tuple[Function, tuple[str, ...]]:
        return (rules.sgd_with_momentum, ("momentum_buffer",)) if options["momentum"] else (rules.sgd, ())


class Adam(Optimizer):
    """`torch.optim.Adam`, which adds `weight_decay * p` to the gradient. The rest is as for `SGD`, members included.

    >>> p = nk.to_device(np.float32([1]))
    >>> nk.Adam([p], lr=0.1).step([np.float32([5])])
    >>> round(p.item(), 3)
    0.9
    """

    __slots__ = ()
    _name = "Adam"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Any = 0,
        *,
        copies: Any = None,
    ) -> None:
        super().__init__(params, copies, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    @staticmethod
    def _rule(options: dict[str, Any]) -> tuple[Function, tuple[str, ...]]:
        return rules.adam, ("exp_avg", "exp_avg_sq")


class AdamW(Adam):
    """`torch.optim.AdamW`, which takes `lr * weight_decay * p` from the parameter itself. The rest is as for `Adam`.

    >>> p, half = nk.to_device(np.float32([1])), nk.to_device(np.float16([1]))
    >>> nk.AdamW([p], lr=0.25, weight_decay=1, copies=[half]).step([np.float16([5])])
    >>> half.item()
    0.5
    """

    __slots__ = ()
    _name = "AdamW"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Any = 1e-2,
        *,
        copies: Any = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, copies=copies)

    @staticmethod
    def _rule(options: dict[str, Any]) -> tuple[Function, tuple[str, ...]]:
        return rules.adamw, Adam._rule(options)[1]
