"""Random dense and ternary products."""

import math
from typing import Any

import nbkern as nk
from nbkern.cli.bench.matmul_rows import COST
from nbkern.cli.sweep.dice import OPERATIONS_PER_ELEMENT, Dice
from nbkern.cli.sweep.trial import Function, Input, Trial
from nbkern.linalg.ternary.units import BLOCK


def work_of(operations: float, dtype: str) -> float:
    return operations * (COST[dtype] or 2 * COST["float32"]) / OPERATIONS_PER_ELEMENT


def scaled(by: float) -> Function:
    """Values that keep a sum of products near 1."""
    return lambda _, noise: noise.mul_(by**-0.5)


def _sides(dice: Dice, dtype: str, batch: int = 1) -> tuple[int, ...]:
    """M, N and K. A third have few rows."""

    def cost(m: float, n: float, k: float) -> float:
        return batch * max(m * k + k * n + m * n, work_of(2 * m * n * k, dtype))

    if dice.chance(0.33):
        m = dice.between(1, 8 if dice.tiny else 256)
        return m, *dice.sides(2, lambda n, k: cost(m, n, k), 30)
    return dice.sides(3, cost, 15)


def _matmul(dice: Dice) -> Trial:
    dtype = dice.float_type()
    batch = [dice.between(2, min(1000, dice.work**0.4))] * dice.chance(0.3)
    m, n, k = _sides(dice, dtype, math.prod(batch))
    orders = [(), (), (0, 2, 1) if batch else (1, 0)]
    inputs = [dice.array([*batch, m, k], dtype, orders), dice.array([*batch, k, n], dtype, orders, values=scaled(k))]
    operations = 2 * math.prod(batch) * m * n * k * COST[dtype]
    return Trial(nk.matmul, lambda torch, a, b: torch.matmul(a, b), inputs, operations=operations)


def _linear(dice: Dice) -> Trial:
    dtype, activation = dice.float_type(), dice.choice([None, None, "relu", "gelu"])
    m, n, k = _sides(dice, dtype)

    def theirs(torch: Any, *inputs: Any) -> Any:
        y = torch.nn.functional.linear(*inputs)
        return getattr(torch.nn.functional, activation)(y) if activation else y

    inputs = [dice.array((m, k), dtype, [()]), Input((n, k), dtype, values=scaled(k)), Input((n,), dtype)]
    return Trial(
        lambda x, weight, bias: nk.linear(x, weight, bias, activation=activation),
        theirs,
        inputs,
        activation or "",
        2 * m * n * k * COST[dtype],
    )


def _ternary(dice: Dice) -> Trial:
    """The peer has the same weights in `x`'s type."""
    dtype = dice.float_type(wide=False)
    m, n, k = _sides(dice, dtype)
    k = max(1, round(k / BLOCK)) * BLOCK

    def ours(x: Any, dense: Any) -> Function:
        weight = nk.TernaryWeight.quantize(dense)
        return lambda: nk.linear(x, weight)

    def theirs(torch: Any, x: Any, dense: Any) -> Function:
        return lambda: torch.nn.functional.linear(x, dense)

    weight = Input((n, k), dtype, values=lambda _, noise: noise.round_().clamp_(-1, 1).mul_(2**-6))
    inputs, operations = [dice.array((m, k), dtype, [()]), weight], 2 * m * n * k * min(3, COST[dtype])
    return Trial(ours, theirs, inputs, "", operations, prepares=True, interfaces=("Array", "graph", "tensor"))


DRAWS = {"matmul": _matmul, "linear": _linear, "TernaryWeight": _ternary}
