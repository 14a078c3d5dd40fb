"""Compiling, the cache, and processes with no GPU."""

import enum
import re
from types import ModuleType

import numpy as np
import pytest
from conftest import SIMULATED
from support import ROOT, run_python

import nbkern as nk
from nbkern.runtime import cache
from nbkern.runtime.fingerprint import fingerprint

NO_GPU = {"NUMBA_ENABLE_CUDASIM": None, "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.spawns
@pytest.mark.skipif(not SIMULATED, reason="with a GPU, the suite itself compiles and runs the kernels")
@pytest.mark.parametrize("arguments", [*(f"75,90 {share} 3" for share in range(3)), "80,86,89,100,120 0 23"])
def test_kernels_compile_cleanly(arguments):
    report = run_python(ROOT / "tests/compile_kernels.py", *arguments.split(), **NO_GPU).stdout
    assert re.fullmatch(r"[1-9]\d+ kernels\n", report), report


@pytest.mark.spawns
@pytest.mark.skipif(not SIMULATED, reason="with a GPU, test_fuse.py meets the real compiler itself")
def test_fuse_errors_from_the_real_compiler():
    code = """
        import offline, test_fuse
        offline.collect_kernels()
        for case in test_fuse.BROKEN:
            test_fuse.test_errors_show_the_line(*case)
    """
    run_python(code=code, **NO_GPU)


@pytest.mark.spawns
def test_without_a_gpu():
    code = """
        import numpy, pytest, nbkern as nk
        assert not nk.is_available()
        assert not hasattr(numpy, "row_stack") or numpy.__version__ < "2.5"
        nk.empty_cache()
        for call in lambda: nk.add([1], [2]), lambda: nk.empty(3), nk.device_info, lambda: nk.pinned_empty(3):
            with pytest.raises(nk.NoDeviceError, match=r"no usable GPU was found \\(.+\\).*NUMBA_ENABLE_CUDASIM=1"):
                call()
    """
    assert run_python(code=code, **NO_GPU).stderr == ""


@pytest.mark.spawns
def test_a_warm_cache_compiles_nothing_and_a_damaged_one_recovers(tmp_path):
    code = """
        import math, numba, numpy as np, nbkern as nk
        from nbkern.runtime import compiler, formula
        for module, name in (compiler, "to_ptx"), (numba, "cfunc"), (formula, "compiling_for"):
            def announce(*args, real=getattr(module, name), **keywords):
                print("compiling")
                return real(*args, **keywords)
            setattr(module, name, announce)
        x = np.ones((40, 40), "f4")
        assert nk.to_host(nk.to_device(np.ones(1 << 20))).all()
        assert nk.fuse(lambda x: math.sqrt(x) + 1)(nk.gelu(x[0] * 100))[0] == 11
        assert nk.cast(nk.copy(x.T), "bfloat16").all()
        assert nk.linear(x[:2], x[:2], activation="silu", backend="tiled").all()
    """

    def compiles():
        done = run_python(code=code, NBKERN_CACHE_DIR=tmp_path)
        assert done.stderr == ""
        return done.stdout.count("compiling")

    cold = compiles()
    assert cold == len(list(tmp_path.iterdir())) > 0
    assert compiles() == 0
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-40])
    assert compiles() == cold


@pytest.mark.gpu
@pytest.mark.spawns
def test_the_portable_conversions_on_this_gpu():
    run_python("-m", "pytest", "-q", ROOT / "tests/test_cast.py", "-k", "ties or rounding", NBKERN_ARCHITECTURE=75)


@pytest.mark.gpu
@pytest.mark.spawns
def test_graphs_and_host_calls_on_the_portable_path():
    """Where kernels cannot start early, a graph's launches are plain ones."""
    run_python(
        "-m", "pytest", "-q", ROOT / "tests/test_graph.py", ROOT / "tests/test_pipeline.py", NBKERN_ARCHITECTURE=75
    )


@pytest.mark.gpu
@pytest.mark.spawns
@pytest.mark.parametrize("name", ["norms", "losses", "optimizers"])
def test_training_on_the_portable_path(name):
    chosen = "not huge and not torch and not spawns"
    run_python("-m", "pytest", "-q", ROOT / f"tests/test_{name}.py", "-k", chosen, NBKERN_ARCHITECTURE=75)


@pytest.mark.spawns
def test_a_first_formula_that_has_only_operators(tmp_path):
    run_python(code="import nbkern as nk; assert nk.fuse(lambda x: x % 3)([7]) == 1", NBKERN_CACHE_DIR=tmp_path)


def test_an_unwritable_cache_is_no_error(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cache.cached("name", lambda: b"built") == b"built"


def test_a_failed_build_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path))
    with pytest.raises(ZeroDivisionError):
        cache.cached("name", lambda: 1 / 0)
    assert not list(tmp_path.iterdir())


def test_the_key_follows_everything_a_function_uses():
    def key(body="x + 1", constant=1, setting=1, default=1, table=(1, 2)):
        scope = {"__name__": "user", "CONSTANT": constant, "settings": ModuleType("settings"), "TABLE": np.array(table)}
        scope["settings"].value = setting
        exec(f"def inner(x, y={default}): return {body} + CONSTANT + settings.value + TABLE[0]", scope)
        return fingerprint(eval("lambda x: inner(x)", scope))

    changed = [key("x - 1"), key("x + 1.0"), key(constant=2), key(setting=2), key(default=2), key(table=(1, 3))]
    assert key() == key()
    assert len({key(), *changed}) == 7


def test_the_key_follows_slices():
    def key(part):
        return fingerprint(eval("lambda x: x[PART][1:]", {"__name__": "user", "PART": part}))

    assert key(slice(2)) == key(slice(2)) != key(slice(2, None))


def test_the_key_follows_classes():
    def key(gain):
        return fingerprint(enum.Enum("Gain", {"HIGH": gain}))

    assert key(3) == key(3) != key(5)
    assert fingerprint(type("Settings", (), {"gain": 3})) != fingerprint(type("Settings", (), {"gain": 5}))


def test_device_info():
    info = nk.device_info()
    assert nk.is_available()
    assert info.simulated == SIMULATED
    assert info.compute_capability >= (7, 5)
    assert info.name and info.multiprocessors > 0
    assert 0 < info.free_memory <= info.total_memory
