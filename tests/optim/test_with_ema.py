"""An attached EMA gives the bits of `update` after the same step, fused or not."""

import copy
from unittest import mock

import emulation
import pytest
import torch
from support import conv_net, perturb, snapshot, unchanged
from torch import nn

import torchfast
from torchfast import ModelEMA
from torchfast.ema import PowerFunction
from torchfast.ema.engine import Engine

OPTIONS = {
    "plain": {},
    "several": {"decay": [0.5, PowerFunction(0.1), lambda n: 1 - 1 / (n + 1)]},
    "late and seldom": {"start": 1, "every": 2},
    "policy": {"policy": {"0.bias": "copy", "3": "ignore"}},
    "trainable only": {"trainable_only": True},
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16, "decay": [0.9, 0.5]},
}


class Run:
    """Of the parameters, one is frozen, one is not the optimizer's, and one is used at times."""

    def __init__(
        self, device, weights=torch.float32, kind=torchfast.optim.AdamW, before=None, **options
    ):
        self.model = conv_net(device).append(nn.Flatten()).append(nn.Linear(32, 150, device=device))
        self.model.to(weights)[1].bias.requires_grad_(False)
        own = [p for p in self.model.parameters() if p is not self.model[1].weight]
        self.optimizer = kind(own, 0.01, max_grad_norm=1)
        if before:
            before(self)
        self.ema, self.unfused = (ModelEMA(self.model, tau=2, **options) for _ in range(2))
        self.ema.attach(self.optimizer)

    def step(self, count=4):
        """Returns the number of fused passes."""
        updates, prepare = [], Engine.prepare

        def spy(*arguments):
            updates.append(prepare(*arguments))
            return updates[-1]

        with mock.patch.object(Engine, "prepare", spy):
            for step in range(count):
                self.optimizer.zero_grad()
                like = self.model[0].weight
                self.model(torch.randn(2, 3, 8, 8).to(like)).square().mean().backward()
                if step % 2 == 0:
                    self.model[0].weight.grad = None
                elif step == 3:  # another layout, so torch steps it
                    last = self.model[5].weight
                    last.grad = last.grad.t().contiguous().t()
                self.optimizer.step()
                self.unfused.update()
        assert self.ema.updates == self.unfused.updates
        assert all(map(unchanged, self.ema.emas, map(snapshot, self.unfused.emas)))
        return sum(any(update.tables) for update in updates)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIONS)
def test_all_dtypes_and_options_fuse(device, name, dtype):
    fused = Run(device, dtype, **OPTIONS[name]).step(5)
    expected = 3 if name == "late and seldom" else 5
    assert fused == (expected if torchfast.backend(device) == "native" else 0)


def test_only_what_the_optimizer_lacks_is_left_to_the_ema(emulated):
    (run := Run(emulated)).step()
    [(_, unfused)] = run.ema._engine.cache.division.rest.native
    assert len(unfused.taken) == 2 + len(list(run.model.buffers()))


def test_the_guard_sees_the_new_weights(device):
    run = Run(device, skip_nonfinite=True)
    assert run.step() == 0
    run.optimizer.param_groups[0]["lr"] = torch.inf
    run.step(1)
    assert run.ema.skipped == 1 and all(p.isfinite().all() for p in run.ema.ema.parameters())


def test_an_offloaded_average_follows_the_whole_step_and_overlaps_the_next(emulated):
    run = Run(emulated)
    with emulation.late_streams(), emulation.averages_elsewhere(emulated):
        run.ema.to("cpu"), run.unfused.to("cpu")
        assert run.step() == 0 and run.ema._engine._transfer._may_overlap


@pytest.mark.parametrize("is_first", [True, False])
def test_a_hook_that_edits_the_weights_is_averaged(device, is_first):
    def register(run):
        run.hook = run.optimizer.register_step_post_hook(lambda *_: perturb(run.model))

    run = Run(device, before=register if is_first else None)
    if not is_first:
        register(run)
    assert run.step() == 0
    run.hook.remove()
    assert run.step() == (4 if torchfast.backend(device) == "native" else 0)


def test_a_later_hook_that_reads_the_ema_sees_this_step(device):
    run, seen = Run(device), []
    run.optimizer.register_step_post_hook(lambda *_: seen.append(run.ema.updates))
    run.step()
    assert seen == [1, 2, 3, 4]


def test_a_subclass_that_edits_the_weights_after_the_step_is_averaged(device):
    class Projected(torchfast.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            assert run.ema.updates == run.unfused.updates  # reading it does not bring the update on
            self.param_groups[0]["params"][1].data.clamp_(0, 0.01)

    torchfast.optim.SGD(conv_net().parameters())  # makes torch wrap the base class's step too
    assert (run := Run(device, kind=Projected)).step() == 0


def test_two_emas_on_one_optimizer(device):
    run = Run(device)
    second = ModelEMA(run.model, tau=2).attach(run.optimizer)
    run.step()
    assert second.updates == 4 and unchanged(second.ema, snapshot(run.ema.ema))


@pytest.mark.parametrize(
    "edit",
    [
        lambda run: setattr(run.model[0].bias, "data", run.model[0].bias.data * 2),
        lambda run: setattr(run.model[0], "bias", nn.Parameter(run.model[0].bias * 2)),
        lambda run: setattr(run.model[1], "running_mean", run.model[1].running_mean * 2),
        lambda run: run.model.to(memory_format=torch.channels_last),
        lambda run: run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict())),
        lambda run: run.optimizer.add_param_group({"params": [run.model[1].weight]}),
        lambda run: [ema.ema.half() for ema in (run.ema, run.unfused)],
        lambda run: [ema.update() for ema in (run.ema, run.unfused)],
    ],
)
def test_the_steps_after_an_edit(device, edit):
    (run := Run(device)).step(2)
    edit(run)
    run.step(2)


def test_an_ema_that_no_longer_fits_raises_before_the_step(device):
    (run := Run(device)).step(1)
    run.model.register_buffer("new", torch.ones(1))
    before = run.model[5].bias.clone()
    with pytest.raises(ValueError, match="not in the average: new"):
        run.optimizer.step()
    assert torch.equal(run.model[5].bias, before) and run.ema.updates == 1


def test_a_whole_training_run_reaches_the_accuracy_of_torchs(device):
    points = torch.randn(1500, 8, device=device)
    labels = (points[:, 0] * points[:, 1] > 0).long()

    def train(is_ours, dtype=torch.float32):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
        model.to(device, dtype)
        if is_ours:
            optimizer = torchfast.optim.AdamW(model.parameters(), 0.02, max_grad_norm=0.2)
        else:
            optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        ema = ModelEMA(model, 0.9, tau=0).attach(optimizer)
        for batch in torch.randint(1000, (150, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points[batch].to(dtype)), labels[batch]).backward()
            if not is_ours:
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
        return (ema.ema(points[1000:]).argmax(1) == labels[1000:]).float().mean().item()

    expected = train(False)
    assert expected > 0.9 and train(True) == pytest.approx(expected, abs=0.005)
    assert train(True, torch.bfloat16) == pytest.approx(expected, abs=0.02)
