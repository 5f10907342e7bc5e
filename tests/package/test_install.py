"""The routes of installation, from a clone of HEAD. `.ci/run` covers the sdist and the wheel."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from drivers import fake_driver
from support import ROOT, run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "a clone"], check=True)
    return tmp_path / "a clone"


def install(source, target, is_isolated=False, **environment):
    """An isolated build, which is pip's default, first installs its own CMake and pybind11."""
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade"]
    command += ["--target"] if is_isolated else ["--no-build-isolation", "--target"]
    environment = os.environ | {"PIP_QUIET": "0"} | environment
    return subprocess.run(
        [*command, target, source], env=environment, capture_output=True, text=True
    )


def info(target):
    code = f"""
        import torch, torchfast, torchfast.cli
        assert torchfast.__file__.startswith({str(target)!r})
        torchfast.ModelEMA(torch.nn.Linear(2, 2)).update()
        torchfast.cli.main(["info"])
    """
    return " ".join(run_python(code, cwd=target, TORCHFAST_BACKEND="auto").split())


def source_in_the_advice(target):
    code = "from torchfast.ops import loader; print(loader.how_to_build('cuda'))"
    return shlex.split(run_python(code, cwd=target))[-1]


def without_nvcc(folder, driver_version):
    """The environment of a machine with this driver and no CUDA toolkit."""
    path = [p for p in os.get_exec_path() if not shutil.which("nvcc", path=p)]
    driver = fake_driver(folder, driver_version)
    return {"PATH": os.pathsep.join(path), "CUDACXX": "", "LD_LIBRARY_PATH": str(driver)}


@pytest.mark.parametrize(
    ("mode", "driver", "needs_wheels"),
    [
        ("auto", 13000, True),
        ("auto", 12080, False),
        ("auto", 0, False),
        ("cuda", 0, True),
        ("cpu", 13000, False),
    ],
)
def test_the_compiler_wheels_are_required_where_they_help(
    clone, tmp_path, mode, driver, needs_wheels
):
    code = "from setuptools import build_meta as b; print(b.get_requires_for_build_wheel())"
    environment = without_nvcc(tmp_path, driver) | {"TORCHFAST_BUILD": mode}
    assert ("cuda-toolkit[" in run_python(code, cwd=clone, **environment)) == needs_wheels
    environment["CUDACXX"] = "an/installed/nvcc"
    assert "cuda-toolkit[" not in run_python(code, cwd=clone, **environment)


def test_a_driver_that_is_too_old_is_reported_with_its_remedy(clone, tmp_path):
    environment = without_nvcc(tmp_path, 12040) | {"TORCHFAST_BUILD": "auto", "CXX": "no-compiler"}
    assert install(clone, tmp_path / "site", **environment).returncode == 0
    text = info(tmp_path / "site")
    assert "supports only CUDA 12.4" in text and "update the driver to version 580" in text


def test_a_git_url_builds_the_extension(clone, tmp_path):
    unoptimised = {"TORCHFAST_BUILD": "cpu", "CMAKE_BUILD_TYPE": "None"}  # it builds faster
    done = install(f"git+{clone.as_uri()}", tmp_path / "site", is_isolated=True, **unoptimised)
    assert done.returncode == 0, done.stderr
    assert "cpu backend native" in info(tmp_path / "site")
    assert source_in_the_advice(tmp_path / "site").startswith(f"git+{clone.as_uri()}@")


@pytest.mark.parametrize(
    ("mode", "reason"), [("auto", "the build failed"), ("none", "TORCHFAST_BUILD=none")]
)
def test_a_path_installs_without_a_compiler(clone, tmp_path, mode, reason):
    done = install(clone, tmp_path / "site", TORCHFAST_BUILD=mode, CXX="no-such-compiler")
    assert done.returncode == 0, done.stderr
    text = info(tmp_path / "site")
    assert "cpu backend torch" in text and reason in text
    assert source_in_the_advice(tmp_path / "site") == clone.as_uri()


@pytest.mark.parametrize(
    ("mode", "message"), [("cpu", "no-such-compiler"), ("fast", "one of auto, cpu, cuda, none")]
)
def test_a_build_that_was_asked_for_fails_loudly(clone, tmp_path, mode, message):
    done = install(clone, tmp_path / "site", TORCHFAST_BUILD=mode, CXX="no-such-compiler")
    assert done.returncode != 0 and message in done.stderr
