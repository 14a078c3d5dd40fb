"""Arrays in awkward places, and other things that several test files use."""

import contextlib
import functools
import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import nbkern as nk
from nbkern.dispatch.shortcut import Operation
from nbkern.dtypes import BY_NAME, unsigned
from nbkern.intrinsics.define import SIMULATED
from nbkern.linalg.recipe import Recipe
from nbkern.runtime.context import current
from nbkern.runtime.driver import cu
from nbkern.vision import conv2d
from nbkern.vision.clip import tiles

ROOT = Path(__file__).parents[1]
GUARD = 0xA5


def _cut(steps=1, margin=0, offset=0, reverse_axes=False):
    """A function that gives a view of some shape into a flat buffer, the same way for NumPy and nbkern."""

    def cut(buffer, shape):
        outer = [(length + 2 * margin) * abs(steps) for length in (shape[::-1] if reverse_axes else shape)]
        whole = buffer[64 + offset : 64 + offset + int(np.prod(outer))].reshape(outer)
        inner = whole[(*[slice(None, None, steps)] * len(shape), ...)]
        inner = inner[(*[slice(margin, -margin or None)] * len(shape), ...)]
        return inner.T if reverse_axes else inner

    return cut


LAYOUTS = {
    "plain": _cut(),
    "offset": _cut(offset=1),
    "fortran": _cut(reverse_axes=True),
    "reversed": _cut(steps=-1),
    "every other": _cut(steps=2),
    "window": _cut(margin=1),
}


class Placed:
    """`values` as a view into a buffer of guard bytes, on the host or on the device."""

    def __init__(self, values, layout="plain", on_device=True):
        self._cut, self._shape = LAYOUTS[layout], values.shape
        size = int(np.prod([max(length + 2, 2 * length) for length in values.shape])) + 160
        buffer = np.full(size * values.itemsize, GUARD, np.uint8).view(values.dtype)
        self._cut(buffer, values.shape)[...] = values
        self._before = buffer.copy()
        self._buffer = nk.to_device(buffer) if on_device else buffer
        self.array = self._cut(self._buffer, values.shape)

    def assert_untouched(self, outside_only=False):
        before, after = bits(self._before).copy(), bits(self._buffer).copy()
        if outside_only:
            self._cut(before, self._shape)[...] = self._cut(after, self._shape)[...] = 0
        np.testing.assert_array_equal(after, before)


def needs_hopper():
    if not SIMULATED and not current().device.has_wgmma:
        pytest.skip("needs compute capability 9.0")


def forget_plans():
    for cached in Operation._remembered, Recipe.gemm, conv2d._Convolving._plan, tiles._plan:
        cached.cache_clear()


def pool_bytes(kind="CURRENT"):
    """In use, of the driver's pool."""
    used = getattr(cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_USED_MEM_{kind}")
    return int(cu.cuMemPoolGetAttribute(current().device.pool, used)[1])


@contextlib.contextmanager
def workspace(below):
    nk.synchronize()
    nk.empty_cache()
    cu.cuMemPoolSetAttribute(
        current().device.pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH, cu.cuuint64_t(0)
    )
    before = pool_bytes()
    yield
    assert 0 < pool_bytes("HIGH") - before < below


def bits(array):
    array = np.asarray(array)
    return array.view(unsigned(array.itemsize))


def noise(shape, dtype="float32", seed=0, mean=0.0, spread=1.0):
    return np.asarray(np.random.default_rng(seed).normal(mean, spread, shape)).astype(BY_NAME[dtype])


def normal(*shapes, dtype="float32"):
    return [noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def ternary(n, k, seed=0, block=128):
    """A float32 matrix that a TernaryWeight holds exactly."""
    random = np.random.default_rng(seed)
    scales = random.uniform(0.01, 2, (n, k // block)).astype("f2").astype("f4")
    return random.integers(-1, 2, (n, k), np.int8) * scales.repeat(block, 1)


def ternary_blocks(matrix):
    """Of such a matrix, in the format tq2_0_g128. On the simulator, `quantize` takes much longer."""
    blocks = matrix.reshape(-1, 128)
    codes = (np.sign(blocks) + 1).astype("u1").reshape(-1, 32, 4) << np.uint8([0, 2, 4, 6])
    return np.hstack([codes.sum(2, "u1"), np.abs(blocks).max(1, keepdims=True).astype("<f2").view("u1")])


def map_arrays(function, args, keywords):
    def apply(value):
        return function(value) if isinstance(value, np.ndarray) else value

    return [apply(each) for each in args], {name: apply(each) for name, each in keywords.items()}


def run_python(*arguments, code=None, expect=0, **environment):
    """Runs Python in the checkout, with these changes to the environment. None removes a variable."""
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), **environment}
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *map(str, arguments)]
    env = {name: str(value) for name, value in merged.items() if value is not None}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def filled(value, size=64):
    return nk.to_device(np.full(size, value, "f4"))


def holds_only(array, value):
    return bool((nk.to_host(array) == value).all())


def races(scenario):
    """Runs a test with the values 1 to 3. The first run loads kernels, and that waits for the GPU and hides a race."""

    def test(**fixtures):
        for value in 1, 2, 3:
            nk.synchronize()
            scenario(value=value, **fixtures)

    signature = inspect.signature(scenario)
    functools.update_wrapper(test, scenario)
    test.__signature__ = signature.replace(parameters=[p for p in signature.parameters.values() if p.name != "value"])
    return test
