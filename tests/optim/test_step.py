"""The step against torch's optimizers in float64."""

import inspect
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from optimizers import CONFIGURATIONS, Pair, everything_in, parameters, widened
from support import FLOATS, Wrapped, same_bits
from torch import nn

import torchfast
from torchfast.ops import backends
from torchfast.ops.optim.record import NORM

each_configuration = pytest.mark.parametrize("name", CONFIGURATIONS)
each_kind = pytest.mark.parametrize("name", ["AdamW", "SGD, nesterov"])


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD"])
def test_the_arguments_and_defaults_are_torchs(kind):
    ours, theirs = (getattr(package, kind) for package in (torchfast.optim, torch.optim))
    found, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(c).parameters.values()]
        for c in (ours, theirs)
    )
    assert issubclass(ours, theirs) and found[: len(expected)] == expected
    assert ours(parameters("cpu")).defaults == theirs(parameters("cpu")).defaults


@each_configuration
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_a_long_run_with_clipping_and_missing_gradients(device, name, dtype, tolerance):
    pair = Pair(name, parameters(device, dtype), max_grad_norm=60)
    for step in range(200 if dtype == torch.float32 else 20):
        pair.step(scale=0.5 + step % 3 / 2, without={step % 9, 3 if step < 5 else None})
        norm = widened(pair.optimizer.grad_norm)
        torch.testing.assert_close(norm, pair.norm, rtol=tolerance, atol=0)
    pair.check(tolerance)


@each_kind
def test_all_dtypes_and_sizes_in_one_optimizer(device, name):
    """More parameters and groups than one launch takes, at odd addresses."""
    sizes = [1, 3, 255, 1025, 4096, 4097, 70_001, *[2] * 450]
    cases = [(torch.float32, n) for n in sizes] + list(itertools.product(FLOATS, sizes[:6]))
    ours = [nn.Parameter(torch.randn(n + 1, device=device).to(t)[n % 2 :][:n]) for t, n in cases]
    pair = Pair(
        name, ours, 10, group=lambda all: [{"params": all[i::30], "lr": i / 99} for i in range(30)]
    )
    pair.step()
    for found, expected in zip(ours, pair.theirs, strict=True):
        rounding = max(torch.finfo(found.dtype).eps, 1e-6)
        torch.testing.assert_close(widened(found), expected.detach(), rtol=rounding, atol=1e-6)


@each_kind
def test_ordinary_parameters_are_not_left_to_torch(device, name):
    ours = [p for dtype in FLOATS for p in parameters(device, dtype)]
    ours.append(nn.Parameter(ours[4].detach().contiguous(memory_format=torch.channels_last)))
    pair = Pair(name, ours, 1)
    pair.step()
    assert (pair.optimizer._stepper.cache.kernels._by_torch is None) == (
        torchfast.backend(device) == "native"
    )


VIEWS = {
    "whole": lambda base: base[:24].view(2, 3, 4),
    "offset": lambda base: base[5:29].view(2, 3, 4),
    "permuted": lambda base: base[:24].view(4, 2, 3).permute(1, 2, 0),
    "strided": lambda base: base[::2].view(2, 3, 4),
}
GRADIENTS = VIEWS | {
    "expanded": lambda base: base[:4].expand(2, 3, 4),
    "negated": lambda base: torch._neg_view(base[:24].view(2, 3, 4)),
    "none": lambda base: None,
}


@given(
    name=st.sampled_from(list(CONFIGURATIONS)),
    layouts=st.tuples(*[st.sampled_from(list(VIEWS))] * 2),
    steps=st.lists(st.tuples(*[st.sampled_from(list(GRADIENTS))] * 2), min_size=1, max_size=4),
    limit=st.sampled_from([None, 1.0]),
)
def test_any_layouts_of_weights_and_gradients(device, name, layouts, steps, limit):
    pair = Pair(
        name, [nn.Parameter(VIEWS[v](torch.randn(48, device=device))) for v in layouts], limit
    )
    for views in steps:
        for parameter, view in zip(pair.ours, views, strict=True):
            parameter.grad = GRADIENTS[view](torch.randn(48, device=device))
        before = [None if p.grad is None else p.grad.clone() for p in pair.ours]
        pair.step_with_these_gradients()
        torch.testing.assert_close([p.grad for p in pair.ours], before, rtol=0, atol=0)
    pair.check()


@each_configuration
def test_complex_parameters_share_the_clipping(device, name):
    pair = Pair(name, parameters(device, torch.complex64, [(5,)]) + parameters(device), 1)
    pair.step(3)
    pair.check()


@pytest.mark.parametrize("name", ["SGD", "SGD, nesterov", "SGD, dampened"])
def test_sparse_gradients_share_the_clipping(device, name):
    pair = Pair(name, parameters(device, shapes=[(9, 4), (5,)]), 1)
    for _ in range(3):
        pair.draw(without=[0])
        rows = torch.tensor([1, 7, 1], device=device)
        nn.functional.embedding(rows, pair.ours[0], sparse=True).square().sum().backward()
        pair.step_with_these_gradients()
    pair.check()


@each_kind
def test_a_tensor_subclass_shares_the_clipping(device, name):
    pair = Pair(name, parameters(device, shapes=[(5,), (6,)]), 1)
    wrapped = Wrapped(pair.ours[0].detach())
    pair.optimizer.param_groups[0]["params"][0] = wrapped
    for _ in range(3):
        pair.draw()
        wrapped.grad = Wrapped(pair.ours[0].grad)
        pair.step_with_these_gradients()
    torch.testing.assert_close(widened(pair.ours[0]), pair.theirs[0].detach(), rtol=1e-5, atol=1e-5)


def test_parameters_that_share_memory_are_stepped_one_after_the_other(device):
    first = nn.Parameter(torch.zeros(70_000, device=device))
    second = nn.Parameter(first.detach()[1:])
    first.grad, second.grad = torch.ones_like(first), torch.ones_like(second)
    torchfast.optim.SGD([first, second], lr=1).step()
    assert first[0] == -1 and (first[1:] == -2).all()


@each_kind
def test_groups_schedulers_and_tensor_hyperparameters(device, name):
    def group(all):
        return [{"params": all[:2], "weight_decay": 0}, {"params": []}, {"params": all[2:4]}]

    pair = Pair(name, parameters(device), group=group)
    both = (pair.optimizer, pair.ours), (pair.reference, pair.theirs)
    cycles = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=9) for each, _ in both]
    for _ in range(6):
        pair.step()
        for cycle in cycles:
            cycle.step()
    rates = [torch.tensor(0.5, device=all[0].device, dtype=all[0].dtype) for _, all in both]
    for (each, all), lr in zip(both, rates, strict=True):
        each.add_param_group({"params": all[4:], "lr": lr})
        if name == "AdamW":
            each.param_groups[0]["betas"] = torch.tensor(0.5), torch.tensor(0.75)
    for _ in range(2):
        pair.step()
        for lr in rates:
            lr /= 2
    pair.check()


def test_a_momentum_that_is_scheduled_through_zero(device):
    pair = Pair("SGD, dampened", parameters(device))
    for momentum in (0, 0.5, 0.9, 0, 0.9):
        for each in (pair.optimizer, pair.reference):
            each.param_groups[0]["momentum"] = momentum
        pair.step()
    pair.check()


def test_closures_and_hooks_run_once(device):
    [weight], calls = parameters(device, shapes=[(3,)]), []
    torch.optim.SGD([weight])  # makes torch wrap the base class's step too
    for differentiable in (False, True):
        own = weight.clone().detach().requires_grad_().clone() if differentiable else weight
        if differentiable:
            own.retain_grad()
        optimizer = torchfast.optim.SGD([own], 0.25, differentiable=differentiable)
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        expected = own.detach() / 2

        def closure(own=own):
            own.square().sum().backward(retain_graph=True)
            return "the loss"

        with torch.no_grad():
            assert optimizer.step(closure) == "the loss"
        torch.testing.assert_close(own.detach(), expected)
    assert calls == ["before", "after"] * 2


EDITS = {
    "data": lambda p, state: setattr(p, "data", p.data * 2),
    "layout": lambda p, state: setattr(p, "data", p.data.to(memory_format=torch.channels_last)),
    "dtype": lambda p, state: setattr(p, "data", p.data.double()),
    "moments": lambda p, state: state[p].update({k: v * 2 for k, v in state[p].items()}),
    "moments' data": lambda p, state: [setattr(v, "data", v * 2) for v in state[p].values()],
    "own state": lambda p, state: state.update({p: {k: v.clone() for k, v in state[p].items()}}),
    "forget one": lambda p, state: state.pop(p, None),
    "forget all": lambda p, state: state.clear(),
    "freeze": lambda p, state: p.requires_grad_(not p.requires_grad),
}


@given(
    name=st.sampled_from(["AdamW", "SGD, dampened"]),
    edits=st.lists(st.sampled_from(list(EDITS)), min_size=1, max_size=4),
)
def test_the_step_after_any_series_of_edits_is_right(device, name, edits):
    pair = Pair(name, parameters(device, shapes=[(4, 3, 3, 3), (5,)]), 1)
    for edit in edits:
        pair.step()
        pair.optimizer.zero_grad()
        EDITS[edit](pair.ours[0], pair.optimizer.state)
        EDITS[edit](pair.theirs[0], pair.reference.state)
    pair.step(2)
    pair.check(1e-4)


@each_kind
def test_a_steady_step_keeps_its_plan_and_allocates_nothing_large(device, name):
    pair = Pair(name, parameters(device, shapes=[(300, 300), (9,)]), 1)
    pair.step()
    plan = pair.optimizer._stepper.cache
    pair.draw(without=[1])
    pair.optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        pair.optimizer.step()
    assert (
        max(e.self_cpu_memory_usage + e.self_device_memory_usage for e in profile.events()) < 4096
    )
    assert pair.optimizer._stepper.cache is plan


def test_backward_notices_the_step_of_exactly_the_parameters_with_gradients(device):
    stepped, spared = ours = parameters(device, shapes=[(3,), (3,)])
    (pair := Pair("AdamW", ours)).step()
    losses = [(p * p).sum() for p in (stepped, spared)]
    pair.step(without=[1])
    losses[1].backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[0].backward()


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_small_steps_of_bfloat16_weights_are_not_lost(device, kind):
    weight = nn.Parameter(torch.ones(2000, dtype=torch.bfloat16, device=device))
    weight.grad, random_state = torch.ones_like(weight), torch.get_rng_state()
    optimizer = getattr(torchfast.optim, kind)([weight], 1e-4, weight_decay=0)
    for _ in range(1000):
        optimizer.step()
    assert weight.double().mean().item() == pytest.approx(0.9, abs=2e-3)
    assert torch.equal(random_state, torch.get_rng_state())


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_get_float32_moments_and_the_twins_rounding(device, name, dtype):
    ours = parameters(device, dtype, [(9001,), (4, 3, 3, 3)])
    ours[1].data = ours[1].data.to(memory_format=torch.channels_last)
    pair, twin = Pair(name, ours), Pair(name, [nn.Parameter(p.detach().clone()) for p in ours])
    pair.step()
    for a, b in zip(pair.ours, twin.ours, strict=True):
        b.grad = a.grad
    with torchfast.use_backend("torch"):
        twin.optimizer.step()
    for a, b, exact in zip(pair.ours, twin.ours, pair.theirs, strict=True):
        assert (a != b).float().mean() < 1e-3  # torch's square root may differ in its last bit
        for key, moment in pair.reference.state[exact].items():
            found = pair.optimizer.state[a][key]
            torch.testing.assert_close(found.cpu(), moment.float())


@pytest.mark.parametrize("value", [1e-30, 1e25])
def test_the_native_norm_neither_underflows_nor_overflows(device, value):
    if torchfast.backend(device) != "native":
        pytest.skip("torch's norm does")
    (pair := Pair("SGD", parameters(device), 1)).step(scale=value)
    torch.testing.assert_close(widened(pair.optimizer.grad_norm), pair.norm, rtol=1e-6, atol=0)


def test_the_norm_is_the_same_bits_at_any_address(device):
    [weight], values = parameters(device, shapes=[(50_001,)]), torch.randn(50_001, device=device)
    optimizer, norms = torchfast.optim.SGD([weight], max_grad_norm=torch.inf), []
    for offset in range(5):
        weight.grad = torch.empty(50_001 + offset, device=device)[offset:].copy_(values)
        optimizer.step()
        norms.append(optimizer._stepper.record[NORM].item())
    assert len(set(norms)) == 1


def test_every_instruction_set_and_thread_count_gives_the_same_bits():
    module, threads, results = backends.load_cpu().module, torch.get_num_threads(), []
    try:
        for isa, count in itertools.product(module.available_isas(), (1, 3)):
            module.set_isa(isa)
            torch.set_num_threads(count)
            torch.manual_seed(0)
            pair = Pair("AdamW", [parameters("cpu", t, [(200_001,)])[0] for t in FLOATS], 1)
            pair.draw()
            with torchfast.use_backend("native"):
                pair.optimizer.step()
            results.append([*everything_in(pair.optimizer), pair.optimizer.grad_norm])
    finally:
        module.set_isa(module.available_isas()[-1])
        torch.set_num_threads(threads)
    assert all(all(map(same_bits, result, results[0])) for result in results)


def test_each_norm_is_a_tensor_of_its_own_and_none_without_clipping(device):
    pair, norms = Pair("SGD", parameters(device), 1), []
    assert pair.optimizer.grad_norm is None
    for scale in (1, 100):
        pair.step(scale=scale)
        norms.append(pair.optimizer.grad_norm)
    assert norms[0] < norms[1] / 50 and norms[0].device == device
    pair.optimizer.max_grad_norm = None
    pair.step()
    assert pair.optimizer.grad_norm is None


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_step_inside_a_compiled_function(device):
    pair = Pair("AdamW", parameters(device), 1)
    ema = torchfast.ModelEMA(nn.ParameterList(pair.ours), 0, tau=0).attach(pair.optimizer)
    compiled = torch.compile(lambda: pair.optimizer.step(), backend="eager")
    with mock.patch.object(
        pair, "step_with_these_gradients", lambda: (pair.step_reference(), compiled())
    ):
        pair.step(3)
    pair.check()
    assert ema.updates == 3 and all(map(torch.equal, ema.ema, pair.ours))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda o, p: o.state[p].update(exp_avg=torch.zeros(2)),
            r"exp_avg of b is .* shape \(2,\)",
        ),
        (lambda o, p: o.state[p].pop("exp_avg_sq"), "the state of b lacks exp_avg_sq"),
        (lambda o, p: o.state[p].update(step="1"), "step count of b must be one number"),
        (lambda o, p: o.param_groups[1].update(lr="0.1"), "lr of a parameter group must be"),
        (lambda o, p: o.param_groups[1].update(amsgrad=True), "lacks max_exp_avg_sq"),
        (lambda o, p: setattr(p, "grad", p.grad.to_sparse()), "sparse gradient of parameter 1"),
        (lambda o, p: setattr(p.grad, "data", p.grad[:1]), r"its gradient has \(1,\)"),
        (lambda o, p: p.grad.untyped_storage().resize_(0), "gradient of parameter 1 was freed"),
        (lambda o, p: p.untyped_storage().resize_(0), "storage of b was freed"),
    ],
)
def test_what_does_not_fit_raises_before_anything_is_written(device, spoil, message):
    good, bad = ours = parameters(device, shapes=[(3,), (3,)])
    pair = Pair(
        "AdamW",
        ours,
        group=lambda all: [{"params": [pair]} for pair in zip("ab", all, strict=True)],
    )
    pair.step()
    state = pair.optimizer.state[good]
    before = [tensor.clone() for tensor in (good, *state.values())]
    spoil(pair.optimizer, bad)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        pair.optimizer.step()
    assert all(map(same_bits, (good, *state.values()), before))


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0},
        {"max_grad_norm": -1.0},
        {"max_grad_norm": "1"},
        {"max_grad_norm": float("nan")},
        {"max_grad_norm": 1, "differentiable": True},
    ],
)
def test_a_bad_limit_is_named(options):
    with pytest.raises((ValueError, TypeError), match="max_grad_norm"):
        torchfast.optim.AdamW(parameters("cpu"), **options)


def test_make_optimizer_gives_these_classes_on_request():
    model, make = nn.Linear(2, 2), torchfast.loop.make_optimizer
    assert type(make(model, "AdamW")) is torch.optim.AdamW
    assert type(make(model, "SGD", fused=True)) is torchfast.optim.SGD
    assert make(model, "Adam", max_grad_norm=2).max_grad_norm == 2
    assert make(model, "AdamW", fused=True).defaults == make(model, "AdamW").defaults
    with pytest.raises(ValueError, match="need Adam, AdamW or SGD"):
        make(model, "RMSProp", fused=True)
