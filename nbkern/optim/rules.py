"""The optimizers' kernels: one thread that begins a step, and the sweeps that make it."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from nbkern.dtypes import FLOAT32, UINT64
from nbkern.elementwise.factor import factor_reader
from nbkern.intrinsics.approximate import reciprocal, root
from nbkern.intrinsics.define import Function, device
from nbkern.intrinsics.numbers import library, rounded_product
from nbkern.intrinsics.packs import load, store
from nbkern.intrinsics.scalar import as_plain
from nbkern.optim.engine.kernel import Sweep
from nbkern.optim.engine.plan import Recipe
from nbkern.reduce.engine.ports import Port, reader, writer
from nbkern.runtime.kernel import Kernel

# The places of an optimizer's settings, which are float32 on the device, where a recorded graph finds new values. The
# first four are set as a step begins. Each parameter has a decay.
GO, GRAD_SCALE, FIRST_CORRECTION, SECOND_CORRECTION = range(4)
LR, MOMENTUM, EPS, BETA2, REST_OF_BETA1, REST_OF_BETA2, LOG_BETA1, LOG_BETA2, DECAY = range(4, 13)


def settings_for(options: Mapping[str, Any]) -> np.ndarray:
    settings, betas = np.zeros(DECAY + len(options["weight_decay"]), FLOAT32), np.array(options.get("betas", (0, 0)))
    settings[[LR, MOMENTUM, EPS]] = [options.get(name, 0) for name in ("lr", "momentum", "eps")]
    settings[BETA2], settings[[REST_OF_BETA1, REST_OF_BETA2]], settings[DECAY:] = (
        betas[1],
        1 - betas,
        options["weight_decay"],
    )
    settings[[LOG_BETA1, LOG_BETA2]] = [math.log(beta) if beta else -math.inf for beta in betas]
    return settings


_ZERO, _ONE, _INFINITY = np.float32(0), np.float32(1), np.float32(np.inf)
_FOUR = Port(FLOAT32, 4, True, True)
_read_settings, _read_one, _write_four = (
    reader(_FOUR, DECAY),
    reader(Port(FLOAT32, 1, True), 1),
    writer(_FOUR, 4, FLOAT32),
)
_load_count, _store_count, _load_flag = load(8, 1), store(8, 1), load(1, 1, True)
_factor, _single = factor_reader(FLOAT32), as_plain(FLOAT32)
_sqrt, _expm1, _count = library("sqrt", FLOAT32), library("expm1", FLOAT32), as_plain(UINT64)
_times = rounded_product(FLOAT32)


@cuda.jit
def begin_step(words: Any) -> None:
    """The words are the addresses of the settings, the step count and the skip flag or 0, and then `grad_scale`."""
    place = words[0], 0, 0
    settings, skip = _read_settings(place, 0, True), _load_flag(words[2], words[2] != 0)[0]
    go = words[2] == 0 or skip == 0
    step = _count(_load_count(words[1])[0] + _count(go))
    _store_count(words[1], (step,))
    first, second = -_expm1(_single(step) * settings[LOG_BETA1]), -_expm1(_single(step) * settings[LOG_BETA2])
    _write_four(place, (_ONE if go else _ZERO, _factor(words[3:]), _ONE / first, _ONE / _sqrt(second)), 0, True)


BEGIN_STEP = Kernel(begin_step, 5, (), 1)


@device
def _prepare(words: Any, index: Any) -> Any:
    place = words[0], 0, 0
    return _read_settings(place, 0, True) + _read_one(place, DECAY + index, True)


@device
def _decay(state: Any, settings: Any) -> Any:
    """Fused with a gradient that cancels it, it would leave the rate's own rounding error, which Adam magnifies."""
    return _times(settings[DECAY], state[0] if abs(state[0]) < _INFINITY else _ZERO)  # a -inf mask must not become NaN


@device
def sgd(gradient: Any, state: Any, settings: Any) -> Any:
    return (state[0] - settings[LR] * (gradient + _decay(state, settings)),)


@device
def sgd_with_momentum(gradient: Any, state: Any, settings: Any) -> Any:
    parameter, velocity = state
    velocity = settings[MOMENTUM] * velocity + (gradient + _decay(state, settings))
    return parameter - settings[LR] * velocity, velocity


@device
def _adam(gradient: Any, state: Any, settings: Any, shrinkage: Any) -> Any:
    parameter, mean, square = state
    mean += settings[REST_OF_BETA1] * (gradient - mean)
    square = settings[BETA2] * square + settings[REST_OF_BETA2] * gradient * gradient
    spread = root(square) * settings[SECOND_CORRECTION] + settings[EPS]
    direction = mean * settings[FIRST_CORRECTION] * reciprocal(spread)
    return parameter - settings[LR] * (direction + shrinkage), mean, square


adam = device(lambda gradient, state, settings: _adam(gradient + _decay(state, settings), state, settings, _ZERO))
adamw = device(lambda gradient, state, settings: _adam(gradient, state, settings, _decay(state, settings)))


@cache
def stepping(rule: Function, moments: int, with_copies: bool) -> Recipe:
    """For the columns of gradients, parameters, each moment, and perhaps copies.

    `rule(gradient, state, settings)` gives the new state: the parameter, and then its moments.
    """
    copies = int(with_copies)

    @device
    def compute(element: Any, settings: Any) -> Any:
        state = rule(_single(element[1] * settings[GRAD_SCALE]), element[2:], settings)
        return state + state[:copies]

    sweep = Sweep(2 + moments, 1 + moments + copies, 1, _prepare, compute)
    return lambda dtypes: sweep
