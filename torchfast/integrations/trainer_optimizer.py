"""Makes the Trainer of transformers step with one of torchfast's optimizers."""

import inspect
import math
from functools import partial
from itertools import product
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.training_args import OptimizerNames

from torchfast.common import _sharding
from torchfast.integrations import trainer_muon
from torchfast.optim import AdamW, Muon, unwrap
from torchfast.optim.base import FusedOptimizer

# The options that are settings of the Trainer, with their names there.
_ARGUMENTS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
_FROM_GROUPS = "lr", "betas", "eps", "weight_decay"
_CLIPPING_METHODS = "_clip_grad_norm", "_get_grad_norm"


def use_optimizer(
    trainer: Trainer, kind: type[torch.optim.Optimizer] = AdamW, **options: Any
) -> None:
    """Replaces a Trainer's optimizer, and moves its gradient clipping into the step.

        use_optimizer(trainer)
        trainer.train()

    The learning rate, the betas, epsilon, the decay groups and the clipping limit are read from the
    Trainer when training begins. The gradient norm is taken once, and logged as `grad_norm`.
    With an option for skipping, `skipped_steps` is logged too.

    Args:
        trainer: A Trainer, such as those of TRL and sentence-transformers, before `train()`.
        kind: A class of `torchfast.optim`. For `Muon`, `muon_groups` divides the parameters, with
            the first samples of the training data as its example.
        options: Further arguments of that class, or of `muon_groups`. `lr`, `weight_decay` and
            `max_grad_norm` are written into `trainer.args`.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    if not (isinstance(kind, type) and issubclass(kind, FusedOptimizer)):
        raise TypeError(f"kind must be a class of torchfast.optim, not {kind!r}")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError(
            "the Trainer has an optimizer already. Call use_optimizer before train(), and give the "
            "Trainer neither `optimizers` nor `optimizer_cls_and_kwargs`"
        )
    if any(isinstance(options.get(name), torch.Tensor) for name in _ARGUMENTS):
        raise TypeError(
            f"the Trainer keeps {', '.join(_ARGUMENTS)} as numbers, and not as tensors; pass floats"
        )
    names = ("adamw", "muon", "split", "interleaved") if issubclass(kind, Muon) else ()
    if grouping := {name: options.pop(name) for name in names if name in options}:
        trainer_muon.groups_for(trainer, grouping)
    kind([torch.zeros(1, 1, device="cpu")], **options)  # a bad option fails before training
    for option, name in _ARGUMENTS.items():
        if option in options:
            setattr(trainer.args, name, options.pop(option) or 0.0)
    installed = getattr(trainer.create_optimizer, "__self__", None)
    swap = installed if isinstance(installed, _OptimizerSwap) else _OptimizerSwap(trainer)
    swap.kind, swap.options, swap.grouping = kind, options, grouping


class _SkipCounter(TrainerCallback):
    """Counts the skipped steps of a training, without synchronizing."""

    optimizer: Any = None
    count: Any = 0

    @property
    def is_needed(self) -> bool:
        own = self.optimizer
        return own is not None and (own.skip_nonfinite or own.skip_grad_norm is not None)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logged = [log["skipped_steps"] for log in state.log_history if "skipped_steps" in log]
        self.count = logged[-1] if logged else 0

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.is_needed:
            self.count = self.count + self.optimizer.skipped


class _OptimizerSwap:
    """Stands in for the methods by which one Trainer makes its optimizer, clips and logs."""

    kind: Any
    options: dict[str, Any]
    grouping: dict[str, Any]  # the options of `muon_groups`

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._optimizer: Any = None
        self._counter = _SkipCounter()
        self._takes_clipping: bool | None = None  # decided at the first step of a training
        trainer.add_callback(self._counter)
        names = ["create_optimizer", "log"]
        # A subclass that clips in its own way, or an older Trainer without these, keeps doing so.
        stock = [getattr(Trainer, name, None) for name in _CLIPPING_METHODS]
        if all(stock) and stock == [getattr(type(trainer), name) for name in _CLIPPING_METHODS]:
            names += _CLIPPING_METHODS
        self._originals = {name: getattr(trainer, name) for name in names}
        vars(trainer).update({name: getattr(self, name) for name in names})

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Lets the Trainer make torch's AdamW, which has no state yet, and takes its groups."""
        trainer, self._takes_clipping = self._trainer, None
        if trainer.optimizer is not None:
            return self._originals["create_optimizer"](*args, **kwargs)
        if trainer.args.optim != OptimizerNames.ADAMW_TORCH_FUSED:
            trainer.args.optim = OptimizerNames.ADAMW_TORCH  # it also chooses the backward pass
        self._originals["create_optimizer"](*args, **kwargs)
        stock: Any = trainer.optimizer
        accepted = self.kind([torch.zeros(1, 1, device="cpu")]).defaults
        keys = [key for key in _FROM_GROUPS if key in accepted and key not in self.options]
        is_muon = issubclass(self.kind, Muon)
        if is_muon:  # its own `eps` is not Adam's
            keys = [key for key in keys if key != "eps"]
        groups = [
            {key: value for key, value in group.items() if key in keys or key not in stock.defaults}
            for group in stock.param_groups
        ]
        if is_muon:
            chosen = trainer_muon.groups_for(trainer, self.grouping)
            groups = trainer_muon.divided(chosen, groups, stock.param_groups)
            for group, key in product(groups, ("lr", "betas")):
                is_general = group.get(key) == stock.defaults[key] or key == "betas"
                if group["rule"] == "adamw" and f"adamw_{key}" in self.options and is_general:
                    group.pop(key, None)
        keys += ["fused"] * ("fused" in inspect.signature(self.kind).parameters)
        defaults = {key: stock.defaults[key] for key in keys if key in stock.defaults}
        trainer.optimizer = self._optimizer = self.kind(groups, **defaults | self.options)
        self._counter.optimizer = self._optimizer
        if is_muon:
            order = [
                [p for p in group["params"] if p.requires_grad] for group in stock.param_groups
            ]
            self._optimizer.register_load_state_dict_pre_hook(
                partial(trainer_muon.with_names, order)
            )
        return trainer.optimizer

    def _clip_grad_norm(self, model: Any) -> Any:
        if self._clips(model):
            return None
        norm = self._originals["_clip_grad_norm"](model)
        # DeepSpeed clips later, and returns the norm of the step before.
        if self._optimizer and self._is_in_use() and not self._trainer.is_deepspeed_enabled:
            stepper = self._optimizer._stepper
            stepper.knows_of_clipping = True
            stepper.unclipped_norm = _sharding.whole(torch.as_tensor(norm))
        return norm

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        if not self._clips(model):
            return self._originals["_get_grad_norm"](model, grad_norm=grad_norm)
        limit, self._optimizer._stepper.knows_of_clipping = self._trainer.args.max_grad_norm, True
        self._optimizer.max_grad_norm = limit if limit and limit > 0 else math.inf
        return None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if self._takes_clipping and "loss" in logs:
            norm = self._optimizer.grad_norm
            was_skipped = self._trainer.accelerator.optimizer_step_was_skipped
            logs["grad_norm"] = math.nan if norm is None or was_skipped else norm.item()
        if self._counter.is_needed and ("loss" in logs or "train_loss" in logs):
            logs["skipped_steps"] = int(self._counter.count)
        return self._originals["log"](logs, *args, **kwargs)

    def _clips(self, model: Any) -> bool:
        if self._takes_clipping is None:
            self._takes_clipping = self._can_take_clipping(model)
            if self._optimizer is not None:
                self._optimizer.max_grad_norm = None
        return self._takes_clipping and self._is_in_use()

    def _is_in_use(self) -> bool:
        outer = self._trainer.optimizer
        return (
            getattr(outer, "optimizer", None) is self._optimizer or unwrap(outer) is self._optimizer
        )

    def _can_take_clipping(self, model: Any) -> bool:
        """Whether gradient clipping can move from the Trainer into the optimizer's step.

        The optimizer must see exactly the gradients that the Trainer would clip, and no callback
        may read them in between.
        """
        accelerator, callbacks = self._trainer.accelerator, self._trainer.callback_handler.callbacks
        way = accelerator.distributed_type.name
        is_whole = (
            way == "NO" or way.startswith("MULTI_") or getattr(accelerator, "is_fsdp2", False)
        )
        if self._optimizer is None or not is_whole:  # DeepSpeed and FSDP1 have their own norms
            return False
        own = {p for group in self._optimizer.param_groups for p in group["params"]}
        trained = {p for p in model.parameters() if p.requires_grad}
        return (
            trained == {p for p in own if p.requires_grad}
            and len(set(map(_sharding.is_sharded, trained))) == 1
            and not any(map(_may_read_gradients, callbacks))
        )


def _may_read_gradients(callback: object) -> bool:
    """Whether a user's code runs between the Trainer's clipping and its `zero_grad`."""
    events = "on_pre_optimizer_step", "on_optimizer_step"
    methods = filter(None, (getattr(type(callback), name, None) for name in events))
    harmless = TrainerCallback.__module__, "torchfast.integrations.transformers"
    return any(method.__module__ not in harmless for method in methods)
