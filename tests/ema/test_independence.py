"""The average computes with its own weights, never writes the model's, and runs when exported."""

import copy
import functools
import pickle
import weakref
from collections import deque
from types import MethodType, SimpleNamespace

import pytest
import torch
from support import conv_net, perturb, snapshot, unchanged
from torch import nn
from torch.nn.utils import prune

from torchfast import ModelEMA


class Wrapper:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


def by_a_global(model):
    scope = {"original": model.forward}
    exec("def forward(x): return later(original(x))", scope)
    scope["later"] = lambda y: y
    return scope["forward"]


def recursive(model):
    original = model.forward

    def forward(x, again=True):
        return forward(x, False) if again else original(x)

    return forward


PATCHES = {
    "method": lambda m: MethodType(lambda self, x, f=m.forward: f(x), m),
    "method with a closure": lambda m: (lambda f: MethodType(lambda self, x: f(x), m))(m.forward),
    "partial": lambda m: functools.partial(lambda x: nn.functional.linear(x, m.weight, m.bias)),
    "callable object": lambda m: (lambda w: lambda x: w(x))(Wrapper(m.forward)),
    "helper object": lambda m: (lambda h: lambda x: h.f(x))(SimpleNamespace(f=m.forward)),
    "table": lambda m: (lambda t: lambda x: t["f"][0](x))({"f": [m.forward]}),
    "weak reference": lambda m: (lambda r: lambda x: nn.Linear.forward(r(), x))(weakref.ref(m)),
    "global": by_a_global,
    "recursive": recursive,
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patched_forward_computes_with_the_weights_of_the_copy(patch):
    model, x = nn.Linear(2, 2), torch.randn(3, 2)
    model.forward = PATCHES[patch](model)
    ema, expected = ModelEMA(model), model(x)
    exported = ema.independent_copy()
    perturb(model)
    assert torch.equal(ema.ema(x), expected)
    perturb(ema.ema)
    assert torch.equal(exported(x), expected) and not torch.equal(model(x), expected)


def test_a_hook_uses_the_copy_and_keeps_its_collector():
    model, collector = nn.Linear(2, 2), SimpleNamespace()
    collector.model = model
    model.register_forward_hook(lambda _, x, y: setattr(collector, "seen", y) or y + model.bias)
    ema, x = ModelEMA(model), torch.randn(2)
    expected = model(x)
    perturb(model)
    del collector.seen
    assert torch.equal(ema.ema(x), expected) and hasattr(collector, "seen")


@pytest.mark.parametrize("uses_the_model", [False, True])
def test_a_forward_that_cannot_be_rebound_is_refused_when_it_uses_the_model(uses_the_model):
    model, x = nn.Linear(2, 2), torch.randn(2)
    hidden = deque([model.forward])
    model.forward = MethodType(
        lambda self, x: hidden[0](x) if uses_the_model else nn.Linear.forward(self, x), model
    )
    ema = ModelEMA(model)
    with ema.applied():
        expected = model(x)
    for average in (ema.independent_copy(), ema.ema):
        if uses_the_model:
            with pytest.raises(RuntimeError, match=r"would compute with .* of the live model"):
                average(x)
        else:
            assert torch.equal(average(x), expected)


def test_a_hook_leaves_the_average_when_it_leaves_the_model_unless_it_is_part_of_a_layer():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(2)
    prune.l1_unstructured(model[1], "weight", 0.5)
    expected, noise = model(x), model[0].register_forward_hook(lambda _, x, y: y + 1)
    ema = ModelEMA(model)
    assert torch.equal(ema.ema(x), model(x))
    noise.remove()
    prune.remove(model[1], "weight")
    assert torch.equal(ema.independent_copy()(x), expected) and ema.ema[1]._forward_pre_hooks


class Scaled(nn.Parameter):
    """Its layer takes the scale away at its first run, as bitsandbytes' 8-bit layers do."""


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = Scaled(torch.tensor([2, 4], dtype=torch.int8), requires_grad=False)
        self.weight.scale, self.scale = torch.tensor(0.5), None
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self):
        if self.weight.scale is not None:
            self.scale, self.weight.scale = self.weight.scale, None
        return (self.weight * self.scale * self.gain).tolist()


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_a_parameters_own_class_and_attributes_belong_to_each_copy(trainable_only, first):
    ema = ModelEMA(model := Quantised(), trainable_only=trainable_only)
    modules = [model, ema.ema]
    assert modules[first]() == [1, 2]
    model.gain.data = model.gain.data.double()  # the EMA plans again
    ema.update()
    assert [each() for each in (ema.independent_copy(), *modules)] == [[1, 2]] * 3
    assert (ema.ema.weight.data_ptr() == model.weight.data_ptr()) == trainable_only


@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize(
    ("trainable_only", "dtype", "expected"),
    [
        (True, None, torch.bfloat16),
        (True, torch.float32, torch.float32),
        (False, None, torch.float32),
        (False, "model", torch.bfloat16),
        (False, torch.float16, torch.float16),
    ],
)
def test_the_copy_of_a_partly_frozen_bfloat16_model_runs(
    is_pickled, trainable_only, dtype, expected
):
    model = conv_net().bfloat16()
    model[0].requires_grad_(False)
    ema = ModelEMA(model, 0.5, tau=0, trainable_only=trainable_only)
    perturb(model)
    ema.update()
    exported = (pickle.loads(pickle.dumps(ema)) if is_pickled else ema).independent_copy(
        dtype=dtype
    )
    assert exported(torch.randn(1, 3, 8, 8, dtype=expected)).dtype == expected
    assert unchanged(exported, copy.deepcopy(ema.ema).to(expected).state_dict())


def test_the_models_own_mix_of_dtypes_is_kept():
    model = nn.Sequential(nn.Linear(2, 2).bfloat16().requires_grad_(False), nn.Linear(2, 2))
    ema = ModelEMA(model, trainable_only=True)
    assert all(unchanged(ema.independent_copy(dtype=d), snapshot(model)) for d in (None, "model"))
    with pytest.raises(ValueError, match="floating-point dtype"):
        ema.independent_copy(dtype=torch.int8)


WATCHED, CALLS = nn.Sequential(nn.Linear(2, 2)), 0


def count_calls(module, args, output):
    global CALLS
    CALLS += len(WATCHED)


def test_a_hook_keeps_its_globals_and_its_containers():
    store, before = {"layer": WATCHED[0]}, CALLS
    with WATCHED[0].register_forward_hook(count_calls):
        pickle.dumps(ModelEMA(WATCHED).ema)
        with WATCHED[0].register_forward_hook(lambda _, args, out: store.update(output=out)):
            output = ModelEMA(WATCHED).ema(torch.ones(2))
    assert store["output"] is output and before + 1 == CALLS


def test_update_attr_leaves_a_patched_method_pointed_at_the_copy():
    class Encoder(nn.Linear):
        def encode(self, x):
            return self(x)

    model, x = Encoder(2, 2), torch.ones(2)
    model.encode = Wrapper(model.encode)
    ema, expected = ModelEMA(model), model(x)
    perturb(model)
    ema.update_attr(model)
    assert torch.equal(ema.ema.encode(x), expected)
