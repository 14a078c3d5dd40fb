"""The manual's examples run, its reference is current, and its links lead somewhere."""

import doctest
import inspect
import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

import nbkern as nk
from nbkern.intrinsics.define import SIMULATED

DOCS = ROOT / "docs"
FROM_OTHERS = DOCS / "from-pytorch-or-cupy.md"
reference = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/reference")))


def examples(page):
    found = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert found
    return found


def run_docstring(name, documented, module=nk):
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(documented), {"np": np, "nk": module}, name, None, 0)
    report = []
    assert not doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed, "".join(report)


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run scripts/reference"


@pytest.mark.parametrize("name", [name for name in reference.NAMES if ">>>" in (reference.named(name).__doc__ or "")])
def test_docstring_examples(name):
    run_docstring(name, reference.named(name))


def test_every_function_has_an_example():
    functions = [name for name in reference.NAMES if inspect.isfunction(getattr(nk, name, None))]
    assert [name for name in functions if ">>>" not in getattr(nk, name).__doc__] == ["read_image"]  # it needs a file


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ("convolution", "kernels", "products", "streams", "ternary", "training", "vision")
        ),
    ],
)
def test_examples_run(page):
    for example in examples(ROOT / page):
        scope = {"__name__": "example"}
        exec(example, scope)
        assert any(isinstance(value, nk.Array) for value in scope.values())


def test_the_added_operations_work():
    modules = [each for each in examples(DOCS / "adding-an-operation.md") if each.startswith('"""')]
    for name, source in zip(("softsign", "l1_norm"), modules, strict=True):
        scope = {"__name__": "example"}
        exec(source, scope)
        run_docstring(name, scope[name], SimpleNamespace(**scope))


@pytest.mark.parametrize("example", examples(FROM_OTHERS), ids=["tensors", "autograd", "cupy"])
def test_mixing_examples(example):
    if SIMULATED and '"cpu"' not in example:
        pytest.skip("needs a GPU")
    library = pytest.importorskip(example.split()[1])
    if 'device="cuda"' in example and not library.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    exec(example, {"__name__": "example"})


def check_equivalents(column, convert, back, **modules):
    """Evaluates the first table's nbkern calls, and those in another column."""
    random = np.random.default_rng(0)
    shapes = {"x": (2, 3), "y": (2, 3), "weight": (3, 3), "gain": 3, "bias": 3}
    shapes |= {"images": (1, 2, 4, 4), "filters": (3, 2, 2, 2)}
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arrays |= {"labels": np.array([2, 0]), "boxes": np.float32([[0, 0.5, 0, 3, 2]])}
    scope = {"nk": nk, **modules, **{name: convert(values) for name, values in arrays.items()}}
    table = re.search(r"\|---.*?\n(.*?)\n\n", FROM_OTHERS.read_text(), re.DOTALL)[1]
    for row in table.splitlines():
        calls = [cell.strip(" `") for cell in row.split("|")[1:]]
        if calls[column]:
            got, want = np.asarray(eval(calls[0], scope)), back(eval(calls[column], scope))
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True, err_msg=row)


def test_pytorch_equivalents():
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    check_equivalents(1, torch.from_numpy, torch.Tensor.numpy, torch=torch, F=torch.nn.functional, ops=ops)


def test_cupy_equivalents():
    """On the simulator NumPy, which CuPy imitates, stands in for it."""
    cp = np if SIMULATED else pytest.importorskip("cupy")
    check_equivalents(2, cp.asarray, getattr(cp, "asnumpy", np.asarray), cp=cp)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in ROOT / "README.md", *DOCS.glob("*.md"):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
