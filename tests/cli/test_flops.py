import json

import pytest

from torchfast.cli import main


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    (tmp_path / "some_models.py").write_text(
        "from torch import nn\n"
        "def text(): return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5))\n"
        "def two(): return nn.Bilinear(1, 1, 1)\n"
        "def nothing(): pass\n"
    )
    monkeypatch.chdir(tmp_path)


def test_a_table_and_json(capsys):
    assert main(["flops", "some_models:text", "--input", "2,3:int64", "--backward", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["macs"], report["backward_macs"], report["params"]) == (120, 240, 61)
    assert main(["flops", "some_models:two", "--input", "1000x1", "--input", "(1000, 1)"]) == 0
    assert "2,000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("some_models.py", "package.module:name"),
        ("some_models:absent", "absent"),
        ("absent:text", "No module named 'absent'"),
        ("some_models:nothing", "must be a torch.nn.Module"),
    ],
)
def test_a_bad_model_is_one_line(capsys, spec, message):
    assert main(["flops", spec, "--input", "1"]) == 1
    assert message in capsys.readouterr().err


def test_a_bad_shape_shows_a_good_one(capsys):
    with pytest.raises(SystemExit):
        main(["flops", "some_models:text", "--input", "1,-3"])
    assert "1,3,224,224" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_transformers_config_is_counted_per_token(name, tmp_path, capsys):
    library = pytest.importorskip("transformers")
    library.GPT2Config(n_layer=2).save_pretrained(tmp_path)
    assert main(["flops", str(tmp_path / name), "--seq-len", "512", "--json"]) == 0
    counts, matrices = json.loads(capsys.readouterr().out), 2 * 12 * 768**2 + 768 * 50257
    assert counts["forward_flops_per_token"] == 2 * matrices + 2 * 4 * 512 * 768
    assert counts["training_flops_per_token"] == 3 * counts["forward_flops_per_token"]
    assert counts["masked_training_flops_per_token"] == 6 * matrices + 2 * 6 * 513 * 768
    assert counts["six_n"] == 6 * counts["params"] == 6 * 53_561_088
    assert main(["flops", str(tmp_path / name), "--seq-len", "512"]) == 0
    assert "53,561,088" in capsys.readouterr().out
    assert main(["flops", str(tmp_path / name)]) == 1 and "--seq-len" in capsys.readouterr().err


def counts_of(config, folder, capsys):
    config.save_pretrained(folder)
    assert main(["flops", str(folder), "--seq-len", "16", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("kind", ["GPT2Config", "LlamaConfig"])
def test_the_parameters_are_those_of_the_real_model(kind, tmp_path, capsys):
    library = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 999}
    config = getattr(library, kind)(**sizes)
    real = library.AutoModelForCausalLM.from_config(config)
    assert counts_of(config, tmp_path, capsys)["params"] == real.num_parameters()


def test_a_transformers_that_would_miscount_is_refused(tmp_path, capsys, monkeypatch):
    pytest.importorskip("transformers").GPT2Config(n_layer=1).save_pretrained(tmp_path)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "5.0.0")
    assert main(["flops", str(tmp_path), "--seq-len", "8"]) == 1
    assert "transformers>=5.4 is required" in capsys.readouterr().err


def test_no_layer_of_an_encoder_and_decoder_is_dropped(tmp_path, capsys):
    library = pytest.importorskip("transformers")
    sizes = {"encoder_layers": 2, "decoder_layers": 2}
    kept, dropped = (
        counts_of(library.BartConfig(**sizes, encoder_layerdrop=rate), tmp_path, capsys)
        for rate in (0.0, 0.9)
    )
    assert kept == dropped


def test_a_model_that_runs_every_expert_gets_a_warning(tmp_path, capsys):
    library = pytest.importorskip("transformers")
    counts_of(library.MixtralConfig(num_hidden_layers=1), tmp_path, capsys)
    with pytest.warns(UserWarning) as warnings:
        counts_of(library.Llama4TextConfig(num_hidden_layers=1), tmp_path, capsys)
    assert any("runs every expert" in str(each.message) for each in warnings)
