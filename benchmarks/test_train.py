import copy
import runpy
import statistics
from pathlib import Path

import torch
from torch import nn

import torchfast
from torchfast.train import TrainerDesc, fit


def test_the_loop_beside_a_hand_written_one(race):
    """The whole call, with its set-up, on the demo's model."""
    model = runpy.run_path(str(Path(__file__).parents[1] / "examples/digits.py"))["Reader"]()
    data = [(torch.rand(32, 1, 8, 8), torch.randint(10, (32,))) for _ in range(44)]
    job = model, torch.optim.AdamW(model.parameters(), 5e-3), nn.functional.cross_entropy, data

    def by_hand():
        model, optimizer, loss, _ = copy.deepcopy(job)
        ema = torchfast.ModelEMA(model)
        for images, labels in data * 5:
            optimizer.zero_grad()
            loss(model(images), labels).backward()
            optimizer.step()
            ema.update()

    desc, peers = TrainerDesc(epochs=5, ema={}), {"a hand-written loop": by_hand}
    race("`fit`, 220 steps of the demo", lambda: fit(desc, *job), peers, must=0.95, rounds=31)


def test_two_hogwild_workers(benchmark):
    """The time of 64,000 samples at the rate that `fit` reports, which leaves out the start."""
    model = nn.Sequential(nn.EmbeddingBag(100_000, 32, sparse=True), nn.Linear(32, 1))
    data = [(torch.randint(100_000, (256, 20)), torch.rand(256, 1)) for _ in range(250)]
    job = model, torch.optim.SGD(model.parameters(), 0.01), nn.MSELoss(), data
    seconds = {1: [], 2: []}

    def both():
        for workers, times in seconds.items():
            desc = TrainerDesc(trainer="hogwild", workers=workers, threads=1, epochs=12)
            times.append(64_000 / fit(desc, *job).samples_per_second)

    benchmark.pedantic(both, rounds=5)
    one, two = map(statistics.median, seconds.values())
    work = "two Hogwild workers, 64,000 sparse samples"
    benchmark.extra_info.update(
        work=work, seconds=two, peers={"one worker": one}, must=1.6, aim=None, moved=None
    )
