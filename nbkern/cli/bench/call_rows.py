"""What a call on tiny arrays costs the host."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from numba import cuda

import nbkern as nk
from nbkern.cli.bench.case import Case, Contender, Row, installed, library, random_array
from nbkern.cli.bench.memory_rows import from_host
from nbkern.reference import operations as reference
from nbkern.runtime.offline import is_offline

_SIZE = 1024


def _inputs(count: int, shape: tuple[int, ...] = (_SIZE,)) -> list[nk.Array]:
    return [random_array(shape, "float32", seed) for seed in range(count)]


def _own(ours: Callable[..., Any], theirs: Callable[..., Any], exact: Callable[..., Any], *shape: int) -> Case:
    arrays = _inputs(3, shape)
    peers = {name: partial(_direct, name, theirs, arrays) for name in ("torch", "cupy")}
    return Case(Contender(ours, [arrays]), dict(peers), lambda result: result, exact(*map(nk.to_host, arrays[:2])))


def _copies(name: str, arrays: list[nk.Array]) -> list[Any]:
    """In the library's own memory."""
    return [library(name).from_dlpack(each.copy()) + 0 for each in arrays]


def _direct(name: str, theirs: Callable[..., Any], arrays: list[nk.Array]) -> Contender:
    """With no wrapper around the peer's call that ours does not have."""
    return Contender(theirs(library(name)), [_copies(name, arrays)])


@cuda.jit
def _plain_add(a: Any, b: Any, out: Any) -> None:
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] + b[i]


def _adding(module: Any) -> Callable[..., Any]:
    return lambda a, b, out: module.add(a, b, out=out)


def _foreign(name: str) -> Case:
    arrays = _inputs(3)
    if is_offline():  # other libraries need a real GPU, and their arrays get the same kernel
        return _own(_adding(nk), _adding, reference.add, _SIZE)
    as_numba = [cuda.to_device(nk.to_host(each)) for each in arrays]

    def numba_add(a: Any, b: Any, out: Any) -> Any:
        _plain_add[_SIZE // 4, 32](a, b, out)  # a smaller grid would draw a warning
        return out

    theirs = as_numba if name == "numba" else _copies(name, arrays)
    ours, peer = Contender(lambda a, b, out: nk.add(a, b, out=out), [theirs]), Contender(numba_add, [as_numba])
    return Case(ours, {"numba": lambda: peer}, lambda result: result, reference.add(*map(nk.to_host, arrays[:2])))


def _from_numpy() -> Case:
    peers = {
        "torch": lambda torch, x: torch.from_numpy(x).cuda().exp().cpu().numpy(),
        "cupy": lambda cupy, x: cupy.exp(cupy.asarray(x)).get(),
    }
    return replace(from_host(nk.exp, peers, reference.exp, 4 * _SIZE), bus_bytes=0)


def _row(name: str, call: Callable[[Any], Any], exact: Callable[..., Any], *shape: int, **target: Any) -> Row:
    return Row("Calls", name, partial(_own, call(nk), call, exact, *shape), wall=True, **target)


ROWS = [
    _row("add(out=), nk.Array", _adding, reference.add, _SIZE, times_peer=1),
    *(
        Row("Calls", f"add(out=), {name} arrays", partial(_foreign, name), times_peer=1, wall=True)
        for name in ("torch", "cupy", "numba")
        if installed(name)
    ),
    _row("add, nk.Array", lambda m: lambda a, b, out: m.add(a, b), reference.add, _SIZE),
    _row("matmul 32 x 32, nk.Array", lambda m: lambda a, b, out: m.matmul(a, b), reference.matmul, 32, 32),
    Row("Calls", "exp, NumPy in and out", _from_numpy, wall=True),
]
