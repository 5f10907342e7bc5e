"""An attached EMA follows every real step, or says that it does not."""

import copy
import pickle
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import snapshot, unchanged
from torch import nn

import torchfast
from torchfast import ModelEMA

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Writing(torch.optim.SGD):
    """It leaves no trace in the version counters, as bitsandbytes' and fused optimizers do."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad / 100


class Run:
    def __init__(self, device="cpu", kinds=(torchfast.optim.AdamW, torch.optim.SGD)):
        self.model = nn.Sequential(*(nn.Linear(3, 3, device=device) for _ in kinds))
        self.optimizers = [
            kind(part.parameters(), 0.01) for kind, part in zip(kinds, self.model, strict=True)
        ]
        self.ema, self.by_hand = (ModelEMA(self.model, 0.5, tau=0) for _ in range(2))

    def backward(self):
        self.model.zero_grad()
        self.model(torch.randn(2, 3).to(self.model[0].weight)).square().mean().backward()

    def train(self, count, optimizers=None):
        for _ in range(count):
            self.backward()
            for optimizer in self.optimizers if optimizers is None else optimizers:
                optimizer.step()
            self.by_hand.update()

    def agrees(self):
        return self.ema.updates == self.by_hand.updates and unchanged(
            self.ema.ema, snapshot(self.by_hand.ema)
        )


@given(
    order=st.permutations(range(3)),
    kinds=st.permutations([torchfast.optim.AdamW, torchfast.optim.SGD, Writing]),
)
def test_one_update_after_all_have_stepped_however_they_are_listed(device, order, kinds):
    run = Run(device, kinds)
    run.ema.attach(*(run.optimizers[i] for i in order))
    run.train(4)
    assert run.agrees()


def test_a_critic_that_steps_more_often_than_its_generator():
    run = Run()
    generator, critic = run.optimizers
    run.ema.attach([generator, critic])
    for _ in range(3):
        for optimizer in (critic, critic, critic, generator):
            if optimizer is critic:
                run.backward()
            optimizer.step()
        run.by_hand.update()
    assert run.agrees()


@pytest.mark.parametrize("skipped", [0, 1])
@pytest.mark.parametrize("when", [0, 2])
def test_a_step_that_a_scaler_skips_in_one_optimizer_does_not_shift_the_updates(skipped, when):
    run = Run()
    run.ema.attach(*run.optimizers)
    run.train(when)
    run.backward()
    run.optimizers[1 - skipped].step()
    run.train(3)
    assert run.agrees()


@pytest.mark.parametrize("overflows", [[0], [1], [0, 1]])
def test_an_update_is_skipped_only_if_all_steps_were(device, overflows):
    def careful(parameters, lr):
        return torchfast.optim.SGD(parameters, lr, skip_nonfinite=True)

    run = Run(device, [careful, careful])
    run.ema.attach(*run.optimizers)
    run.train(1)
    run.backward()
    for i in overflows:
        run.model[i].bias.grad[0] = torch.nan
    for optimizer in run.optimizers:
        optimizer.step()
    assert run.ema.updates == (1 if len(overflows) == 2 else 2)


@pytest.mark.parametrize("second", [torch.optim.SGD, Writing])
@pytest.mark.parametrize("first", [torch.optim.AdamW, torchfast.optim.AdamW])
def test_attached_to_the_first_of_two_it_warns_and_to_the_last_it_is_right(first, second):
    run = Run(kinds=(first, second))
    run.ema.attach(run.optimizers[0])
    with pytest.warns(RuntimeWarning, match=r"1\.bias is stepped after") as said:
        run.train(6)
    assert len(said) == 1
    run = Run(kinds=(second, first))
    run.ema.attach(run.optimizers[1])
    run.train(6)
    assert run.agrees()


def enter(context):
    with context:
        pass


READS = {
    "ema": lambda run: run.ema.ema,
    "state_dict": lambda run: run.ema.state_dict(),
    "applied": lambda run: enter(run.ema.applied()),
    "copy_to": lambda run: run.ema.copy_to(copy.deepcopy(run.model)),
    "independent_copy": lambda run: run.ema.independent_copy(),
    "pickle": lambda run: pickle.dumps(run.ema),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(("how", "steps"), [("replaced", 1), ("traceless", 2), ("retired", 2)])
@pytest.mark.parametrize("before", [0, 3])
def test_a_read_after_training_has_gone_on_without_it_warns_once(read, how, steps, before):
    run = Run()
    run.ema.attach(*run.optimizers)
    run.train(before)
    kind = Writing if how == "traceless" else torch.optim.SGD
    run.train(steps, run.optimizers[:1] if how == "retired" else [kind(run.model.parameters())])
    with pytest.warns(RuntimeWarning, match="has been trained since the EMA's last update"):
        READS[read](run)
    READS[read](run)


@pytest.mark.parametrize("read", READS)
def test_nothing_else_is_taken_for_missed_training(read):
    run = Run()
    run.ema.attach(*run.optimizers)
    with run.optimizers[1].register_step_pre_hook(lambda *_: READS[read](run) and None):
        run.train(2)
    saved = copy.deepcopy(run.ema.state_dict()), snapshot(run.model)
    for edit in (
        lambda: [p.detach().clamp_(-0.1, 0.1) for p in run.model.parameters()],
        lambda: [run.backward() for _ in range(3)],  # accumulation, or steps that a scaler skips
        lambda: [(run.backward(), enter(run.ema.applied())) for _ in range(3)],
        lambda: (run.ema.load_state_dict(saved[0]), run.model.load_state_dict(saved[1])),
        lambda: (run.train(3, [Writing(run.model.parameters())]), run.ema.update()),
    ):
        run.train(1)
        edit()
        with warnings.catch_warnings(record=True) as said:
            READS[read](run)
        assert not said
    run.ema.detach()
    run.train(3)
    READS[read](run)
    assert not any(p._post_accumulate_grad_hooks for p in run.model.parameters())


@pytest.mark.parametrize("write", ["in place", "through .data", "new data", "new parameter"])
def test_a_write_to_the_parameters_inside_applied_is_not_lost_in_silence(device, write):
    run = Run(device)
    run.train(2)
    live, layer = snapshot(run.model), run.model[1]
    with pytest.warns(RuntimeWarning, match=r"1\.bias changed while"), run.by_hand.applied():
        if write == "new parameter":
            layer.bias = nn.Parameter(layer.bias + 1)
        elif write == "new data":
            layer.bias.data = layer.bias.data + 1
        else:
            (layer.bias.detach() if write == "in place" else layer.bias.data).add_(1)
    assert unchanged(run.model, live)


def test_a_second_optimizer_that_starts_late_is_noticed():
    run = Run()
    run.ema.attach(run.optimizers[0])
    run.train(5, run.optimizers[:1])
    with pytest.warns(RuntimeWarning, match="lags a step behind"):
        run.train(12)


def test_an_edit_in_the_middle_of_an_accumulation_is_no_missed_training():
    run = Run()
    run.ema.attach(run.optimizers)
    run.backward()
    run.train(1)
    run.backward()
    run.model[0].bias.data += 1
    assert run.ema.state_dict()["updates"] == 1
