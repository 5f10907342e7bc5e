"""Small conv nets, and the comparison of one that is fused for training with its plain copy."""

import copy

import torch
from support import randomise_norms
from torch import nn
from torch.utils._pytree import tree_leaves

import torchfast


class Bottleneck(nn.Module):
    """Its BatchNorms get the kernel, and the last one the covariance."""

    def __init__(self, activation=nn.ReLU, axes=2, bias=False, **options):
        super().__init__()
        conv, norm = (getattr(nn, f"{kind}{axes}d") for kind in ("Conv", "BatchNorm"))
        self.narrow, self.first = conv(8, 4, 3, padding=1, bias=bias), norm(4, **options)
        self.widen, self.last = conv(4, 8, 1, bias=bias), norm(8, **options)
        self.act = activation()

    def forward(self, x):
        out = self.last(self.widen(self.act(self.first(self.narrow(x)))))
        out += x
        return self.act(out)


def net(*args, **options):
    return nn.Sequential(Bottleneck(*args, **options), Bottleneck(*args, **options))


def images(axes=2, device="cpu", dtype=torch.float64):
    return torch.randn(4, 8, *[(40,), (7, 6), (3, 4, 4)][axes - 1]).to(device, dtype)


def loss_of(outputs):
    """Unlike the sum of squares, a BatchNorm does not make it constant."""
    tensors = [each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor)]
    waves = (torch.arange(t.numel(), device=t.device).cos().view(t.shape) for t in tensors)
    return sum((t * wave + t * t / 8).mean() for t, wave in zip(tensors, waves, strict=True))


def one_pass(model, x, *args):
    x = x.clone().requires_grad_()
    loss_of(outputs := model(x, *args)).backward()
    return [outputs, x.grad]


def results(model, run):
    """All that training sees: what `run` returns, the gradients and the buffers."""
    model.zero_grad()
    torch.manual_seed(1)
    return [tree_leaves(run(model)), [p.grad for p in model.parameters()], list(model.buffers())]


class Pair:
    def __init__(self, model, x):
        modes = [module.training for module in model.modules()]
        self.plain = randomise_norms(model).to(x.device, x.dtype)
        for module, mode in zip(model.modules(), modes, strict=True):
            module.training = mode
        self.fused, self.x = copy.deepcopy(self.plain), x
        self.report = torchfast.fuse_for_training_(self.fused, x)
        self.methods = [layer.method for layer in self.report.layers]

    def check(self, run=None):
        run = run or (lambda model: one_pass(model, self.x))
        expected, found = results(self.plain, run), results(self.fused, run)
        torch.testing.assert_close(found, expected, atol=1e-9, rtol=1e-9)
        return self
