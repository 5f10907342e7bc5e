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


def small_llama(folder, **options):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = pytest.importorskip("transformers").LlamaConfig
    config(num_hidden_layers=2, vocab_size=4096, **sizes, **options).save_pretrained(folder)
    return "memory", str(folder), "--seq-len", "512"


def test_qlora_with_a_chunked_loss(capsys, tmp_path):
    pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    run = *small_llama(tmp_path), "--dtype", "bfloat16", "--lora-rank", "8", "--checkpointing"
    plain, chunked = found_by(capsys, *run), found_by(capsys, *run, "--loss-chunks", "8")
    assert plain["peak"] - chunked["peak"] > 512 * 4096 * (4 + 2)  # the logits in both dtypes
    weights = 2 * (4 * 256 * 256 + 3 * 256 * 512)
    saved = plain["weights"] - found_by(capsys, *run, "--quantize", "4bit")["weights"]
    assert saved == pytest.approx(weights * (2 - 0.5 - 1 / 64), rel=0.03)
    small_llama(
        tmp_path, quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True}
    )
    assert plain["weights"] - found_by(capsys, *run)["weights"] == pytest.approx(weights, rel=0.03)
    small_llama(tmp_path, quantization_config={"quant_method": "awq"})
    assert main(list(run)) == 1 and "awq, cannot be counted" in capsys.readouterr().err


@pytest.mark.slow
def test_each_remedy_is_a_command_that_saves_what_it_says(capsys, tmp_path):
    pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    remedies = found_by(capsys, *(run := small_llama(tmp_path)), "--budget", "1MiB")["remedies"]
    wanted = (
        "--quantize 4bit --lora-rank 16",
        "--loss-chunks 8",
        "--shards 8 --param-dtype bfloat16",
    )
    for options in wanted:
        assert found_by(capsys, *run, *options.split())["peak"] == remedies[options]


@pytest.mark.slow
def test_the_config_of_a_diffusers_pipeline(capsys, tmp_path):
    options = {"block_out_channels": (32, 32), "cross_attention_dim": 16, "layers_per_block": 1}
    options["down_block_types"] = "CrossAttnDownBlock2D", "DownBlock2D"
    options["up_block_types"] = "UpBlock2D", "CrossAttnUpBlock2D"
    model = pytest.importorskip("diffusers").UNet2DConditionModel(**options)
    model.save_config(tmp_path / "unet")
    inputs = "--input", "2,4,32,32", "--input", "2:int64", "--input", "2,7,16"
    found = found_by(capsys, "memory", str(tmp_path), *inputs, "--budget", "20MiB")
    assert found["weights"] == pytest.approx(4 * model.num_parameters(), rel=0.05)
    assert "--checkpointing" in found["remedies"]
    adapted = found_by(
        capsys, "memory", str(tmp_path), *inputs, "--lora-rank", "1", "--quantize", "4bit"
    )
    assert adapted["optimizer_state"] < 0.2 * found["optimizer_state"]


@pytest.mark.parametrize("edit", [('"silu"', '"SILU"'), ("4096", '"4096"')])
def test_a_mistyped_config_gives_one_line(capsys, tmp_path, edit):
    run, path = small_llama(tmp_path), tmp_path / "config.json"
    path.write_text(path.read_text().replace(*edit))
    assert main(list(run)) == 1 and "config of" in capsys.readouterr().err


def test_a_small_model_fits_a_large_gpu_and_a_guess_gives_no_verdict(capsys, tmp_path, monkeypatch):
    (tmp_path / "memory_zoo.py").write_text(
        "from torch import nn\n"
        "def small(): return nn.Linear(4, 4)\n"
        "class Selecting(nn.Linear):\n"
        "    def forward(self, x): return super().forward(x[x[:, 0] > 0])\n"
        "def selecting(): return Selecting(4, 4)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name, verdict in (("small", "is at least 16,777,216"), ("selecting", "cannot tell")):
        assert main(["memory", f"memory_zoo:{name}", "--input", "2,4", "--card", "H100"]) == 0
        assert verdict in capsys.readouterr().out
