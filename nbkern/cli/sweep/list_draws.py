"""Random optimizer steps, and operations on lists of arrays."""

from functools import partial
from typing import Any

import nbkern as nk
from nbkern.cli.sweep.dice import Dice
from nbkern.cli.sweep.trial import Function, Input, Trial

_ON_DEVICE = "Array", "graph", "tensor"


def _arrays(dice: Dice) -> list[Input]:
    dtype, offset = dice.float_type(wide=False), int(dice.chance(0.15))
    return [Input((size,), dtype, offset=offset) for size in dice.sizes(dice.between(1, 8 if dice.tiny else 400))]


def _optimizer(name: str, dice: Dice) -> Trial:
    options: dict[str, Any] = {"lr": 0.25, "weight_decay": dice.choice([0, 0.1])}
    options |= {"momentum": dice.choice([0, 0.9])} if name == "SGD" else {}
    dice.work //= 2

    def ours(params: Any, grads: Any) -> Function:
        step = getattr(nk, name)(params, **options).step
        return lambda: step(grads) or params

    def theirs(torch: Any, params: Any, grads: Any) -> Function:
        capturable = {} if name == "SGD" else {"capturable": params[0].is_cuda}
        step = getattr(torch.optim, name)(params, fused=True, **options, **capturable).step
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return lambda: step() or params

    return Trial(ours, theirs, [_arrays(dice)] * 2, options, prepares=True, interfaces=_ON_DEVICE)


def _any_nonfinite(torch: Any, arrays: Any) -> Any:
    return ~torch.stack(torch._foreach_norm(arrays, torch.inf)).isfinite().all()


def _check_for_infinity(dice: Dice) -> Trial:
    def spoiled(torch: Any, noise: Any) -> Any:
        noise[-1] = torch.inf
        return noise

    arrays = _arrays(dice)
    if dice.chance(0.5):
        arrays[-1] = arrays[-1]._replace(values=spoiled)
    return Trial(nk.any_nonfinite, _any_nonfinite, [arrays])


def _global_norm(torch: Any, arrays: Any) -> Any:
    return torch.stack(torch._foreach_norm(arrays, 2, torch.float32 if arrays[0].itemsize == 2 else None)).norm()


def _cast_many(dice: Dice) -> Trial:
    arrays = _arrays(dice)
    dtype = dice.choice(["float16", "bfloat16"]) if arrays[0].dtype == "float32" else "float32"

    def ours(arrays: Any, out: Any) -> Function:
        return lambda: nk.cast_many(arrays, dtype, out=out)

    def theirs(torch: Any, arrays: Any, out: Any) -> Function:
        return lambda: torch._foreach_copy_(out, arrays) or out

    inputs = [arrays, [each._replace(dtype=dtype) for each in arrays]]
    return Trial(ours, theirs, inputs, prepares=True, interfaces=_ON_DEVICE)


DRAWS = {
    **{name: partial(_optimizer, name) for name in ("SGD", "Adam", "AdamW")},
    "any_nonfinite": _check_for_infinity,
    "global_norm": lambda dice: Trial(nk.global_norm, _global_norm, [_arrays(dice)]),
    "cast_many": _cast_many,
}
