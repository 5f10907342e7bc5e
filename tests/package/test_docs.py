import re
import subprocess
import sys

import pytest
from support import ROOT

import torchfast
from torchfast.compat import yolov5

SLOW_PAGES = "lightning", "transformers", "accelerate", "deploy", "mfu", "tutorial"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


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


def test_every_public_name_is_documented():
    code = (re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL) for page in PAGES)
    names = set(re.findall(r"\w+", " ".join(span for spans in code for span in spans)))
    packages = (
        torchfast,
        torchfast.optim,
        torchfast.ema,
        torchfast.graph,
        torchfast.loop,
        torchfast.data,
        torchfast.train,
        yolov5,
    )
    assert [name for package in packages for name in package.__all__ if name not in names] == []
