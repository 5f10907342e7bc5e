"""Every op's tests take `device`, and so run once per backend and device."""

import contextlib
import gc
import os
import re

import emulation
import pytest
import torch
from hypothesis import HealthCheck, settings

import torchfast

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=3000)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=10)
settings.load_profile("quick")

# With all the peers imported, a full collection takes about a second.
gc.set_threshold(100_000)


# mosaicml-streaming conflicts with other packages, so `.ci/streaming` gives it its own environment.
MISSING_DEPENDENCY = re.compile(r"could not import '(?!streaming')|needs (nvcc|cmake|readelf)")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a test fails instead of being skipped for a missing package or program."""
    report = yield
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    if os.environ.get("CI") and MISSING_DEPENDENCY.search(reason):
        report.outcome, report.longrepr = "failed", f"CI must install this. {reason}"
    return report


pytest_make_collect_report = pytest_runtest_makereport  # for a whole file


def pytest_itemcollected(item):
    """Lets `-k "not emulated"` leave out every test that has to compile the emulation."""
    if "emulated" in item.fixturenames:
        item.extra_keyword_matches.add("emulated")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["native-cpu", "torch-cpu", "native-emulated", "native-cuda", "torch-cuda"])
def device(request):
    """`use_backend("native")` raises if the extension did not load, which fails the test."""
    backend, name = request.param.split("-")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    place = torch.device("cuda:0" if name == "cuda" else "cpu")
    route = emulation.cpu_as_cuda() if name == "emulated" else contextlib.nullcontext()
    with route, torchfast.use_backend(backend):
        assert torchfast.backend(place) == backend
        yield place


def pytest_collection_modifyitems(config, items):
    """A test of waits alone has nothing to check on the CPU's backends."""
    idle = [i for i in items if i.get_closest_marker("waits") and "-cpu" in i.name]
    config.hook.pytest_deselected(items=idle)
    items[:] = [item for item in items if item not in idle]


@pytest.fixture
def emulated():
    """For what only the emulation can show: launches, waits, and the order of streams."""
    with emulation.cpu_as_cuda(), torchfast.use_backend("native"):
        yield torch.device("cpu")


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
