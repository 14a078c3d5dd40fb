"""A digest of everything that compiled code depends on: a function, all that it refers to, and versions."""

import enum
import hashlib
import sys
import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numba_cuda
import numpy as np
from numba.cuda.core import config

_LIBRARIES = {"builtins", "cmath", "llvmlite", "math", "ml_dtypes", "numba", "numba_cuda", "numpy", "operator"}
_PLAIN = (bool, int, float, complex, str, bytes, range, type(None), np.dtype, np.generic, enum.Enum, numba.types.Type)


@cache
def _environment() -> bytes:
    """Versions, and nbkern's whole source: code generators call helpers in ways that no walk could follow."""
    versions = sys.version, numba.__version__, numba_cuda.__version__, llvmlite.__version__, np.__version__
    digest = hashlib.sha256(repr((versions, config.OPT, config.CUDA_DEBUGINFO_DEFAULT)).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def names_in(code: CodeType) -> Iterator[str]:
    """The global and attribute names that `code` uses, in its inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


class _Walk:
    def __init__(self) -> None:
        self.digest = hashlib.sha256(_environment())
        self.seen: dict[int, tuple[int, Any]] = {}

    def note(self, *words: Any) -> None:
        self.digest.update(repr(words).encode())

    def visit(self, value: Any, names: tuple[str, ...] = ()) -> None:
        """`names` are the attributes that the enclosing function might take from a module."""
        if isinstance(value, _PLAIN):
            self.note(type(value).__name__, value)
        elif isinstance(value, tuple | list):
            self.note(len(value), getattr(value, "_fields", None))
            for each in value:
                self.visit(each, names)
        elif isinstance(value, slice):
            self.note("slice")
            self.visit([value.start, value.stop, value.step], names)
        elif isinstance(value, frozenset):
            self.note(sorted(map(repr, value)))
        elif isinstance(value, np.ndarray):
            self.note(value.dtype, value.shape, value.tobytes())
        elif isinstance(value, CodeType):
            self.note(value.co_code, value.co_names, value.co_argcount, value.co_exceptiontable)
            self.visit(value.co_consts)
        elif id(value) in self.seen:
            self.note("again", self.seen[id(value)][0])
        else:
            self.seen[id(value)] = len(self.seen), value
            self.enter(value, names)

    def enter(self, value: Any, names: tuple[str, ...]) -> None:
        if isinstance(value, ModuleType):
            self.note(value.__name__)
            if not is_library(value.__name__):
                self.visit([(name, vars(value)[name]) for name in names if name in vars(value)], names)
                del self.seen[id(value)]  # another function may take other attributes from it
        elif hasattr(value, "py_func"):
            self.note(sorted(getattr(value, "targetoptions", {}).items()))
            self.visit(value.py_func)
        elif hasattr(value, "_defn"):  # an intrinsic
            self.visit(value._defn)
        elif isinstance(value, FunctionType) and not is_library(value.__module__):
            self.function(value)
        elif isinstance(value, enum.EnumType):
            self.visit(list(value))
        elif isinstance(value, FunctionType | BuiltinFunctionType | np.ufunc) or (
            isinstance(value, type) and is_library(value.__module__)
        ):
            self.note(getattr(value, "__module__", None), value.__name__)
        else:
            self.note(uuid.uuid4())  # what cannot be compared must never match

    def function(self, function: FunctionType) -> None:
        names = tuple(names_in(function.__code__))
        self.visit(
            [
                function.__defaults__,
                sorted((function.__kwdefaults__ or {}).items()),
                [cell.cell_contents for cell in function.__closure__ or ()],
            ],
            names,
        )
        if function.__module__.startswith("nbkern.") and function.__globals__.get("__spec__"):
            self.note(function.__module__, function.__qualname__, function.__code__.co_firstlineno)
            self.visit(function.__code__)  # its globals are fixed by the source, which is already counted
        else:
            self.visit(
                [function.__code__, [(n, function.__globals__[n]) for n in names if n in function.__globals__]], names
            )


def fingerprint(*values: Any) -> str:
    walk = _Walk()
    walk.visit(values)
    return walk.digest.hexdigest()[:40]
