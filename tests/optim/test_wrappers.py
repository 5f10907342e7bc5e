"""`max_grad_norm` and `skip_nonfinite` behind wrappers, which forward only groups and defaults."""

import copy
import functools

import pytest
import torch
from optimizers import parameters
from torch import nn

import torchfast
from torchfast.optim import SGD, unwrap


def two_groups(**options):
    groups = [{"params": [nn.Parameter(torch.zeros(2))]} for _ in range(2)]
    return SGD(groups, lr=1.0, **options)


def length_of_a_step(optimizer, gradient=50.0):
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    before = torch.cat(weights).detach()
    for weight in weights:
        weight.grad = torch.full_like(weight, gradient)
    optimizer.step()
    return pytest.approx((torch.cat(weights).detach() - before).norm().item(), rel=1e-5)


class TwoPass(torch.optim.Optimizer):
    """Made as the usual implementations of sharpness-aware minimisation are."""

    def __init__(self, params, **options):
        super().__init__(params, {"radius": 0.05, **options})
        self.inner = SGD(self.param_groups, **options)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


REBUILT = {
    "defaults": lambda o: SGD([nn.Parameter(torch.zeros(4))], **o.defaults),
    "groups": lambda o: SGD(o.param_groups),
    "copies of the groups": lambda o: SGD([dict(group) for group in o.param_groups]),
    "a wrapper": lambda o: TwoPass([nn.Parameter(torch.zeros(4))], **o.defaults),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("source", REBUILT)
def test_a_rebuilt_optimizer_still_clips_and_skips(source):
    rebuilt = REBUILT[source](two_groups(max_grad_norm=2, skip_nonfinite=True))
    assert length_of_a_step(rebuilt) == 2 and length_of_a_step(rebuilt, torch.inf) == 0
    assert (unwrap(rebuilt).max_grad_norm, unwrap(rebuilt).skip_nonfinite) == (2, True)


@pytest.mark.parametrize("first", [None, 7.0])
def test_an_edit_of_the_groups_takes_effect_and_outlasts_a_load(first):
    optimizer = two_groups(max_grad_norm=first)
    saved = optimizer.state_dict()
    for limit, length in ((3, 3), (None, 100), (0.5, 0.5)):
        for group in optimizer.param_groups:
            group["max_grad_norm"] = limit
        assert length_of_a_step(optimizer) == length and optimizer.max_grad_norm == limit
    assert optimizer.state_dict() == saved
    optimizer.load_state_dict(saved)
    optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(2))]})
    assert length_of_a_step(optimizer) == 0.5


def test_groups_that_a_wrapper_has_loaded_without_the_limit_fall_back_on_the_defaults():
    optimizer = two_groups(max_grad_norm=2)
    for group in optimizer.param_groups:
        del group["max_grad_norm"]
    assert length_of_a_step(optimizer) == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ([{"max_grad_norm": 1}, {}], "it is 1 in group 0 and 2.0 in group 1"),
        ([{}, {"skip_nonfinite": True}], "skip_nonfinite applies to all parameters"),
        ([{"max_grad_norm": -1.0}] * 2, "max_grad_norm must be between"),
    ],
)
def test_groups_that_disagree_or_have_a_bad_limit_are_an_error(edit, message):
    optimizer = two_groups(max_grad_norm=2)
    for group, options in zip(optimizer.param_groups, edit, strict=True):
        group.update(options)
    with pytest.raises(ValueError, match=message):
        length_of_a_step(optimizer)
    assert not any(group["params"][0].any() for group in optimizer.param_groups)


def test_a_new_group_cannot_have_a_limit_of_its_own():
    optimizer = two_groups(max_grad_norm=2)
    with pytest.raises(ValueError, match="3 in group 2"):
        optimizer.add_param_group({"params": parameters("cpu"), "max_grad_norm": 3})
    assert len(optimizer.param_groups) == 2


def test_a_limit_that_reaches_a_shards_optimizer_by_any_way_is_refused(process_group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(parameters("cpu"), functools.partial(SGD, max_grad_norm=1))
    sharded = ZeroRedundancyOptimizer([nn.Parameter(torch.zeros(4))], SGD, lr=1.0)
    assert length_of_a_step(sharded) == 100
    sharded.param_groups[0]["max_grad_norm"] = 1
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        sharded.step()


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_does_not_depend_on_the_limit(tmp_path, is_flat):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    options = {"options": states.StateDictOptions(flatten_optimizer_state_dict=is_flat)}
    model = nn.Linear(2, 2)
    first = torch.optim.AdamW(model.parameters())
    resumed = torchfast.optim.AdamW(model.parameters(), max_grad_norm=3)
    model(torch.ones(2)).sum().backward()
    first.step(), first.zero_grad()
    dcp.save(states.get_optimizer_state_dict(model, first, **options), checkpoint_id=tmp_path)
    dcp.load(
        state := states.get_optimizer_state_dict(model, resumed, **options), checkpoint_id=tmp_path
    )
    states.set_optimizer_state_dict(model, resumed, state, **options)
    torch.testing.assert_close(resumed.state_dict()["state"], first.state_dict()["state"])
    assert resumed.param_groups[0]["max_grad_norm"] == 3


def test_unwrap_goes_through_any_wrappers_but_not_into_a_helper():
    class Forwarding:
        def __init__(self, inner):
            self._held = inner

        def __getattr__(self, name):
            return getattr(self._held, name)

    wrapper = TwoPass([nn.Parameter(torch.zeros(4))], lr=1.0)
    wrapper.inner.helper = two_groups()
    assert unwrap(Forwarding(Forwarding(wrapper))) is unwrap(wrapper.inner) is wrapper.inner
    with pytest.raises(TypeError, match="Linear is not an optimizer"):
        unwrap(nn.Linear(1, 1))


def test_the_argument_replaces_the_limit_that_reused_groups_bring_along():
    groups = [{"params": [nn.Parameter(torch.zeros(4))]}]
    assert [length_of_a_step(SGD(groups, 1.0, max_grad_norm=limit)) for limit in (1, 5)] == [1, 5]


def test_a_subclass_may_set_the_options_on_its_class_or_before_the_constructor():
    class Careful(SGD):
        skip_nonfinite = True

        def __init__(self, params):
            self.max_grad_norm = 2
            own = {"max_grad_norm": self.max_grad_norm, "skip_nonfinite": self.skip_nonfinite}
            super().__init__(params, 1.0, **own)

    optimizer = Careful([nn.Parameter(torch.zeros(4))])
    assert length_of_a_step(optimizer) == 2 and length_of_a_step(optimizer, torch.nan) == 0
