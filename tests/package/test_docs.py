import importlib
import re
import subprocess
import sys

import pytest
from support import ROOT

SLOW_PAGES = "lightning", "transformers", "accelerate", "deploy", "mfu", "tutorial", "timm"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES))
        for page in PAGES
        if code_of(page)
    ],
)
def test_the_code_of_each_page_runs(page, tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), namespace)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.slow
def test_the_site_builds_without_a_broken_link_or_anchor(tmp_path):
    pytest.importorskip("mkdocstrings")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "max_grad_norm" in (tmp_path / "search/search_index.json").read_text()


@pytest.mark.parametrize("package", ["", ".optim", ".ema", ".graph", ".loop", ".data", ".train"])
def test_every_public_name_is_in_the_reference(package):
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = set(re.findall(r"^::: \S+\.(\w+)$", text, re.MULTILINE))
    assert set(importlib.import_module(f"torchfast{package}").__all__) - listed == set()
