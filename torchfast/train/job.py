"""The arguments of `fit`, their validation, and its result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.utils.data import TensorDataset

from torchfast.common import _text
from torchfast.common._contents import all_tensors, require_initialised
from torchfast.common._copying import copy_model
from torchfast.common._reach import owner_of, refers_to
from torchfast.common._wrappers import require_module, wrapped_child
from torchfast.optim.base import FusedOptimizer
from torchfast.optim.options import NAMES, is_on
from torchfast.train.desc import TrainerDesc
from torchfast.train.optimizers import WholeOptimizer, hooks_of, optimizers_in


class Job(NamedTuple):
    model: nn.Module
    optimizer: Any
    loss: Any
    data: Any
    validation: Any
    scheduler: Callable[[Optimizer], Any] | None
    hooks: Sequence[Callable[[nn.Module], Any]]
    counters: Mapping[str, Tensor] | None

    def check(self, desc: TrainerDesc) -> None:
        require_module(self.model)
        require_initialised(self.model)
        if any(map(wrapped_child, self.model.modules())):
            raise TypeError("give fit the plain model, without DDP or torch.compile around it")
        for name in ("data", "validation"):
            data = getattr(self, name)
            readable = callable(data) or hasattr(data, "__iter__") or hasattr(data, "__getitem__")
            if isinstance(data, Iterator | TensorDataset) or not (
                readable or (data is None and name != "data")
            ):
                raise TypeError(
                    f"{name} must be batches that can be read again, or a function (rank, ranks) "
                    f"that returns them, not a {type(data).__name__}"
                )
        if not all(callable(factory) for factory in (self.scheduler or repr, *self.hooks)):
            raise TypeError(
                "scheduler and hooks must be functions that make them: scheduler(optimizer), "
                "hook(model)"
            )
        if getattr(self.loss, "reduction", None) == "sum":
            raise ValueError('the loss must be a mean; use reduction="mean" or "none"')
        if self.counters is not None and not desc.counters:
            raise ValueError(
                "counters are given to fit, but the description has none; set "
                "TrainerDesc.counters, or leave the argument out"
            )
        if desc.infer and desc.counters and desc.counters.cvm and self.counters is None:
            raise ValueError(
                "with cvm the model needs the counts of lookups and clicks from training; give "
                "fit the run's counters, as in fit(..., counters=result.counters)"
            )
        if desc.infer:
            if self.validation is not None or self.scheduler:
                raise ValueError("validation and scheduler have no meaning with infer")
            return
        if not isinstance(self.optimizer, Optimizer) or not callable(self.loss):
            raise TypeError("training needs a torch optimizer, and a loss(output, target)")
        if isinstance(self.optimizer, LBFGS):
            raise TypeError("LBFGS needs a closure, which fit does not give")
        own = set(self.model.parameters())
        if not all(p in own for group in self.optimizer.param_groups for p in group["params"]):
            raise ValueError("the optimizer has parameters that are not the model's")
        self._check_optimizer(desc)
        if self.scheduler and desc.trainer == "hogwild":
            raise ValueError("hogwild cannot honour a scheduler: its workers have no common step")

    def _check_optimizer(self, desc: TrainerDesc) -> None:
        outer, *wrapped = optimizers_in(self.optimizer)
        limit = outer.max_grad_norm if isinstance(outer, FusedOptimizer) else None
        if limit is not None and desc.max_grad_norm not in (None, limit):
            raise ValueError(
                f"max_grad_norm is {desc.max_grad_norm} in the description, "
                f"but {limit} in the optimizer"
            )
        others = wrapped if isinstance(outer, FusedOptimizer) else [outer, *wrapped]
        needs_norm = any(is_on(getattr(each, name, None)) for each in others for name in NAMES)
        if needs_norm and desc.trainer in ("pipeline", "host_pipeline", "sharded_tables"):
            raise ValueError(
                f"in {desc.trainer}, each worker's optimizer sees only some of the gradients; "
                "give max_grad_norm to the description instead"
            )
        is_divided = any(group.get("distributed") for group in outer.param_groups)
        if is_divided and desc.trainer not in ("data_parallel", "fully_sharded"):
            raise ValueError(
                "the optimizer's distributed=True needs equal workers, which step the same "
                f"parameters together, unlike those of {desc.trainer}; use data_parallel or "
                "fully_sharded"
            )
        originals = [*self.model.modules(), *self.model.parameters(), outer, *wrapped]
        followers = [getattr(hook, "__self__", hook) for hook in hooks_of(outer)]
        followers += [e for each in (outer, *wrapped) for e in getattr(each, "_attached_emas", ())]
        if any(type(each).__module__.startswith("torchfast.ema") for each in followers):
            raise ValueError("an EMA is attached to the optimizer; use the description's ema")
        for hook in hooks_of(outer):
            if refers_to(hook, originals):
                raise ValueError(
                    "a hook of the optimizer refers to the model or the optimizer, but fit trains "
                    "a copy; let it use the optimizer that it is called with"
                )

    def portable(self) -> "Job":
        """Returns the job with its optimizer wrapped, so that a copy or pickle keeps its hooks."""
        return self._replace(optimizer=self.optimizer and WholeOptimizer(self.optimizer))

    def copied(self) -> "Job":
        holder: Any = nn.Module()
        holder.model, holder.optimizer, holder.loss = self.portable()[:3]
        holder = copy_model(holder)
        if not set(all_tensors(self.model)).isdisjoint(all_tensors(owner_of(holder.loss))):
            raise ValueError(
                "the loss uses the model, but fit trains a copy; let the model return that term"
            )
        return self._replace(model=holder.model, optimizer=holder.optimizer, loss=holder.loss)


@dataclass(frozen=True)
class Result:
    """What `fit` returns.

    Attributes:
        state_dict: The whole model's state_dict, on the CPU.
        ema_state_dict: The average's state_dict, if there is an EMA.
        counters: For each table, the shows and clicks of its rows, of shape (rows, 2).
        outputs: With `infer` and no `dump`, the model's output for each batch.
        losses: The mean training loss of each epoch.
        validation_losses: The validation loss after each epoch.
        samples_per_second: The speed of the training.
        flops_per_second: The speed in FLOP/s, or None if the model cannot be counted.
        ema_validation_losses: The validation loss of the average.
    """

    state_dict: dict[str, Any] = field(repr=False)
    ema_state_dict: dict[str, Any] | None = field(repr=False)
    counters: dict[str, Tensor] = field(repr=False)
    outputs: list[Any] = field(repr=False)
    losses: tuple[float, ...]
    validation_losses: tuple[float, ...]
    samples_per_second: float
    flops_per_second: float | None
    ema_validation_losses: tuple[float, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Returns the losses and speeds, without the tensors."""
        return {
            name: getattr(self, name) for name, f in self.__dataclass_fields__.items() if f.repr
        }

    def __str__(self) -> str:
        columns = {"Loss": self.losses, "Validation loss": self.validation_losses}
        columns |= (
            {"Of the average": self.ema_validation_losses} if self.ema_validation_losses else {}
        )
        # After a resume from version 0.1, the first epochs have no loss of the average.
        full = ((None,) * (len(self.losses) - len(each)) + each for each in columns.values())
        rows = [(n, *losses) for n, losses in enumerate(zip(*full, strict=True), 1)]
        title = speed(self.samples_per_second, self.flops_per_second)
        return _text.table(("Epoch", *columns), rows, title) if rows else title


def speed(samples: float, flops: float | None) -> str:
    return f"{samples:,.0f} samples/s" + ("" if flops is None else f", {flops / 1e9:,.2f} GFLOP/s")
