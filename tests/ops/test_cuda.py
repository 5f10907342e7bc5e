"""What is particular to CUDA. The tests of the ops themselves take `device`."""

from types import SimpleNamespace

import emulation
import pytest
import torch
from support import conv_net, perturb, run_python, snapshot, unchanged
from torch._subclasses.fake_tensor import FakeTensorMode

import torchfast
from torchfast.ops import backends, cuda

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_replays_of_a_graph_follow_the_schedule(device):
    model = conv_net(device)
    captured, eager = (torchfast.ModelEMA(model, 0.9, tau=4, updates=2) for _ in range(2))
    graph, capture = emulation.graph_on(device)
    with capture:
        captured.update()
    assert captured.updates == 2
    for step in (graph.replay, graph.replay, captured.update, graph.replay):
        perturb(model)
        step()
        eager.update()
    captured.updates = eager.updates = 40
    graph.replay()
    eager.update()
    assert captured.state_dict()["updates"] == 41
    torch.testing.assert_close(captured.ema.state_dict(), eager.ema.state_dict(), rtol=0, atol=1e-6)


def test_replays_read_a_decay_tensor(device):
    average, source = torch.zeros(9, device=device), torch.ones(9, device=device)
    decay = torch.ones((), device=device)
    graph, capture = emulation.graph_on(device)
    with capture:
        torchfast.ema_update_([average], [source], decay)
    for value in (0.5, 0.75):
        decay.fill_(value)
        graph.replay()
    assert average.tolist() == [0.625] * 9


def test_a_stale_plan_is_not_captured(device):
    model = conv_net(device)
    ema = torchfast.ModelEMA(model)
    model[1].running_mean = model[1].running_mean + 1
    with pytest.raises(RuntimeError, match="before the capture"), emulation.graph_on(device)[1]:
        ema.update()


class Faulty:
    """Emulated kernels, of which one op does nothing or fails."""

    def __init__(self, name, replacement, *arguments):
        self._real = emulation.loaded().module.Device(*arguments)
        setattr(self, name, replacement)

    def __getattr__(self, name):
        return getattr(self._real, name)


def old_driver(*arguments):
    raise RuntimeError("cudaErrorInsufficientDriver")


class Idle:
    """A plan that takes all the work, and does none of it."""

    rest, taken = (), (0,)

    def divide(self, averages):
        return SimpleNamespace(rest=self)

    def __getattr__(self, name):
        return lambda *arguments: None


IDLE = Idle()


@pytest.mark.parametrize(
    ("name", "replacement", "reason"),
    [
        ("ema_table", lambda *a: IDLE, "the EMA kernel differs"),
        ("update_lists", lambda *a: [], "the EMA kernel differs"),
        ("advance_ema", lambda *a: None, "the EMA kernel differs"),
        ("optim_table", lambda *a: IDLE, "the optimizer's kernel differs"),
        ("fold_table", lambda *a: IDLE, "the fold kernel differs"),
        ("add_tokens", lambda *a: True, "the RNN kernel differs"),
        ("batch_norm", lambda *a: True, "the BatchNorm kernel differs"),
        ("ema_table", old_driver, "cudaErrorInsufficientDriver"),
    ],
)
def test_emulated_kernels_that_fail_are_never_used(monkeypatch, name, replacement, reason):
    module = SimpleNamespace(Device=lambda *arguments: Faulty(name, replacement, *arguments))
    random_state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match=reason):
        loaded = cuda.connect(module, emulation.Host(backends.CPU))
    assert torch.equal(torch.get_rng_state(), random_state)
    monkeypatch.setattr(backends, "availability", lambda device: loaded)
    with torchfast.use_backend("auto"):
        assert torchfast.backend() == "torch"
    with pytest.raises(RuntimeError, match=reason), torchfast.use_backend("native"):
        pass


def test_rocm_and_mps_use_the_torch_path(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with torchfast.use_backend("auto"):
        assert torchfast.backend("mps") == "torch"
        states = [state for name, state in backends.describe().items() if name.startswith("cuda")]
        assert states and all("ROCm" in state for state in states)


def test_the_first_use_of_a_gpu_without_the_module_warns_once_with_a_command():
    output = run_python(
        """
        import sys, warnings, torch, torchfast
        sys.modules["torchfast.ops._cuda"] = None
        torch.cuda.is_available = lambda: True
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with torchfast.use_backend("torch"):
                torchfast.backend("cuda:0")
            assert not caught
            assert [torchfast.backend(f"cuda:{i}") for i in (0, 1, 0)] == ["torch"] * 3
        [warning] = caught
        print(warning.message)
        """,
        TORCHFAST_BACKEND="auto",
    )
    assert "TORCHFAST_BUILD=cuda " in output and " -m pip install --force-reinstall" in output


@needs_gpu
def test_cuda_updates_run_on_the_current_stream_without_a_sync():
    model, side = conv_net("cuda"), torch.cuda.Stream()
    with torchfast.use_backend("native"):
        ema, meter = torchfast.ModelEMA(model, 0, tau=0), torchfast.RNNFlopMeter(torch.nn.RNN(1, 1))
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(side):
                torch.cuda._sleep(10**8)  # on another stream, the update would come too early
                perturb(model)
                ema.update()
                meter.add(torch.arange(4, device="cuda"))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert unchanged(ema.ema, snapshot(model)) and meter.total().macs == 12


@needs_gpu
def test_a_model_spread_over_the_cpu_and_every_cuda_device():
    names = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    model = torch.nn.ModuleList(conv_net(name) for name in names)
    with torchfast.use_backend("native"):
        ema = torchfast.ModelEMA(model, 0, tau=0)
        perturb(model)
        ema.update()
    assert unchanged(ema.ema, snapshot(model)) and torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    "mode", [lambda: torch.device("meta"), FakeTensorMode, torch.inference_mode]
)
def test_the_self_check_passes_under_any_mode(emulated, mode):
    """The meta device stands for `torch.set_default_device("cuda")`."""
    with mode():
        loaded = cuda.connect(emulation.loaded().module, emulation.Host(backends.CPU))
    assert loaded.kernels and loaded.offload_streams
