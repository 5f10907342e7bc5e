"""An optimizer, an EMA and a meter of utilisation for the Trainer of transformers."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal
from weakref import WeakSet

import torch

from torchfast import ModelEMA, Throughput, count_flops
from torchfast.common import _files
from torchfast.common._extras import needing
from torchfast.flops.count import unsharded
from torchfast.integrations.managed import FORMAT, KIND, ManagedEMA
from torchfast.integrations.utilisation import BatchMeter, Cost

with needing("transformers"):
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

    from torchfast.integrations.trainer_lookup import resumed_checkpoint, running_trainer
    from torchfast.integrations.trainer_optimizer import use_optimizer

__all__ = ["EMACallback", "MFUCallback", "use_optimizer"]

_FILE = "torchfast_ema.pt"
_AVERAGE = Path("ema", "model")  # the Trainer would resume from an adapter in a direct subfolder


class EMACallback(TrainerCallback):
    """Keeps an EMA of the model, with which the Trainer then evaluates, predicts and saves.

        trainer = Trainer(model, args, callbacks=[EMACallback(decay=0.999)])

    A checkpoint's model has the live weights, so `resume_from_checkpoint` continues from them even
    without this callback. The average, which was evaluated, is in the subfolder "ema/model".

    Args:
        options: The keyword arguments of `ModelEMA`. For peft, give `trainable_only=True`.
    """

    def __init__(self, **options: Any) -> None:
        self._managed = ManagedEMA(options)
        self._trainer: Any = None
        self._served: WeakSet[Any] = WeakSet()

    @property
    def ema(self) -> ModelEMA | None:
        """The EMA, or None until training begins."""
        return self._managed.ema

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._wrap_methods(running_trainer(state))

    def _wrap_methods(self, trainer: Any) -> None:
        """Wraps the Trainer's methods, since it has no event before an evaluation or a save."""
        self._trainer = trainer
        if trainer not in self._served:
            self._served.add(trainer)
            for name in ("evaluate", "predict", "evaluation_loop"):
                setattr(trainer, name, partial(self._with_average, trainer, getattr(trainer, name)))
            trainer.save_model = partial(self._save_model, trainer, trainer.save_model)
            trainer._push_from_checkpoint = partial(_push, trainer, trainer._push_from_checkpoint)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = running_trainer(state)
        checkpoint = resumed_checkpoint(trainer)
        if sum(isinstance(each, EMACallback) for each in trainer.callback_handler.callbacks) > 1:
            raise ValueError(
                "a Trainer takes one EMACallback; for several averages give it a list of decays"
            )
        self._wrap_methods(trainer)
        if checkpoint is not None and not self._load(checkpoint, live_weights=True):
            warnings.warn(
                f"{checkpoint} has no {_FILE}, so the EMA begins anew from the weights in it",
                stacklevel=2,
            )
        self._managed.start(trainer.model, [trainer.optimizer], trainer.model_wrapped)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._managed.before_batch([self._trainer.optimizer])

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._managed.after_batch(not self._trainer.accelerator.optimizer_step_was_skipped)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._managed.stop()
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._load(Path(state.best_model_checkpoint), live_weights=False)
            assert self.ema is not None
            self.ema.copy_to(self._trainer.model)  # FSDP and DeepSpeed have loaded the live weights

    def _load(self, checkpoint: Path, live_weights: bool) -> bool:
        """Loads the EMA from the folder `checkpoint`, and returns whether the folder had one.

        If not, a new EMA is created from the model. With `live_weights`, the model's training
        weights are restored from the EMA's state too.
        """
        if not (path := checkpoint / _FILE).exists():
            self._managed.create(self._trainer.model)
            return False
        state = _files.load(path, KIND, FORMAT)
        self._managed.load(self._trainer.model, state, live_weights=live_weights)
        return True

    def _with_average(
        self, trainer: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self not in trainer.callback_handler.callbacks:  # the user has removed it
            return method(*args, **kwargs)
        if self.ema is not None and not self._managed.is_for(trainer.model):
            warnings.warn(
                "the Trainer's model is not the one that was averaged, so it is used as it is. "
                "To merge a LoRA, merge `callback.ema.independent_copy()`",
                stacklevel=2,
            )
        with self._managed.holding(trainer.model, [trainer.optimizer], average=True):
            return method(*args, **kwargs)

    def _save_model(
        self,
        trainer: Any,
        method: Callable[..., Any],
        /,
        output_dir: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Wraps the Trainer's `save_model` (`method`), so that it saves the EMA's weights.

        A resumable checkpoint instead gets the training weights, with the average in "ema/model"
        and the EMA's state beside it. `on_save` is too late for this, since it runs after old
        checkpoints are deleted.
        """
        folder = Path(output_dir or trainer.args.output_dir)
        is_checkpoint = folder.name == f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        is_active = self in trainer.callback_handler.callbacks and self._managed.is_for(
            trainer.model
        )
        if not (is_checkpoint and is_active) or trainer.args.save_only_model:
            return self._with_average(trainer, method, output_dir, *args, **kwargs)
        with self._managed.holding(trainer.model, average=False):
            method(output_dir, *args, **kwargs)
        self._with_average(trainer, method, str(folder / _AVERAGE), *args, **kwargs)
        state = self._managed.state(with_live_weights=False)
        if trainer.args.should_save:
            _files.save(state, folder / _FILE)


def _push(trainer: Any, method: Callable[[str], None], checkpoint: str) -> None:
    """Wraps the Trainer's upload of a checkpoint to the Hub (`method`), to send the EMA's weights.

    That applies to `hub_strategy="every_save"`, which uploads only the model. Otherwise the folder
    `checkpoint` is passed on as it is.
    """
    average = Path(checkpoint, _AVERAGE)
    is_only_model = trainer.args.hub_strategy == "every_save" and average.is_dir()
    method(str(average) if is_only_model else checkpoint)


class MFUCallback(TrainerCallback):
    """Adds this rank's MFU, HFU, and FLOPs, tokens and samples a second to the Trainer's logs.

        trainer = Trainer(model, args, callbacks=[MFUCallback()])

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
        self._meter, self._counts = BatchMeter(peak, cost, tokens), cost is None
        self._served: WeakSet[Any] = WeakSet()

    @property
    def latest(self) -> Throughput | None:
        """The `Throughput` that was last logged, if any."""
        return self._meter.latest

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = running_trainer(state)
        dtype = next(trainer.model.parameters()).dtype
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else dtype
        self._meter.start(trainer.model, args.device, dtype, devices=max(args.n_gpu, 1))
        # `compute_loss` is not counted itself, since it may log, or wait for other ranks.
        has_own_loss = type(trainer).compute_loss is not Trainer.compute_loss
        if self._counts and has_own_loss and not hasattr(trainer, "collect_features"):
            warnings.warn(
                f"{type(trainer).__name__} has its own compute_loss, and MFUCallback counts one "
                "pass of model(**inputs); if a step runs more than that, give it `cost=`",
                stacklevel=2,
            )
        # Wrap the methods, since a callback sees no batch, and sees logs only after the reporters.
        if trainer not in self._served:
            self._served.add(trainer)
            trainer.training_step = partial(self._training_step, trainer, trainer.training_step)
            trainer.log = partial(self._log, trainer.log)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._meter.interrupt()

    on_save = on_evaluate

    def _training_step(
        self, trainer: Any, method: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def count() -> Any:
            model.train()  # as the step does; activation checkpointing needs training mode
            plain = unsharded(trainer.model)
            if not hasattr(trainer, "collect_features"):
                return count_flops(plain, (), dict(inputs), backward=True)
            columns, _ = trainer.collect_features(dict(inputs))  # of sentence-transformers
            return count_flops(
                lambda columns: [plain(each)["sentence_embedding"] for each in columns],
                (columns,),
                backward=True,
            )

        if self in trainer.callback_handler.callbacks:
            self._meter.add(inputs, count)
        return method(model, inputs, *args, **kwargs)

    def _log(self, method: Any, /, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            logs.update(self._meter.metrics())
        return method(logs, *args, **kwargs)
