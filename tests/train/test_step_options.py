"""Precision, accumulation, clipping and compilation, against a plain loop in one process."""

import copy
import dataclasses
import math

import jobs
import pytest
import torch
from support import in_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import torchfast
from torchfast.common import _ranks
from torchfast.train import Hook, TrainerDesc, fit
from torchfast.train.strategies import data_parallel

TRAINERS = ["data_parallel", "fully_sharded", "pipeline", "sharded_tables"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def plain_loop(job, accumulate=1, max_grad_norm=math.inf, precision=None, epochs=2):
    """It joins the batches of a step into one, and uses torch's own optimizer."""
    model = copy.deepcopy(job["model"])
    kind = getattr(torch.optim, type(job["optimizer"]).__name__)
    optimizer = kind(model.parameters(), lr=0.05)
    ema, losses = torchfast.ModelEMA(model, **jobs.EMA).attach(optimizer), []
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    for _ in range(epochs):
        total = 0
        for start in range(0, len(job["data"]), accumulate):
            x, y = map(torch.cat, zip(*job["data"][start : start + accumulate], strict=True))
            optimizer.zero_grad()
            with torch.autocast("cpu", DTYPES.get(precision), enabled=precision is not None):
                loss = job["loss"](model(x), y).mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            scaler.step(optimizer)
            scaler.update()
            total += loss.item() * len(x)
        losses.append(total / sum(len(x) for x, _ in job["data"]))
    return model, ema, losses


def assert_matches(trainer, job, tolerance=1e-9, compile=False, **options):
    result = fit(
        TrainerDesc(trainer=trainer, epochs=2, ema=jobs.EMA, compile=compile, **options), **job
    )
    model, ema, losses = plain_loop(job, **options)
    torch.testing.assert_close(
        [result.state_dict, result.ema_state_dict],
        [dict(model.state_dict()), dict(ema.ema.state_dict())],
        rtol=tolerance,
        atol=tolerance,
        msg=lambda message: f"{trainer}, {type(job['optimizer'])}, {options}: {message}",
    )
    assert result.losses == pytest.approx(losses, rel=max(tolerance, 1e-6))
    return ema


def in_float32(package=torch.optim, **options):
    job = jobs.sequential(optimizer=package.SGD, **options)
    job["model"].float()
    return job | {"data": [(x, y.float()) for x, y in job["data"]]}


def classifier():
    """Its batches have unequal numbers of ignored labels."""
    job = jobs.sequential(optimizer=torch.optim.SGD)
    model = job["model"][:-1].append(nn.Linear(16, 2).double())
    data = [(x, y.long().where(x[:, 1] > 4 * n, -1)) for n, (x, y) in enumerate(job["data"])]
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 9]).double(), ignore_index=-1)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.05)} | {
        "loss": loss,
        "data": data,
    }


def overflowing(package):
    """Its first steps overflow float16, in the embedding's gradient for only some of the rows."""
    job = in_float32(package)
    return job | {"loss": lambda output, target: 30 * jobs.loss(output, target)}


def all_options_match(trainers):
    for trainer in trainers:
        for package in (torch.optim, torchfast.optim):
            job = jobs.sequential(optimizer=package.Adam)
            assert_matches(trainer, job, accumulate=3, max_grad_norm=0.1)
            assert_matches(trainer, in_float32(package), 1e-6, max_grad_norm=0.1)
        assert_matches(trainer, classifier(), accumulate=3)


@pytest.mark.parametrize("trainer", ["hogwild", "data_parallel", "fully_sharded", "host_tables"])
def test_one_worker_accumulates_and_clips_as_the_plain_loop(trainer):
    all_options_match([trainer])


@pytest.mark.parametrize("package", [torch.optim, torchfast.optim])
def test_mixed_precision_is_the_plain_loop(package):
    assert_matches("data_parallel", in_float32(package), 1e-6, precision="bf16")
    ema = assert_matches(
        "data_parallel", overflowing(package), 1e-6, precision="fp16", max_grad_norm=1
    )
    assert 0 < ema.updates < 10


def test_one_worker_on_cuda_accumulates_and_clips(gpu):
    all_options_match(["data_parallel", "host_tables"])


class Crash(Hook):
    def before_batch(self, step):
        if step.number == 9:
            raise ZeroDivisionError


class SameSteps(Hook):
    """All ranks must skip the same steps, or their scales would part."""

    def __init__(self, model):
        self.weight = next(p for p in model.parameters() if not p.is_meta)

    def before_batch(self, step):
        self.before = torchfast.common._sharding.local(self.weight).detach().clone()

    def after_step(self, step):
        moved = not torch.equal(torchfast.common._sharding.local(self.weight), self.before)
        assert len(set(_ranks.gather(moved))) == 1


def across_ranks(folder):
    all_options_match(TRAINERS)
    for trainer in TRAINERS:
        # The ranks round their parts of a batch, so the limit is that of the 16-bit type.
        assert_matches(trainer, in_float32(), 2**-8, precision="bf16", accumulate=2)
        for package in (torch.optim, torchfast.optim):
            job = overflowing(package) | {"hooks": [SameSteps]}
            desc = TrainerDesc(trainer=trainer, precision="fp16", accumulate=2, max_grad_norm=1)
            desc = dataclasses.replace(desc, epochs=4, ema=jobs.EMA)
            expected = fit(desc, **job)
            assert all(tensor.isfinite().all() for tensor in expected.state_dict.values())
            assert expected.losses[1] > expected.losses[3]
            place = folder / trainer / package.__name__
            desc = dataclasses.replace(desc, checkpoint_dir=place, checkpoint_period=3, resume=True)
            with pytest.raises(ZeroDivisionError):
                fit(desc, **job | {"hooks": [lambda model: Crash()]})
            found = fit(desc, **job | {"hooks": []})
            for name in ("state_dict", "ema_state_dict", "losses"):
                torch.testing.assert_close(
                    getattr(found, name), getattr(expected, name), rtol=0, atol=0
                )

    exchanges, make_ddp = [], data_parallel.data_parallel

    def counting(model, **options):
        ddp = make_ddp(model, **options)
        ddp.register_comm_hook(
            None, lambda _, bucket: exchanges.append(1) or allreduce_hook(_, bucket)
        )
        return ddp

    data_parallel.data_parallel = counting
    fit(TrainerDesc(accumulate=3), **jobs.sequential())
    assert len(exchanges) == 2


@pytest.mark.slow
def test_the_options_hold_across_ranks_and_through_a_resume(tmp_path):
    in_ranks(2, across_ranks, tmp_path)


def blocks_are_sharded():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)]
    job = jobs.sequential()
    model = nn.Sequential(*job["model"][:-1], *blocks, job["model"][-1]).double()
    job |= {"model": model, "optimizer": torchfast.optim.AdamW(model.parameters(), 0.05)}

    def check(model):
        assert hasattr(model[7], "reshard") and model[7][0].weight.to_local().shape == (8, 16)
        return Hook()

    assert_matches("fully_sharded", job | {"hooks": [check]}, accumulate=2)


def compiled():
    blocks_are_sharded()
    for trainer in TRAINERS[:3]:
        job = jobs.sequential() | {"data": jobs.batches((8, 8))}
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        assert_matches(trainer, job, compile=True, accumulate=2)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before, trainer
        torch.compiler.reset()


@pytest.mark.slow
def test_compiled_and_sharded_by_block():
    in_ranks(2, compiled)


def test_hooks_see_every_batch_but_only_real_steps():
    class Noting(Hook):
        def before_step(self, step):
            events.append((step.number, step.total))

    events, counters = [], {"tables": ["0"]}
    desc = TrainerDesc(accumulate=3, counters=counters)
    result = fit(desc, **jobs.sequential(), hooks=[lambda model: Noting()])
    assert events == [(3, 23), (5, 9)]
    expected = fit(TrainerDesc(counters=counters), **jobs.sequential())
    assert torch.equal(result.counters["0"], expected.counters["0"])


@pytest.mark.parametrize("weight", [None, torch.tensor([0.0, 1])])
def test_a_batch_without_a_label_that_counts_adds_nothing(weight):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    labelled = (x, torch.tensor([0, 1, 1, -1]))
    void = (x, torch.full([4], -1 if weight is None else 0))
    job = (
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        nn.CrossEntropyLoss(weight, ignore_index=-1),
    )
    found, expected = (
        fit(TrainerDesc(epochs=2), *job, data, validation=data)
        for data in ([labelled, void], [labelled])
    )
    assert (found.losses, found.validation_losses) == (expected.losses, expected.validation_losses)
    torch.testing.assert_close(found.state_dict, expected.state_dict, rtol=0, atol=0)


def test_patience_stops_on_a_flat_loss():
    job = jobs.sequential()
    job["optimizer"].param_groups[0]["lr"] = 0.0
    assert len(fit(TrainerDesc(epochs=9, patience=2), **job).losses) == 3


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_wrapping_optimizer_and_its_hooks_are_copied_and_resumed(workers, tmp_path):
    lookahead = pytest.importorskip("timm.optim").Lookahead

    def clamp_weights(optimizer, args, kwargs):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data.clamp_(-0.1, 0.1)

    def make():
        job = jobs.sequential()
        job["optimizer"].register_step_post_hook(clamp_weights)
        return job | {"optimizer": lookahead(job["optimizer"], k=3)}

    desc = TrainerDesc(trainer="pipeline", workers=workers, checkpoint_dir=tmp_path, resume=True)
    if workers == 1:
        fit(desc, **make())
    found, job = fit(dataclasses.replace(desc, epochs=2), **make()), make()
    for x, y in job["data"] * 2:
        job["optimizer"].zero_grad()
        jobs.loss(job["model"](x), y).mean().backward()
        job["optimizer"].step()
    torch.testing.assert_close(found.state_dict, dict(job["model"].state_dict()))


def test_a_hook_that_would_act_on_the_original_is_refused():
    job = jobs.sequential()
    weight = job["model"][2].weight
    with job["optimizer"].register_step_post_hook(lambda *args: weight.data.zero_()):  # noqa: SIM117
        with pytest.raises(ValueError, match="refers to the model"):
            fit(TrainerDesc(), **job)
    ema = torchfast.ModelEMA(job["model"]).attach(job["optimizer"])
    with pytest.raises(ValueError, match="EMA is attached"):
        fit(TrainerDesc(), **job)
    assert ema.updates == 0


def test_the_validation_loss_with_ignored_labels_does_not_depend_on_the_batches():
    job = classifier()
    result = fit(TrainerDesc(), **job, validation=job["data"])
    job["model"].load_state_dict(result.state_dict)
    x, y = map(torch.cat, zip(*job["data"], strict=True))
    assert result.validation_losses == pytest.approx([job["loss"](job["model"](x), y).item()])


def muon_with_a_limit_matches_the_plain_loop():
    for trainer in ("data_parallel", "fully_sharded", "pipeline"):
        job = jobs.sequential()
        groups = torchfast.optim.muon_groups(job["model"])
        is_divided = trainer == "data_parallel"
        job["optimizer"] = torchfast.optim.Muon(groups, 0.05, skip_grad_norm=0.6, max_grad_norm=0.3)
        expected, _, losses = jobs.by_hand(job, 2)
        job["optimizer"].param_groups[0]["distributed"] = is_divided
        result = fit(TrainerDesc(trainer=trainer, epochs=2), **job)
        torch.testing.assert_close(result.state_dict, dict(expected.state_dict()))
        job["optimizer"].skip_grad_norm = None
        assert jobs.by_hand(job, 2)[2] != losses


def test_muon_with_a_limit_for_skipping_on_two_ranks():
    in_ranks(2, muon_with_a_limit_matches_the_plain_loop)
