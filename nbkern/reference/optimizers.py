"""The optimizers, as functions from a parameter and its gradient at each step to the parameter after them all."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def sgd(param: Any, grads: Iterable[Any], lr: float, momentum: float = 0, weight_decay: float = 0) -> np.ndarray:
    p, velocity = np.asarray(param).astype(float), np.zeros(())
    for grad in grads:
        velocity = momentum * velocity + np.asarray(grad).astype(float) + weight_decay * p
        p = p - lr * velocity
    return p


def adam(
    param: Any,
    grads: Iterable[Any],
    lr: float = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    *,
    decoupled: bool = False,
) -> np.ndarray:
    p, mean, square = np.asarray(param).astype(float), np.zeros(()), np.zeros(())
    for step, grad in enumerate(grads, 1):
        g = np.asarray(grad).astype(float) + (0 if decoupled else weight_decay * p)
        mean, square = betas[0] * mean + (1 - betas[0]) * g, betas[1] * square + (1 - betas[1]) * g * g
        direction = mean / (1 - betas[0] ** step) / (np.sqrt(square / (1 - betas[1] ** step)) + eps)
        p = p - lr * (direction + (weight_decay * p if decoupled else 0))
    return p


def adamw(param: Any, grads: Iterable[Any], weight_decay: float = 1e-2, **options: Any) -> np.ndarray:
    return adam(param, grads, weight_decay=weight_decay, decoupled=True, **options)
