"""Muon's step, on the weights of GPT-2 small and of ResNet-50."""

import pytest
from muon_steps import TIMMS, TORCHS, our_step, timm_step, torch_step, weights_of

each_model = pytest.mark.parametrize("name", ["GPT-2 small", "ResNet-50"])


@each_model
def test_host_time(race, name):
    """Each side of a matrix is a 64th as long, so that a step costs little but its calls."""
    ours, theirs = (weights_of(name, shrunk_by=64) for _ in range(2))
    work = f"CPU overhead of a Muon step, {name}"
    race(work, our_step(ours), {TORCHS: torch_step(theirs)}, must=3, aim=6, rounds=100)


@each_model
def test_step(race, name):
    ours, theirs = (weights_of(name) for _ in range(2))
    work = f"Muon step with float32 products, {name}"
    race(work, our_step(ours), {TORCHS: torch_step(theirs)}, must=1.25, aim=1.5, rounds=2)


@each_model
def test_step_beside_timm(race, name):
    ours, theirs = (weights_of(name, shrunk_by=4) for _ in range(2))
    work = f"Muon step with float32 products, {name} at a quarter of its width"
    race(work, our_step(ours), {TIMMS: timm_step(theirs)}, rounds=7)
