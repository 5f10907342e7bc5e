"""Clipping, an optimizer's step and an EMA, in each of the forms that the benchmarks compare."""

from functools import partial

import torch
from torch.nn.utils import clip_grad_norm_
from workloads import DECAY, foreach_baseline

import torchfast

FASTEST = "clip, fused step, `_foreach_lerp_`"
OPTIONS = {
    "AdamW": {"lr": 1e-5},
    "Lion": {"lr": 1e-5},
    "SGD": {"lr": 1e-5, "momentum": 0.9, "weight_decay": 1e-4},
}


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter, dtype=parameter.grad_dtype)
    return model


def our_step(model, kind="AdamW", **options):
    options |= OPTIONS[kind]
    optimizer = getattr(torchfast.optim, kind)(model.parameters(), **options, max_grad_norm=1)
    torchfast.ModelEMA(model, DECAY, tau=0).attach(optimizer)
    return optimizer.step


def torch_step(model, kind="AdamW", has_ema=True, fused=True):
    """On cached lists, and with torch's multi-tensor clipping."""
    parameters, [average] = list(model.parameters()), foreach_baseline(model).values()
    optimizer = getattr(torch.optim, kind)(parameters, **OPTIONS[kind], fused=fused)

    def step():
        clip_grad_norm_(parameters, 1, foreach=True)
        optimizer.step()
        if has_ema:
            average()

    return step


def users_step(model):
    from timm.utils import ModelEmaV3

    optimizer, ema = torch.optim.AdamW(model.parameters(), 1e-5), ModelEmaV3(model, DECAY)
    return lambda: (clip_grad_norm_(model.parameters(), 1), optimizer.step(), ema.update(model))


def race_step(race, work, make_model, kind="AdamW", **options):
    """Each side has a model of its own, since torch's clipping writes to the gradients."""
    ours, theirs = (with_gradients(make_model()) for _ in range(2))
    race(work, our_step(ours, kind), {FASTEST: torch_step(theirs, kind)}, **options)


def race_16_bit_step(race, name, make_model, moments, **options):
    """Ours has bfloat16 weights, and the baseline float32 ones, which it needs to be as exact."""
    ours = our_step(with_gradients(make_model().bfloat16()), moments=moments)
    work = f'AdamW step, {name}, bfloat16 weights, `"{moments}"` moments'
    race(work, ours, {f"{FASTEST}, float32": torch_step(with_gradients(make_model()))}, **options)


def step_of(kind, model, **options):
    """With a float32 average, whatever the dtype of the weights."""
    parameters = list(model.parameters())
    optimizer, weights = kind(parameters, 1e-5, **options), [p.detach() for p in parameters]
    averages = [each.float() for each in weights]

    def step():
        clip_grad_norm_(parameters, 1, foreach=True)
        optimizer.step()
        torch._foreach_mul_(averages, DECAY)
        torch._foreach_add_(averages, weights, alpha=1 - DECAY)

    return step


def eight_bit_steps():
    """What makes the step of each 8-bit AdamW for a model, with clipping and a float32 average."""
    import bitsandbytes
    import torchao.optim

    return {
        "bitsandbytes' `AdamW8bit`": partial(step_of, bitsandbytes.optim.AdamW8bit),
        "torchao's `AdamW8bit`": partial(
            step_of, torchao.optim.AdamW8bit, bf16_stochastic_round=True
        ),
    }
