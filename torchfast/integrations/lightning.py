"""An EMA, and a meter of utilisation, for Lightning's Trainer."""

import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal
from unittest import mock

import torch

from torchfast import FlopReport, ModelEMA, Throughput, count_flops
from torchfast.common import _checks
from torchfast.common._extras import needing
from torchfast.integrations.managed import FORMAT, ManagedEMA
from torchfast.integrations.utilisation import BatchMeter, Cost

# Lightning is published under two names, and a callback must come from the one in use.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback, LightningModule, Trainer
    from pytorch_lightning.callbacks import ModelPruning
else:
    with needing("lightning"):
        from lightning.pytorch import Callback, LightningModule, Trainer
        from lightning.pytorch.callbacks import ModelPruning

__all__ = ["EMACallback", "MFUCallback"]

_KEY = "torchfast_ema"


class EMACallback(Callback):
    """Keeps an EMA of the LightningModule, and validates, tests and predicts with it.

        trainer = Trainer(callbacks=[EMACallback(decay=0.999)])

    A checkpoint's `state_dict` is the average, so `load_from_checkpoint` gives the weights that
    were validated. The live weights are stored beside it, and a resumed `fit` continues from them.


    Args:
        optimizer_index: Of several optimizers, the only one whose steps the EMA follows. By
            default it is updated after the last that steps in a batch.
        options: The keyword arguments of `ModelEMA`.
    """

    def __init__(self, *, optimizer_index: int = -1, **options: Any) -> None:
        self._optimizer_index = _checks.integer("optimizer_index", optimizer_index, -sys.maxsize)
        self._managed = ManagedEMA(options)
        self._loaded: dict[str, Any] | None = None  # held until the model is on its device
        self._has_seen_checkpoint = False
        self._steps_before_batch = 0

    @property
    def ema(self) -> ModelEMA | None:
        """The EMA, or None until training begins or a checkpoint with an average is loaded."""
        return self._managed.ema

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if any(isinstance(each, ModelPruning) for each in trainer.callbacks):  # type: ignore[attr-defined]
            raise ValueError(
                "ModelPruning replaces the parameters that EMACallback averages; prune the model "
                "before `fit`, or the average after it"
            )
        self._loaded, self._has_seen_checkpoint = None, False
        # Lightning calls no callback hook for a checkpoint with `save_weights_only=True`.
        averaged = _AveragedStateDict(self._managed, trainer.strategy)
        vars(trainer.strategy)["lightning_module_state_dict"] = averaged

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A Tuner ends by loading the checkpoint that it saved.
        self._apply_loaded_checkpoint(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._apply_loaded_checkpoint(trainer, pl_module)
        self._managed.start(pl_module, self._followed(trainer), trainer.strategy.model)
        self._steps_before_batch = trainer.global_step

    def _followed(self, trainer: Trainer) -> list[Any]:
        optimizers, index = list(trainer.optimizers), self._optimizer_index
        if index == -1:
            return optimizers
        if not -len(optimizers) <= index < len(optimizers):
            raise ValueError(
                f"optimizer_index is {index}, of {len(optimizers)} optimizers, and so out of "
                "range; indices start at 0, and -1 means all"
            )
        return [optimizers[index]]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # A Tuner's finder has loaded a checkpoint during training.
        if not self._managed.is_following:
            self.on_train_start(trainer, pl_module)
        self._managed.before_batch(self._followed(trainer))
        self._steps_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        # `global_step` counts the steps of all optimizers, and those that a scaler has skipped.
        is_exact = self._optimizer_index == -1 and not getattr(trainer, "scaler", None)
        is_counted = is_exact or not self._managed.follows(self._followed(trainer))
        self._managed.after_batch(is_counted and trainer.global_step > self._steps_before_batch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._managed.stop()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._managed.stop()

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The module's hooks must find the live weights.
        self._apply_loaded_checkpoint(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._apply_loaded_checkpoint(trainer, pl_module)
        wrappers = pl_module.optimizers() if trainer.optimizers else []
        wrappers = wrappers if isinstance(wrappers, list) else [wrappers]
        self._managed.apply_average(pl_module, [*trainer.optimizers, *wrappers])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._managed.end_evaluation()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def state_dict(self) -> dict[str, Any]:
        """Returns a marker, so that Lightning warns of a resume without this callback."""
        return {"format": FORMAT}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._loaded is not None:
            checkpoint[_KEY] = self._loaded
        elif self._managed.is_for(pl_module):
            checkpoint[_KEY] = self._managed.state()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._managed.discard()
        self._loaded, self._has_seen_checkpoint = checkpoint.get(_KEY), True

    def _apply_loaded_checkpoint(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loaded is not None:
            loaded, self._loaded = self._loaded, None
            is_evaluated = trainer.state.fn != "fit" and trainer.ckpt_path is not None
            self._managed.load(pl_module, loaded, live_weights=not is_evaluated)
        elif trainer.ckpt_path is not None and not self._has_seen_checkpoint:
            self._managed.discard()  # a checkpoint of weights alone has replaced the model's
            self._has_seen_checkpoint = True


class _AveragedStateDict:
    """A callable that returns the LightningModule's state_dict with the EMA's weights in it.

    It replaces a strategy's `lightning_module_state_dict`. Unlike a closure, it can be pickled.
    """

    def __init__(self, managed: ManagedEMA, strategy: Any) -> None:
        self._managed, self._strategy = managed, strategy

    def __call__(self) -> dict[str, Any]:
        strategy = self._strategy
        with self._managed.holding(strategy.lightning_module, average=True):
            return type(strategy).lightning_module_state_dict(strategy)


class MFUCallback(Callback):
    """Logs this rank's MFU, HFU, and FLOPs, tokens and samples a second.

        trainer = Trainer(callbacks=[MFUCallback()], log_every_n_steps=50)

    Args:
        peak: The dense FLOP/s of one device, or "auto" to look them up by the name of the GPU.
        cost: The FLOPs of a batch: a report of `count_flops`, a number, or a function of the
            batch. By default a few batches are counted, and the others scaled from those.
        tokens: A function that gives the tokens in a batch, by default the size of `input_ids`.
    """

    def __init__(
        self,
        peak: float | Literal["auto"] = "auto",
        *,
        cost: Cost = None,
        tokens: Callable[[Any], int] | None = None,
    ) -> None:
        self._meter = BatchMeter(peak, cost, tokens)
        self._logged_step = 0

    @property
    def latest(self) -> Throughput | None:
        """The `Throughput` that was last logged, if any."""
        return self._meter.latest

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        kind = str(trainer.precision).partition("-")[0]
        dtype = {"16": torch.float16, "bf16": torch.bfloat16, "transformer": torch.float8_e4m3fn}
        self._meter.start(
            pl_module, pl_module.device, dtype.get(kind, next(pl_module.parameters()).dtype)
        )
        self._logged_step = trainer.global_step

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        def count() -> FlopReport:
            if not pl_module.automatic_optimization:
                raise ValueError(
                    "with manual optimization, a count of FLOPs would step the optimizer, since "
                    "it runs training_step"
                )
            step = pl_module.training_step
            args = (batch, batch_idx)[: len(inspect.signature(step).parameters)]
            with (
                mock.patch.object(pl_module, "log", lambda *args, **kwargs: None),
                trainer.precision_plugin.train_step_context(),
            ):
                return count_flops(step, args, backward=True)

        self._meter.add(batch, count)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if 0 < trainer.log_every_n_steps <= trainer.global_step - self._logged_step:  # type: ignore[attr-defined]
            self._logged_step, metrics = trainer.global_step, self._meter.metrics()
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step - 1)

    def on_validation_start(self, *args: Any, **kwargs: Any) -> None:
        self._meter.interrupt()

    on_save_checkpoint = on_validation_start
