"""A write to the weights while they hold the average raises, unless the forward pass makes it."""

import copy
import pickle

import pytest
import torch
from support import perturb, snapshot, unchanged
from torch import nn

from torchfast import ModelEMA

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Plain(nn.Linear):
    pass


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


WRITES = {
    "in place": lambda layer: layer.bias.detach().add_(1),
    "through .data": lambda layer: layer.bias.data.add_(1),
    "new data": lambda layer: setattr(layer.bias, "data", layer.bias.data + 1),
    "new parameter": lambda layer: setattr(layer, "bias", nn.Parameter(layer.bias + 1)),
    "load": lambda layer: layer.load_state_dict({"bias": torch.ones(3)}, strict=False),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("passes", [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize("kind", [Plain, Masked])
def test_another_write_raises_and_leaves_the_live_weights(device, kind, passes, write):
    ema = ModelEMA(model := kind(3, 3, device=device))
    perturb(model)
    live, x = snapshot(model), torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match=r"^bias changed while"), ema.applied():
        [model(x) for _ in range(passes[0])]
        WRITES[write](model)
        [model(x) for _ in range(passes[1])]
    assert unchanged(model, live)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(Plain(3, 3), Masked(3, 3)),
        lambda: Normalising(Plain(3, 3)),
        lambda: nn.Embedding(3, 3, max_norm=0.1),
        hooked,
    ],
)
def test_a_forward_that_writes_its_weights_keeps_working(device, build):
    ema = ModelEMA(model := build().to(device))
    perturb(model)
    x = torch.arange(3, device=device)
    live, x = snapshot(model), x if isinstance(model, nn.Embedding) else x.float()
    hooks = [len(module._forward_pre_hooks) for module in model.modules()]
    with ema.applied():
        torch.testing.assert_close(model(x), ema.independent_copy()(x))
        model(x)
    assert unchanged(model, live)
    assert hooks == [len(module._forward_pre_hooks) for module in model.modules()]


def test_a_compiled_forward_is_compiled_once_and_may_write():
    class Clamping(nn.Linear):
        def forward(self, x):
            self.weight.detach().clamp_(max=-1)
            return super().forward(x)

    graphs, ema = [], ModelEMA(model := Clamping(3, 3))
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    counts = []
    for _ in range(3):
        with pytest.warns(RuntimeWarning, match="unless the forward pass"), ema.applied():
            compiled(torch.ones(3))
        counts.append(len(graphs))
    assert counts[0] == counts[2] > 0


def test_the_model_is_copied_and_exported_inside_the_block():
    ema, x = ModelEMA(model := nn.Sequential(Plain(3, 3))), torch.ones(3)
    with ema.applied():
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), ema.ema(x))
    for each in copies:
        torch.testing.assert_close(each(x), ema.ema(x))
        assert not each[0]._forward_hooks and not each[0]._forward_pre_hooks


def test_an_error_in_the_block_is_not_replaced():
    ema = ModelEMA(model := Plain(3, 3))
    with pytest.raises(KeyError), ema.applied():
        model.bias.data += 1
        raise KeyError
