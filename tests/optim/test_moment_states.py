"""States with narrow moments: saving, converting, editing and sharding them."""

import copy
import io
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from optimizers import NARROW, everything_in, parameters
from support import ROOT, in_ranks, same_bits
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from torchfast.common import _sharding
from torchfast.ops.optim.moments import PACKED_KEY
from torchfast.optim import SGD, AdamW, Lion

each_format = pytest.mark.parametrize("moments", NARROW)


def train(optimizer, steps=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for weight in (p for group in optimizer.param_groups for p in group["params"]):
            weight.grad = torch.randn(weight.shape, generator=generator).to(weight)
        optimizer.step()
    return optimizer


def make(weights, moments):
    return torch.optim.AdamW(weights) if moments == "torch" else AdamW(weights, moments=moments)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [AdamW, Lion, lambda w, **o: SGD(w, momentum=0.9, **o)])
def test_a_resume_is_bit_for_bit(device, kind, moments, dtype):
    weights = parameters(device, dtype)
    first = train(kind(weights, moments=moments))
    resumed = kind(copy.deepcopy(weights), moments=moments)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    others = resumed, pickle.loads(pickle.dumps(first))
    expected = everything_in(train(first, seed=1))
    for other in others:
        assert all(map(same_bits, everything_in(train(other, seed=1)), expected))


@pytest.mark.parametrize(
    ("old", "new"), list(itertools.product(["torch", "float32", *NARROW], ["float32", *NARROW]))
)
def test_any_state_loads_into_any_format_and_the_constructors_choice_holds(device, old, new):
    weights = parameters(device)
    source, target = train(make(weights, old)), make(weights, new)
    groups = copy.deepcopy([group.get("moments") for group in target.param_groups])
    target.load_state_dict(through_a_file(source.state_dict()))
    assert [group.get("moments") for group in target.param_groups] == groups
    assert (
        sum(t.itemsize for t in target.state[weights[-1]].values() if t.ndim)
        == {
            "float32": 8,
            "bfloat16": 4,
            "packed": 2,
        }[new]
    )
    expected = source.state_dict() if old == "torch" else source.state_dict_for_torch()
    is_exact = new in ("float32", old) or old == "packed"
    rtol = 0 if is_exact else 2**-8 if new == "bfloat16" else 0.13
    found, expected = target.state_dict_for_torch()["state"][5], expected["state"][5]
    for key, atol in (
        ("exp_avg", rtol * expected["exp_avg_sq"].max() ** 0.5 / 16),
        ("exp_avg_sq", 0),
    ):
        pair = (each[key].cpu().float() for each in (found, expected))
        torch.testing.assert_close(*pair, rtol=rtol, atol=float(atol))
    assert train(target).state[weights[-1]]["step"] == 6


def test_a_groups_format_may_change_between_steps(device):
    weights = parameters(device)
    optimizer = train(AdamW(weights))
    for name in ("packed", "bfloat16", "packed", "float32"):
        loaded = AdamW(copy.deepcopy(weights), moments=name)
        loaded.load_state_dict(through_a_file(optimizer.state_dict()))
        optimizer.param_groups[0]["moments"] = name
        found, expected = (train(each).state_dict()["state"] for each in (optimizer, loaded))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_torchs_class_goes_on_from_the_state_for_it_and_fails_on_a_packed_one():
    ours = train(AdamW(weights := parameters("cpu"), moments="packed"))
    theirs = torch.optim.AdamW(copies := copy.deepcopy(weights))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    with pytest.raises(KeyError, match="exp_avg"):
        train(theirs)
    theirs.load_state_dict(through_a_file(ours.state_dict_for_torch()))
    train(ours, 1), train(theirs, 1)
    torch.testing.assert_close(weights, copies)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda words: {PACKED_KEY: words.half()}, "was cast to torch.float16"),
        (lambda words: {PACKED_KEY: words[1:]}, "of shape"),
        (lambda words: {"packed_moments_v2": words}, "newer version of torchfast"),
        (lambda words: {PACKED_KEY: words, "exp_avg": words}, "has both"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, message):
    optimizer = train(AdamW(parameters("cpu"), moments="packed"))
    saved = through_a_file(optimizer.state_dict())
    saved["state"][5].update(damage(saved["state"][5].pop(PACKED_KEY)))
    before = everything_in(train(optimizer))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert all(map(same_bits, everything_in(optimizer), before))


def test_moments_under_torchs_keys_replace_packed_ones(device):
    [weight] = weights = parameters(device, shapes=[(50,)])
    assigned, zeroed = (
        train(AdamW(each, moments="packed")) for each in (weights, copy.deepcopy(weights))
    )
    assigned.state[weight].update(exp_avg=0 * weight.detach(), exp_avg_sq=0 * weight.detach().abs())
    next(iter(zeroed.state.values()))[PACKED_KEY].zero_()
    assert all(map(torch.equal, everything_in(train(assigned)), everything_in(train(zeroed))))


def test_converting_includes_parameters_that_have_no_gradient():
    optimizer = train(AdamW(parameters("cpu", shapes=[(), (3, 600_000)])))
    optimizer.zero_grad()
    expected = optimizer.state_dict()["state"][1]["exp_avg_sq"]
    optimizer.convert_moments("packed")
    assert [set(state) for state in optimizer.state.values()] == [{"step", PACKED_KEY}] * 2
    found = optimizer.state_dict_for_torch()["state"][1]["exp_avg_sq"]
    torch.testing.assert_close(found.float(), expected, rtol=0.13, atol=0)


def test_a_subclass_finds_the_moments_while_its_state_is_set():
    class Migrating(AdamW):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.dtypes = {each["exp_avg"].dtype for each in self.state.values()}

    weights = parameters("cpu", torch.bfloat16)
    (optimizer := Migrating(weights)).load_state_dict(train(make(weights, "torch")).state_dict())
    assert optimizer.dtypes == {torch.float32}


def test_lion_refuses_a_packed_state_of_adam():
    saved = train(AdamW(weights := parameters("cpu"), moments="packed")).state_dict()
    with pytest.raises(ValueError, match="one of Adam"):
        Lion(weights).load_state_dict(saved)


@each_format
def test_rows_can_be_pruned_and_added_and_zeros_are_a_fresh_state(device, moments):
    """As Gaussian splatting does it. Its zeros are float32, which promotes the whole tensor."""
    [old] = parameters(device, shapes=[(6, 50)])
    optimizer, kept = train(AdamW([old], moments=moments)), [4, 0, 3]
    exact = AdamW([reference := copy.deepcopy(old)])
    exact.load_state_dict(through_a_file(optimizer.state_dict()))
    grown = []
    for each, weight in ((optimizer, old), (exact, reference)):
        state, zeros = each.state.pop(weight), torch.zeros(2, 50, device=device)
        grown.append(nn.Parameter(torch.cat([weight[kept], zeros])))
        each.param_groups[0]["params"] = grown[-1:]
        each.state[grown[-1]] = {
            key: torch.cat([value[kept], zeros]) if value.ndim else value
            for key, value in state.items()
        }
        train(each, 1)
    torch.testing.assert_close(*grown, rtol=1e-6, atol=1e-9)
    assert {t.dtype for t in optimizer.state[grown[0]].values() if t.ndim} == {torch.bfloat16}


class PeakOfWideTensors(TorchDispatchMode):
    """The most elements that tensors of 4 bytes or more, made under this mode, held at a time."""

    def __init__(self):
        super().__init__()
        self.peak, self._made = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = [each.untyped_storage() for each in args if isinstance(each, torch.Tensor)]
        if isinstance(result, torch.Tensor) and result.itemsize >= 4:
            if (storage := result.untyped_storage()) not in given:
                reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
                self._made[reference] = result.numel()
            self._made = {each: size for each, size in self._made.items() if not each.expired()}
            self.peak = max(self.peak, sum(self._made.values()))
        return result


@each_format
def test_nothing_makes_float32_moments_for_the_whole_model(device, moments):
    weights = parameters(device, shapes=[(1000,)] * 60)
    saved = [train(make(weights, name), 1).state_dict() for name in ("torch", *NARROW)]
    optimizer = AdamW(weights, moments=moments, max_grad_norm=1)
    with PeakOfWideTensors() as memory:
        optimizer.step()
        for state in saved:
            optimizer.load_state_dict(state)
        optimizer.state_dict(), optimizer.state_dict_for_torch()
    assert 0 < memory.peak < 30 * 1000


def test_the_first_version_of_the_packed_format_still_loads():
    """The file has a state, and the moments that it meant when it was saved."""
    saved = torch.load(ROOT / "tests/saved/packed-moments-1.pt", weights_only=True)
    optimizer = AdamW([weight := nn.Parameter(torch.zeros(96))])
    optimizer.load_state_dict(saved["state"])
    for key in ("exp_avg", "exp_avg_sq"):
        assert same_bits(optimizer.state[weight][key], saved[key])


def network(moments, mesh=None):
    """Seven rows divide unevenly, and one row leaves a rank with nothing."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
    if mesh:
        fully_shard(model, mesh=mesh)
    return model, AdamW(model.parameters(), 0.01, max_grad_norm=1, moments=moments)


def fit(model, optimizer, steps, seed=0):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 5, generator=torch.Generator().manual_seed(seed))).sum().backward()
        optimizer.step()


def whole_state(optimizer):
    state = optimizer.state_dict_for_torch()["state"]
    return {i: {k: _sharding.whole(v) for k, v in each.items()} for i, each in state.items()}


def load_from(folder, model, optimizer, **options):
    options = states.StateDictOptions(**options)
    saved = dict(enumerate(states.get_state_dict(model, optimizer, options=options)))
    dcp.load(saved, checkpoint_id=folder)
    states.set_state_dict(
        model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1], options=options
    )


def on_each_rank(folder):
    mesh, exactly = init_device_mesh("cpu", (2,)), {"rtol": 0, "atol": 0}
    for moments in NARROW:
        model, optimizer = network(moments)
        fit(nn.parallel.DistributedDataParallel(model), optimizer, 3, seed=dist.get_rank())
        dist.all_gather_object(replicas := [None, None], everything_in(optimizer))
        assert all(map(same_bits, *replicas))

        run, resumed, gathered, wide = (network(m, mesh) for m in (*[moments] * 3, "float32"))
        fit(*run, 3), fit(*wide, 3)
        for found, expected in zip(run[0].parameters(), wide[0].parameters(), strict=True):
            torch.testing.assert_close(
                found.full_tensor(), expected.full_tensor(), atol=3e-3, rtol=0
            )
        dcp.save(dict(enumerate(states.get_state_dict(*run))), checkpoint_id=folder / moments)
        torch.save(whole_state(run[1]), folder / f"{moments}{dist.get_rank()}.pt")

        options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        whole = states.get_optimizer_state_dict(*run, options=options)
        states.set_optimizer_state_dict(*gathered, whole, options=options)
        torch.testing.assert_close(whole_state(gathered[1]), whole_state(run[1]), **exactly)
        wide[1].load_state_dict(run[1].state_dict())
        gathered[1].load_state_dict(wide[1].state_dict())
        torch.testing.assert_close(whole_state(gathered[1]), whole_state(run[1]), **exactly)

        load_from(folder / moments, *resumed)
        fit(*run, 2), fit(*resumed, 2)
        local = [map(_sharding.local, everything_in(each[1])) for each in (run, resumed)]
        assert all(map(same_bits, *local))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_agree_and_their_checkpoint_loads_into_one_process(tmp_path):
    in_ranks(2, on_each_rank, tmp_path)
    for moments in NARROW:
        load_from(tmp_path / moments, *(alone := network(moments)))
        expected = torch.load(tmp_path / f"{moments}0.pt")
        torch.testing.assert_close(whole_state(alone[1]), expected, rtol=0, atol=0)


@each_format
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_flat_form_of_a_distributed_checkpoint_loads(tmp_path, moments):
    fit(*(run := network(moments)), 2)
    options = states.StateDictOptions(flatten_optimizer_state_dict=True)
    dcp.save(dict(enumerate(states.get_state_dict(*run, options=options))), checkpoint_id=tmp_path)
    load_from(tmp_path, *(resumed := network(moments)), flatten_optimizer_state_dict=True)
    fit(*run, 1), fit(*resumed, 1)
    assert all(map(same_bits, everything_in(run[1]), everything_in(resumed[1])))


def test_a_full_state_dict_converts_and_torchs_class_does_not_misread_it():
    options, exactly = states.StateDictOptions(full_state_dict=True), {"rtol": 0, "atol": 0}
    fit(*(packed := network("packed")), 3)
    source = packed
    for target in (network("float32"), network("packed")):
        saved = states.get_optimizer_state_dict(*source, options=options)
        states.set_optimizer_state_dict(*target, saved, options=options)
        torch.testing.assert_close(
            whole_state(target[1]), whole_state(packed[1]), **exactly, check_dtype=False
        )
        source = target
    (theirs := torch.optim.AdamW(packed[0].parameters())).zero_grad()
    saved = states.get_optimizer_state_dict(*packed, options=options)
    states.set_optimizer_state_dict(packed[0], theirs, saved, options=options)
    with pytest.raises(AttributeError):
        fit(packed[0], theirs, 1)
