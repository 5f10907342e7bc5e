"""The models whose folded states tests/saved/folded-states.pt holds, from each release."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations


def conv(kernel=3, **options):
    return nn.Conv2d(2, 2, kernel, **{"padding": kernel // 2, "bias": False} | options)


def normed(kernel=3):
    return nn.Sequential(conv(kernel), nn.BatchNorm2d(2))


class NormAndActivation(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(2)
        self.act = nn.PReLU(2)

    def forward(self, x):
        return self.act(super().forward(x))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small, self.norm = normed(), normed(1), nn.BatchNorm2d(2)

    def forward(self, x):
        return (self.large(x) + self.small(x) + self.norm(x)).relu()


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(6))

    def forward(self, x):
        return x * self.gamma


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small = conv(padding=0), conv(1)

    def forward(self, x):
        return self.large(F.pad(x, (2, 0, 2, 0))) + self.small(x)


class Masked(Branches):
    """Its merge is right only without a mask, and later releases leave it."""

    def forward(self, x):
        return super().forward(x) * (2 if isinstance(x, tuple) else 1) + self.joined(x)

    def joined(self, x):
        return 0 if torch.onnx.is_in_onnx_export() else 1


def plain():
    """Its BatchNorms fold backwards, into another BatchNorm, and forwards into the head."""
    return nn.Sequential(
        *(parametrizations.weight_norm(conv()), nn.BatchNorm2d(2), nn.BatchNorm2d(2), nn.Tanh()),
        *(nn.BatchNorm2d(2, affine=False), nn.BatchNorm2d(2), conv(), NormAndActivation()),
        *(nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(72, 3, bias=False)),
    )


def branched():
    series = nn.Sequential(nn.Conv2d(2, 9, 3, padding=1), nn.Conv2d(9, 2, 1))
    return nn.Sequential(
        Branches(),
        Masked(),
        series,
        nn.Tanh(),
        Branches(),
        Causal(),
        nn.Tanh(),
        nn.Linear(6, 6),
        Scale(),
    )


# By name: the model, and the arguments of fuse_model.
RECIPES = {
    "plain": (plain, {}),
    "with exclusions": (plain, {"exclude": ["1", "8"]}),
    "unmerged": (branched, {}),
    "merged": (branched, {"reparameterize": True}),
    "merged in part": (branched, {"reparameterize": True, "exclude": ["0.small", "4"]}),
    "all": (branched, {"reparameterize": "all"}),
}
INPUT = torch.arange(144.0).sin().view(2, 2, 6, 6)
