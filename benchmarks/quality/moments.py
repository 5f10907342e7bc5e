"""What each format of the moments costs in loss, over seeds that all formats share.

    python benchmarks/quality/moments.py build/moments.jsonl --seeds 8

Each finished run is a line of that file, so a later call goes on from there. It prints a table.
"""

import argparse
import json
import statistics
from collections import defaultdict
from itertools import product
from pathlib import Path

import torch
from tasks import TASKS, final_loss

import torchfast

BETAS, WEIGHTS = (0.95, 0.999), ("float32", "bfloat16")
FORMATS = "float32", "bfloat16", "packed", "bitsandbytes"


def loss_with(task, beta2, weights, moments, seed):
    def make_optimizers(model):
        options = {"lr": task.lr, "betas": (0.9, beta2), "weight_decay": 0.05}
        if moments != "bitsandbytes":
            return [torchfast.optim.AdamW(model.parameters(), **options, moments=moments)]
        import bitsandbytes

        return [bitsandbytes.optim.AdamW8bit(model.parameters(), **options)]

    return final_loss(task, make_optimizers, seed, getattr(torch, weights))


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {tuple(run): loss for *run, loss in map(json.loads, lines)}


def excess(losses, setting, moments):
    """By how much the loss exceeds that of float32 moments, and the standard error.

    The runs of one seed are averaged first, since only the seeds are independent.
    """
    by_seed = defaultdict(list)
    for (*own, format, seed), loss in losses.items():
        if format == moments and tuple(own[: len(setting)]) == setting:
            by_seed[seed].append(100 * (loss / losses[(*own, "float32", seed)] - 1))
    if len(percents := list(map(statistics.mean, by_seed.values()))) < 2:
        return ""
    error = statistics.stdev(percents) / len(percents) ** 0.5
    return f"{statistics.mean(percents):+.3f} ± {error:.3f}%"


def table(losses):
    lines = [
        '| Task | `beta2` | Weights | Seeds | Loss | `"bfloat16"` | `"packed"` | bitsandbytes |',
        "| --- | ---: | --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    for setting in [*product(TASKS), *product(TASKS, BETAS, WEIGHTS)]:
        exact = {
            k: v for k, v in losses.items() if k[: len(setting)] == setting and k[3] == "float32"
        }
        if exact:
            cells = (*setting, "both", "both")[:3]
            cells += len({run[-1] for run in exact}), f"{statistics.mean(exact.values()):.3f}"
            cells += tuple(excess(losses, setting, moments) for moments in FORMATS[1:])
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--task", action="append", choices=TASKS, help="all by default")
    options = parser.parse_args()
    torch.set_num_threads(1)
    losses, tasks = read(options.results), {}
    for seed, *run in product(range(options.seeds), options.task or TASKS, BETAS, WEIGHTS, FORMATS):
        if (key := (*run, seed)) not in losses:
            task = tasks[run[0]] = tasks.get(run[0]) or TASKS[run[0]]()
            losses[key] = loss_with(task, *key[1:])
            with options.results.open("a") as file:
                print(json.dumps([*key, losses[key]]), file=file)
    print(table(losses))


if __name__ == "__main__":
    main()
