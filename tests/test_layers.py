"""Imports follow the order of the layers, and the compiler's internals stay where they belong."""

import ast
import importlib.util
import re
from functools import cache

from support import ROOT

LAYERS = [
    *("_version", "errors", "dtypes"),
    *("intrinsics", "runtime", "memory", "dispatch", "elementwise", "reduce", "optim", "linalg", "vision"),
    *("methods", "__init__", "reference", "cli", "__main__"),
]
"""Each imports only from those before it. `import nbkern` counts as importing `__init__`."""

COMPILER = ("llvmlite", "numba", "numba_cuda")
NEAR_THE_COMPILER = ("intrinsics/", "runtime/", "memory/lane_loop.py")
PUBLIC = {"numba", "numba.__version__", "numba.cuda", "numba.types"}
"""What any file may import. Of the attributes of `cuda`, those that are modules are internals too."""
INSIDE_CUDA = re.compile(r"numba\.(cuda\.)?(core|cudadrv|simulator|dispatcher|compiler|extending|cgutils|typing|np)\b")


def names_used(source, package):
    """The full names that it imports, in functions too, and those that it reaches from them by attributes."""
    nodes, bound = list(ast.walk(ast.parse(source))), {}
    imported, reached = set(), set()
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {each.name for each in node.names}
            bound |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imported |= {f"{module}.{each.name}" for each in node.names}
            bound |= {each.asname or each.name: f"{module}.{each.name}" for each in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            reached |= {f"{bound[first]}.{rest}"} if first in bound else set()
    return imported, reached


@cache
def files():
    paths = {path.relative_to(ROOT / "nbkern").as_posix(): path for path in (ROOT / "nbkern").rglob("*.py")}
    return {
        name: names_used(path.read_text(), ".".join(path.relative_to(ROOT).parent.parts))
        for name, path in paths.items()
    }


def layer_of(name):
    first = name.removeprefix("nbkern").lstrip(".").partition(".")[0]
    return first if first in LAYERS else "__init__"


def too_early(file, imported):
    own = LAYERS.index(re.split(r"[/.]", file)[0])
    return sorted(name for name in imported if name.split(".")[0] == "nbkern" and LAYERS.index(layer_of(name)) > own)


def internals(imported, reached):
    found = {name for name in imported if name.split(".")[0] in COMPILER and name not in PUBLIC}
    return sorted(found | set(filter(INSIDE_CUDA.match, reached)))


def test_imports_follow_the_layers():
    assert not {file: wrong for file, (imported, _) in files().items() if (wrong := too_early(file, imported))}


def test_the_references_use_none_of_the_code_that_they_check():
    imported = set().union(*(names for file, (names, _) in files().items() if file.startswith("reference/")))
    assert {layer_of(name) for name in imported if name.split(".")[0] == "nbkern"} <= {"dtypes", "errors", "reference"}


def test_the_compilers_internals_stay_near_it():
    far = {file: names for file, names in files().items() if not file.startswith(NEAR_THE_COMPILER)}
    assert not {file: wrong for file, names in far.items() if (wrong := internals(*names))}


def test_the_manual_has_the_same_order():
    packages = [name for name in LAYERS if (ROOT / "nbkern" / name).is_dir()]
    rows = re.findall(r"^\| `(\w+)/?` \|", "".join(page.read_text() for page in ROOT.glob("docs/*.md")), re.MULTILINE)
    assert " ".join(packages) in " ".join(rows)


def test_the_checks_see_what_they_are_for():
    source = """
import nbkern as nk
from numba import cuda, types
from nbkern import dtypes, linalg
def later():
    from ..vision import pixels
    import llvmlite.ir
    return cuda.cudadrv.driver, cuda.jit, types.int32
"""
    imported, reached = names_used(source, "nbkern.memory")
    assert too_early("memory/new.py", imported) == ["nbkern", "nbkern.linalg", "nbkern.vision.pixels"]
    assert internals(imported, reached) == ["llvmlite.ir", "numba.cuda.cudadrv", "numba.cuda.cudadrv.driver"]
