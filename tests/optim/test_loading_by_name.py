"""States whose parameters come in another order, or from other libraries."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from torchfast.optim import SGD, AdamW, Muon, muon_groups

GRADIENTS = {"a": 1.0, "b": 2.0, "c": 3.0, "d": 4.0}


def stepped(*groups, prefix=""):
    """Each parameter's momentum is its entry in GRADIENTS, and a group's rate its least one."""
    weights = {name: nn.Parameter(torch.zeros(2)) for group in groups for name in group}
    for name, weight in weights.items():
        weight.grad = torch.full((2,), GRADIENTS[name])
    named = [
        {"params": [(prefix + n, weights[n]) for n in group], "lr": GRADIENTS[min(group)]}
        for group in groups
    ]
    (optimizer := SGD(named, momentum=0.9)).step()
    return optimizer, weights


@given(
    groups=st.tuples(st.permutations("ab"), st.permutations("cd")).flatmap(st.permutations),
    prefix=st.sampled_from(["", "module.", "_orig_mod.", "_checkpoint_wrapped_module."]),
)
def test_moments_and_options_go_to_the_parameter_of_their_name(groups, prefix):
    optimizer, weights = stepped(*groups, prefix=prefix)
    optimizer.step()
    optimizer.load_state_dict(stepped("ab", "cd")[0].state_dict())
    assert {
        n: optimizer.state[w]["momentum_buffer"][0].item() for n, w in weights.items()
    } == GRADIENTS
    for names, group in zip(groups, optimizer.param_groups, strict=True):
        assert group["lr"] == GRADIENTS[min(names)]
        assert group["param_names"] == [prefix + name for name in names]


@pytest.mark.parametrize(
    ("saved", "own", "message"),
    [
        (["ab", "cd"], ["ac", "bd"], "whose options"),
        (["ab"], ["a", "b"], "1 parameter groups"),
        (["abc"], ["bad"], "a, b in another place"),
    ],
)
def test_an_ambiguous_pairing_is_refused(saved, own, message):
    with pytest.raises(ValueError, match=message):
        stepped(*own)[0].load_state_dict(stepped(*saved)[0].state_dict())


def test_renamed_parameters_pair_up_by_position():
    optimizer, weights = stepped("cd")
    optimizer.load_state_dict(stepped("ab")[0].state_dict())
    assert optimizer.state[weights["d"]]["momentum_buffer"][0] == GRADIENTS["b"]


@pytest.mark.parametrize("is_distributed", [False, True])
def test_muon_resumes_a_model_whose_layers_were_reordered(is_distributed):
    def make(order):
        model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in [*order, "head"]})
        return model, Muon(muon_groups(model), momentum=0.5)

    (model, optimizer), (other, resumed) = make("ab"), make("ba")
    for name, layer in model.items():
        layer.weight.grad = torch.full((4, 4), GRADIENTS.get(name, 1.0))
    optimizer.step()
    if is_distributed:
        set_optimizer_state_dict(other, resumed, get_optimizer_state_dict(model, optimizer))
    else:
        resumed.load_state_dict(optimizer.state_dict())
    assert [resumed.state[other[n].weight]["momentum_buffer"].mean() for n in "ab"] == [0.5, 1]


@pytest.mark.parametrize(("old", "new"), [("packed", "bfloat16"), ("float32", "packed")])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_another_format_names_it(tmp_path, old, new):
    model = nn.Linear(8, 8)
    first, second = (AdamW(model.parameters(), moments=each) for each in (old, new))
    dcp.save(get_optimizer_state_dict(model, first), checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises((ValueError, dcp.CheckpointException)) as caught:
        dcp.load(
            state := get_optimizer_state_dict(model, second), checkpoint_id=tmp_path, no_dist=True
        )
        set_optimizer_state_dict(model, second, state)
    assert "packed" in str(caught.value).splitlines()[-1]


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_a_run_goes_on_from_the_quantised_state_of_torchao(name):
    """Under a constant gradient each step of Adam is `lr`."""
    weight = nn.Parameter(torch.zeros(64, 64))
    weight.grad = torch.ones_like(weight)
    old = getattr(pytest.importorskip("torchao.optim"), name)([weight], lr=0.01, weight_decay=0)
    with torch.compiler.set_stance("force_eager"):
        old.step(), old.step()
    (new := AdamW([weight])).load_state_dict(old.state_dict())
    new.step()
    assert weight.mean().item() == pytest.approx(-0.03, rel=0.01)
