"""Measures on this machine's CPU what torchfast gains beside plain torch."""

import argparse
import copy
import statistics
import time
from itertools import accumulate

import torch
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchfast


class Block(nn.Module):
    """As in MobileOne: four convolutions and a BatchNorm side by side."""

    def __init__(self, width, size):
        super().__init__()
        options = {"padding": size // 2, "groups": width if size > 1 else 1, "bias": False}
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, size, **options), nn.BatchNorm2d(width))
            for _ in range(4)
        )
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x):
        return sum((branch(x) for branch in self.branches), self.norm(x)).relu()


def torch_step(model):
    """torch's fastest form of clipping, AdamW and an EMA. Returns it, and the tensors it keeps."""
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, fused=True)
    averages = [each.detach().clone() for each in weights]

    @torch.no_grad()
    def step():
        nn.utils.clip_grad_norm_(weights, 1, foreach=True)
        optimizer.step()
        torch._foreach_lerp_(averages, weights, 0.001)

    return step, optimizer, averages


def our_step(model, **options):
    optimizer = torchfast.optim.AdamW(model.parameters(), max_grad_norm=1, **options)
    ema = torchfast.ModelEMA(model).attach(optimizer)
    return optimizer.step, optimizer, list(ema.ema.parameters())


def with_gradients(model, dtype=torch.float32):
    model = copy.deepcopy(model).to(dtype)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    return model


def bytes_a_parameter(step, optimizer, averages):
    step()
    weights = optimizer.param_groups[0]["params"]
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    tensors = [*weights, *(each.grad for each in weights), *state, *averages]
    return sum(each.nbytes for each in tensors) / sum(each.numel() for each in weights)


def milliseconds(functions, rounds):
    """The median of each function. They take turns, so that all meet the same machine."""

    def timed(function):
        start = time.perf_counter()
        function()
        return 1e3 * (time.perf_counter() - start)

    times = [[timed(function) for function in functions] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def real_peak(model, images):
    """Of two real training steps, as torch's profiler records it."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        model, images = copy.deepcopy(model), images.clone()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            model(images).sum().backward()
            optimizer.step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    model = nn.Sequential(*(Block(options.width, size) for size in 8 * (3, 1)))
    images, rows = torch.randn(1, options.width, 14, 14), {}

    theirs, ours = torch_step(with_gradients(model)), our_step(with_gradients(model))
    rows["A step with clipping and an EMA, ms"] = milliseconds([theirs[0], ours[0]], options.rounds)
    small = our_step(with_gradients(model, torch.bfloat16), moments="packed")
    rows["Its bytes a parameter; ours packed, in bfloat16"] = [
        bytes_a_parameter(*each) for each in (theirs, small)
    ]

    counted = torchfast.count_memory(model, images, optimizer=torch.optim.AdamW(model.parameters()))
    rows["Peak of a step, MiB: measured; counted"] = (
        real_peak(model, images) / 2**20,
        counted.peak / 2**20,
    )

    model.eval()
    merged, _ = torchfast.fuse_model(model, images, reparameterize=True)
    with torch.inference_mode():
        calls = [lambda: model(images), lambda: merged(images)]
        rows["Inference, ms: with branches; merged"] = milliseconds(calls, options.rounds)
    with FlopCounterMode(display=False) as counter:
        model(images)
    rows["GFLOPs: in a run; on shapes"] = (
        counter.get_total_flops() / 1e9,
        torchfast.count_flops(model, images).flops / 1e9,
    )

    table = Table(
        "", "torch", "torchfast", title=f"On the CPU, with the {torchfast.backend()} backend"
    )
    for title, figures in rows.items():
        table.add_row(title, *(f"{figure:.2f}" for figure in figures))
    Console().print(table)


if __name__ == "__main__":
    main()
