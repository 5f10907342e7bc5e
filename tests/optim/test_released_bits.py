"""What version 0.1 computed and stored. A run that is resumed in a later version must not drift."""

import hashlib
import json
import pickle

import pytest
import torch
from optimizers import CONFIGURATIONS
from support import FLOATS, SAVED, bits, same_bits
from torch import nn

import torchfast

# amsgrad goes through torch's own operators, whose bits depend on the machine.
NAMES = [name for name, (kind, options) in CONFIGURATIONS.items() if "amsgrad" not in options]
NAMES = [name for name in NAMES if CONFIGURATIONS[name][0] in ("Adam", "AdamW", "SGD")]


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


def digest(name):
    optimizer = optimizer_of(name, FLOATS, (1, 37, 4099), max_grad_norm=40)
    model = nn.ParameterList(optimizer.param_groups[0]["params"])
    ema = torchfast.ModelEMA(model, 0.9, tau=0).attach(optimizer)
    train(optimizer, range(12))
    states = optimizer.state_dict()["state"]
    moments = [states[i][key] for i in sorted(states) for key in sorted(states[i])]
    tensors = [*model, *moments, *ema.ema, optimizer.grad_norm]
    return hashlib.sha256(b"".join(bits(t).numpy().tobytes() for t in tensors)).hexdigest()


@pytest.mark.parametrize("name", NAMES)
def test_the_kernels_give_the_released_bits(name):
    with torchfast.use_backend("native"):
        assert digest(name) == json.loads((SAVED / "optimizer-bits-1.json").read_text())[name]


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
        else:
            resumed.state.clear()
            resumed.load_state_dict(saved["state"])
        assert (resumed.max_grad_norm, resumed.skip_nonfinite) == (0.5, True)
        assert resumed.state_dict()["param_groups"] == saved["state"]["param_groups"]
        for optimizer in (uninterrupted, resumed):
            train(optimizer, range(1, 4))
    weights = (each.param_groups[0]["params"] for each in (uninterrupted, resumed))
    assert all(map(same_bits, *weights))
