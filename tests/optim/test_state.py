"""Saving, loading and pickling."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from optimizers import CONFIGURATIONS, Pair, everything_in, parameters
from support import same_bits
from torch import nn

import torchfast


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_states_load_in_both_directions(device, name):
    pair = Pair(name, parameters(device), 10)
    pair.step(3, without=[2])
    ours, theirs = (through_a_file(each.state_dict()) for each in (pair.optimizer, pair.reference))
    assert ours["param_groups"] == theirs["param_groups"]
    pair.optimizer.load_state_dict(theirs)
    pair.reference.load_state_dict(ours)
    pair.step(3)
    pair.check()


@pytest.mark.parametrize("name", ["AdamW", "SGD, dampened"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_resumed_or_copied_run_equals_an_uninterrupted_one(device, name, dtype, steps):
    pair = Pair(name, parameters(device, dtype), 10, skip_nonfinite=True)
    pair.draw(scale=torch.inf)
    pair.optimizer.step()  # it is skipped, but makes the state
    pair.step(steps)
    resumed = Pair(name, [nn.Parameter(p.detach().clone()) for p in pair.ours], 10).optimizer
    resumed.load_state_dict(through_a_file(pair.optimizer.state_dict()))
    copies = resumed, copy.deepcopy(pair.optimizer), pickle.loads(pickle.dumps(pair.optimizer))
    for _ in range(2):
        pair.step()
        for each in copies:
            for own, original in zip(each.param_groups[0]["params"], pair.ours, strict=True):
                own.grad = original.grad
            each.step()
    for each in copies:
        assert all(map(same_bits, each.param_groups[0]["params"], pair.ours))
        torch.testing.assert_close(each.state_dict(), pair.optimizer.state_dict(), rtol=0, atol=0)


def test_the_users_hooks_see_the_state_as_with_torch():
    (pair := Pair("AdamW", parameters("cpu", torch.bfloat16))).step()
    optimizer, seen = pair.optimizer, []
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    optimizer.register_load_state_dict_post_hook(
        lambda _: seen.append(optimizer.state[pair.ours[2]]["exp_avg"].dtype)
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [torch.float32]


def state_of(name, shapes):
    (pair := Pair(name, parameters("cpu", shapes=shapes))).step()
    return pair.reference.state_dict()


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("AdamW", [(3,), (5,)], r"exp_avg of parameter 1 is .* shape \(5,\)"),
        ("AdamW", [(3,)], r"groups have \[1\] parameters, not \[2\]"),
        ("SGD, nesterov", [(3,), (4,)], "not one of AdamW: its groups lack 'betas'"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(name, shapes, message):
    (pair := Pair("AdamW", parameters("cpu", shapes=[(3,), (4,)]))).step()
    before = everything_in(pair.optimizer)
    with pytest.raises(ValueError, match=message):
        pair.optimizer.load_state_dict(state_of(name, shapes))
    assert all(map(same_bits, everything_in(pair.optimizer), before))


def test_a_state_of_an_old_torch_with_plain_step_counts_loads():
    (pair := Pair("AdamW", parameters("cpu"))).step(2)
    state = copy.deepcopy(pair.reference.state_dict())
    for entry in state["state"].values():
        entry["step"] = int(entry["step"])
    for key in ("maximize", "fused", "foreach", "capturable", "decoupled_weight_decay"):
        del state["param_groups"][0][key]
    pair.optimizer.load_state_dict(state)
    pair.step()
    pair.check()


def test_the_loops_checkpoint_keeps_the_float32_moments(tmp_path):
    pair, other = (Pair("AdamW", parameters("cpu", torch.bfloat16)) for _ in range(2))
    pair.step()
    torchfast.loop.save_checkpoint(tmp_path / "last.pt", optimizer=pair.optimizer)
    torchfast.loop.load_checkpoint(tmp_path / "last.pt", optimizer=other.optimizer)
    found, expected = (each.optimizer.state_dict()["state"] for each in (other, pair))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("package", [torch.optim, torchfast.optim])
def test_the_step_that_torchs_state_dict_helpers_take_is_no_update(package):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    optimizer = package.AdamW((model := nn.Linear(2, 2)).parameters())
    ema = torchfast.ModelEMA(model).attach(optimizer)
    assert get_optimizer_state_dict(model, optimizer)["state"] and ema.updates == 0


@pytest.mark.parametrize("name", ["AdamW", "AdamW, amsgrad"])
def test_the_moments_are_freed_with_the_optimizer(device, name):
    ours = parameters(device) + parameters(device, torch.complex64, [(2,)])
    pair = Pair(name, ours, 1)
    ema = torchfast.ModelEMA(nn.ParameterList(ours)).attach(pair.optimizer)
    pair.step()
    moment = weakref.ref(pair.optimizer.state[ours[2]]["exp_avg"])
    ema.detach()
    del pair
    assert moment() is None


def test_options_that_need_all_gradients_are_refused_where_only_some_are_seen(process_group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(ValueError, match="cannot be set for a group"):
        torchfast.optim.SGD([{"params": parameters("cpu"), "max_grad_norm": 1}, {"params": []}])
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(parameters("cpu"), torchfast.optim.SGD, skip_nonfinite=True)


@pytest.mark.parametrize("trainer", ["pipeline", "sharded_tables"])
def test_trainers_that_split_the_model_refuse_an_optimizer_that_clips_by_itself(trainer):
    optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters())
    optimizer.max_grad_norm = 1
    with pytest.raises(ValueError, match="only some of the gradients"):
        torchfast.train.fit(
            torchfast.train.TrainerDesc(trainer=trainer), model, optimizer, nn.MSELoss(), []
        )
