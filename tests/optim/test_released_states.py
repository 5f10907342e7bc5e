"""What version 0.1 stored. A run that is resumed from it must go on as if uninterrupted."""

import pickle

import pytest
import torch
from optimizers import CONFIGURATIONS
from support import SAVED, same_bits
from torch import nn

import torchfast


def values(size, seed, dtype):
    """Made from integers, and so the same on every machine. Some are zeros of either sign."""
    numbers = (torch.arange(size) + 17 * seed) ** 2 * 48271 % 65521 - 32760
    return (numbers.double() / 30011 * (numbers % 7 != 0)).to(dtype)


def train(optimizer, steps):
    for step in steps:
        for i, parameter in enumerate(optimizer.param_groups[0]["params"]):
            gradient = values(len(parameter), 3 * step + i, parameter.dtype) / (1 + step % 3 * 7)
            parameter.grad = None if (step + i) % 5 == 0 else gradient
        optimizer.step()


def optimizer_of(name, dtypes, sizes, **options):
    kind, defaults = CONFIGURATIONS[name]
    weights = [nn.Parameter(values(size, size, dtype)) for dtype in dtypes for size in sizes]
    return getattr(torchfast.optim, kind)(weights, **defaults, **options)


def stored_run(name):
    """Two steps and a skipped one. One parameter has had no gradient but the skipped one."""
    options = {"max_grad_norm": 0.5, "skip_nonfinite": True}
    optimizer = optimizer_of(name, (torch.float32, torch.bfloat16), (3, 5), **options)
    for step in range(3):
        for i, parameter in enumerate(optimizer.param_groups[0]["params"]):
            gradient = values(len(parameter), step + i, parameter.dtype)
            parameter.grad = gradient + torch.inf if step == 2 else gradient if i else None
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("name", ["AdamW", "SGD, dampened"])
@pytest.mark.parametrize("form", ["state", "pickle"])
def test_a_state_or_pickle_of_format_1_goes_on_as_an_uninterrupted_run(name, form):
    saved = torch.load(SAVED / "optimizer-1.pt", weights_only=True)[name]
    with torchfast.use_backend("native"):
        uninterrupted, resumed = stored_run(name), stored_run(name)
        if form == "pickle":
            resumed = pickle.loads(saved["pickle"])
            pairs = (each.param_groups[0]["params"] for each in (uninterrupted, resumed))
            for own, stored in zip(*pairs, strict=True):  # the rounding noise is not that of 0.1
                torch.testing.assert_close(own, stored)
                own.data.copy_(stored)
        else:
            resumed.state.clear()
            resumed.load_state_dict(saved["state"])
        assert (resumed.max_grad_norm, resumed.skip_nonfinite) == (0.5, True)
        assert resumed.state_dict()["param_groups"] == saved["state"]["param_groups"]
        for optimizer in (uninterrupted, resumed):
            train(optimizer, range(1, 4))
    weights = (each.param_groups[0]["params"] for each in (uninterrupted, resumed))
    assert all(map(same_bits, *weights))
