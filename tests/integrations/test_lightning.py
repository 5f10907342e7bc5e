import csv
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from frameworks import Reference, assert_holds, floats_of
from support import TORCHRUN, randomise_norms, run_python, snapshot, unchanged
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfast

L = pytest.importorskip("lightning.pytorch")
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder, ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins import MixedPrecision  # noqa: E402
from lightning.pytorch.tuner import Tuner  # noqa: E402

from torchfast.integrations.lightning import EMACallback, MFUCallback  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


class Task(L.LightningModule):
    def __init__(self, package=torchfast.optim, overflow_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = randomise_norms(
            nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        )
        self.package, self.overflow_at, self.evaluated = package, overflow_at, []

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.net(batch[0]).float(), batch[1].float())
        return loss * torch.inf if index == self.overflow_at else loss

    def validation_step(self, batch, index):
        self.evaluated.append({k: v.clone() for k, v in floats_of(self).items()})
        self.log("score", self.training_step(batch, -1), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return self.package.AdamW(self.parameters(), 0.05)


class Looking(L.Callback):
    def on_train_start(self, trainer, task):
        self.reference = Reference(task)

    def on_train_batch_end(self, *args):
        self.reference.look()


def data():
    generator = torch.Generator().manual_seed(1)
    return DataLoader(TensorDataset(*(torch.randn(48, n, generator=generator) for n in (4, 1))), 4)


def trainer_with(*callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    quiet["enable_checkpointing"] = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    return L.Trainer(
        accelerator="cpu", callbacks=list(callbacks), **{"max_epochs": 2} | quiet | options
    )


def averaging():
    return EMACallback(decay=Reference.DECAY, tau=0)


def test_skipping_by_a_norm_that_the_trainer_hides_is_refused():
    task = Task()
    task.configure_optimizers = lambda: torchfast.optim.AdamW(task.parameters(), skip_grad_norm=2)
    with pytest.raises(ValueError, match="first clips"):
        trainer_with(gradient_clip_val=1).fit(task, data())
    trainer_with(gradient_clip_val=3).fit(task, data())

    def set_limit(trainer, *_):
        trainer.optimizers[0].skip_grad_norm = 2

    with pytest.raises(ValueError, match="first clips"):
        trainer_with(LambdaCallback(on_train_batch_end=set_limit), gradient_clip_val=1).fit(
            Task(), data()
        )


def test_a_module_that_is_fused_for_training_trains_the_same(tmp_path):
    plain, fused = Task(torch.optim), Task(torch.optim)
    assert torchfast.fuse_for_training_(fused.net, torch.randn(4, 4)).layers[0].method
    for task in (plain, fused):
        task.configure_optimizers = lambda task=task: torch.optim.SGD(task.parameters(), 0.05)
        trainer_with(averaging(), precision="64-true").fit(task, data(), data())
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), atol=1e-9, rtol=1e-9)


def test_a_shift_that_the_module_makes_for_the_validation_is_refused():
    class Shifting(Task):
        def on_validation_start(self):
            self.net[2].bias.data += 1

        def on_validation_end(self):
            self.net[2].bias.data -= 1

    with pytest.raises(RuntimeError, match=r"net\.2\.bias changed while"):
        trainer_with(averaging()).fit(Shifting(), data(), data())


def test_an_ema_that_is_an_attribute_resumes_from_a_checkpoint(tmp_path):
    class Holding(Task):
        def __init__(self):
            super().__init__()
            self.ema = torchfast.ModelEMA(self.net, 0.9, tau=0)

        def on_train_batch_end(self, *args):
            self.ema.update()

    trainer_with().fit(whole := Holding(), data())
    (first := trainer_with(max_epochs=1)).fit(Holding(), data())
    first.save_checkpoint(tmp_path / "last.ckpt")
    trainer_with().fit(resumed := Holding(), data(), ckpt_path=tmp_path / "last.ckpt")
    assert resumed.ema.updates == 24 and unchanged(resumed, snapshot(whole))


@pytest.mark.parametrize("package", [torch.optim, torchfast.optim])
@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "bf16-mixed", "16-mixed"])
def test_one_update_for_each_real_step(package, precision):
    options, has_scaler = {"precision": precision}, precision == "16-mixed"
    if has_scaler:
        options = {"plugins": [MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 4))]}
    task, callback, looking = Task(package, 6 if has_scaler else None), averaging(), Looking()
    trainer_with(callback, looking, accumulate_grad_batches=5, **options).fit(task, data(), data())
    assert callback.ema.updates == looking.reference.updates == (4 if has_scaler else 6)
    assert_holds(callback.ema.ema, looking.reference.average)
    assert_holds(task, looking.reference.live)
    assert callback.ema.ema.net[0].weight.itemsize == (8 if precision == "64-true" else 4)


def test_evaluation_sees_the_average_and_leaves_training_as_it_would_be_without():
    task, plain, callback, was_fused = Task(), Task(), averaging(), []
    spy = LambdaCallback(
        on_train_batch_end=lambda *_: was_fused.append(callback.ema._engine.cache.division)
    )
    trainer_with().fit(plain, data())
    (trainer := trainer_with(callback, spy, val_check_interval=4)).fit(task, data(), data())
    assert all(was_fused)
    assert_holds(callback.ema.ema, task.evaluated[-1])
    task.evaluated.clear()
    trainer.test(task, data(), verbose=False)
    assert_holds(callback.ema.ema, task.evaluated[-1])
    [first, *_] = trainer.predict(task, data())
    torch.testing.assert_close(first, callback.ema.ema.net(data().dataset[:4][0]))
    assert unchanged(task, snapshot(plain))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, precision):
    (whole, resumed), callbacks = (Task(), Task()), (averaging(), averaging())
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer_with(callbacks[0], saving, precision=precision).fit(whole, data(), data())
    path = tmp_path / "epoch=0.ckpt"
    trainer_with(callbacks[1], precision=precision).fit(
        resumed, data(), data(), ckpt_path=path, weights_only=True
    )
    assert unchanged(resumed, snapshot(whole)) and callbacks[1].ema.updates == 24
    assert unchanged(callbacks[1].ema.ema, snapshot(callbacks[0].ema.ema))


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_the_best_checkpoint_holds_the_weights_that_earned_its_score(
    tmp_path, weights_only, at_epoch_end
):
    options = {"save_weights_only": weights_only, "save_on_train_epoch_end": at_epoch_end}
    task, best = Task(), ModelCheckpoint(tmp_path, monitor="score", mode="max", **options)
    (trainer := trainer_with(averaging(), best, max_epochs=3)).fit(task, data(), data())
    assert "epoch=2" not in best.best_model_path
    for results in (
        trainer_with().test(Task.load_from_checkpoint(best.best_model_path), data(), verbose=False),
        trainer.test(Task.load_from_checkpoint(best.best_model_path), data(), verbose=False),
        trainer.test(task, data(), ckpt_path="best", verbose=False),
        trainer_with(averaging()).test(Task(), data(), best.best_model_path, verbose=False),
    ):
        assert results[0]["score"] == best.best_model_score.item()


def test_a_checkpoint_in_the_middle_of_validation_and_an_error_there(tmp_path):
    def save_and_fail(trainer, task):
        trainer.save_checkpoint(tmp_path / "middle.ckpt")
        assert_holds(task, looking.reference.average)
        raise ZeroDivisionError

    task, looking = Task(), Looking()
    failing = LambdaCallback(on_validation_epoch_end=save_and_fail)
    with pytest.raises(ZeroDivisionError):
        trainer_with(averaging(), looking, failing, num_sanity_val_steps=0).fit(
            task, data(), data()
        )
    assert_holds(task, looking.reference.live)
    live = torch.load(tmp_path / "middle.ckpt", weights_only=True)["torchfast_ema"]["live_weights"]
    assert unchanged(task, live)


def test_a_second_fit_goes_on_and_bad_options_are_named():
    task, callback = Task(), averaging()
    for _ in range(2):
        trainer_with(callback, max_epochs=1).fit(task, data())
    assert callback.ema.updates == 24
    with pytest.raises(TypeError, match="decai"):
        EMACallback(decai=0.9)
    with pytest.raises(ValueError, match="optimizer_index is 1, of 1 optimizers"):
        trainer_with(EMACallback(optimizer_index=1)).fit(Task(), data())


def test_a_tuner_between_two_fits_changes_neither_the_weights_nor_the_average(tmp_path):
    task, callback = Task(), averaging()
    task.lr = 0.05
    trainer_with(callback, max_epochs=1).fit(task, data())
    live, average = snapshot(task), snapshot(callback.ema.ema)
    Tuner(trainer_with(callback, default_root_dir=tmp_path)).lr_find(task, data(), num_training=3)
    assert unchanged(task, live) and unchanged(callback.ema.ema, average)
    trainer_with(callback, max_epochs=1).fit(task, data())
    assert callback.ema.updates == 24


def test_training_goes_on_from_the_live_weights_after_a_finder_in_its_middle(tmp_path):
    class Finder(LearningRateFinder):
        def on_fit_start(self, *args):
            pass

        def on_train_epoch_start(self, trainer, task):
            if trainer.current_epoch == 1 and not seen:
                seen.append(snapshot(task))
                self.lr_find(trainer, task)

    def check(trainer, task, *args):
        if len(seen) == 1:
            seen.append(unchanged(task, seen[0]) and callback.ema.updates)

    task, callback, seen = Task(), averaging(), []
    task.lr = 0.05
    callbacks = callback, Finder(num_training_steps=3), LambdaCallback(on_train_batch_start=check)
    (trainer := trainer_with(*callbacks, default_root_dir=tmp_path, max_epochs=3)).fit(task, data())
    assert seen[1] == 12 and callback.ema.updates == trainer.global_step > 12


def test_weights_that_are_loaded_after_training_are_not_hidden_by_the_old_average():
    task, callback = Task(), averaging()
    (trainer := trainer_with(callback, max_epochs=1)).fit(task, data())
    task.load_state_dict(Task().state_dict())
    with pytest.warns(UserWarning, match="used as they are"):
        trainer.test(task, data(), verbose=False)
    assert_holds(Task(), task.evaluated[-1])
    with pytest.warns(UserWarning, match="begins anew"):
        trainer_with(callback, max_epochs=1).fit(task, data())
    assert callback.ema.updates == 12
    with pytest.raises(ValueError, match="ModelPruning replaces"):
        trainer_with(averaging(), L.callbacks.ModelPruning("l1_unstructured")).fit(Task(), data())


def test_the_older_name_of_lightning_works_too():
    code = """
        import pytorch_lightning, torchfast
        print(issubclass(torchfast.integrations.lightning.EMACallback, pytorch_lightning.Callback))
    """
    assert run_python(code).strip() == "True"


class TwoOptimizers(Task):
    """`schedule` gives the optimizers that step in a batch."""

    def __init__(self, schedule):
        super().__init__()
        self.automatic_optimization, self.schedule = False, schedule

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        for i in self.schedule(index):
            self.optimizers()[i].step()

    def configure_optimizers(self):
        return [
            torchfast.optim.AdamW(part.parameters(), 0.05) for part in (self.net[:2], self.net[2])
        ]


class Replacing(Task):
    def on_train_batch_start(self, batch, index):
        if index == 5:
            self.trainer.optimizers = [torchfast.optim.SGD(self.parameters(), 0.05)]


@pytest.mark.filterwarnings("error::RuntimeWarning:torchfast")
@pytest.mark.parametrize(
    "task",
    [
        Replacing,
        lambda: TwoOptimizers(lambda index: [0, 1]),
        lambda: TwoOptimizers(lambda index: [1, 0]),
        lambda: TwoOptimizers(lambda index: [0] if index < 5 else [0, 1]),
        lambda: TwoOptimizers(lambda index: [0, 1] if index < 5 else [0]),
        lambda: TwoOptimizers(lambda index: [[0], [1], []][index % 3]),
    ],
)
def test_one_update_for_each_batch_in_which_any_optimizer_steps(task):
    callback, looking = averaging(), Looking()
    trainer_with(callback, looking).fit(task(), data())
    assert callback.ema.updates == looking.reference.updates >= 16
    assert_holds(callback.ema.ema, looking.reference.average)


def test_only_the_steps_of_a_chosen_optimizer_count():
    trainer = trainer_with(callback := EMACallback(optimizer_index=1))
    trainer.fit(TwoOptimizers(lambda index: [0, 1] if index < 5 else [0]), data())
    assert callback.ema.updates == 10


@pytest.mark.parametrize("back", ["on_validation_epoch_end", "on_validation_end"])
def test_a_schedule_free_run_is_not_changed(back):
    schedulefree = pytest.importorskip("schedulefree")

    class Switching(Task):
        def configure_optimizers(self):
            (optimizer := schedulefree.AdamWScheduleFree(self.parameters(), 0.05)).train()
            return optimizer

        def on_validation_start(self):
            self.optimizers().eval()

    setattr(Switching, back, lambda self: self.optimizers().train())
    for callbacks, task in (([], plain := Switching()), ([averaging()], averaged := Switching())):
        trainer_with(*callbacks, val_check_interval=4).fit(task, data(), data())
    assert unchanged(averaged, snapshot(plain))


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_validation_end"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_buffer_that_validation_writes_reaches_the_model_and_its_checkpoint(
    tmp_path, hook, in_place
):
    def calibrate():
        value = torch.tensor(task.global_step / 4)
        task.threshold.copy_(value) if in_place else setattr(task, "threshold", value)

    task, plain = Task(), Task()
    task.register_buffer("threshold", torch.tensor(0.0))
    setattr(task, hook, calibrate)
    (trainer := trainer_with(averaging())).fit(task, data(), data())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)
    assert task.threshold == saved["state_dict"]["threshold"] == 6
    trainer_with().fit(plain, data())
    assert unchanged(task.net, snapshot(plain.net))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightnings_own_clipping_gives_the_weights_of_torchs_optimizer(precision):
    class Clipped(Task):
        def configure_optimizers(self):
            return self.package.SGD(self.parameters(), 0.1)

    for task in (tasks := [Clipped(torch.optim), Clipped(torchfast.optim)]):
        scaler = torch.amp.GradScaler("cpu", 1024) if precision == "16-mixed" else None
        options = {"gradient_clip_val": 0.05, "max_steps": 2}
        trainer_with(plugins=[MixedPrecision(precision, "cpu", scaler)], **options).fit(
            task, data()
        )
    torch.testing.assert_close(*(task.state_dict() for task in tasks))


def two_ranks(folder):
    def run(ckpt_path):
        task, callback, looking = Task(), averaging(), Looking()
        saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
        options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
        trainer = trainer_with(callback, looking, saving, **options)
        trainer.fit(task, data(), data(), ckpt_path=ckpt_path)
        assert callback.ema.updates == 6
        return task, callback.ema.ema, looking.reference, trainer.global_rank

    task, average, reference, rank = run(None)
    assert_holds(average, reference.average)
    resumed = run(f"{folder}/epoch=0.ckpt")
    for found, expected in zip(resumed[:2], (task, average), strict=True):
        assert all(map(torch.equal, found.parameters(), expected.parameters()))
        assert rank > 0 or unchanged(found, snapshot(expected))  # the statistics are rank 0's


def test_two_ranks_of_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = subprocess.run(
        [*TORCHRUN, __file__, tmp_path], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    two_ranks(sys.argv[1])


class Logging(Task):
    def training_step(self, batch, index):
        self.log_dict({"loss": (loss := super().training_step(batch, index))})
        return loss


def test_mfu_is_logged_and_changes_no_weight(tmp_path):
    logger, meter, tasks = L.loggers.CSVLogger(tmp_path), MFUCallback(1e9), [Logging(), Logging()]
    options = {"log_every_n_steps": 3, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    trainer_with(meter, logger=logger, **options).fit(tasks[0], data())
    trainer_with(**options).fit(tasks[1], data())
    assert unchanged(tasks[0], snapshot(tasks[1]))
    with open(logger.experiment.metrics_file_path) as file:
        rows = [row for row in csv.DictReader(file) if row["mfu"]]
    assert [row["step"] for row in rows] == ["2", "5", "8", "11"]
    per_sample = 2 * (2 * 32 + 3 * 8)  # the input needs no gradient
    for row in rows:
        assert float(row["mfu"]) * 1e9 == pytest.approx(
            per_sample * float(row["samples_per_second"])
        )
    assert meter.latest.steps == 6 and meter.latest.tokens_per_second is None


def test_mfu_asks_for_what_it_cannot_know_and_the_run_goes_on():
    with pytest.warns(UserWarning, match="peak=312e12"):
        trainer_with(meter := MFUCallback(), log_every_n_steps=2).fit(Task(), data())
    assert meter.latest.mfu is None and meter.latest.flops_per_second > 0
    (task := Task()).automatic_optimization = False
    with pytest.warns(UserWarning, match=r"manual optimization.*cost="):
        trainer_with(MFUCallback(1e9)).fit(task, data())
    meter = MFUCallback(1e9, cost=lambda batch: 100 * len(batch[0]), tokens=lambda batch: 8)
    trainer_with(meter, log_every_n_steps=2).fit(Task(), data(), data())
    assert meter.latest.flops_per_second == pytest.approx(50 * meter.latest.tokens_per_second)


def test_mfu_is_counted_again_when_weights_are_frozen():
    def freeze(trainer, task):
        task.net[:2].requires_grad_(trainer.current_epoch == 0)

    meter = MFUCallback(1e9)
    trainer = trainer_with(meter, LambdaCallback(on_train_epoch_start=freeze), log_every_n_steps=2)
    trainer.fit(Task(), data())
    per_sample = meter.latest.flops_per_second / meter.latest.samples_per_second
    assert per_sample == pytest.approx(2 * (32 + 2 * 8))


def evaluate_by_hand(task, ema):
    with ema.applied():
        pass


@pytest.mark.parametrize(
    "touch",
    [
        lambda task, ema: task.load_state_dict(snapshot(task)),
        lambda task, ema: task.double().float(),
        evaluate_by_hand,
    ],
)
def test_writing_a_buffers_own_values_after_validation_leaves_its_average(touch):
    task, callbacks = Task(), [averaging(), averaging()]
    task.on_train_epoch_end = lambda: touch(task, callbacks[0].ema)
    for each, callback in zip((task, Task()), callbacks, strict=True):
        trainer_with(callback).fit(each, data(), data())
    assert unchanged(callbacks[0].ema.ema, snapshot(callbacks[1].ema.ema))


def test_validation_code_finds_the_models_own_parameters_in_the_optimizer():
    class Resetting(Task):
        def on_validation_epoch_end(self):
            [old] = self.trainer.optimizers
            if not self.trainer.sanity_checking:
                assert all("exp_avg" in old.state[p] for p in self.parameters())
                self.trainer.optimizers = [torch.optim.Adam(old.param_groups[0]["params"], 0.01)]

    task, plain = Resetting(), Resetting()
    trainer_with(averaging()).fit(task, data(), data())
    trainer_with().fit(plain, data(), data())
    assert unchanged(task, snapshot(plain))


def test_a_buffer_that_training_and_validation_both_change_needs_the_copy_policy():
    class Counting(Task):
        def on_train_batch_start(self, *args):
            self.count += 1

        def on_validation_epoch_end(self):
            self.count *= 0.5

    def count_with(*callbacks):
        (task := Counting()).register_buffer("count", torch.zeros(()))
        trainer_with(*callbacks).fit(task, data(), data())
        return task.count

    with pytest.warns(RuntimeWarning, match="policy={'count': 'copy'}"):
        count_with(averaging())
    assert count_with(EMACallback(policy={"count": "copy"})) == count_with()


def test_a_callback_that_an_earlier_version_pickled_still_trains():
    saved = Path(__file__).parents[1] / "saved" / "lightning-callback-1.pkl"
    callback = pickle.loads(saved.read_bytes())
    trainer_with(callback).fit(Task(), data(), data())
    assert callback.ema.updates == 24


def test_a_schedule_free_run_resumes_through_a_sanity_check(tmp_path):
    class Switching(Task):
        def configure_optimizers(self):
            return pytest.importorskip("schedulefree").AdamWScheduleFree(self.parameters(), 0.05)

        def on_validation_model_eval(self):
            self.eval().optimizers().eval()

        def on_validation_model_train(self):
            self.train().optimizers().train()

    trainer_with(averaging()).fit(whole := Switching(), data(), data())
    (first := trainer_with(averaging(), max_epochs=1)).fit(Switching(), data(), data())
    first.save_checkpoint(tmp_path / "last.ckpt")
    trainer_with(averaging()).fit(
        resumed := Switching(), data(), data(), ckpt_path=tmp_path / "last.ckpt"
    )
    torch.testing.assert_close(dict(resumed.named_parameters()), dict(whole.named_parameters()))
