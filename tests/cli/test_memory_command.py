import json

import pytest

from torchfast.cli import main

RESNET = ["memory", "torchvision.models:resnet18", "--input", "64,3,224,224"]


def found_by(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_run_that_does_not_fit_gets_remedies_that_save_what_they_say(capsys):
    pytest.importorskip("torchvision")
    found = found_by(capsys, *RESNET, "--ema", "--budget", "1GiB", "--card", "T4")
    assert not found["fits"] and found["optimizer_state"] == pytest.approx(8 * 11_689_512, rel=1e-3)
    assert found["seconds_per_step"] == pytest.approx(64 * 6 * 1.81e9 / (0.4 * 8.1e12), rel=0.03)
    assert (
        found_by(capsys, *RESNET, "--ema", "--checkpointing")["peak"]
        == found["remedies"]["--checkpointing"]
    )
    assert found["remedies"]["--fuse-for-training"] < 0.9 * found["peak"]
    assert main([*RESNET, "--ema", "--budget", "1GiB", "--batch", str(found["largest_batch"])]) == 0
    assert "It fits into 1.00 GiB" in capsys.readouterr().out


@pytest.mark.slow
def test_a_config_of_transformers_with_a_lora(capsys, tmp_path):
    pytest.importorskip("peft")
    pytest.importorskip("transformers").LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    command = "memory", str(tmp_path), "--seq-len", "512", "--dtype", "bfloat16"
    found = found_by(capsys, *command, "--lora-rank", "8", "--moments", "packed", "--checkpointing")
    assert found["optimizer_state"] == 2 * 8 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    assert found_by(capsys, *command, "--optimizer", "none")["kv_cache"] == 2 * 512 * 4096 * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--card", "A100"], "several sizes"),
        (["--card", "Voodoo"], "give --budget"),
        (["--batch", "0"], "--batch must be at least 1"),
        (["--optimizer", "torch-adamw", "--moments", "packed"], "--moments needs"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    pytest.importorskip("torchvision")
    assert main([*RESNET, *arguments]) == 1 and message in capsys.readouterr().err
