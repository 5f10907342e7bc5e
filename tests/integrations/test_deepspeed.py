"""A stand-in with what DeepSpeed 0.20 does to a model and its optimizer under ZeRO 1 and 2."""

import pickle
import sys
import threading
from types import MethodType, ModuleType, SimpleNamespace

import pytest
import torch
from frameworks import Reference, assert_holds
from torch import nn

import torchfast
from torchfast import ModelEMA
from torchfast.integrations.managed import ManagedEMA


class ZeroOptimizer:
    """Steps a master copy of each group by itself, and then writes all of them back."""

    __module__ = "deepspeed.runtime.zero.stage_1_and_2"

    def __init__(self, optimizer):
        self.optimizer, self.groups = optimizer, [g["params"] for g in optimizer.param_groups]
        for group in optimizer.param_groups:
            masters = [p.detach().clone() for p in group["params"]]
            for parameter, master in zip(group["params"], masters, strict=True):
                parameter.data = parameter.data.clone()
                parameter._hp_mapping = SimpleNamespace(hp=master)
                parameter._dp_group = threading.Lock()
                parameter.get_full_hp_param = MethodType(
                    lambda self: self._hp_mapping.hp, parameter
                )
            group["params"] = masters

    def step(self):
        for group in self.groups:
            for parameter in group:
                parameter._hp_mapping.hp.grad, parameter.grad = parameter.grad, None
            self.optimizer.step()
            self.optimizer.zero_grad()
        for parameter in (p for group in self.groups for p in group):
            parameter.data.copy_(parameter._hp_mapping.hp)


class DeepSpeedEngine(nn.Module):
    __module__ = "deepspeed.runtime.engine"

    def __init__(self, module, optimizer):
        super().__init__()
        self.module, self.optimizer = module, ZeroOptimizer(optimizer)
        self.micro_steps = self.global_steps = self.skipped_steps = self.passes = 0

        def count_pass(*args):
            self.passes += 1

        count_pass.__module__ = self.__module__
        module.register_forward_pre_hook(count_pass, with_kwargs=True)

    def train_on_a_batch(self, overflows=False):
        """Two make a step."""
        self.module(torch.randn(2, 3)).square().mean().backward()
        self.micro_steps += 1
        if self.micro_steps % 2 == 0:
            self.global_steps = self.global_steps + 1
            self.skipped_steps = self.skipped_steps + overflows
            if not overflows:
                self.optimizer.step()


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", ModuleType("deepspeed"))
    engine_module = ModuleType("deepspeed.runtime.engine")
    engine_module.DeepSpeedEngine = DeepSpeedEngine
    monkeypatch.setitem(sys.modules, engine_module.__name__, engine_module)
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))
    return model, torchfast.loop.make_optimizer(model, "AdamW", 0.1)


def test_update_after_the_engines_step_and_a_copy_without_its_traces(parts):
    engine = DeepSpeedEngine(*parts)
    ema, reference = ModelEMA(engine, Reference.DECAY, tau=0), Reference(parts[0])
    for _ in range(3):
        engine.train_on_a_batch(), engine.train_on_a_batch()
        ema.update(), reference.look()
    assert_holds(pickle.loads(pickle.dumps(ema.ema)), reference.average)
    ema.ema(torch.randn(2, 3))
    assert engine.passes == 6 and not vars(ema.ema[0].weight)


def test_the_callbacks_follow_the_steps_that_the_engine_takes(parts):
    engine, managed = DeepSpeedEngine(*parts), ManagedEMA({"decay": Reference.DECAY, "tau": 0})
    managed.start(parts[0], [engine.optimizer], engine)
    reference = Reference(parts[0])
    for batch in range(8):
        engine.train_on_a_batch(overflows=batch == 3)
        managed.after_batch(), reference.look()
    assert managed.ema.updates == reference.updates == 3
    assert_holds(managed.ema.ema, reference.average)


def test_attach_refuses_with_advice_also_if_it_came_first(parts):
    model, optimizer = parts
    early, engine = ModelEMA(model).attach(optimizer), DeepSpeedEngine(*parts)
    wrapper = type("DeepSpeedOptimizerWrapper", (), {"__module__": "accelerate.utils.deepspeed"})()
    wrapper.optimizer = engine.optimizer
    for target in (engine, engine.optimizer, optimizer, wrapper):
        with pytest.raises(TypeError, match=r"Call ema\.update\(\) yourself"):
            ModelEMA(model).attach(target)
    with pytest.raises(TypeError, match=r"Call ema\.update\(\) yourself"):
        engine.train_on_a_batch(), engine.train_on_a_batch()
    assert early.updates == 0


def test_stage_3_is_refused_also_if_the_ema_came_first(parts):
    early = ModelEMA(model := parts[0])
    for index, parameter in enumerate(model.parameters()):
        parameter.ds_id, parameter.data = index, torch.empty(0)
    for refused in (early.update, lambda: ModelEMA(model)):
        with pytest.raises(ValueError, match=r"0\.weight is partitioned by .* stage 3"):
            refused()
