"""Prints the peak memory of whole training steps with clipping and a float32 EMA, per parameter.

The model is 24 Linear layers of 1,024 x 1,024 on a batch of 8, so activations hardly count.
"""

from functools import partial

import torch
from allocator import steady_peak
from steps import eight_bit_steps, our_step, step_of, torch_step, with_gradients
from torch import nn

PARAMETERS = 24 * 1024 * 1024


def whole_step(dtype, make_update):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False, dtype=dtype) for _ in range(24)))
    update = make_update(with_gradients(model))
    return lambda: (
        model.zero_grad(),
        model(torch.ones(8, 1024, dtype=dtype)).sum().backward(),
        update(),
    )


if __name__ == "__main__":
    forms = [("torch's fused AdamW", torch.float32, torch_step)]
    forms += [(forms[0][0], torch.bfloat16, partial(step_of, torch.optim.AdamW, fused=True))]
    forms += [(name, torch.bfloat16, step) for name, step in eight_bit_steps().items()]
    forms += [
        (f'`moments="{moments}"`', dtype, partial(our_step, moments=moments))
        for dtype in (torch.float32, torch.bfloat16)
        for moments in ("float32", "bfloat16", "packed")
    ]
    print("| Optimizer | Weights | Peak, bytes a parameter |\n| --- | --- | ---: |")
    for name, dtype, make_update in forms:
        peak = steady_peak(partial(whole_step, dtype, make_update))
        print(f"| {name} | {str(dtype).removeprefix('torch.')} | {peak / PARAMETERS:.2f} |")
