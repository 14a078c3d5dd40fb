"""Turns a scalar Python function into a device function that computes as NumPy would, and finds what it returns."""

import builtins
import dis
import json
import linecache
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types

from nbkern.dtypes import Kind
from nbkern.errors import CudaError
from nbkern.intrinsics.architecture import OLDEST
from nbkern.intrinsics.define import SIMULATED, Function, device
from nbkern.intrinsics.functions import IN_PYTHON, replacements
from nbkern.intrinsics.scalar import is_number, kind_of, operand_type
from nbkern.runtime.cache import cached
from nbkern.runtime.compiler import compiling_for
from nbkern.runtime.fingerprint import fingerprint, is_library, names_in
from nbkern.runtime.rewrite import MARK


def _with_positional_defaults(function: FunctionType) -> tuple[CodeType, tuple[Any, ...] | None]:
    """numba-cuda cannot fill in keyword-only defaults, so those parameters become ordinary ones."""
    code, named = function.__code__, function.__kwdefaults__
    if not named or len(named) < code.co_kwonlyargcount:
        return code, function.__defaults__
    ordinary = code.replace(co_argcount=code.co_argcount + len(named), co_kwonlyargcount=0)
    return ordinary, (*(function.__defaults__ or ()), *named.values())


class _Rebinder:
    """Copies a function and the helpers it calls, with `math` and the like replaced and all globals frozen."""

    def __init__(self, for_cpu: bool = False) -> None:
        self.for_cpu = for_cpu
        self.replaced = (
            replacements()
        )  # Numba must know them before it starts on a formula whose operators they replace
        self.copies: dict[FunctionType, Function] = {}

    def function(self, original: FunctionType) -> Function:
        if original not in self.copies:
            names = tuple(names_in(original.__code__))
            scope = {"__builtins__": builtins, "__name__": original.__module__ or "formula", MARK: True}
            cells = tuple(CellType() for _ in original.__closure__ or ())
            code, defaults = _with_positional_defaults(original)
            copy = FunctionType(code, scope, original.__name__, defaults, cells)
            self.copies[original] = numba.njit(error_model="numpy")(copy) if self.for_cpu else device(copy)
            visible = vars(builtins) | original.__globals__
            scope.update({name: self.value(visible[name], names) for name in names if name in visible})
            for cell, source in zip(cells, original.__closure__ or (), strict=True):
                cell.cell_contents = self.value(source.cell_contents, names)
        return self.copies[original]

    def value(self, value: Any, names: tuple[str, ...]) -> Any:
        if isinstance(value, ModuleType):
            return self.module(value, names)
        if isinstance(value, Formula):
            return value._typed if self.for_cpu else value.device_function
        if isinstance(value, np.floating | np.integer):
            return value.item()  # a constant, like any other literal
        if not callable(value) or type(value).__hash__ is None:
            return value
        value = self.replaced.get(value) or IN_PYTHON.get(value) or value
        if hasattr(value, "twin"):
            return value.compiled if self.for_cpu else value
        source = getattr(value, "py_func", value)
        if vars(sys.modules["nbkern"]).get(getattr(source, "__name__", "")) is source:
            return value  # an operation on arrays: left for Numba to refuse, at the user's line
        return (
            self.function(source) if isinstance(source, FunctionType) and not is_library(source.__module__) else value
        )

    def module(self, module: ModuleType, names: tuple[str, ...]) -> ModuleType:
        if module.__name__.startswith("numba.cuda"):
            return module
        stand_in = ModuleType(f"_{module.__name__}")
        for name in set(names) & set(vars(module)):
            # Each step of `a.b.c` uses up a name, so modules that import each other do not loop.
            setattr(stand_in, name, self.value(vars(module)[name], tuple(n for n in names if n != name)))
        return stand_in


class Formula:
    """A scalar function, ready to be called from a kernel with `Scalar` arguments."""

    def __init__(self, function: FunctionType) -> None:
        self.name = function.__name__
        rebinder = _Rebinder()
        self.device_function = rebinder.function(function)
        self._codes = [each.__code__ for each in rebinder.copies if each not in IN_PYTHON.values()]
        self._code = function.__code__
        for step, place in self._steps():
            if step.opname == "RAISE_VARARGS":
                raise TypeError(self._failure("a kernel cannot raise or assert", place))
        self._typed = _Rebinder(for_cpu=True).function(function) if SIMULATED else self.device_function

    def _steps(self) -> Iterator[tuple[dis.Instruction, tuple[str, int]]]:
        for code in self._codes:
            for step in dis.get_instructions(code):
                yield step, (code.co_filename, getattr(step.positions, "lineno", None) or code.co_firstlineno)

    def _failure(self, reason: str, place: tuple[str, int]) -> str:
        return f"{self.name}: the fuse function cannot be compiled: {reason[:200]}\n{_quote(*place)}"

    def _infer(self, arguments: tuple[Any, ...]) -> bytes:
        try:
            with warnings.catch_warnings(action="ignore"):
                returned = _return_type(self._typed, arguments)
        except CudaError:
            raise
        except Exception as error:  # Numba raises many kinds, its own and Python's
            raise TypeError(self._explain(error)) from None
        several = isinstance(returned, types.BaseTuple)
        results = list(returned) if several else [returned]
        if not results or not all(map(is_number, results)):
            raise TypeError(
                f"{self.name}: a fuse function must return a number or a tuple of numbers on every path; "
                f"this one returns {returned}\n{_quote(self._code.co_filename, self._code.co_firstlineno)}"
            )
        kinds = map(kind_of, results)
        return json.dumps(
            [several, [k.name if isinstance(k, np.dtype) else f"python {k.__name__}" for k in kinds]]
        ).encode()

    def results(self, kinds: Sequence[Kind]) -> tuple[bool, list[Kind]]:
        """Whether the function returns a tuple for arguments of these types, and the type of each result."""
        arguments = tuple(map(operand_type, kinds))
        if SIMULATED:
            found = self._infer(arguments)
        else:
            found = cached(f"{fingerprint(self.device_function, arguments)}.json", lambda: self._infer(arguments))
        several, names = json.loads(found)
        return several, [{"python int": int, "python float": float}.get(name) or np.dtype(name) for name in names]

    def _explain(self, error: Exception) -> str:
        """The first line of Numba's report that says something, and the innermost line of the user's."""
        report = re.sub(r"\x1b\[\d*m", "", str(error))
        lines = [line.strip() for line in report.splitlines() if line.strip() and not line.startswith("Failed in")]
        reason = lines[0] if lines else type(error).__name__
        if refused := re.search(r"TypeError: (the integer .*)", report):
            reason = refused[1]
        elif unknown := re.search(r"Unknown attribute '(\w+)' of type Module\(<module '_([\w.]+)'", report):
            reason = f"{unknown[2]}.{unknown[1]} is not available in a kernel"
        elif missing := re.search(r">>> (\w+)\((.*)\)", report):
            reason = f"{'the call' if missing[1] == 'definition' else missing[1]} does not take ({missing[2]})"
        places = re.findall(r'File "(.+?)", line (\d+)', report) + re.findall(r" at (\S+) \((\d+)\)", report)
        # numba-cuda lets some of Numba's errors pass without a place, but its frames know where they were.
        at = (frame.f_locals.get("loc") for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))))
        places += [(loc.filename, loc.line) for loc in at if hasattr(loc, "filename") and loc]
        if undefined := re.search(r"name '(\w+)' is not defined", report):
            places = [place for step, place in self._steps() if step.argval == undefined[1]]
        known = {os.path.abspath(code.co_filename): code.co_filename for code in self._codes}
        ours = ((known[os.path.abspath(file)], int(line)) for file, line in places if os.path.abspath(file) in known)
        place = next(ours, (self._code.co_filename, self._code.co_firstlineno))
        return self._failure(reason, place)


def _quote(file: str, line: int) -> str:
    return f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()


def _return_type(function: Any, arguments: tuple[Any, ...]) -> Any:
    if SIMULATED:
        function.compile(arguments)
        return function.overloads[arguments].signature.return_type
    with compiling_for(OLDEST):
        return function.compile_device(arguments).signature.return_type
