import gzip
import hashlib
import json
import math
import re
from contextlib import ExitStack

import jobs
import pytest
import torch
from support import snapshot, unchanged
from torch import nn

from torchfast.train import CopyHook, CounterHook, NanHook, ScaleHook, Step, TrainerDesc, fit


def hand_step(number, model, hooks, x, target=None, criterion=torch.mean):
    """A loop as a user writes it."""
    optimizer = torch.optim.SGD(model.parameters(), 1)
    step = Step(number, {"target": target}, len(x))
    optimizer.zero_grad()
    for hook in hooks:
        hook.before_batch(step)
    step.values["loss"] = criterion(output := model(x))
    step.values["loss"].backward()
    for hook in hooks:
        hook.before_step(step)
    optimizer.step()
    for hook in hooks:
        hook.after_step(step)
    return output


def test_fetch_logs_every_period_and_debug_adds_the_phases(caplog):
    desc = TrainerDesc(
        fetch={"loss": "100% [loss]", "2": "hidden"}, print_period=2, debug=True, ema={}
    )
    job = jobs.sequential()
    with caplog.at_level("INFO", "torchfast.train"):
        fit(desc, **job)
    first, second = caplog.messages
    assert second.startswith("batch 4") and "(mean of (8, 16))" in first
    assert re.findall(r"(\w+) [\d.]+ ms", first) == [
        "reading",
        "forward",
        "backward",
        "step",
        "EMA",
    ]
    model = jobs.by_hand(job | {"data": job["data"][:1]}, 1)[0]
    x, y = job["data"][1]
    assert f"100% [loss] {jobs.loss(model(x), y).mean().item():.6g}," in first
    with pytest.raises(ValueError, match="did you mean 'loss'"):
        fit(TrainerDesc(fetch=["los"]), **job)


def test_a_nan_stops_the_step_before_it_is_applied():
    before = snapshot(model := nn.Sequential(nn.Linear(1, 1)))
    with NanHook(model, ["0", "loss"]) as hook, pytest.raises(FloatingPointError) as raised:
        hand_step(7, model, [hook], torch.tensor([[math.inf]]))
    assert "in 0, loss at batch 7 on rank 0" in str(raised.value)
    assert unchanged(model, before) and not model[0]._forward_hooks


def dumped(folder, job=None, **options):
    job = job or jobs.sequential()
    data = [
        {"input": x, "target": y, "id": [f"é{i}.{k}" for k in range(len(x))]}
        for i, (x, y) in enumerate(job["data"])
    ]
    fit(TrainerDesc(infer=True, dump={"directory": folder, **options}), job["model"], data=data)
    texts = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
    unpack = gzip.decompress if "converter" in options else bytes
    return {name: list(map(json.loads, unpack(text).splitlines())) for name, text in texts.items()}


def test_a_dump_has_a_line_for_each_sample_and_batch(tmp_path):
    job = jobs.sequential()
    x, model = job["data"][0][0], job["model"]
    [lines] = dumped(tmp_path, fields=["2", "output"], parameters=["7.bias"]).values()
    assert lines[1] == {
        "batch": 1,
        "id": "é0.1",
        "2": model[:3](x)[1].tolist(),
        "output": model(x)[1].tolist(),
    }
    assert len(lines) == 32 + 5 and lines[8] == {"batch": 1, "7.bias": model[7].bias.tolist()}

    options = {"fields": ["output"], "values_only": True, "decimals": 2, "files": 3}
    files = dumped(tmp_path, **options, mode="overwrite")
    assert {name: len(lines) for name, lines in files.items()} == {
        "part-0-0": 11,
        "part-0-1": 11,
        "part-0-2": 10,
    }
    assert files["part-0-0"][0] == [[round(model(x)[0].item(), 2)]]
    assert dumped(tmp_path, **options, mode="append")["part-0-2"] == 2 * files["part-0-2"]
    assert list(dumped(tmp_path, fields=["target"], tag="b")) == [*files, "part-b-0-0"]


def test_a_converter_gets_every_line_and_its_failure_is_an_error(tmp_path):
    assert len(dumped(tmp_path, fields=["output"], converter=["gzip", "-1"])["part-0-0"]) == 32
    with pytest.raises(OSError, match="ended with status 1"):
        dumped(tmp_path, fields=["output"], converter=["false"], tag="b")
    with pytest.raises(FileNotFoundError, match="was not found"):
        dumped(tmp_path, fields=["output"], converter=["gzip; true"])


@pytest.mark.parametrize("sampling", ["random", "hash"])
def test_sampling_keeps_one_in_interval(tmp_path, sampling):
    job = jobs.sequential() | {"data": jobs.batches([100] * 10)}
    [lines] = dumped(tmp_path, job, fields=["target"], interval=5, sampling=sampling).values()
    assert 160 < len(lines) < 240
    if sampling == "hash":  # whatever the process, the seed or the batch
        kept = [f"é{i}.{k}" for i in range(10) for k in range(100)]
        kept = [id for id in kept if int(hashlib.sha256(id.encode()).hexdigest(), 16) % 5 == 0]
        assert [line["id"] for line in lines] == kept


def test_counters_feed_the_model_and_raise_the_weights_of_rare_rows():
    model, weights = nn.Sequential(nn.Embedding(4, 1, padding_idx=3)), []

    def criterion(output):
        weights.append(hook.weighted(torch.ones(2), torch.tensor([1, 1.2])).tolist())
        return output.sum()

    with CounterHook(model, tables=["0"], cvm=True, rare_below=2, rare_ratio=1) as hook:
        hand_step(1, model, [hook], torch.tensor([[0, 1], [0, 3]]), torch.tensor([1, 0]), criterion)
        assert hook.counts["0"].tolist() == [[2, 1], [1, 1], [0, 0], [0, 0]]
        output = hand_step(2, model, [hook], torch.tensor([[0, 1], [0, 0]]), [0, 0], criterion)
    assert output[0, 0, :2].tolist() == pytest.approx([math.log(3), math.log(2 / 3)])
    assert weights == [
        pytest.approx([math.log(math.e + 1)] * 2),
        pytest.approx([math.log(math.e + 0.5), 1.2]),
    ]


def test_counters_follow_the_offsets_of_bags():
    model, step = nn.Sequential(nn.EmbeddingBag(3, 1)), Step(1, {"target": [1, 0, 0]}, 3)
    with CounterHook(model, tables=["0"]) as hook:
        hook.before_batch(step)
        model[0](torch.tensor([0, 1, 1, 2]), torch.tensor([0, 2, 2]))
        hook.after_step(step)
    assert hook.counts["0"].tolist() == [[1, 1], [2, 1], [1, 0]]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("touched_only", [False, True])
def test_tables_are_scaled_and_copied(sparse, touched_only):
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.zeros(3, 1), False, sparse=sparse))
    model[0].twin = nn.Embedding.from_pretrained(torch.ones(3, 1))
    seen = []
    with ExitStack() as stack:
        copy = CopyHook(
            model, sources=["0"], destinations=["0.twin"], period=2, touched_only=touched_only
        )
        hooks = [stack.enter_context(hook) for hook in (ScaleHook(model, ["0"]), copy)]
        for number, ids in enumerate([[0, 0], [0, 0], [1]], 1):
            hand_step(number, model, hooks, torch.tensor(ids))
            seen.append(model[0].twin.weight.flatten().tolist())
    rest = int(touched_only)
    assert seen == [[1, 1, 1], [-4, rest, rest], [-4, rest, rest]]
    assert model[0].twin.weight.flatten().tolist() == [-4, -1, rest]
