"""The public surface. The direction of imports is held by import-linter, in `make lint`."""

import functools
import importlib
import inspect
from pathlib import Path

import pytest
from support import run_python

PUBLIC = (
    "",
    ".optim",
    ".ema",
    ".loop",
    ".graph",
    ".data",
    ".train",
    ".compat.thop",
    ".compat.timm",
    ".compat.yolov5",
    ".integrations.ultralytics",
)


def outline(name, value):
    signature = inspect.signature(value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def public_api():
    for package in (importlib.import_module(f"torchfast{name}") for name in PUBLIC):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path if name in ("Loader", "Graph", "ExportedGraphs") else outline(path, value)
            own = [k for k in getattr(value, "__mro__", ()) if k.__module__.startswith("torchfast")]
            for member in sorted(
                {m for kind in own for m in vars(kind) if m[0] != "_" or m == "__call__"}
            ):
                if callable(function := getattr(value, member)):
                    yield outline(f"{path}.{member}", function)
                elif isinstance(function, property | functools.cached_property):
                    yield f"{path}.{member}"


def test_the_public_names_and_signatures_are_those_on_record():
    """Programs depend on each line of api.txt. Add to it, and change no line but to extend it."""
    assert list(public_api()) == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_the_core_loads_nothing_else():
    output = run_python("import sys, torchfast; print(*sys.modules)").split()
    outer = {
        f"torchfast.{name}"
        for name in ["graph", "loop", "data", "train", "compat", "integrations", "cli"]
    }
    assert outer.union(["rich", "torch._dynamo", "cv2"]).isdisjoint(output)


@pytest.mark.slow
def test_the_signatures_of_the_callbacks_are_those_on_record():
    """They are apart from api.txt, because importing the frameworks takes long."""
    modules = [
        pytest.importorskip(f"torchfast.integrations.{n}") for n in ("lightning", "transformers")
    ]
    assert [outline(name, getattr(m, name)) for m in modules for name in m.__all__] == [
        "EMACallback(*, optimizer_index=-1, **options)",
        "MFUCallback(peak='auto', *, cost=None, tokens=None)",
        "EMACallback(**options)",
        "MFUCallback(peak='auto', *, cost=None, tokens=None)",
        "use_optimizer(trainer, kind=<class 'torchfast.optim.adam.AdamW'>, **options)",
    ]
