"""Random elementwise calls, copies and transfers."""

import math
from functools import partial
from typing import Any

import nbkern as nk
from nbkern.cli.sweep.dice import Dice
from nbkern.cli.sweep.trial import Function, Input, Trial


def _positive(torch: Any, noise: Any) -> Any:
    return noise.abs_().add_(0.5)


def _beside(dice: Dice, first: Input, **more: Any) -> Input:
    """A second operand: mostly like the first, or else broadcast or in a layout of its own."""
    if dice.chance(0.5):
        return first._replace(**more)
    shape = [1 if dice.chance(0.4) else length for length in first.shape] if dice.chance(0.6) else first.shape
    return dice.array(shape, first.dtype, **more)


def _unary(name: str, dice: Dice) -> Trial:
    dtype, options = dice.float_type(), {"approximate": dice.choice(["none", "tanh"])} if name == "gelu" else {}
    x = dice.array(dice.shape(), dtype, values=_positive if name in ("log", "sqrt") else None)
    ours = getattr(nk, name)

    def theirs(torch: Any, x: Any) -> Any:
        return getattr(torch.nn.functional if name in ("gelu", "silu") else torch, name)(x, **options)

    return Trial(lambda x: ours(x, **options), theirs, [x], options)


def _binary(name: str, their_name: str, dice: Dice) -> Trial:
    dtype = "int32" if name in ("add", "multiply") and dice.chance(0.1) else dice.float_type()
    ours, a = getattr(nk, name), dice.array(dice.shape(), dtype, values=_positive if name == "power" else None)
    if dice.chance(0.5 if name == "power" else 0.15):
        b = dice.choice([2, 3] if dtype == "int32" else [2, 3, 0.5, 1.75])
        return Trial(lambda a: ours(a, b), lambda torch, a: getattr(torch, their_name)(a, b), [a], f"b={b}")
    inputs = [a, _beside(dice, a, values=_positive if name in ("divide", "power") else None)]
    return Trial(ours, lambda torch, a, b: getattr(torch, their_name)(a, b), inputs)


def _pair(ours: Function, theirs: Function, dice: Dice) -> Trial:
    dtype = dice.float_type()
    return Trial(ours, theirs, [first := dice.array(dice.shape(), dtype), _beside(dice, first)])


@nk.fuse
def _gated(x: Any, gate: Any) -> Any:
    return x * math.tanh(gate) if gate > 0 else 0.1 * x


def _bias_add(dice: Dice) -> Trial:
    dtype = dice.float_type()
    x = dice.array(dice.shape([2, 3, 4, 4]), dtype)
    axis, activation = dice.choice([1, len(x.shape) - 1]), dice.choice([None, "relu", "gelu"])
    spread = (-1, *[1] * (len(x.shape) - 1 - axis))

    def theirs(torch: Any, x: Any, bias: Any) -> Any:
        y = x + bias.view(spread)
        return getattr(torch.nn.functional, activation)(y) if activation else y

    inputs = [x, Input((x.shape[axis],), dtype)]
    return Trial(lambda x, bias: nk.bias_add(x, bias, axis, activation), theirs, inputs, f"axis {axis}, {activation}")


def _cast(dice: Dice) -> Trial:
    source = dice.choice([dice.float_type(), "float32", "uint8"] if dice.chance(0.3) else [dice.float_type()])
    narrow = ["float16", "bfloat16", *["float8_e4m3fn"] * (source != "uint8")] * (source != "float64")
    target = dice.choice([each for each in ("float32", "float32", *narrow) if each != source])
    x = dice.array(dice.shape(), source)
    return Trial(lambda x: nk.cast(x, target), lambda torch, x: x.to(getattr(torch, target)), [x], f"to {target}")


def _any_array(dice: Dice) -> Input:
    dtype = "uint8" if dice.chance(0.1) else dice.float_type()
    return dice.array(dice.shape(), dtype)


def _copy(dice: Dice) -> Trial:
    x = _any_array(dice)
    x = x._replace(order=tuple(dice.sample(range(len(x.shape)), len(x.shape))))
    return Trial(nk.copy, lambda torch, x: x.clone(memory_format=torch.contiguous_format), [x])


def _concatenate(dice: Dice) -> Trial:
    dtype, count = dice.float_type(), dice.choice([2, 2, 3, 4, 8, 32])
    shape = dice.shape()
    axis = dice.randrange(len(shape))
    lengths = [dice.rounded(shape[axis] / count * dice.uniform(0.5, 1.5)) for _ in range(min(count, shape[axis]))]
    first = dice.array(shape, dtype)
    parts = [first._replace(shape=(*shape[:axis], length, *shape[axis + 1 :])) for length in lengths]
    return Trial(lambda xs: nk.concatenate(xs, axis), lambda torch, xs: torch.cat(xs, axis), [parts], f"axis {axis}")


def _zeros(dice: Dice) -> Trial:
    dtype = dice.float_type()
    shape = dice.shape()

    def theirs(torch: Any) -> Any:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device="cuda")

    return Trial(lambda: nk.zeros(shape, dtype), theirs, [], f"{dtype}{list(shape)}", interfaces=("Array", "graph"))


def _transfer(dice: Dice, **how: Any) -> Trial:
    dice.work = min(dice.work, dice.work // 16 + 4096)  # the bus is slow, and the peer slower
    return Trial(inputs=[_any_array(dice)], **how)


DRAWS = {
    **{
        name: partial(_binary, name, theirs)
        for name, theirs in {
            "add": "add",
            "subtract": "sub",
            "multiply": "mul",
            "divide": "div",
            "power": "pow",
        }.items()
    },
    **{name: partial(_unary, name) for name in ("exp", "log", "sqrt", "relu", "sigmoid", "silu", "gelu")},
    "relu_grad": partial(_pair, nk.relu_grad, lambda torch, z, grad: torch.ops.aten.threshold_backward(grad, z, 0)),
    "axpy": partial(_pair, lambda x, y: nk.axpy(1.5, x, y), lambda torch, x, y: torch.add(y, x, alpha=1.5)),
    "fuse": partial(_pair, _gated, lambda torch, x, gate: torch.where(gate > 0, x * gate.tanh(), 0.1 * x)),
    "bias_add": _bias_add,
    "cast": _cast,
    "copy": _copy,
    "concatenate": _concatenate,
    "zeros": _zeros,
    "to_device": partial(_transfer, ours=nk.to_device, theirs=lambda _, x: x, interfaces=("NumPy",), from_host=True),
    "to_host": partial(_transfer, ours=nk.to_host, theirs=lambda _, x: x.cpu(), interfaces=("Array", "tensor")),
}
