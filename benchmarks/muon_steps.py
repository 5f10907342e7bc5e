"""Muon with AdamW, clipping and an EMA, in each of the forms that the benchmarks compare."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from workloads import DECAY, build, foreach_baseline

import torchfast

TORCHS = "clip, torch's Muon, fused AdamW, `_foreach_lerp_`"
TIMMS = "clip, timm's Muon, `_foreach_lerp_`"


def shapes_of(name):
    """The hidden matrices and the other parameters. Filters are flat, as torch's class needs."""
    if name == "GPT-2 small":
        layer = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
        vectors = [(columns,) for _, columns in layer] + [(768,)] * 4
        return 12 * layer, [(50257, 768), (1024, 768), (768,), (768,), *12 * vectors]
    weights = list(build(name).parameters())
    filters = [weight.flatten(1).shape for weight in weights if weight.ndim == 4]
    return filters, [weight.shape for weight in weights if weight.ndim != 4]


def weights_of(name, device="cpu", shrunk_by=1):
    def made(shape):
        weight = nn.Parameter(torch.randn([-(-n // shrunk_by) for n in shape], device=device))
        weight.grad = torch.randn_like(weight)
        return weight

    return nn.ModuleList(nn.ParameterList(map(made, shapes)) for shapes in shapes_of(name))


def our_step(model):
    groups = [{"params": model[0]}, {"params": model[1], "rule": "adamw"}]
    optimizer = torchfast.optim.Muon(groups, 1e-5, max_grad_norm=1)
    torchfast.ModelEMA(model, DECAY, tau=0).attach(optimizer)
    return optimizer.step


def baseline_step(model, optimizers, without_casts):
    """On the CPU the cast to bfloat16 is left out, so that all sides multiply in float32."""
    parameters, [average] = list(model.parameters()), foreach_baseline(model).values()

    def step():
        clip_grad_norm_(parameters, 1, foreach=True)
        with without_casts if parameters[0].is_cpu else nullcontext():
            for optimizer in optimizers:
                optimizer.step()
        average()

    return step


def torch_step(model):
    muon, adamw = torch.optim.Muon(model[0], 1e-5), torch.optim.AdamW(model[1], 1e-5, fused=True)
    return baseline_step(
        model, [muon, adamw], mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.float)
    )


def timm_step(model):
    from timm.optim import muon

    in_float32 = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
    groups = [{"params": model[0]}, {"params": model[1], "use_fallback": True}]
    return baseline_step(
        model,
        [muon.Muon(groups, 1e-5, nesterov=True)],
        mock.patch.object(muon, "zeropower_via_newtonschulz", in_float32),
    )
