"""The CUDA module compiled for the host, so that its whole route runs on CPU tensors."""

import functools
import importlib.util
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from filelock import FileLock
from support import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

from torchfast.ops import backends, cuda, ema, ema_lists


def build(target):
    import pybind11

    folder = ROOT / "build" / f"tests-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    configure = ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DTORCHFAST_TESTS=ON"]
    configure += [f"-DPython_EXECUTABLE={sys.executable}"]
    configure += [f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    with FileLock(folder / "lock"):
        for command in (configure, ["cmake", "--build", folder, "--target", target]):
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return folder / "tests/native"


@functools.cache
def module():
    [binary] = build("emulated_cuda").glob("_cuda.*")
    spec = importlib.util.spec_from_file_location("_cuda", binary)
    return importlib.util.module_from_spec(spec)


class Host(cuda.Host):
    def guard(self):
        return nullcontext()


@functools.cache
def loaded():
    module().__spec__.loader.exec_module(module())
    return cuda.connect(module(), Host(backends.CPU))


@contextmanager
def cpu_as_cuda():
    assert loaded().kernels, loaded().reason
    with (
        mock.patch.object(backends, "availability", lambda device: loaded()),
        mock.patch.dict(ema_lists._plans, clear=True),
    ):
        yield


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it records work without doing it, and replays it without Python."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a sync during the capture"
        call = functools.partial(func, *args, **(kwargs or {}))
        if func._schema.is_mutable:
            self.steps.append(call)
            return args[0]
        result = call()
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.steps.append(lambda: result.copy_(call()))
        return result

    @contextmanager
    def capture(self):
        real = ema.EmaPlan.update

        def deferred(plan, *args):
            self.steps.append(lambda: real(plan, *args))

        with (
            mock.patch.object(backends, "capturing", lambda device: True),
            mock.patch.object(ema.EmaPlan, "update", deferred),
            self,
        ):
            yield

    @torch.no_grad()
    def replay(self):
        for step in self.steps:
            step()


def graph_on(device):
    """A graph and the context that captures into it: a real one on a GPU."""
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        return graph, torch.cuda.graph(graph)
    graph = Graph()
    return graph, graph.capture()
