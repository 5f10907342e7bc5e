"""Prints a checksum of each kernel's results. They must be the same on every platform."""

import hashlib
from itertools import product

import torch
from torch import nn

import torchfast
from torchfast import optim


def values(seed, *shape):
    """Made with integers, since torch's random floats differ between platforms."""
    numbers = (torch.arange(torch.Size(shape).numel()) + seed) * 2654435761 % 65521
    return ((numbers - 32760).float() / 32768).view(shape)


def show(name, tensors):
    data = (each.detach().flatten().view(torch.uint8).numpy().tobytes() for each in tensors)
    print(name, hashlib.sha256(b"".join(data)).hexdigest()[:16])


assert torchfast.backend() == "native"
for (kind, options), dtype, moments in product(
    [(optim.AdamW, {}), (optim.SGD, {"momentum": 0.9}), (optim.Lion, {})],
    [torch.float32, torch.bfloat16, torch.float16],
    ["float32", "bfloat16", "packed"],
):
    model = nn.ParameterList(values(size, size).to(dtype) for size in (7, 70_001))
    optimizer = kind(model, 0.01, weight_decay=0.1, max_grad_norm=1, moments=moments, **options)
    ema = torchfast.ModelEMA(model, 0.9, tau=0).attach(optimizer)
    for step in range(3):
        for weight in model:
            weight.grad = values(1000 * step, len(weight)).to(dtype)
        optimizer.step()
    show(f"{kind.__name__} {dtype} {moments}", [*model, *ema.ema, optimizer.grad_norm])

conv, norm = nn.Conv2d(9, 40, 3), nn.BatchNorm2d(40)
for seed, tensor in enumerate([*conv.parameters(), *norm.parameters(), norm.running_mean]):
    tensor.data = 3 * values(seed, *tensor.shape)
show("fold", torchfast.fuse_conv_and_bn(conv, norm).parameters())
