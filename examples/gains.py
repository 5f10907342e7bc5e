"""Measures on this machine's CPU what torchfast gains beside plain torch."""

import argparse
import copy
import os
import statistics
import time
from itertools import accumulate

import torch
from rich.console import Console
from rich.table import Column, Table
from torch import nn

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


def passes(model, images):
    """A forward and a backward pass."""
    return lambda: (model(images).sum().backward(), model.zero_grad())


def peak_mebibytes(function):
    """The most that the function has allocated at once, as torch's profiler records it."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        function()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(accumulate(sizes)) / 2**20


def mobile_net(width):
    """A stack of MobileNetV2's blocks."""
    layers = []
    for _ in range(6):
        layers += [nn.Conv2d(width, 6 * width, 1), nn.BatchNorm2d(6 * width), nn.ReLU6(True)]
        layers += [nn.Conv2d(6 * width, 6 * width, 3, padding=1, groups=6 * width)]
        layers += [nn.BatchNorm2d(6 * width), nn.ReLU6(True)]
        layers += [nn.Conv2d(6 * width, width, 1), nn.BatchNorm2d(width)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs that there is no GPU
    model = nn.Sequential(*(Block(options.width, size) for size in 8 * (3, 1)))
    rows = {}

    plain = mobile_net(width := max(options.width // 16, 1))
    fused, batch = copy.deepcopy(plain), torch.randn(8, 28, 28, width).movedim(-1, 1)
    torchfast.fuse_for_training_(fused, batch)
    both = [passes(each, batch) for each in (plain, fused)]
    rows["Conv net training, memory", "MiB"] = map(peak_mebibytes, both)
    rows["Conv net training, time", "ms"] = milliseconds(both, options.rounds)

    theirs, ours = torch_step(with_gradients(model)), our_step(with_gradients(model))
    rows["Clipping, AdamW and EMA, time", "ms"] = milliseconds([theirs[0], ours[0]], options.rounds)
    small = our_step(with_gradients(model, torch.bfloat16), moments="packed")
    rows["The same in 16 bits, memory", "bytes/weight"] = (
        bytes_a_parameter(*each) for each in (theirs, small)
    )

    image = torch.randn(1, options.width, 14, 14)
    model.eval()
    merged, _ = torchfast.fuse_model(model, image, reparameterize=True)
    with torch.inference_mode():
        calls = [lambda: model(image), lambda: merged(image)]
        rows["MobileOne inference, time", "ms"] = milliseconds(calls, options.rounds)

    title = f"On the CPU, with the {torchfast.backend()} backend. Less is better."
    numbers = (Column(name, justify="right") for name in ("torch", "torchfast", "Gain"))
    table = Table("Work", "Unit", *numbers, title=title)
    for names, (before, after) in rows.items():
        table.add_row(*names, f"{before:.1f}", f"{after:.1f}", f"{before / after:.1f}x")
    Console().print(table)


if __name__ == "__main__":
    main()
