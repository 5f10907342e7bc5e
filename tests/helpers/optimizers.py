"""Runs one of torchfast's optimizers beside torch's in float64."""

import torch
from torch import nn

import torchfast

SHAPES = [(), (0,), (7,), (33, 5), (4, 3, 3, 3), (4099,)]

NARROW = "bfloat16", "packed"

CONFIGURATIONS = {
    "AdamW": ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    "AdamW, maximize": ("AdamW", {"lr": 0.01, "maximize": True, "betas": (0.0, 0.5)}),
    "AdamW, amsgrad": ("AdamW", {"lr": 0.01, "amsgrad": True, "betas": (0.9, 0.9)}),
    "Adam": ("Adam", {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}),
    "Adam, decoupled": ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    "SGD": ("SGD", {"lr": 0.01}),
    "SGD, nesterov": ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "SGD, dampened": ("SGD", {"lr": 0.01, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
}


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    return [nn.Parameter(torch.randn(shape, device=device).to(dtype)) for shape in shapes]


def widened(tensor):
    return tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float64), copy=True)


class Pair:
    """`group` turns a list of parameters into what the optimizers are given."""

    def __init__(
        self,
        name,
        ours,
        max_grad_norm=None,
        skip_nonfinite=False,
        group=list,
        fused=None,
        moments="float32",
        **options,
    ):
        kind, defaults = CONFIGURATIONS[name]
        self.ours, self.theirs = ours, [nn.Parameter(widened(p)) for p in ours]
        own = {"max_grad_norm": max_grad_norm, "skip_nonfinite": skip_nonfinite, "moments": moments}
        own |= {"fused": fused} if fused else {}
        self.optimizer = getattr(torchfast.optim, kind)(group(ours), **defaults | options | own)
        self.reference = getattr(torch.optim, kind)(group(self.theirs), **defaults | options)
        self.max_grad_norm = max_grad_norm

    def draw(self, scale=1.0, without=()):
        for i, parameter in enumerate(self.ours):
            parameter.grad = None if i in without else scale * torch.randn_like(parameter)

    def step_reference(self, unscale=1.0):
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            theirs.grad = None if ours.grad is None else widened(ours.grad).to_dense() * unscale
        self.norm = nn.utils.clip_grad_norm_(self.theirs, self.max_grad_norm or torch.inf)
        self.reference.step()

    def step(self, count=1, **drawing):
        for _ in range(count):
            self.draw(**drawing)
            self.step_with_these_gradients()

    def step_with_these_gradients(self):
        self.step_reference()
        self.optimizer.step()

    def check(self, tolerance=1e-5):
        close = {"rtol": tolerance, "atol": tolerance}
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            torch.testing.assert_close(widened(ours), theirs.detach(), **close)
        found, expected = (each.state_dict()["state"] for each in (self.optimizer, self.reference))
        torch.testing.assert_close(found, expected, check_dtype=False, check_device=False, **close)


def everything_in(optimizer, ema=None):
    """A copy of the weights, the state and the average."""
    tensors = [p for group in optimizer.param_groups for p in group["params"]]
    tensors += [t for state in optimizer.state.values() for t in state.values()]
    tensors += ema.ema.state_dict().values() if ema else []
    return [tensor.detach().clone() for tensor in tensors]


def orthogonalised(matrix, steps=5):
    """Muon's update of one matrix. Its iteration is a polynomial of the singular values."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5


@torch.no_grad()
def muon_in_float64(weights, buffers, lr, nesterov=True):
    for weight in (each for each in weights if each.grad is not None and each.numel()):
        buffer = buffers[weight] = 0.95 * buffers.get(weight, 0) + 0.05 * weight.grad
        direction = 0.05 * weight.grad + 0.95 * buffer if nesterov else buffer
        weight -= lr * (0.1 * weight + orthogonalised(direction.flatten(1)).view_as(weight))
