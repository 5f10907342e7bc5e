import copy
import runpy
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import torchfast
from torchfast.train import TrainerDesc, fit


def race_reported(benchmark, work, ours, baseline_name, baseline, *, must, rounds):
    """As `race`, for calls that return their own time, which leaves out their set-up."""
    times = []
    benchmark.pedantic(lambda: times.append((baseline(), ours())), rounds=rounds)
    theirs, seconds = map(statistics.median, zip(*times, strict=True))
    benchmark.extra_info.update(
        work=work,
        seconds=seconds,
        baselines={baseline_name: theirs},
        must=must,
        aim=None,
        moved=None,
    )


def test_the_loop_beside_a_hand_written_one(benchmark):
    model = runpy.run_path(str(Path(__file__).parents[1] / "examples/digits.py"))["Reader"]()
    data = [(torch.rand(32, 1, 8, 8), torch.randint(10, (32,))) for _ in range(44)]
    job = model, torch.optim.AdamW(model.parameters(), 5e-3), nn.functional.cross_entropy, data

    def by_hand():
        model, optimizer, loss, _ = copy.deepcopy(job)
        ema, start = torchfast.ModelEMA(model), time.perf_counter()
        for images, labels in data:
            optimizer.zero_grad()
            loss(model(images), labels).backward()
            optimizer.step()
            ema.update()
        return time.perf_counter() - start

    def ours():
        return 44 * 32 / fit(TrainerDesc(ema={}), *job).samples_per_second

    work = "`fit`'s loop, an epoch of the digits example"
    race_reported(benchmark, work, ours, "a hand-written loop", by_hand, must=0.9524, rounds=100)


def test_two_hogwild_workers(benchmark):
    model = nn.Sequential(nn.EmbeddingBag(100_000, 32, sparse=True), nn.Linear(32, 1))
    data = [(torch.randint(100_000, (256, 20)), torch.rand(256, 1)) for _ in range(3000)]
    job = model, torch.optim.SGD(model.parameters(), 0.01), nn.MSELoss(), data

    def seconds(workers):
        desc = TrainerDesc(trainer="hogwild", workers=workers, threads=1, epochs=4)
        return 3000 * 256 / fit(desc, *job).samples_per_second

    work, two, one = "two Hogwild workers, a sparse model", partial(seconds, 2), partial(seconds, 1)
    race_reported(benchmark, work, two, "one worker", one, must=1.6, rounds=3)
