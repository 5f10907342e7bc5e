"""Parameters that are infinite, idle, moved, sparse, fake or very old."""

import copy
import gc
import weakref

import emulation
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from optimizers import CONFIGURATIONS, Pair, everything_in, parameters
from support import same_bits, snapshot, unchanged
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import torchfast
from torchfast.optim import SGD, AdamW, Lion


@pytest.mark.parametrize("kind", [AdamW, Lion])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("decay", [0.1, torch.tensor(0.1), torch.tensor(0.0)], ids=str)
def test_a_decoupled_decay_keeps_infinite_weights(device, kind, dtype, decay):
    weight = nn.Parameter(torch.tensor([1, -torch.inf, torch.inf], dtype=dtype, device=device))
    weight.grad, optimizer = torch.zeros_like(weight), kind([weight], 0.5, weight_decay=decay)
    optimizer.step()
    expected = [pytest.approx(1 - float(decay) / 2, abs=0.01), -torch.inf, torch.inf]
    assert weight.tolist() == expected


IDLE = {
    "offloaded": lambda p, state: setattr(p, "data", p.new_empty(0)),
    "freed": lambda p, state: p.untyped_storage().resize_(0),
    "expanded": lambda p, state: setattr(p, "data", p.data[:1].expand(3)),
    "with an offloaded state": lambda p, state: state.update(
        {k: v.to("meta") for k, v in state.items()}
    ),
    "with half a state": lambda p, state: state and state.popitem(),
}


@pytest.mark.parametrize("name", ["AdamW", "SGD", "SGD, dampened"])
@pytest.mark.parametrize("how", IDLE)
def test_a_parameter_without_a_gradient_is_neither_checked_nor_changed(device, name, how):
    (pair := Pair(name, parameters(device, shapes=[(3,), (3,)]), 1)).step()
    idle, state = pair.ours[1], pair.optimizer.state.get(pair.ours[1], {})
    values, kept = idle.detach().clone(), dict(state)
    IDLE[how](idle, state)
    left = dict(state)
    pair.step(2, without=[1])
    assert all(state[key] is left[key] for key in left) and state.keys() == left.keys()
    idle.data = values
    state.update(kept)
    pair.step()
    pair.check()


@pytest.mark.parametrize("kind", [SGD, AdamW, Lion])
def test_a_lazy_layer_joins_when_it_has_run(device, kind):
    model = nn.ModuleList(nn.LazyLinear(1, bias=False, device=device) for _ in range(2))
    optimizer = kind(model.parameters(), 0.5, weight_decay=0, max_grad_norm=9)
    for layer in model:
        optimizer.zero_grad()
        layer(torch.ones(1, device=device)).backward()
        before = layer.weight.item()
        optimizer.step()
        assert layer.weight.item() == pytest.approx(before - 0.5, abs=1e-6)


@given(
    name=st.sampled_from(list(CONFIGURATIONS)),
    steps=st.lists(st.tuples(*[st.sets(st.integers(0, 3))] * 2), min_size=1, max_size=5),
)
def test_first_gradients_and_moved_weights_in_any_order_keep_both_plans(device, name, steps):
    pair = Pair(name, parameters(device, shapes=[(9,), (2, 5), (9,), (1,)]), 1)
    model = nn.ParameterList(pair.ours)
    ema, by_hand = (torchfast.ModelEMA(model, 0.5, tau=0) for _ in range(2))
    ema.attach(pair.optimizer)
    plans = set()
    for without, moved in steps:
        for i in moved:
            for weight in (pair.ours[i], pair.theirs[i]):
                weight.data = weight.data.clamp(-1, 1)
        pair.step(without=without)
        by_hand.update()
        plans.add(pair.optimizer._stepper.cache)
        if torchfast.backend(device) == "native":
            plans.add(ema._engine.cache)
    pair.check()
    assert len(plans) <= 2 and unchanged(ema.ema, snapshot(by_hand.ema))


def test_moved_weights_need_no_wait(emulated):
    pair = Pair("AdamW", parameters(emulated), 1)
    torchfast.ModelEMA(nn.ParameterList(pair.ours)).attach(pair.optimizer)
    pair.step()
    pair.ours[2].data = pair.ours[2].data.clone()
    with emulation.no_waits(emulated):
        pair.optimizer.step()


def test_weights_that_move_onto_others_are_stepped_one_after_the_other(device):
    first, second = ours = [nn.Parameter(torch.zeros(70_000, device=device)) for _ in range(2)]
    first.grad, second.grad = torch.ones_like(first), torch.ones_like(second)
    (optimizer := SGD(ours, lr=1)).step()
    second.data = first.data
    optimizer.step()
    assert (first == -3).all() and len(optimizer._stepper.cache.kernels.rest) == 2


def test_a_replaced_parameter_is_freed_with_its_state(device):
    pair, seen = Pair("SGD, dampened", parameters(device, shapes=[(9,)])), []
    held = pair.optimizer.param_groups[0]["params"]
    for _ in range(3):
        pair.optimizer.state.pop(held[0], None)
        held[0] = nn.Parameter(torch.zeros(9, device=device))
        held[0].grad = torch.ones_like(held[0])
        pair.optimizer.step()
        seen += [weakref.ref(t) for t in (held[0], *pair.optimizer.state[held[0]].values())]
    gc.collect()
    assert [each() is not None for each in seen] == [False] * 4 + [True] * 2


@pytest.mark.parametrize("skips", [1, 2])
def test_the_first_gradient_after_skipped_steps_is_not_dampened_in_a_pruned_state(device, skips):
    weight = nn.Parameter(torch.zeros(4, device=device))
    optimizer = SGD([weight], 1.0, momentum=0.5, dampening=0.5, skip_nonfinite=True)
    for value in [torch.inf] * skips + [1, 1]:
        weight.grad = torch.full_like(weight, value)
        optimizer.step()
        weight.grad, weight.data = None, weight.data[1:] if len(weight) > 1 else weight.data
        state = optimizer.state[weight]
        optimizer.state[weight] = {
            k: v[: len(weight)] if v.ndim else v + 0 for k, v in state.items()
        }
    assert weight.tolist() == [-2]


@pytest.mark.parametrize("kind", [SGD, AdamW])
def test_rounding_stays_random_where_a_float32_count_would_stop(device, kind):
    weight = nn.Parameter(torch.ones(4096, dtype=torch.bfloat16, device=device))
    weight.grad, optimizer = torch.ones_like(weight), kind([weight], 1e-4, weight_decay=0)
    optimizer.step()
    for key, value in optimizer.state[weight].items():
        value.fill_(2**24 - 2 if key == "step" else 1)
    twin = copy.deepcopy(optimizer)
    [other] = twin.param_groups[0]["params"]
    other.grad = weight.grad
    for _ in range(300):
        optimizer.step()
        with torchfast.use_backend("torch"):
            twin.step()
    assert (weight == 1).float().mean() < 0.01 and weight.min() > 0.9
    assert (weight != other).float().mean() < 1e-2


@pytest.mark.parametrize("name", CONFIGURATIONS)
@pytest.mark.parametrize("place", ["cpu", "cuda", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_on_tensors_without_values_makes_the_state_of_a_real_one(name, place, dtype):
    def shapes_of_the_state(device):
        kind, options = CONFIGURATIONS[name]
        weight = nn.Parameter(torch.empty(4, 3, dtype=dtype, device=device))
        weight.grad = torch.zeros_like(weight)
        optimizer = getattr(torchfast.optim, kind)(
            [weight], **options, max_grad_norm=1, skip_nonfinite=True
        )
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        assert optimizer.grad_norm.device == weight.device
        return {k: (v.shape, v.dtype) for k, v in optimizer.state[weight].items()}

    if place == "cuda" and not torch.backends.cuda.is_built():
        pytest.skip("torch without CUDA cannot index a fake CUDA tensor")
    with torch.device("cpu") if place == "meta" else FakeTensorMode():
        found = shapes_of_the_state(place)
    assert found == shapes_of_the_state("cpu")


def test_the_default_device_does_not_matter(device):
    pair = Pair("SGD, dampened", parameters(device, torch.bfloat16) + parameters(device), 1, True)
    model = nn.ParameterList(pair.ours)
    model.register_buffer("count", torch.arange(3, device=device))
    twin = copy.deepcopy(pair.optimizer)
    pair.draw()
    with torch.device("meta"):
        ema = torchfast.ModelEMA(model, 0, tau=0).attach(pair.optimizer)
        pair.optimizer.step()
    for own, original in zip(twin.param_groups[0]["params"], pair.ours, strict=True):
        own.grad = original.grad
    twin.step()
    assert all(map(same_bits, everything_in(pair.optimizer), everything_in(twin)))
    assert all(torch.equal(a, b.float()) for a, b in zip(ema.ema, model, strict=True))


@given(
    name=st.sampled_from(["SGD", "SGD, nesterov", "SGD, dampened"]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    is_transposed=st.booleans(),
    steps=st.lists(
        st.sampled_from(["rows", "rows", "elements", "dense", "skip", "load"]), max_size=5
    ),
)
def test_sparse_gradients_give_the_bits_of_dense_ones(device, name, dtype, is_transposed, steps):
    values = torch.randn(9, 9, device=device).to(dtype)
    sparse, dense = (
        Pair(
            name,
            [nn.Parameter((values.t() if is_transposed else values).clone())],
            None,
            True,
            weight_decay=0,
        )
        for _ in range(2)
    )
    for kind in steps:
        gradient = torch.randn_like(dense.ours[0]) * (torch.rand(9, 1, device=device) < 0.3)
        gradient[0, 0] = torch.inf if kind == "skip" else 1
        dense.ours[0].grad = gradient
        rank = 1 + (kind == "elements")
        sparse.ours[0].grad = gradient if kind == "dense" else gradient.to_sparse(rank)
        if kind == "load":
            sparse.optimizer.load_state_dict(copy.deepcopy(sparse.optimizer.state_dict()))
        sparse.optimizer.step(), dense.optimizer.step()
    found, expected = ([*p.ours, p.optimizer.state_dict()["state"]] for p in (sparse, dense))
    # For float32, torch's fused operator on the dense side may fuse a multiply and an add.
    is_exact = dtype.itemsize == 2 or torchfast.backend(device) == "native"
    torch.testing.assert_close(found, expected, **({"rtol": 0, "atol": 0} if is_exact else {}))


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_sparse_gradient_allocates_only_for_its_rows(momentum, dtype):
    table = nn.Embedding(100_000, 8, sparse=True, dtype=dtype)
    optimizer = SGD(table.parameters(), 0.1, momentum, max_grad_norm=1)
    table(torch.tensor([5, 70_000, 5])).sum().backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step(), optimizer.step()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4096
