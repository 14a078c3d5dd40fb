"""The promised accuracy, checked on the GPU in every element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import nbkern as nk
from nbkern.cli.bench.case import library
from nbkern.cli.sweep.trial import leaves
from nbkern.dtypes import as_dtype
from nbkern.reference.accuracy import TOLERANCES, AccuracyError


def _tensor(x: Any, device: Any) -> Any:
    """Through a copy, since an array that PyTorch has seen costs its calls more."""
    return (library("torch").from_dlpack(nk.to_device(x)) if isinstance(x, nk.Array | np.ndarray) else x).to(device)


def _each(results: Any) -> list[list[Any]]:
    """A list of arrays counts as one result."""
    return [leaves(each) for each in (results if type(results) is tuple else [results])]


def types_of(results: Any) -> list[np.dtype]:
    return [as_dtype("a result's type", each[0].dtype) for each in _each(results)]


def _errors(given: list[Any], want: list[Any]) -> tuple[float, float]:
    """Relative to the norm; and of the worst element, relative to the largest."""
    torch, got = library("torch"), [_tensor(x, want[0].device) for x in given]
    if [x.shape for x in got] != [x.shape for x in want]:
        raise AccuracyError(f"the shape is {tuple(got[0].shape)}, not {tuple(want[0].shape)}")
    wide = torch.float64 if max(got[0].itemsize, want[0].itemsize) == 8 else torch.float32
    a, b = ((torch.cat([x.flatten() for x in each]) if len(each) > 1 else each[0]).to(wide) for each in (got, want))
    off, norm = a - b, torch.linalg.vector_norm
    return norm(off).item() / (norm(b).item() or 1), norm(off, math.inf).item() / (norm(b, math.inf).item() or 1)


def require_accuracy(results: Any, exact: Any, their_types: list[np.dtype], peer: Callable[[], Any]) -> None:
    """Within the type's tolerance, or else twice the peer's own error, if that is finite."""
    ours, types = _each(results), types_of(results)
    if len(ours) < len(their_types):
        raise AccuracyError(f"there are {len(ours)} results, not {len(their_types)}")
    for i, (want, theirs) in enumerate(zip(_each(exact), their_types, strict=True)):
        if types[i] != theirs and (types[i], theirs.itemsize) != (np.float32, 2):  # as losses of 16-bit data are
            raise AccuracyError(f"the type is {types[i]}, not {theirs}")
        tolerance = TOLERANCES.get(types[i], 0)
        for which, (error, limit) in enumerate(zip(_errors(ours[i], want), (tolerance, 10 * tolerance), strict=True)):
            if not error <= limit and not error <= 2 * (own := _errors(_each(peer())[i], want)[which]) < math.inf:
                where = ("", " at the worst element")[which]
                raise AccuracyError(f"the error{where} is {error:.2g}, and PyTorch's {own:.2g}; the limit is {limit:g}")
