"""The helpers of torchfast.loop, through the names that YOLOv5 gives them."""

import copy
import gc
import io
import logging
import math
import os
import sys
import time
import weakref
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import conv_net, in_ranks, snapshot, unchanged
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchfast
from torchfast.compat import yolov5 as y


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda index: SimpleNamespace(name=f"Gpu {index}", total_memory=2**33),
    )
    monkeypatch.delenv("LOCAL_RANK", raising=False)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "cuda:0"),
        (None, "cuda:0"),
        (" CPU", "cpu"),
        (0, "cuda:0"),
        ("CUDA:1", "cuda:1"),
        ("1, 0", "cuda:1"),
        (torch.device("cuda:1"), "cuda:1"),
        (torch.device("cpu"), "cpu"),
    ],
)
def test_select_device_takes_every_form_and_leaves_the_environment(two_gpus, given, expected):
    before = dict(os.environ)
    assert y.select_device(given, 4) == torch.device(expected) and os.environ == before


def test_select_device_names_what_is_wrong(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    wrong = {
        "2": "no cuda:2",
        "0,1": "does not divide",
        "0,0": "twice",
        "gpu": "must read like",
        "mps": "not available",
    }
    for given, message in wrong.items():
        with pytest.raises(ValueError, match=message):
            y.select_device(given, 3)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert y.select_device("0,1") == y.select_device() == torch.device("cuda:1")
    assert y.device_count() == 2 and abs(y.time_sync() - time.time()) < 60


def on_two_ranks(folder):
    rank = dist.get_rank()
    with y.torch_distributed_zero_first(rank):
        if rank == 0:
            time.sleep(0.3)
            (folder / "data").touch()
        assert (folder / "data").exists()
    with pytest.raises(Exception, match="no network"), y.torch_distributed_zero_first(rank):
        raise OSError("no network" if rank == 0 else "the block must not run here")
    wrapped = y.smart_DDP(model := nn.Linear(1, 1))
    wrapped(torch.tensor([[2.0 * rank]])).sum().backward()
    assert model.weight.grad == 1 and y.is_parallel(wrapped) and y.de_parallel(wrapped) is model


@pytest.mark.slow
def test_ranks_wait_for_rank_0_but_not_for_its_failure(tmp_path, monkeypatch):
    in_ranks(2, on_two_ranks, tmp_path)
    with y.torch_distributed_zero_first(-1):
        assert not y.is_parallel(y.smart_DDP(nn.Linear(1, 1)))
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.setenv(name, "1")
    with pytest.raises(RuntimeError, match="have not joined"):
        y.smart_DDP(nn.Linear(1, 1))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSProp", "SGD"])
def test_the_optimizer_has_biases_then_weights_then_norms(name):
    class OwnRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4))

    layers = nn.Embedding(4, 4), nn.Linear(4, 4), nn.GRU(4, 4), nn.MultiheadAttention(4, 1)
    model = nn.Sequential(*layers, nn.LayerNorm(4), OwnRMSNorm())
    model[1].weight = model[0].weight
    optimizer = y.smart_optimizer(model, name, 0.1, 0.8, 0.01)
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [" ".join(names[p] for p in group["params"]) for group in optimizer.param_groups] == [
        "1.bias 2.bias_ih_l0 2.bias_hh_l0 3.in_proj_bias 3.out_proj.bias 4.bias",
        "0.weight 2.weight_ih_l0 2.weight_hh_l0 3.in_proj_weight 3.out_proj.weight",
        "4.weight 5.gain",
    ]
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0, 0.01, 0]
    options = optimizer.defaults
    assert type(optimizer).__name__.lower() == name.lower() and options.get("nesterov", True)
    assert options.get("momentum") == 0.8 or options["betas"][0] == 0.8


def test_smart_resume_restores_and_counts_epochs():
    model = conv_net()
    optimizer, ema = y.smart_optimizer(model), y.ModelEMA(model)
    saved = y.smart_optimizer(model, lr=0.5).state_dict()
    ckpt = {
        "epoch": 9,
        "optimizer": saved,
        "best_fitness": 0.4,
        "ema": conv_net().half(),
        "updates": 70,
    }
    before = snapshot(ema.ema)
    for spoiled in ({"epoch": -1}, {"ema": nn.Linear(1, 1)}):
        with pytest.raises(ValueError, match=r"finished|does not fit"):
            y.smart_resume(ckpt | spoiled, optimizer, ema)
    assert unchanged(ema.ema, before) and optimizer.param_groups[0]["lr"] == 0.001
    assert y.smart_resume(ckpt, optimizer, ema, epochs=10) == (0.4, 10, 10)
    assert (ema.updates, optimizer.param_groups[0]["lr"]) == (70, 0.5)
    assert ckpt["ema"][0].weight.dtype == torch.float16 and unchanged(
        ema.ema, snapshot(ckpt["ema"].float())
    )
    assert y.smart_resume(ckpt, optimizer, epochs=5) == (0.4, 10, 14)
    assert y.smart_resume({"epoch": -1, "optimizer": None}, optimizer, resume=False) == (0, 0, 300)


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_early_stopping_takes_ties_negative_values_and_nan(mode, sign):
    stopper, never = y.EarlyStopping(2, mode=mode), y.EarlyStopping(0)
    history = enumerate([-3, -2, -2, math.nan, -2.5])
    seen = [
        (stopper(epoch, np.array([sign * value])), stopper.possible_stop)
        for epoch, value in history
    ]
    assert seen == [(False, False)] * 3 + [(False, True), (True, True)]
    assert (stopper.best_epoch, stopper.best_fitness) == (2, -2 * sign)
    assert not any(never(epoch, -epoch) for epoch in range(100))


def test_pruning_equals_torchs_and_leaves_no_mask():
    model = conv_net()
    expected, keys = copy.deepcopy(model), list(model.state_dict())
    y.prune(model.to(memory_format=torch.channels_last), 0.25)
    for index in (0, 3):
        prune.l1_unstructured(expected[index], "weight", 0.25)
        assert torch.equal(model[index].weight, expected[index].weight)
    assert list(model.state_dict()) == keys and y.sparsity(model) == 45 / 192
    parametrizations.weight_norm(model[3])
    with pytest.raises(ValueError, match="weight of 3 is computed"):
        y.prune(model, 0.5)
    assert model[0].weight.count_nonzero() == 81


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.slow
def test_every_family_of_torchvision_gets_its_new_classes():
    models = pytest.importorskip("torchvision.models")
    families = {models.get_model_builder(n).__module__: n for n in models.list_models(models)[::-1]}
    for name in families.values():
        options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        with torch.device("meta" if "regnet" not in name else "cpu"):
            model, expected = (
                models.get_model(name, num_classes=n, **options).half() for n in (1000, 7)
            )
        y.reshape_classifier_output(model, 7)
        outline = [
            [(k, v.shape, v.dtype, v.device) for k, v in m.state_dict().items()]
            for m in (model, expected)
        ]
        assert outline[0] == outline[1] and repr(model) == repr(expected), name


def test_the_head_is_found_by_name_with_its_aliases_and_twins():
    head = nn.ModuleList([nn.Linear(4, 10), nn.Linear(6, 10)])
    model = nn.ModuleDict({"head": head, "body": nn.Sequential(nn.Linear(4, 4), head[0])})
    y.reshape_classifier_output(model, 7)
    assert [layer.out_features for layer in (*head, *model["body"])] == [7, 7, 4, 7]


def test_a_model_without_a_classifier_is_refused():
    for model in (nn.Sequential(nn.ReLU()), conv_net()[:3]):
        with pytest.raises(ValueError, match=r"no Linear or conv|not a classifier"):
            y.reshape_classifier_output(model, 7)


def test_scale_img_resizes_and_pads():
    images = torch.rand(1, 3, 64, 100)
    small = y.scale_img(images, 0.6)
    assert (
        small.shape == (1, 3, 64, 64)
        and (small[..., 38:, :] == 0.447).all()
        and (small[..., 60:] == 0.447).all()
    )
    assert torch.equal(
        small[..., :38, :60], nn.functional.interpolate(images, (38, 60), mode="bilinear")
    )
    assert y.scale_img(images) is images
    assert (
        y.scale_img(images, 0.5, True).shape == y.scale_img(images, 1.5, True).shape == images.shape
    )


def test_the_small_helpers(caplog):
    y.initialize_weights(model := conv_net())
    assert (model[1].eps, model[1].momentum, model[2].inplace) == (1e-3, 0.03, True)
    assert y.find_modules(model) == [0, 3]
    holder = nn.ModuleDict({"module_list": nn.ModuleList(model)})
    assert y.find_modules(holder, nn.ReLU) == [2]
    model.names, model.stride, model._own = ["cat"], 32, 1
    y.copy_attr(holder, model, exclude="stride")
    assert holder.names == ["cat"] and not hasattr(holder, "stride") and not hasattr(holder, "_own")
    assert y.smart_inference_mode()(torch.is_inference_mode_enabled)()
    assert y.smartCrossEntropyLoss(0.1).label_smoothing == 0.1
    row, failed = y.profile(torch.randn(1, 3, 8, 8), [model, nn.Linear(5, 5)], n=1, device="cpu")
    assert row[:2] == [192, 2 * (3888 + 1152) / 1e9] and row[5:] == [(1, 3, 8, 8), (1, 2, 4, 4)]
    assert failed is None and min(row[2:5]) > 0
    with caplog.at_level("INFO"):
        y.model_info(model)
    assert "192 parameters" in caplog.text


def test_hub_load_mends_a_broken_cache_and_trusts_no_stranger_by_itself(tmp_path, monkeypatch):
    code, fetched = "def answer(extra=0):\n    return 42 + extra\n", []

    def download(url, path, **options):
        fetched.append(url)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("tools-v1/", "")
            archive.writestr("tools-v1/hubconf.py", code)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    monkeypatch.setattr("builtins.input", lambda prompt: "n")
    (tmp_path / "hubconf.py").write_text(code)
    assert y.smart_hub_load(tmp_path, "answer", source="local", extra=1) == 43
    with pytest.raises(Exception, match="Untrusted"):
        y.smart_hub_load("some/tools:v1", "answer", skip_validation=True)
    assert not fetched
    (tmp_path / "hub/some_tools_v1").mkdir()
    assert y.smart_hub_load("some/tools:v1", "answer", skip_validation=True, trust_repo=True) == 42
    assert len(fetched) == 1


def test_hub_load_needs_no_arguments_for_yolov5s_own_repository(monkeypatch):
    monkeypatch.setattr(torch.hub, "load", lambda *args, **options: (*args, options))
    unattended = {"trust_repo": True, "skip_validation": True}
    assert y.smart_hub_load() == ("ultralytics/yolov5", "yolov5s", unattended)
    assert y.smart_hub_load("ultralytics/yolov5:v7.0", "yolov5n")[2] == unattended
    assert y.smart_hub_load(trust_repo=False)[2]["trust_repo"] is False
    assert y.smart_hub_load("ultralytics/yolov5-fork")[2] == {"trust_repo": "check"}


def test_autocast_takes_a_flag_or_a_dtype():
    for enabled, dtype in [(0, torch.float32), (1, torch.bfloat16), (torch.half, torch.half)]:
        with y.smart_amp_autocast(enabled, "cpu"):
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == dtype
    assert y.smart_amp_autocast(False).device == "cuda"


@pytest.fixture(params=["yolov5", "ultralytics"])
def shown(request, monkeypatch):
    """What reaches the logger of 7.0 or of master, which has its own handler and level."""
    logger, stream = logging.getLogger(request.param), io.StringIO()
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(stream)])
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.delenv("RANK", raising=False)
    logger.setLevel(logging.INFO)
    yield stream
    logger.setLevel(logging.NOTSET)


def call_all_that_reports():
    y.select_device("cpu", newline=False)
    model = conv_net()
    model.yaml_file = "models/tiny.yaml"
    y.model_info(model, imgsz=8)
    optimizer = y.smart_optimizer(model, "SGD", 0.01, decay=0.0005)
    y.smart_resume({"epoch": 9}, optimizer, weights="last.pt", epochs=20)
    y.smart_resume({"epoch": 9}, optimizer, weights="last.pt", epochs=5, resume=False)
    stopper = y.EarlyStopping(2, strict=True)
    assert [stopper(epoch, 0.0) for epoch in range(3)] == [False, False, True]
    y.prune(model, 0.25)
    y.profile(torch.ones(1, 3, 8, 8), model, 1, torch.device("cpu"))


def test_the_lines_reach_yolov5s_logger_and_the_profile_is_printed(shown, capsys):
    call_all_that_reports()
    expected = [
        f"torch {torch.__version__} on cpu",
        "192 parameters, 192 trainable, 1.01e-05 GFLOPs at 8x8",
        "SGD at a learning rate of 0.01; 2 weights decay by 0.0005",
        "last.pt at epoch 10 of 20",
        "reached epoch 9, so the 5 epochs",
        "epoch 0 (best.pt) within the patience of 2",
        "23.4% of the parameters",
    ]
    lines = shown.getvalue().splitlines()
    for part, line in zip(expected, lines, strict=True):
        assert part in line
    assert lines[1].startswith("tiny: ")
    header, _, row = capsys.readouterr().out.splitlines()
    assert "Peak GB" in header and "192" in row and "(1, 2, 4, 4)" in row


def test_other_ranks_show_nothing(shown, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    call_all_that_reports()
    assert shown.getvalue() == capsys.readouterr().out == ""


def test_the_device_line_names_the_revision_and_each_gpu(shown, two_gpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "utils.general", SimpleNamespace(git_describe=lambda: "v7.0"))
    y.select_device("1,0")
    assert shown.getvalue().startswith("YOLOv5 v7.0 with Python")
    assert shown.getvalue().endswith("cuda:1 (Gpu 1, 8,192 MiB), cuda:0 (Gpu 0, 8,192 MiB)\n\n")


@pytest.mark.parametrize(
    ("args", "options", "has_table"),
    [
        ((True, 8), {}, True),
        ((False, 8), {}, False),
        ((), {"detailed": True, "imgsz": 8}, True),
        ((), {"detailed": False, "verbose": True, "imgsz": [8, 8]}, False),
    ],
)
def test_model_info_takes_the_calls_of_both_versions(shown, args, options, has_table):
    assert y.model_info(conv_net(), *args, **options)[1:] == (192, 192, 2 * 5040 / 1e9)
    assert ("0.weight" in shown.getvalue()) == has_table and "192 parameters" in shown.getvalue()


def test_the_memory_column_is_what_each_row_leaves_reserved(two_gpus, monkeypatch, capsys):
    cached, on_cpu, gpu = [7e9], torchfast.profile, torch.device("cuda:1")

    def profile(input, ops, n, device):
        cached.append(1e9 * len(input[0]))
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            return on_cpu(input, ops, n)

    monkeypatch.setattr(torchfast, "profile", profile)
    monkeypatch.setattr(torch.cuda, "empty_cache", cached.clear)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: sum(cached) * (device == gpu))
    inputs = [torch.ones(4, 3), torch.ones(8, 5), torch.ones(2, 3)]
    large, failed, small = y.profile(inputs, nn.Linear(3, 3), 1, gpu)
    assert (large[2], failed, small[2], cached) == (4, None, 2, [])
    table = capsys.readouterr().out
    assert "Reserved GB" in table and "RuntimeError" in table


def test_under_autocast_no_row_keeps_its_copy_of_the_model():
    model, weights = nn.Linear(3, 3), []
    model.register_forward_hook(lambda layer, *_: weights.append(weakref.ref(layer.weight)))
    with y.smart_amp_autocast(True, "cpu"):
        y.profile([torch.ones(1, 3), torch.ones(2, 3)], model, 1, "cpu")
        gc.collect()
        assert weights and all(weight() is None for weight in weights)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_memory_column_grows_as_the_memory_that_training_reserves():
    blocks = [(nn.Conv2d(n, 64, 3, padding=1), nn.BatchNorm2d(64), nn.SiLU()) for n in (3, 64, 64)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).cuda()
    inputs, reserved = [torch.zeros(size, 3, 320, 320) for size in (2, 16)], []
    with y.smart_amp_autocast(True):
        small, large = y.profile(inputs, model, 3, torch.device("cuda:0"))
        for images in inputs:
            for _ in range(3):
                model(images.cuda().requires_grad_()).sum().backward()
            reserved.append(torch.cuda.memory_reserved() / 1e9)
            torch.cuda.empty_cache()
    assert 0.9 < (large[2] - small[2]) / (reserved[1] - reserved[0]) < 1.5
