"""Who unscales under a GradScaler: the scaler, unless the step is asked to or has to."""

import emulation
import pytest
import torch
from optimizers import Pair, parameters
from support import in_ranks
from torch import nn

import torchfast
from torchfast.optim import SGD


def scaled_step(optimizer, weight, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", 1024.0)
    weight.grad = None
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("where", ["pre-hook", "subclass", "wrapper"])
def test_code_around_the_step_sees_unscaled_gradients(where):
    weight, seen = nn.Parameter(torch.ones(1)), []

    class Looking(SGD):
        def step(self, closure=None):
            seen.append(weight.grad.item())
            return super().step(closure)

    class Forwarding:
        def __getattr__(self, name):
            return getattr(inner, name)

    inner = (SGD if where == "pre-hook" else Looking)([weight], 0.25)
    if where == "pre-hook":
        inner.register_step_pre_hook(lambda *_: seen.append(weight.grad.item()))
    scaled_step(Forwarding() if where == "wrapper" else inner, weight)
    assert seen == [1] and weight.item() == 0.75


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "is_in_step"),
    [
        ("AdamW", {}, torch.float32, False),
        ("Lion", {}, torch.float32, False),
        ("AdamW", {"fused": True}, torch.float32, True),
        ("Adam", {"capturable": True}, torch.float32, True),
        ("SGD", {"fused": True}, torch.float32, True),
        ("Lion", {"fused": True}, torch.float32, True),
        ("AdamW", {}, torch.float16, True),  # a scaler refuses to unscale these gradients
    ],
)
def test_the_step_unscales_only_where_it_is_asked_to_or_has_to(kind, options, dtype, is_in_step):
    weight = nn.Parameter(torch.ones(1, dtype=dtype))
    optimizer = getattr(torchfast.optim, kind)(
        [weight], 0.25, weight_decay=0, max_grad_norm=9, **options
    )
    scaled_step(optimizer, weight)
    assert weight.grad.item() == (1024 if is_in_step else 1) and optimizer.grad_norm == 1
    assert weight.item() == pytest.approx(0.75)


def test_a_captured_step_unscales_and_skips_by_itself(device):
    pair, scaler = Pair("AdamW", parameters(device), 10), torch.amp.GradScaler(device.type, 64)
    ema = torchfast.ModelEMA(nn.ParameterList(pair.ours)).attach(pair.optimizer)
    pair.draw(scale=scaler.scale(torch.ones((), device=device)).item())
    pair.step_reference(unscale=1 / 64)
    scaler.step(pair.optimizer), scaler.update()
    graph, capture = emulation.graph_on(device)
    with capture:
        scaler.step(pair.optimizer)
    for is_finite in (True, True, False):
        for parameter in pair.ours:
            parameter.grad.normal_(0, 64).mul_(1 if is_finite else torch.inf)
        if is_finite:
            pair.step_reference(unscale=1 / 64)
        graph.replay()
    pair.check()
    assert ema.updates == 3


@pytest.mark.parametrize("where", ["pre-hook", "post-hook", "subclass"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_step_that_is_broken_off_leaves_no_scale_behind(where, error):
    errors = [error]

    def fail(*_):
        if errors:
            raise errors.pop()

    class Failing(SGD):
        def step(self, closure=None):
            fail()
            return super().step(closure)

    weight = nn.Parameter(torch.zeros(1))
    optimizer = (Failing if where == "subclass" else SGD)([weight], 1.0, fused=True)
    getattr(optimizer, f"register_step_{'pre' if where == 'pre-hook' else 'post'}_hook")(fail)
    with pytest.raises(error):
        scaled_step(optimizer, weight)
    before = weight.item()
    scaled_step(optimizer, weight)
    assert weight.item() == before - 1


def overflow_on_one_rank():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    shard, scaler = nn.Parameter(torch.ones(4)), ShardedGradScaler("cpu", 1024.0)
    scaler.scale(shard.sum() * (torch.inf if torch.distributed.get_rank() else 1)).backward()
    scaler.step(torchfast.optim.AdamW([shard]))
    scaler.update()
    assert scaler.get_scale() == 512 and (shard == 1).all()


@pytest.mark.slow
def test_the_ranks_of_a_sharded_scaler_skip_together():
    in_ranks(2, overflow_on_one_rank)


def test_float16_gradients_are_refused_where_other_code_would_see_them_scaled():
    class Forwarding:
        def __getattr__(self, name):
            return getattr(inner, name)

    inner = SGD([weight := nn.Parameter(torch.ones(1, dtype=torch.float16))], 0.25)
    with pytest.raises(RuntimeError, match="unwrap"):
        scaled_step(Forwarding(), weight)
    inner.register_step_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match="unscale FP16"):
        scaled_step(inner, weight)
    assert weight == 1


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_and_the_norm_tell_of_an_overflow(device, fused):
    weight = torch.nn.Parameter(torch.ones(4, device=device))
    optimizer = torchfast.optim.AdamW([weight], max_grad_norm=1.0, fused=fused)
    scaler = torch.amp.GradScaler(device.type)
    for factor in (torch.inf, 1.0, torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer._step_supports_amp_scaling == fused  # as Lightning asks
        assert optimizer.skipped.item() == (factor == torch.inf)
        assert optimizer.grad_norm.item() == 2 * factor
