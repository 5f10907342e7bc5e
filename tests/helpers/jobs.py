"""Jobs for the trainers, in a module that workers can import, and a plain loop to judge them."""

import copy
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from torchfast import ModelEMA
from torchfast.train import Hook

EMA = {"decay": 0.9, "tau": 3}


def batches(sizes=(8, 8, 7, 1, 8), seed=0):
    """Seven samples divide unevenly, and one leaves a rank idle."""
    random = torch.Generator().manual_seed(seed)
    ids = [torch.randint(21, (size, 3), generator=random) for size in sizes]
    return [(x, (x[:, 0] % 2).double()) for x in ids]


def loss(output, target):
    return nn.functional.binary_cross_entropy_with_logits(
        output.squeeze(1), target, reduction="none"
    )


def sequential(dropout=0.0, sparse=False, optimizer=torch.optim.Adam, extra=0):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Embedding(21, 4, padding_idx=13, sparse=sparse), nn.Flatten()),
        *(nn.Linear(12 + extra, 16), nn.ReLU(inplace=True), nn.Dropout(dropout)),
        *(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)),
    ).double()
    return {
        "model": model,
        "optimizer": optimizer(model.parameters(), lr=0.05),
        "loss": loss,
        "data": batches(),
    }


def bag():
    """Nothing but a sparse table, whose optimizer steps exactly the rows with a gradient."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(21, 1, sparse=True, padding_idx=2)).double()
    return {
        "model": model,
        "optimizer": torch.optim.SparseAdam(model.parameters(), 0.1),
        "loss": loss,
        "data": batches(),
    }


def by_hand(job, epochs):
    model, optimizer = copy.deepcopy((job["model"], job["optimizer"]))
    ema, losses = ModelEMA(model, **EMA), []
    scheduler = job["scheduler"](optimizer) if "scheduler" in job else None
    for _ in range(epochs):
        each = []
        for x, y in job["data"]:
            optimizer.zero_grad()
            each.append(job["loss"](model(x), y))
            each[-1].mean().backward()
            optimizer.step()
            scheduler and scheduler.step()
            ema.update()
        losses.append(torch.cat(each).mean().item())
    return model, ema.ema, losses


class Trouble(Hook):
    """On rank 1, at the fourth batch, it does what the variable TROUBLE says."""

    def before_batch(self, step):
        Path(f"pid-{os.getpid()}").touch()
        if step.number == 4 and os.environ["RANK"] == "1":
            match os.environ.get("TROUBLE"):
                case "raise":
                    raise ValueError("a bad sample")
                case "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "interrupt" | "orphan" as kind:
                    os.kill(os.getppid(), signal.SIGINT if kind == "interrupt" else signal.SIGKILL)
                    time.sleep(100)


def troubled():
    return sequential(dropout=0.3) | {"hooks": [lambda model: Trouble()]}
