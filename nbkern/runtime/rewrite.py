"""Gives a formula's plain numbers the operators of `Scalar` where Numba's own are wrong, as for `2 ** -k`."""

import operator
from typing import Any

import numpy as np

from nbkern.intrinsics.define import numba_ir, rewrites
from nbkern.intrinsics.functions import replacements

MARK = "__nbkern_formula__"
"""Only functions that have this among their globals are rewritten."""

_REPLACED: dict[Any, np.ufunc] = {
    operator.pow: np.power,
    operator.mod: np.remainder,
    operator.floordiv: np.floor_divide,
}


@rewrites.register_rewrite("before-inference")
class _ReplaceOperators(rewrites.Rewrite):
    def match(self, function: Any, block: Any, *types: Any) -> bool:
        self.block = block
        statements = block.find_insts(numba_ir.Assign) if MARK in function.func_id.func.__globals__ else ()
        self.found = [each for each in statements if self._ufunc(each.value)]
        return bool(self.found)

    @staticmethod
    def _ufunc(value: Any) -> np.ufunc | None:
        kind = getattr(value, "op", None)
        return _REPLACED.get(value.fn if kind == "binop" else value.immutable_fn if kind == "inplace_binop" else None)

    def apply(self) -> Any:
        for statement in self.found:
            value, at = statement.value, statement.loc
            callee = self.block.scope.redefine("$operator", at)
            function = numba_ir.Global("operator", replacements()[self._ufunc(value)].compiled, at)
            self.block.body.insert(self.block.body.index(statement), numba_ir.Assign(function, callee, at))
            statement.value = numba_ir.Expr.call(callee, (value.lhs, value.rhs), (), at)
        return self.block
