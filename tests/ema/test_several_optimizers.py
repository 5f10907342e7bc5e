"""An attached EMA follows every real step of every optimizer of its model."""

import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import snapshot, unchanged
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import torchfast
from torchfast import ModelEMA
from torchfast.ema import attachment
from torchfast.ops.attached import GlobalStepHook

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


KINDS = torch.optim.AdamW, torchfast.optim.AdamW, Writing


@given(kinds=st.lists(st.sampled_from(KINDS), min_size=2, max_size=3), attached=st.integers(0, 1))
@settings(max_examples=12)
def test_attached_to_one_of_several_it_updates_after_the_last(device, kinds, attached):
    run = Run(device, kinds)
    run.ema.attach(run.optimizers[attached])
    run.train(4)
    assert run.agrees()


@pytest.mark.parametrize("keeps_the_old", [False, True])
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_optimizers_that_replace_the_attached_ones(kind, parts, keeps_the_old):
    run = Run()
    for before in ([kind(run.model.parameters(), 0.01)], run.optimizers):
        run.optimizers = before
        run.ema.attach(before)
        run.train(2)
        old, before = [before] if keeps_the_old else [], None
        modules = [run.model] if parts == 1 else run.model
        run.optimizers = [kind(each.parameters(), 0.01) for each in modules]
        run.train(3)
        run.train(2, *old)
        assert run.agrees()
        run.ema.detach()


def test_a_replaced_optimizer_is_freed():
    run = Run()
    run.ema.attach(run.optimizers)
    run.train(2)
    references, run.optimizers = list(map(weakref.ref, run.optimizers)), []
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_new_parameters_with_a_new_optimizer():
    run = Run()
    run.ema.attach(run.optimizers)
    run.train(2)
    run.model.load_state_dict(copy.deepcopy(run.model.state_dict()), assign=True)
    run.optimizers = [torch.optim.SGD(run.model.parameters(), 0.01)]
    run.train(3)
    assert run.agrees()


def test_a_second_optimizer_that_starts_late_is_waited_for():
    run = Run()
    run.ema.attach(run.optimizers[0])
    run.train(5, run.optimizers[:1])
    run.train(2)
    run.ema.load_state_dict(run.by_hand.state_dict())
    run.train(3)
    assert run.agrees() and run.ema.updates == 10


def test_a_critic_that_is_not_attached_adds_no_update():
    run = Run()
    generator, critic = run.optimizers
    run.ema.attach(generator)
    for _ in range(4):
        for optimizer in (*[critic] * 5, generator):
            run.backward()
            optimizer.step()
        run.by_hand.update()
    assert run.agrees()


def test_an_attached_optimizer_that_pauses_does_not_stop_the_updates():
    run = Run()
    run.ema.attach(run.optimizers)
    run.train(2)
    run.train(30, run.optimizers[:1])
    assert run.ema.updates == 2 + 30 - 16
    run.train(10)
    assert run.ema.updates == 16 + 10


def test_two_optimizers_that_alternate_in_phases():
    run = Run()
    run.ema.attach(run.optimizers[0])
    for phase in range(6):
        before = run.ema.updates
        run.train(40, [run.optimizers[phase % 2]])
        assert 40 - 17 <= run.ema.updates - before <= 40


def test_a_second_optimizer_of_the_same_parameters_does_not_double_the_updates():
    run = Run()
    run.optimizers = [torch.optim.SGD(run.model.parameters(), 0.01) for _ in range(2)]
    run.ema.attach(run.optimizers[0])
    run.train(2)
    assert run.ema.updates == 3  # its first step looks like that of a replacement
    run.ema.load_state_dict(run.by_hand.state_dict())
    run.train(20)
    assert run.agrees()


def test_a_step_inside_another_counts_once():
    class Outer(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.inner = torch.optim.SGD(self.param_groups, 0.01)

        def step(self):
            self.inner.step()

    for choose in (lambda outer: outer, lambda outer: outer.inner):
        run = Run()
        run.optimizers = [Outer(run.model.parameters())]
        run.ema.attach(choose(run.optimizers[0]))
        run.train(3)
        assert run.agrees()


def test_other_models_and_counts_are_no_training():
    run, other = Run(), Run()
    run.ema.attach(run.optimizers)
    run.train(2)
    other.train(20)
    torchfast.count_memory(
        run.model, torch.randn(2, 3), optimizer=torch.optim.AdamW(run.model.parameters())
    )
    assert run.agrees()


@pytest.mark.parametrize("is_detached", [True, False])
def test_the_global_hook_goes_with_the_ema(monkeypatch, is_detached):
    monkeypatch.setattr(attachment, "discovery", hook := GlobalStepHook())
    run = Run()
    run.ema.attach(torch.optim.SGD(run.model.parameters()))
    run.train(2, run.optimizers[1:])
    assert hook in _global_optimizer_pre_hooks.values() and run.ema.updates == 2
    assert not any(p._post_accumulate_grad_hooks for p in run.model.parameters())
    run.ema = run.ema.detach() if is_detached else None
    gc.collect()
    assert hook not in _global_optimizer_pre_hooks.values()
    run.train(1)
