"""device="cpu" for a model on a GPU.

Emulated streams run as late as they legally may. On a real GPU each offloaded update is delayed, so
that whatever does not wait for the update overtakes it.
"""

import copy
import gc
import pickle
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest import mock

import emulation
import pytest
import torch
from support import perturb, randomise_norms, same_bits, snapshot, unchanged
from torch import nn

import torchfast
from torchfast import ModelEMA
from torchfast.ops import backends, cuda
from torchfast.ops.ema.update import EmaKernels
from torchfast.ops.streams import Streams

DELAY = 100_000_000  # GPU clock cycles: 50 ms at 2 GHz, far longer than a training step below


def delayed_update(plan, step, in_background=False, update=EmaKernels.update):
    if in_background:
        torch.cuda._sleep(DELAY)
    update(plan, step, in_background)


@pytest.fixture(params=["native-emulated", "native-cuda"])
def gpu(request):
    with ExitStack() as stack:
        stack.enter_context(torchfast.use_backend("native"))
        if request.param == "native-cuda" and not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if request.param == "native-emulated":
            stack.enter_context(emulation.cpu_as_cuda())
            stack.enter_context(emulation.late_streams())
        else:
            stack.enter_context(mock.patch.object(EmaKernels, "update", delayed_update))
        yield torch.device("cuda:0" if request.param == "native-cuda" else "cpu")


class Run:
    """A model with an offloaded EMA, and a second model whose EMA stays beside it."""

    def __init__(self, device, optimizer=torch.optim.SGD, **options):
        layers = nn.Linear(70, 70), nn.BatchNorm1d(70), nn.Linear(70, 70)
        self.device, self.model = device, randomise_norms(nn.Sequential(*layers)).to(device)
        self.optimizer = optimizer(self.model.parameters(), 0.1)
        self.beside = ModelEMA(self.model, 0.5, tau=0, **options).attach(self.optimizer)
        with emulation.averages_elsewhere(device):
            self.ema = ModelEMA(self.model, 0.5, tau=0, device="cpu", **options)
        self.ema.attach(self.optimizer)

    def backward(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(4, 70, device=self.device)).square().mean().backward()

    def step(self, count=1):
        for _ in range(count):
            self.backward()
            self.optimizer.step()

    def agrees(self, state):
        expected = self.beside.ema.state_dict()
        return all(same_bits(state[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    "options", [{}, {"every": 2}, {"skip_nonfinite": True}, {"dtype": torch.bfloat16}]
)
def test_it_gives_the_values_of_an_average_on_the_device_without_a_wait(gpu, options):
    run = Run(gpu, **options)
    run.step()
    with emulation.no_waits(gpu):
        run.step(5)
    assert run.agrees(snapshot(run.ema.ema)) and run.ema.updates == 6
    assert all(tensor.is_cpu for tensor in run.ema.ema.state_dict().values())


def test_the_update_is_still_running_during_the_next_forward_and_backward_pass(emulated):
    with emulation.late_streams() as streams:
        run = Run(emulated)
        run.step()
        run.model(torch.randn(4, 70)).sum().backward()
        assert streams.side.done < len(streams.side.queue)
        assert run.agrees(snapshot(run.ema.ema))


def test_a_closure_runs_beside_the_update_too(emulated):
    def closure():
        run.backward()
        behind.append(len(streams.side.queue) - streams.side.done)

    with emulation.late_streams() as streams:
        run, behind = Run(emulated), []
        run.optimizer.step(closure)
        run.optimizer.step(closure=closure)
        assert behind[1] > 0 and run.agrees(snapshot(run.ema.ema))


def test_a_step_with_a_closure_waits_after_the_closure(gpu):
    run = Run(gpu)
    for _ in range(3):
        run.optimizer.step(run.backward)
    assert run.agrees(snapshot(run.ema.ema))


def test_an_average_of_the_average_waits_for_it(gpu):
    run = Run(gpu)
    second = ModelEMA(run.ema.ema, 0, tau=0)
    run.step()
    second.update()
    assert run.agrees(snapshot(second.ema))


@pytest.mark.parametrize("missing", [None, "wait_stream", "wait_event", "synchronize"])
def test_the_average_is_right_with_all_waits_and_wrong_without_any_one(gpu, missing):
    """The update waits for the step, the next step for the update, and so does the host."""
    run, is_real = Run(gpu, torchfast.optim.SGD), gpu.type == "cuda"
    run.step(2)  # planning and the first launch of a kernel may synchronise
    assert run.agrees(snapshot(run.ema.ema))
    api = torch.cuda if is_real else emulation
    owners = {
        "wait_stream": api.Stream,
        "wait_event": backends.offload_streams(gpu),
        "synchronize": api.Event,
    }
    with mock.patch.object(owners[missing], missing) if missing else nullcontext():
        run.step(2)
        run.backward()
        if is_real:  # now the step is later than all three updates
            torch.cuda._sleep(5 * DELAY)
        run.optimizer.step()
        found = snapshot(run.ema.ema)
    if is_real:  # no kernel may outlive its tensors
        torch.cuda.synchronize()
    assert run.agrees(found) == (missing is None)


def applied_state(ema):
    with ema.applied() as model:
        return snapshot(model)


READS = {
    "emas": lambda ema, held: snapshot(ema.emas[0]),
    "state_dict": lambda ema, held: copy.deepcopy(ema.state_dict()["averages"][0]),
    "applied": lambda ema, held: applied_state(ema),
    "independent_copy": lambda ema, held: ema.independent_copy().state_dict(),
    "pickle": lambda ema, held: pickle.loads(pickle.dumps(ema)).ema.state_dict(),
    "an earlier reference": lambda ema, held: snapshot(held),
    "its layers": lambda ema, held: {
        f"{i}.{name}": value
        for i, layer in enumerate(held)
        for name, value in snapshot(layer).items()
    },
    "a copy of that": lambda ema, held: copy.deepcopy(held).state_dict(),
    "its parameters": lambda ema, held: {
        name: tensor.clone() for name, tensor in (*held.named_parameters(), *held.named_buffers())
    },
}


@pytest.mark.parametrize("read", READS)
def test_every_read_waits(gpu, read):
    run = Run(gpu)
    held = run.ema.ema
    run.step(2)
    assert run.agrees(READS[read](run.ema, held))
    run.step()
    assert b"torchfast" not in pickle.dumps(held)


def test_a_bare_update_is_complete_when_it_returns(gpu):
    run = Run(gpu)
    run.step()  # the first launch of a kernel may synchronise
    views = run.ema.ema.state_dict()
    perturb(run.model)
    run.beside.update()
    run.ema.update()
    found = {name: view.clone() for name, view in views.items()}
    perturb(run.model)
    assert run.agrees(found)


def test_the_step_of_another_optimizer_waits_too(gpu):
    run = Run(gpu)
    other = torch.optim.SGD(run.model[2].parameters(), 0.1)
    for _ in range(3):
        run.step()
        other.step()
    assert run.agrees(snapshot(run.ema.ema))


def test_an_optimizer_without_step_hooks_waits_too(gpu):
    class Bare(torch.optim.Optimizer):
        def __init__(self, parameters, lr):  # as timm's Lookahead, it skips Optimizer.__init__
            self.param_groups = [{"params": list(parameters), "lr": lr}]

        def zero_grad(self):
            pass

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.mul_(0.9)

    run = Run(gpu, Bare)
    run.step(3)
    assert run.agrees(snapshot(run.ema.ema))


def test_an_update_waits_before_it_overwrites_the_decision_of_the_last_one(gpu):
    run = Run(gpu, every=2, skip_nonfinite=True)
    run.step(4)
    run.beside.update()
    run.ema.update()  # the fifth moves nothing, and the fourth must not learn of that
    assert run.agrees(snapshot(run.ema.ema))


def test_a_step_that_the_scaler_skips_is_left_out(gpu):
    run, scaler = Run(gpu, partial(torch.optim.SGD, fused=True)), torch.amp.GradScaler(gpu.type, 4)
    for factor in (1, torch.inf, 1):
        run.optimizer.zero_grad()
        scaler.scale(factor * run.model(torch.randn(4, 70, device=gpu)).square().mean()).backward()
        scaler.step(run.optimizer)
        scaler.update()
    assert run.agrees(snapshot(run.ema.ema)) and run.ema.updates == 2


def test_small_parameters_may_be_edited_after_the_step(gpu):
    run = Run(gpu)
    for _ in range(3):
        run.step()
        run.model[0].bias.data.clamp_(0, 0.01)
    assert run.agrees(snapshot(run.ema.ema))


def test_an_edit_of_a_large_one_warns_and_ends_the_overlap(gpu):
    run = Run(gpu)
    run.step()
    perturb(run.model)
    with pytest.warns(RuntimeWarning, match=r"0\.weight was written after the optimizer's step"):
        run.ema.load_state_dict(run.beside.state_dict())
    for _ in range(3):
        run.step()
        perturb(run.model)
    assert run.agrees(snapshot(run.ema.ema))


def test_an_ema_that_is_dropped_first_finishes_its_update(emulated):
    with emulation.late_streams() as streams:
        run = Run(emulated)
        run.step()
        del run
        gc.collect()
        assert streams.side.done == len(streams.side.queue)


def test_rounding_up_to_powers_of_two_wastes_little_pinned_memory(emulated):
    model = nn.Sequential(*(nn.Linear(257, 256) for _ in range(11)))  # just over a power of two
    pinned = emulation.loaded().offload_streams.pinned
    count = len(pinned)
    with emulation.averages_elsewhere(emulated):
        average = ModelEMA(model, device="cpu").ema
    taken = sum(1 << (block.nbytes - 1).bit_length() for block in pinned[count:])
    assert taken < 1.3 * sum(p.nbytes for p in model.parameters())
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in average.parameters())
    assert unchanged(average, snapshot(model))


def test_an_offload_that_fails_its_self_check_gives_way_to_blocking_copies(emulated, monkeypatch):
    host = emulation.Host(backends.CPU)
    host.streams.on_side_stream = mock.Mock(side_effect=RuntimeError("cudaErrorNotSupported"))
    with pytest.warns(RuntimeWarning, match="by blocking copies.*cudaErrorNotSupported"):
        loaded = cuda.connect(emulation.loaded().module, host)
    monkeypatch.setattr(backends, "availability", lambda device: loaded)
    run = Run(backends.CPU)
    run.step(2)
    assert run.ema._engine.cache.staging and run.agrees(snapshot(run.ema.ema))


def test_it_cannot_be_captured(gpu):
    run = Run(gpu)
    with pytest.raises(RuntimeError, match="another device"), emulation.graph_on(gpu)[1]:
        run.ema.update()


@pytest.mark.filterwarnings("ignore:FSDP2")
def test_it_works_on_the_shards_of_fsdp2(emulated, process_group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 70))
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    beside = ModelEMA(model, 0.5, tau=0).attach(optimizer)
    with emulation.averages_elsewhere(emulated):
        ema = ModelEMA(model, 0.5, tau=0, device="cpu").attach(optimizer)
    with emulation.late_streams() as streams:
        for _ in range(3):
            model(torch.randn(4, 70)).square().mean().backward()
            optimizer.step()
        assert streams.side.done < len(streams.side.queue)
        assert unchanged(ema.independent_copy(), beside.independent_copy().state_dict())


def test_a_model_that_leaves_its_average_behind_warns_once(device):
    model, elsewhere = nn.Linear(2, 2), device if device.type == "cuda" else "meta"
    ema = ModelEMA(model, 0.5, tau=0)
    if device.type == "cuda":
        model.to(device)
    else:  # only the plan takes the two for different devices
        model.double()
    with emulation.averages_elsewhere(device), pytest.warns(RuntimeWarning) as said:
        ema.update()
        model.half()
        ema.update()
    assert len(said) == 1 and "ema.to(" in str(said[0].message)
    assert ema.to(elsewhere) is ema and ema.ema.weight.device.type == torch.device(elsewhere).type


def test_to_moves_only_what_is_not_shared():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    average = ModelEMA(model, trainable_only=True).to("meta").ema
    assert [p.is_meta for p in average.parameters()] == [False, False, True, True]
    assert not any(p.is_meta for p in model.parameters())
    ema = ModelEMA(model, trainable_only=True)
    model.to("meta")
    assert all(p.is_meta for p in ema.to("meta").ema.parameters())


def test_applied_waits_for_a_gpu_that_may_still_read_pinned_weights(monkeypatch):
    ema, seen = ModelEMA(model := nn.Linear(2, 2), 0.5, tau=0), []
    perturb(model)
    live = model.weight.clone()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: seen.append(model.weight.clone()))
    with ema.applied():
        pass
    assert torch.equal(torch.stack(seen), torch.stack([live, ema.ema.weight]))


def test_a_capture_waits_for_no_earlier_update_and_ends_the_overlap(emulated):
    with emulation.late_streams() as streams:
        (run := Run(emulated)).step()
        other = torch.optim.SGD(run.model[2].parameters(), 0)
        with (
            mock.patch.object(backends, "capturing", lambda device: True),
            mock.patch.object(streams, "wait_event", side_effect=AssertionError),
        ):
            other.step()
        run.step()
        queued = len(streams.side.queue)
        run.step()
        assert len(streams.side.queue) == queued and run.agrees(snapshot(run.ema.ema))


def test_the_side_stream_is_entered_and_left_with_its_own_gpu_current():
    """Leaving torch's `stream` selects the GPU that was current before it."""
    calls = mock.MagicMock()
    names = "Stream", "current_stream", "stream", "device"
    with (
        mock.patch.multiple(torch.cuda, **{name: getattr(calls, name) for name in names}),
        Streams(torch.device("cuda:1")).on_side_stream(),
    ):
        pass
    order = [name for name, *_ in calls.mock_calls if name.endswith("__")]
    assert order == [
        "device().__enter__",
        "stream().__enter__",
        "stream().__exit__",
        "device().__exit__",
    ]
    calls.device.assert_called_once_with(torch.device("cuda:1"))
