"""What nbkern declares, and what it says when something is not installed."""

import ast
import re
import sys
import tomllib

import pytest
from support import ROOT, run_python

from nbkern.cli import main

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PACKAGE_OF = {"PIL": "pillow", "skimage": "scikit-image", "sklearn": "scikit-learn", "cuda": "cuda-bindings"}


def names(requirements):
    return {re.match(r"[\w-]+", each)[0].replace("_", "-") for each in requirements}


def imported(folder):
    modules = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules.update([node.module] if isinstance(node, ast.ImportFrom) else [n.name for n in node.names])
    ours = {"nbkern", *(path.stem for path in (ROOT / "examples").glob("*.py"))}
    others = {each.partition(".")[0] for each in modules} - sys.stdlib_module_names - ours
    return names(PACKAGE_OF.get(each, each) for each in others)


@pytest.mark.parametrize(("folder", "extras"), [("nbkern", ("demo", "bench", "gguf")), ("examples", ("examples",))])
def test_what_is_imported_is_declared(folder, extras):
    declared = names(PROJECT["dependencies"]).union(*(names(EXTRAS[each]) for each in extras))
    assert "numpy" in imported(folder)
    assert imported(folder) - declared <= {"torch", "torchvision", "cupy"}  # the benchmark's peers


@pytest.mark.parametrize("command", ["demo", "bench"])
def test_a_missing_extra_is_named_by_its_packages(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, f"nbkern.cli.{command}", None)
    assert main([command]) == 2
    assert set(capsys.readouterr().err.partition("pip install")[2].split()) == names(EXTRAS[command])


@pytest.mark.spawns
def test_a_missing_cuda_runtime_is_explained():
    code = """
        from cuda import pathfinder
        from cuda.bindings import runtime

        def absent():
            raise pathfinder.DynamicLibNotFoundError("libcudart.so")

        runtime.getLocalRuntimeVersion = absent
        import nbkern
    """
    assert "pip install 'numba-cuda[cu13]'" in run_python(code=code, expect=1).stderr.splitlines()[-1]
