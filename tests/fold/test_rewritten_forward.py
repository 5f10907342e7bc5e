"""A new forward must hold for other calls than the example, or the old one must stay."""

import copy
import pickle
from collections import OrderedDict
from types import SimpleNamespace

import folding
import numpy as np
import pytest
import torch
from folding import IMAGE, chain, conv, norm
from support import randomise_norms
from torch import nn
from torch.nn import functional as F

from torchfast import fuse_model

LARGER = (3, 4, 20, 20)


def merged(model, *calls):
    """Folds on the first call, and compares on all."""
    model = randomise_norms(model).double().eval()
    calls = calls or [(image(),), (image(LARGER),)]
    fused, report = fuse_model(model, calls[0], reparameterize=True)
    for call in calls:
        torch.testing.assert_close(fused(*call), model(*call), rtol=1e-10, atol=1e-10)
    return fused, report


def net(forward, **parts):
    return folding.Net(forward, conv=conv(), conv2=conv(), **parts)


def image(shape=IMAGE):
    return torch.randn(shape, dtype=torch.float64)


def both(m, x):
    return m.conv(x) + m.conv2(x)


class Resize(nn.Module):
    def forward(self, x):
        return x if x.shape[2:] == IMAGE[2:] else F.interpolate(x, IMAGE[2:])


def test_a_step_that_does_nothing_on_the_example_stays():
    assert merged(net(lambda m, x: both(m, m.resize(x)), resize=Resize()))[1].merged
    inside = net(lambda m, x: m.resize(m.conv(x)) + m.resize(m.conv2(x)), resize=Resize())
    assert "only for the size" in merged(inside)[1].unmerged[0].reason
    cast = net(lambda m, x: both(m, x.double()))
    assert merged(cast, (image(),), (image().float(),))[1].merged


def test_dropout_inside_a_branch_is_no_obstacle():
    drop = chain(nn.Dropout(), nn.Identity(), nn.Dropout2d())
    assert merged(net(lambda m, x: m.drop(m.conv(x)) + m.conv2(x), drop=drop))[1].merged


def with_numpy(m, x):
    return F.avg_pool2d(both(m, x), int(np.ceil(x.size(3) / 16))) if x.size(3) > 16 else both(m, x)


def with_type_check(m, x):
    y = both(m, x)
    if x.size(3) > 16:
        assert isinstance(y, torch.Tensor)
        y = F.avg_pool2d(y, 2)
    return y


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return both(m, x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (with_numpy, "cannot be traced"),
        (with_type_check, "cannot be traced"),
        (without_autocast, "autocast"),
        (torch.no_grad()(both), "gradient mode"),
        (lambda m, x: OrderedDict(out=both(m, x)), "OrderedDict"),
    ],
)
def test_a_forward_that_a_graph_would_change_stays(forward, reason):
    assert reason in merged(net(forward))[1].unmerged[0].reason


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.conv2, self.gain = conv(), conv(), 1.0

    def forward(self, x):
        return both(self, x) * self.gain


def test_an_attribute_that_the_parent_sets_is_not_frozen():
    class Parent(nn.Sequential):
        def forward(self, x, gain):
            self[0].gain = gain
            return self[0](x)

    _, report = merged(Parent(Block()), (image(), 1.0), (image(), 0.3))
    assert "0.gain, which is assigned" in report.unmerged[0].reason


class Configured(Block):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.branch, self.extra = chain(conv(), norm(), nn.Identity()), None
        self.scale, self.act = nn.Parameter(torch.tensor(2.0)), nn.ReLU()
        self.config, self.factors, self.note = SimpleNamespace(limit=9.0), [0.5], "unread"
        self.function, self.offset, self.drop = torch.sin, np.float64(0), nn.Dropout()

    def forward(self, x):
        y = (
            super().forward(x) + self.drop(self.branch(x)) * self.factors[0]
        ) * self.scale + self.shift
        y = self.function(y + float(self.offset)) * getattr(self, "optional", 1)
        y = y if self.extra is None else self.extra(y)
        return F.dropout(self.act(y), 0.5, self.training).clamp(max=self.config.limit)


REFUSED_EDITS = {
    "attribute": lambda m: setattr(m, "gain", 2.0),
    "class attribute": lambda m: setattr(m, "shift", 1.0),
    "list": lambda m: m.factors.insert(0, 3.0),
    "config": lambda m: setattr(m.config, "limit", 0.1),
    "parameter": lambda m: setattr(m, "scale", nn.Parameter(torch.tensor(3.0))),
    "optional layer": lambda m: setattr(m, "extra", nn.Tanh()),
    "appended layer": lambda m: m.branch.append(nn.Tanh()),
    "replaced identity": lambda m: m.branch.__setitem__(2, nn.Tanh()),
    "replaced layer": lambda m: setattr(m, "conv2", conv()),
    "mode": lambda m: setattr(m, "training", True),
    "mode of a dropout": lambda m: m.drop.train(),
    "function": lambda m: setattr(m, "function", torch.cos),
    "numpy number": lambda m: setattr(m, "offset", np.float64(1)),
    "new attribute": lambda m: setattr(m, "optional", 2),
}


@pytest.mark.parametrize("edit", REFUSED_EDITS)
def test_an_edit_that_a_merged_forward_cannot_obey_raises(edit):
    fused, report = merged(Configured())
    assert report.merged
    for each in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), fused):
        each(image())
        REFUSED_EDITS[edit](each)
        with pytest.raises(RuntimeError, match=r"Configured was edited after.* gain = 1\.0"):
            each(image())


def test_other_edits_are_obeyed():
    model, x = Configured(), image()
    fused, _ = merged(model)
    for each in (model, fused):
        each.act, each.note, each.names = nn.Tanh(), "changed", ["cat"]
    torch.testing.assert_close(fused(x), model(x))
    torch.testing.assert_close(torch.export.export(fused, (x,)).module()(x), model(x))
    merged(net(lambda m, x: both(m, x) * (2 if m.training and m.drop else 1), drop=0))[0].train()(x)


def test_a_layer_that_is_appended_to_a_merged_sequential_raises():
    fused, _ = merged(chain(conv(4, 16, 3, 1), conv(16, 4, 1, 0)))
    with pytest.raises(RuntimeError, match="Sequential was edited after"):
        fused.append(nn.ReLU())(image())


@pytest.mark.parametrize("differs", [False, True])
def test_a_block_that_gets_other_options_in_an_export_stays(differs):
    class Masked(Block):
        def forward(self, x, mask):
            return both(self, x) if mask is None else both(self, x) * mask

    def forward(m, x):
        return m.block(x, torch.ones_like(x) if differs and torch.compiler.is_exporting() else None)

    model, x = folding.Net(forward, block=Masked()), image()
    fused, report = merged(model)
    assert bool(report.merged) != differs
    torch.testing.assert_close(torch.export.export(fused, (x,)).module()(x), model(x))


def test_arguments_that_choose_a_path():
    class Limited(Block):
        def forward(self, x, limit):
            return both(self, x) if limit is None else both(self, x).clamp(max=limit)

    class Activated(Block):
        def forward(self, x, activation=F.relu):
            return activation(both(self, x))

    with pytest.raises(AssertionError, match="where limit is given"):
        merged(Limited(), (image(), 1.0))[0](image(), None)
    assert "default for activation" in merged(Activated())[1].unmerged[0].reason


def test_a_hook_on_a_branch_is_the_reason():
    block = Block()
    block.conv.register_forward_pre_hook(lambda module, args: (2 * args[0],))
    assert "has a hook" in merged(block)[1].unmerged[0].reason


def test_a_sequential_keeps_its_length_and_indices():
    model, x = chain(conv(4, 16, 3, 1), conv(16, 4, 1, 0), nn.ReLU(), conv()), image()
    fused, report = merged(model)
    assert [each.name for each in report.merged] == ["0.merged"] and len(fused) == 4
    assert report.merged[0].parameters_before == 16 * 37 + 4 * 17
    torch.testing.assert_close(fused[2:](x), model[2:](x))


def test_the_exported_model_is_not_written():
    model, x = randomise_norms(chain(conv(), norm())).eval(), torch.randn(IMAGE)
    expected, program = model(x), torch.export.export(model, (x,))
    assert fuse_model(program.module(), x, reparameterize=True, inplace=True)[1].folded
    assert torch.equal(model(x), expected) and torch.equal(program.module()(x), expected)


def test_a_reader_whose_slice_is_empty_on_the_example_counts():
    def forward(m, x):
        y = m.conv(x)
        return m.bn(y[: IMAGE[0]]), y[IMAGE[0] :].sum()

    assert not merged(net(forward, bn=norm()), (image(),), (image((9, *IMAGE[1:])),))[1].folded


def test_a_folded_part_of_a_split_may_be_changed_in_place():
    def forward(m, x):
        first, second = m.conv(x).chunk(2, 1)
        return m.half_norm(first).relu_() * second

    assert merged(net(forward, half_norm=norm(2)), (image((1, 4, 8, 8)),))[1].folded
