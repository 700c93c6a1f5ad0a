"""The examples in the manual and in the docstrings run, and the manual's links resolve."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest

import mmcore

PROJECT_DIRECTORY = Path(__file__).parents[1]
PAGES = [PROJECT_DIRECTORY / "README.md", *sorted((PROJECT_DIRECTORY / "docs").glob("*.md"))]
TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
EXAMPLES = {
    name: re.findall(r"^```python\n(.*?)^```", text, re.S | re.M) for name, text in TEXTS.items()
}


@pytest.mark.parametrize("page", [name for name in EXAMPLES if EXAMPLES[name]])
def test_page_examples_run_in_order(page, tmp_path, monkeypatch, request):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    if any('"data/' in example for example in EXAMPLES[page]):
        Path("data").symlink_to(request.getfixturevalue("data").resolve())
    namespace = {"__name__": "__main__"}
    for number, example in enumerate(EXAMPLES[page], 1):
        exec(compile(example, f"{page}, example {number}", "exec"), namespace)


def test_docstring_examples_pass():
    module_names = (module.name for module in pkgutil.walk_packages(mmcore.__path__, "mmcore."))
    modules = [
        importlib.import_module(n) for n in module_names if not re.search("_kernels|__main__", n)
    ]
    results = [doctest.testmod(module, extraglobs={"np": np}) for module in modules]
    assert sum(result.attempted for result in results) > 5
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[page.name]):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", TEXTS.get(target.name, ""), re.M)
        anchors = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors


def test_api_page_lists_every_public_name():
    assert [name for name in mmcore.__all__ if f"`{name}" not in TEXTS["api.md"]] == []
