"""The CUDA module compiled for the host, so that its whole route runs on CPU tensors."""

import ctypes
import functools
import importlib.util
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from filelock import FileLock
from support import ROOT
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchfast
from torchfast.ops import backends, cuda
from torchfast.ops.ema import staging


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
def binary():
    [path] = build("emulated_cuda").glob("_cuda.*")
    return path


@functools.cache
def library():
    return ctypes.PyDLL(str(binary()))


@functools.cache
def loaded():
    spec = importlib.util.spec_from_file_location("_cuda", binary())
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return cuda.connect(module, Host(backends.CPU))


def is_active():
    return hasattr(backends.availability, "is_emulated")


@contextmanager
def cpu_as_cuda():
    assert loaded().kernels, loaded().reason

    def availability(device):
        return loaded()

    availability.is_emulated = True
    with mock.patch.multiple(backends, availability=availability, is_asynchronous=lambda d: True):
        yield


def averages_elsewhere(device):
    """Where one memory stands for both, this makes `device="cpu"` count as another device."""
    if device.type == "cuda":
        return nullcontext()
    return mock.patch.object(staging, "is_elsewhere", lambda source, average: True)


def count_launches():
    return library().count_launches()


@contextmanager
def launches_sent_to(receive):
    """`receive` gets each kernel launch as a function, with the arguments that it had then."""
    announce = ctypes.CFUNCTYPE(None, ctypes.c_int64)(
        lambda number: receive(functools.partial(library().run_launch, ctypes.c_int64(number)))
    )
    library().defer_launches(announce)
    try:
        yield
    finally:
        library().defer_launches(None)


# Waits


class Wait(AssertionError):
    """The host would have waited for the GPU."""


def note_wait(what):
    if WaitDetector.is_on:
        raise Wait(f"{what} waits for the device")


class WaitDetector(TorchFunctionMode):
    is_on = False
    READS = ("item", "tolist", "numpy", "cpu", "nonzero", "equal", "allclose", "masked_select")
    CASTS = ("__bool__", "__int__", "__float__", "__index__", "__repr__", "__format__")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in self.READS + self.CASTS and not args[0].is_meta:
            note_wait(func.__name__)
        return func(*args, **(kwargs or {}))


class ScalarReads(TorchDispatchMode):
    """Sees the reads that torch makes by itself, as of a tensor that is given for a number."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and not args[0].is_meta:
            note_wait("reading a scalar")
        return func(*args, **(kwargs or {}))


@contextmanager
def no_waits(device):
    """Fails if the host waits for a real or an emulated GPU. On the CPU it checks nothing."""
    with ExitStack() as stack:
        if device.type == "cuda" and torchfast.backend(device) == "native":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        elif is_active():
            for context in (
                mock.patch.object(WaitDetector, "is_on", True),
                WaitDetector(),
                ScalarReads(),
            ):
                stack.enter_context(context)
        yield


# Streams


class Stream:
    def __init__(self):
        self.queue, self.done = [], 0

    def run_until(self, position):
        while self.done < position:
            self.done += 1
            self.queue[self.done - 1]()

    def drain(self):
        self.run_until(len(self.queue))

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.queue.append(event.reach)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event:
    def __init__(self, stream):
        self.reach = functools.partial(stream.run_until, len(stream.queue))

    def synchronize(self):
        note_wait("an event")
        self.reach()


class Streams:
    """Stands in for ops.streams.Streams, and runs that class's own waits on emulated streams.

    Work is queued only inside `late_streams`.
    """

    def __init__(self, device):
        self.device, self.main, self.side = device, Stream(), Stream()
        self.current = self.main
        self.pinned = []  # kept for good, so that no other tensor gets their addresses
        emulated_cuda = SimpleNamespace(
            Stream=lambda device: self.side,
            current_stream=lambda device: self.current,
            stream=lambda stream: mock.patch.object(self, "current", stream),
            device=nullcontext,
        )
        # A copy of the module, so that a real GPU in this process keeps the real torch.cuda.
        spec = importlib.util.find_spec("torchfast.ops.streams")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        module.torch = SimpleNamespace(cuda=emulated_cuda)
        real = module.Streams(device)
        self.on_side_stream = real.on_side_stream
        self.record_event, self.wait_event = real.record_event, real.wait_event

    def pinned_like(self, tensor):
        self.pinned.append(torch.empty_like(tensor, device="cpu"))
        return self.pinned[-1].detach()

    def is_pinned(self, tensor):
        return any(
            0 <= tensor.data_ptr() - block.data_ptr() < block.nbytes for block in self.pinned
        )


class Host(cuda.Host):
    def __init__(self, device):
        self.device, self.streams = device, Streams(device)

    def guard(self):
        return nullcontext()

    def upload(self, table, spare):
        note_wait("uploading a table")
        return super().upload(table, spare)


class RunsAfterItsStream(TorchDispatchMode):
    """An operator on device memory follows all work of its stream. One on pinned memory alone is
    the host's, and waits for nothing."""

    def __init__(self):
        super().__init__()
        self.storages = []  # a GPU's allocator does not reuse memory under a stream's earlier work

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        streams = loaded().offload_streams
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if not func.is_view and not all(t.is_meta or streams.is_pinned(t) for t in tensors):
            streams.current.drain()
        result = func(*args, **(kwargs or {}))
        self.storages += [
            t.untyped_storage() for t in tree_leaves(result) if type(t) is torch.Tensor
        ]
        return result


@contextmanager
def late_streams():
    """Each kernel runs as late as CUDA allows: only when something has to wait for it."""
    streams, tolist = loaded().offload_streams, torch.Tensor.tolist
    try:
        with (
            launches_sent_to(lambda run: streams.current.queue.append(run)),
            mock.patch.object(torch.Tensor, "tolist", lambda tensor: tolist(tensor.clone())),
            RunsAfterItsStream(),
        ):
            yield streams
    finally:
        for stream in (streams.main, streams.side):
            stream.done = len(stream.queue)


# Graphs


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
            return args[0] if func._schema.returns else None
        result = call()
        if isinstance(result, torch.Tensor) and not func.is_view and not result.is_meta:
            self.steps.append(lambda: result.copy_(call()))
        elif isinstance(result, list) and not func.is_view:
            self.steps.append(lambda: torch._foreach_copy_(result, call()))
        return result

    @contextmanager
    def capture(self):
        with (
            mock.patch.multiple(backends, capturing=lambda d: True, is_asynchronous=lambda d: True),
            mock.patch.object(WaitDetector, "is_on", True),
            WaitDetector(),
            launches_sent_to(self.steps.append) if is_active() else nullcontext(),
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
    if torchfast.backend(device) == "native" and not is_active():
        pytest.skip("the CPU's kernels are never captured")
    graph = Graph()
    return graph, graph.capture()
