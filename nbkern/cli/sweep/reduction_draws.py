"""Random reductions, norms and losses."""

from functools import partial
from typing import Any

import nbkern as nk
from nbkern.cli.bench.case import library
from nbkern.cli.bench.matmul_rows import COST
from nbkern.cli.sweep.dice import OPERATIONS_PER_ELEMENT, USUAL, Dice
from nbkern.cli.sweep.trial import Function, Input, Trial

_LOGIT_SCALE = 14.0


def _total(name: str, dice: Dice) -> Trial:
    dtype = dice.float_type()
    x = dice.array(dice.shape(), dtype, values=lambda _, noise: noise.add_(0.5))  # so that sums do not cancel
    rank, ours = len(x.shape), getattr(nk, name)
    axis: Any = dice.choice([None, *range(rank), *range(rank)])
    if rank > 2 and name != "argmax" and dice.chance(0.3):
        axis = tuple(sorted(dice.sample(range(rank), rank - 1)))

    def theirs(torch: Any, x: Any) -> Any:
        if name in ("max", "argmax"):
            return (torch.amax if name == "max" else torch.argmax)(x, axis)
        return getattr(torch, name)(x, axis, dtype=torch.float32 if x.itemsize == 2 else None)

    return Trial(lambda x: ours(x, axis), theirs, [x], f"axis {axis}")


def _softmax(dice: Dice) -> Trial:
    dtype = dice.float_type()
    x = dice.array(dice.shape([2, 2, 3, 4]), dtype)
    axis = dice.choice([-1, dice.randrange(len(x.shape))])
    if dtype == "float16" and x.shape[axis] > 10_000:  # the results would be too small for the type
        x = x._replace(dtype="bfloat16")
    return Trial(lambda x: nk.softmax(x, axis), lambda _, x: x.softmax(axis), [x], f"axis {axis}")


def _norm(name: str, dice: Dice) -> Trial:
    dtype = dice.float_type()
    x = dice.array(dice.sides(dice.choice([2, 2, 3]), evenness=4), dtype)
    sides, eps = [Input(x.shape[-1:], dtype)] * (1 + (name == "layer_norm")), 1e-5 if name == "layer_norm" else 1e-6
    shape = x.shape[-1:]
    return Trial(
        getattr(nk, name), lambda torch, x, *rest: getattr(torch.nn.functional, name)(x, shape, *rest, eps), [x, *sides]
    )


def _mse_grad(dice: Dice) -> Trial:
    def theirs(torch: Any, y: Any, target: Any) -> Any:
        error = y - target
        return error.square().sum(dtype=torch.float32 if y.itemsize == 2 else None), 2 * error

    dtype = dice.float_type()
    return Trial(nk.mse_grad, theirs, [dice.array(dice.shape(), dtype)] * 2)


def _loss(dice: Dice, ours: Function, theirs: Function, inputs: list[Input], learned: int = 1, **more: Any) -> Trial:
    """Half have the gradients of their first `learned` inputs."""
    if dice.chance(0.5):
        return Trial(ours, theirs, inputs, **more)

    def with_gradients(torch: Any, *given: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in given[:learned]]
        loss = theirs(torch, *leaves, *given[learned:])
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return Trial(partial(ours, return_grad=True), with_gradients, inputs, "with gradients", **more)


def _cross_entropy(dice: Dice) -> Trial:
    dtype = dice.float_type()
    logits = dice.array(dice.sides(dice.choice([2, 2, 2, 4]), evenness=4), dtype)
    first, classes, *rest = logits.shape
    labels = Input((first, *rest), "int64", values=lambda _, noise: noise.abs_().mul_(1e6).long() % classes)

    def theirs(torch: Any, x: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(x, labels, reduction="sum")

    return _loss(dice, partial(nk.cross_entropy, reduction="sum"), theirs, [logits, labels])


def _focal(dice: Dice) -> Trial:
    def theirs(torch: Any, x: Any, targets: Any) -> Any:
        return library("torchvision").ops.sigmoid_focal_loss(x, targets, reduction="sum")

    dtype = dice.float_type()
    dice.work = min(dice.work, 3 * USUAL)  # the peer's temporaries would fill the GPU
    x = dice.array(dice.shape([2, 3]), dtype)
    inputs = [x, x._replace(values=lambda _, noise: noise > 2)]
    return _loss(dice, partial(nk.sigmoid_focal_loss, reduction="sum"), theirs, inputs)


def _against_diagonal(torch: Any, logits: Any, reduction: str) -> Any:
    labels = torch.arange(len(logits), device=logits.device)
    return torch.nn.functional.cross_entropy(logits, labels, reduction=reduction)


def _contrastive(dice: Dice) -> Trial:
    dtype = dice.float_type()
    inputs = [dice.array([dice.rounded(dice.work**0.5)] * 2, dtype)]
    ours, theirs = partial(nk.contrastive_loss, reduction="sum"), partial(_against_diagonal, reduction="sum")
    return _loss(dice, ours, theirs, inputs)


def _clip(dice: Dice) -> Trial:
    def theirs(torch: Any, a: Any, b: Any) -> Any:
        logits = (_LOGIT_SCALE * a) @ b.T
        return (_against_diagonal(torch, logits, "mean") + _against_diagonal(torch, logits.T, "mean")) / 2

    dtype, width = dice.float_type(wide=False), dice.length(4, 32) if dice.tiny else dice.length(64, 1536)
    count = dice.rounded((dice.work / max(1, 2 * width * COST[dtype] / OPERATIONS_PER_ELEMENT)) ** 0.5)
    a = dice.array((count, width), dtype, [()], values=lambda _, noise: noise.mul_(width**-0.5))
    ours = partial(nk.clip_loss, logit_scale=_LOGIT_SCALE)
    return _loss(dice, ours, theirs, [a, a], 2, operations=2 * count**2 * width * COST[dtype])


DRAWS = {
    **{name: partial(_total, name) for name in ("sum", "mean", "max", "argmax")},
    "softmax": _softmax,
    **{name: partial(_norm, name) for name in ("rms_norm", "layer_norm")},
    "mse_grad": _mse_grad,
    "cross_entropy": _cross_entropy,
    "sigmoid_focal_loss": _focal,
    "contrastive_loss": _contrastive,
    "clip_loss": _clip,
}
