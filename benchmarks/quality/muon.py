"""The loss of a small language model with a tuned AdamW, and with Muon in fewer steps.

    python benchmarks/quality/muon.py

Each optimizer's learning rate is chosen on seed 0. The table is over further seeds.
"""

import statistics
from functools import partial

import torch
from tasks import LanguageModel, final_loss

import torchfast

RATES, SEEDS, SHARE_OF_STEPS = (2.5e-3, 5e-3, 1e-2, 2e-2), (1, 2, 3, 4, 5), 0.75


def groups_of(model, rule):
    """All forms have the groups, and so the weight decays, of `muon_groups`."""
    return [group for group in torchfast.optim.muon_groups(model) if rule in (None, group["rule"])]


def adamw(model, lr):
    return [torchfast.optim.AdamW(groups_of(model, None), lr, weight_decay=0.1)]


def muon(model, lr, **options):
    return [torchfast.optim.Muon(groups_of(model, None), lr, **options)]


polar_express, normuon = (
    partial(muon, ns_coefficients="polar_express"),
    partial(muon, normuon_beta=0.95),
)


def torchs_two(model, lr):
    others = torch.optim.AdamW(groups_of(model, "adamw"), lr, weight_decay=0.1)
    return [torch.optim.Muon(groups_of(model, "muon"), lr), others]


def main():
    torch.set_num_threads(1)
    task, rates = LanguageModel(), {}
    fewer = int(SHARE_OF_STEPS * task.steps)

    def loss(make, steps, seed, lr):
        return final_loss(task, partial(make, lr=lr), seed, steps=steps)

    for make in (adamw, muon, polar_express, normuon):
        steps = task.steps if make is adamw else fewer
        rates[make] = min(RATES, key=partial(loss, make, steps, 0))
    print("| Optimizer | Steps | `lr` | Loss |\n| --- | ---: | ---: | ---: |")
    for name, make, steps, lr in (
        ("AdamW", adamw, task.steps, rates[adamw]),
        ("`Muon`", muon, fewer, rates[muon]),
        ("`Muon` with Polar Express", polar_express, fewer, rates[polar_express]),
        ("`Muon` with NorMuon", normuon, fewer, rates[normuon]),
        ("torch's Muon and AdamW", torchs_two, fewer, rates[muon]),
    ):
        losses = [loss(make, steps, seed, lr) for seed in SEEDS]
        error = statistics.stdev(losses) / len(losses) ** 0.5
        print(f"| {name} | {steps:,} | {lr:g} | {statistics.mean(losses):.3f} ± {error:.3f} |")


if __name__ == "__main__":
    main()
