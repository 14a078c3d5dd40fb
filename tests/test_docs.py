"""The manual's examples run, and it names everything public."""

import re

import pytest
from support import ROOT

import nbkern as nk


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
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        scope = {"__name__": "example"}
        exec(example, scope)
        assert any(isinstance(value, nk.Array) for value in scope.values())


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in nk.__all__ if not re.search(rf"\b{name}\b", manual)] == ["__version__"]
