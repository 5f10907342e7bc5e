"""Real processes on loopback, against a plain loop in float64."""

import dataclasses
import json
import shutil

import jobs
import pytest
import torch
from support import SAVED, conv_net, in_ranks, snapshot, unchanged
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchfast.common import _ranks
from torchfast.data import ADE20kConfig
from torchfast.train import Hook, TrainerDesc, fit
from torchfast.train.strategies.stages import split

SYNCHRONOUS = [
    {"trainer": "data_parallel"},
    {"trainer": "sharded_tables"},
    {"trainer": "pipeline"},
    {"trainer": "pipeline", "schedule": "1f1b", "microbatches": 8},
    {"trainer": "host_pipeline"},
    {"trainer": "fully_sharded"},
]


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def assert_matches(settings, job, reference=None):
    before = snapshot(job["model"])
    result = fit(
        TrainerDesc(**settings, epochs=2, ema=jobs.EMA), **job, validation=jobs.batches(seed=1)
    )
    assert unchanged(job["model"], before)
    model, average, losses = jobs.by_hand(reference or job, 2)
    close(result.state_dict, dict(model.state_dict()))
    close(result.ema_state_dict, dict(average.state_dict()))
    assert result.losses == pytest.approx(losses)
    for weights, found in (
        (model, result.validation_losses),
        (average, result.ema_validation_losses),
    ):
        each = [jobs.loss(weights.eval()(x), y) for x, y in jobs.batches(seed=1)]
        assert found[-1] == pytest.approx(torch.cat(each).mean().item())


def assert_matches_with_class_weights(settings):
    """Whole microbatches, and one rank's whole part, are ignored."""
    model = jobs.sequential()["model"][:-2].append(nn.Linear(16, 2).double())
    labels = torch.tensor([-1, -1, -1, -1, 0, 1, 1, -1])
    job = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.5)}
    job["loss"] = nn.CrossEntropyLoss(torch.tensor([1.0, 9]).double(), ignore_index=-1)
    job["data"] = [(x, labels.roll(i)) for i, (x, _) in enumerate(jobs.batches([8] * 3))]
    expected = jobs.by_hand(job | {"loss": lambda *pair: job["loss"](*pair)[None]}, 1)
    result = fit(TrainerDesc(**settings), **job)
    close(result.state_dict, dict(expected[0].state_dict()))
    assert result.losses == pytest.approx(expected[2])


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def all_match_the_plain_loop():
    for settings in SYNCHRONOUS:
        assert_matches(settings, jobs.sequential() | {"scheduler": halving})
        job = jobs.sequential()
        outputs = fit(TrainerDesc(**settings, infer=True), job["model"], data=job["data"]).outputs
        close(outputs, [job["model"](x).detach() for x, _ in job["data"]])
    for settings in SYNCHRONOUS[:3]:
        assert_matches_with_class_weights(settings)
    for settings in SYNCHRONOUS[:2]:
        assert_matches(settings, jobs.sequential(sparse=True, optimizer=torch.optim.Adagrad))
        assert_matches(settings, jobs.bag())
        own = [[], jobs.batches((5, 3, 4)), jobs.batches((2,), seed=2)][-_ranks.world_size() :]
        merged = [
            [torch.cat(column) for column in zip(*(o[i] for o in own if len(o) > i), strict=True)]
            for i in range(3)
        ]
        unequal = jobs.bag() | {"data": lambda rank, ranks, own=own: own[rank]}
        assert_matches(settings, unequal, jobs.bag() | {"data": merged})


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_each_synchronous_trainer_matches_one_process(ranks):
    in_ranks(ranks, all_match_the_plain_loop)


@pytest.mark.parametrize(
    "trainer", ["hogwild", "data_parallel", "pipeline", "sharded_tables", "host_tables"]
)
def test_one_worker_is_the_plain_loop(trainer):
    job = jobs.sequential()
    state = torch.get_rng_state()
    assert_matches({"trainer": trainer}, job)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("trainer", ["data_parallel", "pipeline", "sharded_tables", "host_tables"])
def test_one_worker_on_cuda_is_the_plain_loop(trainer, gpu):
    assert_matches({"trainer": trainer, "device": gpu}, jobs.sequential())


class Crash(Hook):
    def __init__(self, number):
        self.number = number

    def before_batch(self, step):
        if step.number == self.number:
            raise ZeroDivisionError


def all_resume(folder):
    for index, settings in enumerate(SYNCHRONOUS):
        job = jobs.sequential(dropout=0.3) | {"scheduler": halving}
        if settings in SYNCHRONOUS[:2]:
            settings = settings | {"counters": {"tables": ["0"], "rare_below": 4, "rare_ratio": 2}}
        x, y = map(torch.cat, zip(*job["data"], strict=True))
        job["data"] = DataLoader(
            TensorDataset(x, y),
            12,
            shuffle=True,
            generator=torch.Generator() if index % 2 else None,
        )
        desc = TrainerDesc(**settings, epochs=3, ema=jobs.EMA)
        expected = fit(desc, **job)
        desc = dataclasses.replace(
            desc, checkpoint_dir=folder / str(index), checkpoint_period=2, resume=True
        )
        with pytest.raises(ZeroDivisionError):
            fit(desc, **job, hooks=[lambda model: Crash(6)])
        found = fit(
            dataclasses.replace(desc, check_nan=["loss"]), **job, hooks=[lambda model: Crash(4)]
        )
        for name in ("state_dict", "ema_state_dict", "counters", "losses"):
            torch.testing.assert_close(
                getattr(found, name), getattr(expected, name), rtol=0, atol=0
            )
    with pytest.raises(ValueError, match="is of fully_sharded on 2 workers"):
        fit(dataclasses.replace(desc, trainer="pipeline"), **job)


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    in_ranks(2, all_resume, tmp_path)
    assert len(list((tmp_path / "0").iterdir())) == 1
    with pytest.raises(FileExistsError, match="set resume"):
        fit(TrainerDesc(checkpoint_dir=tmp_path / "0"), **jobs.sequential())


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_of_a_checkpoint_resumes(tmp_path, version):
    shutil.copytree(SAVED / f"train-{version}", tmp_path / "run")
    desc = dataclasses.replace(
        TrainerDesc.from_file(SAVED / "desc-1.toml"), checkpoint_dir=tmp_path / "run"
    )
    job, (model, average, _) = jobs.bag(), jobs.by_hand(jobs.bag(), 2)
    nn.init.zeros_(job["model"][0].weight)
    result = fit(desc, **job)
    close(
        [result.state_dict, result.ema_state_dict], [dict(m.state_dict()) for m in (model, average)]
    )


def options_across_ranks(folder):
    counted = {
        "counters": {"tables": ["0"], "cvm": True, "rare_below": 4, "rare_ratio": 2},
        "scale_sparse_gradients": ["0"],
    }
    expected = torch.load(folder / "alone.pt")
    for settings in SYNCHRONOUS[:2]:
        result = fit(TrainerDesc(**settings, **counted), **jobs.sequential(extra=6))
        close([result.state_dict, result.counters], expected)

    job = jobs.sequential()
    job["data"][1][1][-1] = torch.nan
    for settings in SYNCHRONOUS[:3]:
        with pytest.raises(FloatingPointError, match=r"in loss.* at batch 2 on rank 1"):
            fit(TrainerDesc(**settings, check_nan=["loss", "7.weight.grad"]), **job)

    job = jobs.sequential()
    job["model"][0].register_forward_hook(lambda table, ids, rows: rows + table.weight[:3])
    with pytest.raises(ValueError, match=r"reads 0\.weight, which is sharded"):
        fit(TrainerDesc(trainer="sharded_tables"), **job)

    dump = {"directory": folder, "fields": ["1", "output"], "tag": "stages"}
    fit(TrainerDesc(trainer="pipeline", dump=dump), **jobs.sequential())
    lines = [
        json.loads(line)
        for line in (folder / f"part-stages-{_ranks.rank()}-0").read_text().splitlines()
    ]
    assert [list(line) for line in lines] == [["batch", ["1", "output"][_ranks.rank()]]] * 32

    model = nn.Sequential(*conv_net()[:3], nn.Conv2d(4, 150, 1), nn.Upsample(8))
    loader = ADE20kConfig(use_synthetic=True, split="val", final_size=8).loader(1000)
    optimizer = torch.optim.SGD(model.parameters())
    result = fit(TrainerDesc(trainer="pipeline"), model, optimizer, nn.CrossEntropyLoss(), loader)
    assert result.state_dict["1.num_batches_tracked"] == 2 * 4  # batches times microbatches


@pytest.mark.slow
def test_the_options_hold_across_ranks(tmp_path):
    counters = {"tables": ["0"], "cvm": True, "rare_below": 4, "rare_ratio": 2}
    alone = fit(
        TrainerDesc(counters=counters, scale_sparse_gradients=["0"]), **jobs.sequential(extra=6)
    )
    torch.save([alone.state_dict, alone.counters], tmp_path / "alone.pt")
    in_ranks(2, options_across_ranks, tmp_path)


@pytest.mark.slow
def test_hogwild_reaches_the_same_loss_with_one_average(tmp_path, caplog):
    job = jobs.sequential(sparse=True, optimizer=torch.optim.SGD) | {
        "data": jobs.batches([8] * 200)
    }
    torch.nn.utils.parametrizations.weight_norm(job["model"][7])
    job["optimizer"] = torch.optim.SGD(job["model"].parameters(), 0.2)
    job["loss"] = lambda output, target: jobs.loss(output, target).mean()
    desc = TrainerDesc(
        trainer="MultiTrainer", epochs=4, ema={"decay": 0.9, "tau": 0}, counters={"tables": ["0"]}
    )
    alone = fit(desc, **job)
    with caplog.at_level("INFO", "torchfast"):
        shared = fit(
            dataclasses.replace(desc, workers=2, fetch=["loss"], checkpoint_dir=tmp_path), **job
        )
    assert (
        shared.losses[-1] < alone.losses[-1] + 0.02 < 0.1
        and "batch 400, rank 0: loss" in caplog.text
    )
    assert torch.equal(shared.counters["0"], alone.counters["0"])
    moved = (shared.state_dict["0.weight"] - job["model"][0].weight).norm()
    assert (
        0 < (shared.ema_state_dict["0.weight"] - shared.state_dict["0.weight"]).norm() < moved / 20
    )


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(jobs.batches())


def test_streams_lose_no_batch():
    job, once = jobs.sequential(), iter(jobs.batches())
    expected = fit(TrainerDesc(), **job).state_dict
    for data in (DataLoader(Stream(), None), lambda rank, ranks: once):
        close(fit(TrainerDesc(), **job | {"data": data}).state_dict, expected)
    once = iter(jobs.batches())
    with pytest.raises(ValueError, match="no batches in epoch 2"):
        fit(TrainerDesc(epochs=2), **job | {"data": data})


def test_inference_sees_the_counts_of_training_and_frozen_layers_stay_frozen():
    job, counters = jobs.sequential(extra=6), {"tables": ["0"], "cvm": True}
    job["model"].append(nn.BatchNorm1d(1).double().eval())
    result = fit(TrainerDesc(counters=counters), **job, validation=job["data"])
    job["model"].load_state_dict(result.state_dict)
    desc = TrainerDesc(infer=True, counters=counters)
    assert fit(desc, **job, counters=result.counters).losses == pytest.approx(
        result.validation_losses
    )
    assert job["model"][-1].num_batches_tracked == 0
    with pytest.raises(ValueError, match="needs the counts"):
        fit(desc, **job)


def test_stages_are_balanced_and_keep_tied_layers_together():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))
    costs = {"0": 900, "1": 100, "2": 400, "3": 400, "4": 800}
    assert split(model, costs, 3) == [["0"], ["1", "2", "3"], ["4"]]
    model[2].weight = model[0].weight
    assert split(model, costs, 3) == [["0", "1", "2"], ["3"], ["4"]]
    with pytest.raises(ValueError, match="3 stages at most"):
        split(model, costs, 4)


def test_early_stopping_follows_the_validation_loss():
    job = jobs.sequential()
    result = fit(
        TrainerDesc(epochs=50, patience=2), **job, validation=[(x, 1 - y) for x, y in job["data"]]
    )
    assert len(result.losses) == 3 and "Validation loss" in str(result)
    per_sample = 2 * 3 * (12 * 16 + 16 * 16 + 16)
    assert result.to_dict()["flops_per_second"] == pytest.approx(
        per_sample * result.samples_per_second
    )


def test_a_loss_that_does_not_ignore_the_background_is_told_to():
    data = [(torch.randn(2, 3, 1, 2), torch.tensor([[[0, 149]], [[-1, 7]]]))]
    model = nn.Conv2d(3, 150, 1)
    with pytest.raises(ValueError, match="ignore_index=-1"):
        fit(TrainerDesc(), model, torch.optim.SGD(model.parameters()), nn.CrossEntropyLoss(), data)


@pytest.mark.slow
def test_hogwilds_workers_validate_the_average_and_get_their_weights_back():
    job = jobs.sequential()
    result = fit(
        TrainerDesc(trainer="hogwild", workers=2, epochs=2, ema=jobs.EMA),
        **job,
        validation=jobs.batches(seed=1),
    )
    for state, losses in (
        (result.state_dict, result.validation_losses),
        (result.ema_state_dict, result.ema_validation_losses),
    ):
        job["model"].load_state_dict(state)
        each = [jobs.loss(job["model"](x), y) for x, y in jobs.batches(seed=1)]
        assert losses[-1] == pytest.approx(torch.cat(each).mean().item())
    assert "Of the average" in str(result)
