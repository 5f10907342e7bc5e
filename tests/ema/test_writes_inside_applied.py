"""A write to the weights while they hold the average raises, unless the forward pass makes it."""

import copy
import pickle

import pytest
import torch
from support import perturb, snapshot, unchanged
from torch import nn

from torchfast import ModelEMA

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.eye(3, device=x.device)
        return super().forward(x)


class Normalising(nn.Sequential):
    def forward(self, x):
        self[0].weight.data = nn.functional.normalize(self[0].weight.data)
        return super().forward(x)


def hooked():
    def clamp(layer, _):
        layer.weight.data.clamp_(min=0)

    (layer := nn.Linear(3, 3)).register_forward_pre_hook(clamp)
    return layer


class Looking(nn.Embedding):
    def __init__(self, *sizes, device):
        super().__init__(*sizes, max_norm=0.1, device=device)

    def forward(self, x):
        return super().forward(x.long())


WRITES = {
    "in place": lambda layer: layer.weight.detach().add_(1),
    "through .data": lambda layer: layer.weight.data.sub_(0.01),
    "one element": lambda layer: layer.weight.data[0, 1].add_(5),
    "scaled": lambda layer: layer.weight.data.mul_(-2),
    "filled": lambda layer: layer.weight.data.zero_(),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", [nn.Linear, Masked, Looking])
def test_another_write_raises_and_leaves_the_live_weights(device, kind, write):
    ema = ModelEMA(model := kind(3, 3, device=device))
    perturb(model)
    live = snapshot(model)
    with pytest.raises(RuntimeError, match=r"^weight changed while"), ema.applied():
        model(torch.ones(3, device=device))
        WRITES[write](model)
    assert unchanged(model, live)


def test_a_load_raises_before_it_writes_but_a_copy_may_be_loaded():
    ema = ModelEMA(model := nn.BatchNorm1d(3))
    with ema.applied():
        with pytest.raises(RuntimeError, match="load it outside"):
            model.load_state_dict({"running_mean": torch.ones(3)}, strict=False)
        assert not model.running_mean.any()
        for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            each.load_state_dict(model.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(3, 3), Masked(3, 3)),
        lambda: Normalising(nn.Linear(3, 3)),
        lambda: Looking(3, 3, device="cpu"),
        hooked,
    ],
)
def test_a_forward_that_writes_its_weights_keeps_working(device, build, dtype):
    ema = ModelEMA(model := build().to(device, dtype))
    perturb(model)
    live, x = snapshot(model), torch.ones(3, device=device, dtype=dtype)
    with pytest.warns(RuntimeWarning, match="unless the forward pass"), ema.applied():
        torch.testing.assert_close(model(x), ema.independent_copy(dtype=dtype)(x))
    assert unchanged(model, live)


def test_a_change_that_is_taken_back_inside_the_block_is_none():
    ema = ModelEMA(model := nn.Linear(30, 30))
    with ema.applied():
        model.weight.data += 0.1
        model.weight.data -= 0.1
        assert not torch.equal(model.weight, ema.ema.weight)


def test_an_error_in_the_block_is_not_replaced():
    ema = ModelEMA(model := nn.Linear(3, 3))
    with pytest.raises(KeyError), ema.applied():
        model.bias.data += 1
        raise KeyError
