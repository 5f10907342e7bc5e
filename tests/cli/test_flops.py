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
