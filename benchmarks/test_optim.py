"""`step()` with clipping and an attached EMA."""

import pytest
import torch
from steps import (
    FASTEST,
    eight_bit_steps,
    our_step,
    race_step,
    torch_step,
    users_step,
    with_gradients,
)
from workloads import build, foreach_baseline, with_one_element_tensors

import torchfast


@pytest.mark.parametrize(
    ("name", "kind", "must", "aim", "rounds"),
    [
        ("MobileNetV3-small", "AdamW", 2, 3, 200),
        ("ResNet-50", "AdamW", 1.25, 1.8, 40),
        ("ResNet-50", "SGD", 1.25, 1.8, 40),
    ],
)
def test_step(race, name, kind, must, aim, rounds):
    race_step(
        race, f"{kind} step, {name}", lambda: build(name), kind, must=must, aim=aim, rounds=rounds
    )


@pytest.mark.parametrize(
    ("weights", "gradients", "moments", "must", "aim"),
    [
        ("float32", "float32", "float32", 1.25, 2.2),
        ("bfloat16", "bfloat16", "float32", 1.7, 2),
        ("bfloat16", "bfloat16", "bfloat16", 1.8, 2.4),
        ("bfloat16", "bfloat16", "packed", 1.3, 1.8),
        ("bfloat16", "float32", "float32", None, None),
    ],
)
def test_step_by_dtype(race, instruction_set, weights, gradients, moments, must, aim):
    """The baseline has the float32 weights that torch needs to lose no small update."""
    model = build("ResNet-50").to(getattr(torch, weights))
    for parameter in model.parameters():
        parameter.grad_dtype = getattr(torch, gradients)
    work = f"AdamW step, ResNet-50, {instruction_set}, {weights} weights, "
    work += f"{gradients} gradients, " * (gradients != weights) + f'`"{moments}"` moments'
    baseline = {f"{FASTEST}, float32": torch_step(with_gradients(build("ResNet-50")))}
    race(work, our_step(with_gradients(model), moments=moments), baseline, must=must, aim=aim)


def test_packed_step_beside_8_bit_optimizers(race):
    """The layers have one shape, since torchao compiles its step for each."""

    def model():
        layers = (torch.nn.Linear(1024, 1024, bias=False) for _ in range(24))
        return with_gradients(torch.nn.ModuleList(layers).bfloat16())

    ours = our_step(model(), moments="packed")
    baselines = {f"clip, {name}, EMA": make(model()) for name, make in eight_bit_steps().items()}
    race('AdamW step, 25M bfloat16 weights, `"packed"` moments', ours, baselines, rounds=5)


@pytest.mark.parametrize(("steps", "rounds"), [(1, 500), (20, 50)])
def test_host_time(race, steps, rounds):
    """A single step finds the caches as its much longer baseline left them; a series does not."""
    ours, theirs = (with_gradients(with_one_element_tensors(build("ResNet-50"))) for _ in range(2))
    series = [
        lambda step=step: [step() for _ in range(steps)]
        for step in (our_step(ours), torch_step(theirs))
    ]
    work = f"CPU overhead of {steps} AdamW step{'s in a row' * (steps > 1)}, ResNet-50"
    race(work, series[0], {FASTEST: series[1]}, must=6, aim=12, rounds=rounds)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_step_after_a_weight_was_replaced(race, backend):
    """As CLIP's temperature is clamped, at every step."""
    steady, changing = (with_gradients(build("MobileNetV3-small")) for _ in range(2))
    weight = next(changing.parameters())
    with torchfast.use_backend(backend):
        race(
            f"AdamW step after `p.data = ...`{' on the torch backend' * (backend == 'torch')}",
            our_step(changing),
            {"a steady step": our_step(steady)},
            prepare=lambda: setattr(weight, "data", weight.data.clamp(-1, 1)),
            must=0.6667,
            rounds=100,
        )


def test_steps_in_which_experts_get_their_first_gradients(race):
    def run(make_step):
        experts = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(256))
        step = make_step(experts)
        for first in range(0, 256, 8):
            with_gradients(experts[first : first + 8])
            step()

    work = "32 AdamW steps, with 8 of 256 experts new in each"
    race(work, lambda: run(our_step), {FASTEST: lambda: run(torch_step)}, rounds=5)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sparse_step(race, momentum):
    def sparse_step(package):
        table = torch.nn.Embedding(500_000, 64, sparse=True, dtype=torch.bfloat16)
        table(torch.randint(500_000, (256,))).sum().backward()
        return package.SGD(table.parameters(), 0.1, momentum).step

    work = f"SGD step{' with momentum' * bool(momentum)}, 256 of 500,000 bfloat16 rows"
    race(work, sparse_step(torchfast.optim), {"torch's SGD": sparse_step(torch.optim)})


def test_lion(race):
    from timm.optim import Lion

    ours, theirs = (with_gradients(build("ResNet-50")) for _ in range(2))
    optimizer, [average] = Lion(theirs.parameters(), 1e-5), foreach_baseline(theirs).values()
    parameters = list(theirs.parameters())

    def baseline():
        torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
        optimizer.step()
        average()

    race(
        "Lion step, ResNet-50",
        our_step(ours, "Lion"),
        {"clip, timm's Lion, `_foreach_lerp_`": baseline},
    )


@pytest.mark.parametrize("name", ["MobileNetV3-small", "ResNet-50"])
def test_step_without_the_extension(race, name):
    with torchfast.use_backend("torch"):
        race_step(
            race, f"AdamW step on the torch backend, {name}", lambda: build(name), must=0.9, aim=1
        )


@pytest.mark.parametrize("name", ["MobileNetV3-small", "ResNet-50"])
def test_step_beside_other_forms(race, name):
    def model():
        return with_gradients(build(name))

    baselines = {
        "clip, default AdamW, timm's EMA": users_step(model()),
        "clip and fused AdamW, no EMA": torch_step(model(), has_ema=False),
    }
    race(f"AdamW step, {name}", our_step(model()), baselines, rounds=30)


def test_step_beside_the_compiler(race):
    ours, theirs = (with_gradients(build("ResNet-50")) for _ in range(2))
    baselines = {"the three under `torch.compile`": torch.compile(torch_step(theirs, fused=None))}
    race("AdamW step, ResNet-50", our_step(ours), baselines, rounds=20)


def test_whole_training_step(race):
    images = torch.randn(4, 3, 112, 112)

    def training(make_step, **options):
        step = make_step(model := build("ResNet-50"), **options)
        return lambda: (model.zero_grad(), model(images).square().mean().backward(), step())

    baselines = {
        FASTEST: training(torch_step),
        "the same without an EMA": training(torch_step, has_ema=False),
    }
    race(
        "training step without `fuse_for_training_`, ResNet-50, 4 x 112 x 112",
        training(our_step),
        baselines,
        rounds=15,
    )
