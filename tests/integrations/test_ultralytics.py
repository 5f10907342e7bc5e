"""The real trainer of ultralytics, in a process of its own, since importing it patches torch."""

import importlib.util
import os
import re

import pytest
import yolo_training
from support import ROOT, run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (importlib.util.find_spec("ultralytics") or os.environ.get("CI")),
        reason="needs ultralytics",
    ),
]


def in_a_process(folder, code):
    data = yolo_training.write_dataset(folder / "data", 8, 64)
    prelude = f"import sys; sys.path += {[str(ROOT / 'benchmarks')]!r}; data = {str(data)!r}\n"
    environment = yolo_training.offline_environment(folder)
    return run_python(prelude + code, cwd=folder, timeout=600, **environment)


TRAINING = """
import re, zipfile, torch, torchfast
from ultralytics import YOLO
from yolo_training import train
from torchfast.integrations.ultralytics import use_torchfast

class Stop(Exception):
    pass

def run(wrap, name, source="yolo11n.yaml", callbacks=(), **options):
    model, losses = wrap(YOLO(source)), []
    model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
    for callback in callbacks:
        model.add_callback(*callback)
    try:
        train(model, data, name, **{"imgsz": 64, "batch": 4, "nbs": 4, "epochs": 2} | options)
    except Stop:
        pass
    return model, losses

def stop(trainer):
    raise Stop
"""


def test_the_losses_and_the_average_are_the_stock_trainers(tmp_path):
    in_a_process(
        tmp_path,
        TRAINING
        + """
for name, kind in (("SGD", torchfast.optim.SGD), ("AdamW", torchfast.optim.AdamW), ("MuSGD", None)):
    options = {"optimizer": name, "lr0": 1e-4, "warmup_epochs": 0}
    (stock, expected), (ours, losses) = (
        run(wrap, name, callbacks=[("on_model_save", stop)], **options)
        for wrap in (lambda model: model, use_torchfast)
    )
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    assert type(ours.trainer.optimizer) is (kind or type(stock.trainer.optimizer))
    emas = ours.trainer.ema, stock.trainer.ema
    assert type(emas[0]) is torchfast.ModelEMA and emas[0].updates == emas[1].updates == 2
    found, wanted = ({k: v for k, v in e.ema.state_dict().items() if v.ndim} for e in emas)
    torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-3)
    assert ours.trainer.model.model[0].bn._compiled_call_impl
""",
    )


def test_resuming_recovery_from_nan_and_export(tmp_path):
    in_a_process(
        tmp_path,
        TRAINING
        + """
model, _ = run(use_torchfast, "first", callbacks=[("on_model_save", stop)], epochs=3)
with zipfile.ZipFile(last := model.trainer.last) as archive:
    [pickled] = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
assert not re.search(rb"torchfast[.\\n]", pickled)

def spoil(trainer):
    if trainer.epoch == 2 and not spoiled:
        spoiled.append(trainer.ema)
        trainer.loss = torch.tensor(float("nan"))

spoiled = []
model, losses = run(use_torchfast, "first", last, [("on_train_epoch_end", spoil)], resume=True)
ema = model.trainer.ema
assert type(ema) is torchfast.ModelEMA and ema is not spoiled[0]
assert ema.updates == spoiled[0].updates == 6, (ema.updates, spoiled[0].updates)
assert model.export(format="torchscript", imgsz=64) and model.predict(torch.rand(1, 3, 64, 64))
""",
    )


def test_the_guide_runs_as_printed(tmp_path):
    [code] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/ultralytics.md").read_text(), re.DOTALL)
    copied = "import shutil; shutil.copy(data, 'data.yaml')\n"
    assert in_a_process(tmp_path, copied + code + "print(type(model.trainer.ema))").count(
        "torchfast"
    )
