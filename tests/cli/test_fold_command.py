import pytest
import torch
from support import randomise_norms

from torchfast.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SOURCE = """
import torch
from torch import nn
def net(width=4): return nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU())
def seeded(): return torch.manual_seed(0) and net()
def loaded(): return (model := net()).load_state_dict(torch.load("w.pt")) and model
instance = net()
class TwoOutputs(nn.Conv2d):
    def forward(self, x): return {"map": (y := super().forward(x)), "mean": y.mean((2, 3))}
class Branching(nn.Conv2d):
    def forward(self, x): return super().forward(x if x.sum() > 0 else -x)
def branching(): return Branching(3, 4, 1)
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
        ("models_to_fold:two_faced", "old.pt2", ["--random-weights"], "no file was written"),
        ("models_to_fold:net", "old.pt", [], ".onnx or .pt2"),
        ("models_to_fold:net", "old.pt2", ["--weights", "models_to_fold.py"], "fold.py is damaged"),
        ("models_to_fold:net", "old.pt2", ["--weights", "old.pt2"], "is the file of the weights"),
        ("models_to_fold:net", "old.pt2", [], "has random weights: 0.weight"),
        ("models_to_fold:seeded", "old.pt2", [], "nothing shows that the weights"),
        ("models_to_fold:instance", "old.pt2", [], "nothing shows that the weights"),
        ("models_to_fold:branching", "old.pt2", ["--random-weights"], "models_to_fold.py:11:"),
        ("models_to_fold:branching", "old.onnx", ["--random-weights"], "data-dependent"),
    ],
)
def test_a_failure_names_its_cause_and_keeps_the_old_file(
    tmp_path, capfd, model, out, options, message
):
    (tmp_path / out).write_text("old")
    assert fold(model, out, *options) == 1
    assert message in (text := capfd.readouterr().err) and len(text.splitlines()) <= 4
    assert (tmp_path / out).read_text() == "old"


def test_a_factory_that_loads_its_weights_needs_none():
    torch.save(__import__("models_to_fold").net().state_dict(), "w.pt")
    assert fold("models_to_fold:loaded", "out.pt2") == 0


@pytest.mark.parametrize("out", ["out.pt2", "out.onnx"])
def test_arguments_a_dynamic_batch_float16_and_names(out):
    model, x = __import__("models_to_fold").TwoOutputs(3, 5, 1), torch.randn(7, 3, 32, 32)
    torch.save(model.state_dict(), "w.pt")
    options = "--arg in_channels=3 --arg out_channels=5 --arg kernel_size=(1,1) --weights w.pt "
    options += "--dynamic-batch --float16 --output-name features --output-name scores"
    assert fold("models_to_fold:TwoOutputs", out, *options.split()) == 0
    if out.endswith("onnx"):
        session = pytest.importorskip("onnxruntime").InferenceSession(out)
        found = torch.from_numpy(session.run(["scores"], {"input_0": x.half().numpy()})[0])
    else:
        found = torch.export.load(out).module()(x.half())["scores"]
    torch.testing.assert_close(found, model(x)["mean"].half(), atol=2e-3, rtol=2e-3)


def test_weights_that_transformers_saves_under_other_names():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 32}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes, num_hidden_layers=1)
    )
    model.eval().save_pretrained("vit")
    assert fold("vit", "vit.pt2", "--weights", "vit") == 0
    x = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(torch.export.load("vit.pt2").module()(x)[0], model(x).logits)
    assert fold("vit", "five.pt2", "--arg", "num_labels=5") == 1


def test_models_of_timm_and_transformers(capsys):
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    torch.save(randomise_norms(timm.create_model("test_resnet")).state_dict(), "timm.pt")
    assert fold("timm:test_resnet", "timm.pt2", "--weights", "timm.pt") == 0
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model, x = transformers.ResNetForImageClassification(config), torch.randn(1, 3, 32, 32)
    randomise_norms(model).eval().save_pretrained("resnet")
    assert fold("resnet", "resnet.pt2") == 0
    torch.testing.assert_close(torch.export.load("resnet.pt2").module()(x)[0], model(x).logits)
    files = pytest.importorskip("safetensors.torch")
    state = files.load_file(path := "resnet/model.safetensors")
    files.save_file({k: v.clone() for k, v in state.items() if "running_var" not in k}, path)
    assert fold("resnet", "lacking.pt2") == 1 and "lacks the weights" in capsys.readouterr().err
    for name in ("timm:test_resnet", "resnet"):
        assert main(["flops", name, "--input", "1,3,32,32"]) == 0
