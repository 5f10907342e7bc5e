"""Clipping, an optimizer's step and an EMA, in each of the forms that the benchmarks compare."""

import torch
from torch.nn.utils import clip_grad_norm_
from workloads import DECAY, foreach_peer

import torchfast

FASTEST = "clip, fused step, `_foreach_lerp_`"
OPTIONS = {
    "AdamW": {"lr": 1e-5},
    "Lion": {"lr": 1e-5},
    "SGD": {"lr": 1e-5, "momentum": 0.9, "weight_decay": 1e-4},
}


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def our_step(model, kind="AdamW"):
    optimizer = getattr(torchfast.optim, kind)(model.parameters(), **OPTIONS[kind], max_grad_norm=1)
    torchfast.ModelEMA(model, DECAY, tau=0).attach(optimizer)
    return optimizer.step


def torch_step(model, kind="AdamW", has_ema=True, fused=True):
    """On cached lists, and with torch's multi-tensor clipping."""
    parameters, [average] = list(model.parameters()), foreach_peer(model).values()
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
