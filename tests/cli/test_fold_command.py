import pytest
import torch
from support import randomise_norms

from torchfast.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SOURCE = """
import torch
from torch import nn
def net(): return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
class TwoFaced(nn.Conv2d):
    def forward(self, x): return super().forward(x) + torch.compiler.is_exporting()
def two_faced(): return TwoFaced(3, 4, 1)
"""


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    (tmp_path / "models_to_fold.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def fold(model, out, *options, shape="1,3,32,32"):
    return main(["fold", model, "--input", shape, "-o", out, *options])


@pytest.mark.parametrize(("weights", "out"), [("w.pt", "a b.pt2"), ("w.safetensors", "m.onnx")])
def test_the_written_file_computes_what_the_weights_do(tmp_path, capsys, weights, out):
    model, x = randomise_norms(__import__("models_to_fold").net()).eval(), torch.randn(1, 3, 32, 32)
    saver = pytest.importorskip("safetensors.torch").save_file if "safe" in weights else torch.save
    saver(model.state_dict(), weights)
    assert fold("models_to_fold:net", out, "--weights", weights) == 0
    assert "1 folded" in capsys.readouterr().out and not list(tmp_path.glob(".fold-*"))
    if out.endswith("onnx"):
        session = pytest.importorskip("onnxruntime").InferenceSession(out)
        found = torch.from_numpy(session.run(None, {"input_0": x.numpy()})[0])
    else:
        found = torch.export.load(out).module()(x)
    torch.testing.assert_close(found, model(x))


@pytest.mark.parametrize(
    ("model", "out", "options", "message"),
    [
        ("models_to_fold:two_faced", "old.pt2", [], "no file was written"),
        ("models_to_fold:net", "old.pt", [], ".onnx or .pt2"),
        ("models_to_fold:net", "old.pt2", ["--weights", "models_to_fold.py"], "not a state_dict"),
    ],
)
def test_a_failure_names_its_cause_and_keeps_the_old_file(
    tmp_path, capsys, model, out, options, message
):
    (tmp_path / out).write_text("old")
    assert fold(model, out, *options) == 1
    assert message in capsys.readouterr().err and (tmp_path / out).read_text() == "old"


def test_models_of_timm_and_transformers(capsys):
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    torch.save(randomise_norms(timm.create_model("test_resnet")).state_dict(), "timm.pt")
    assert fold("timm:test_resnet", "timm.pt2", "--weights", "timm.pt") == 0
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model, x = transformers.ResNetForImageClassification(config), torch.randn(1, 3, 32, 32)
    randomise_norms(model).eval().save_pretrained("resnet")
    assert fold("resnet", "resnet.pt2") == 0
    torch.testing.assert_close(torch.export.load("resnet.pt2").module()(x)[0], model(x).logits)
    for name in ("timm:test_resnet", "resnet"):
        assert main(["flops", name, "--input", "1,3,32,32"]) == 0
