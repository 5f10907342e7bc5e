"""Small models, and a fold that is checked against the unfolded model in float64."""

import torch
from support import randomise_norms, snapshot, unchanged
from torch import nn

from torchfast import fuse_model

IMAGE = (2, 4, 6, 6)


class Net(nn.Module):
    """A forward function, and whichever of the usual parts it is not given."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        used = function.__code__.co_names
        usual = {"conv": conv, "conv2": conv, "bn": norm, "bn2": norm}
        for name, part in ({n: make() for n, make in usual.items() if n in used} | parts).items():
            setattr(self, name, part)

    def forward(self, x, **options):
        return self.function(self, x, **options)


def conv(inputs=4, outputs=4, kernel=3, padding=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=padding, **options)


def norm(channels=4, **options):
    return nn.BatchNorm2d(channels, **options)


def chain(*layers):
    return nn.Sequential(*layers)


def fold(model, shape=IMAGE, device="cpu", other_shape=None, **options):
    """Unverified, and then compared here on an input that the fold has not seen."""
    model = randomise_norms(model).double().to(device)
    x, other = (
        torch.randn(shape, dtype=torch.float64, device=device)
        for shape in (shape, other_shape or shape)
    )
    before = snapshot(model)
    fused, report = fuse_model(model, x, verify=False, **options)
    assert unchanged(model, before) and model.training
    model.eval()
    expected = model(other.clone())
    torch.testing.assert_close(fused(other.clone()), expected, rtol=1e-9, atol=1e-9)
    for name, _ in report.folded:
        assert not hasattr(fused.get_submodule(name), "running_mean")
    return fused, report
