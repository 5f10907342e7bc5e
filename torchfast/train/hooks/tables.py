"""Hooks for embedding tables."""

import math
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _ranks
from torchfast.common._config import choose
from torchfast.common._wrappers import unwrap
from torchfast.train.hooks.base import Hook, Step
from torchfast.train.options import Copy, Counters

TABLES = nn.Embedding, nn.EmbeddingBag


def tables_of(model: nn.Module, names: Collection[str] | None = None) -> dict[str, Any]:
    found = {name: m for name, m in unwrap(model).named_modules() if isinstance(m, TABLES)}
    if not found:
        raise ValueError("the model has no nn.Embedding or nn.EmbeddingBag")
    return found if names is None else {name: found[choose("table", name, found)] for name in names}


class CounterHook(Hook):
    """A training hook that counts the lookups ("shows") and clicks of each embedding table row.

    `counts[table]` has the shape (rows, 2). A sample adds its "click" value, or else its "target",
    to the clicks of the rows that it looks up. The options are those of a TrainerDesc's `counters`,
    and a batch sees the counts of the batches before it.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self._options = Counters(**options)
        tables = tables_of(model, self._options.tables)
        if self._options.cvm and any(isinstance(t, nn.EmbeddingBag) for t in tables.values()):
            raise ValueError(
                "cvm needs an nn.Embedding, not an nn.EmbeddingBag, since it adds lookup and "
                "click counts to each row; use an nn.Embedding, and pool its rows in the model"
            )
        self.counts = {
            name: torch.zeros(t.num_embeddings, 2, dtype=torch.int64, device="cpu")
            for name, t in tables.items()
        }
        self._shown: list[tuple[str, Tensor, Tensor]] = []  # table, rows, and each row's sample
        self._size: int | None = None
        for name, table in tables.items():
            self._stack.enter_context(
                table.register_forward_hook(partial(self._on_lookup, name), with_kwargs=True)
            )

    def before_batch(self, step: Step) -> None:
        self._shown, self._size = [], step.size

    def _on_lookup(self, name: str, table: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        given = dict(zip(("input", "offsets"), args, strict=False)) | kwargs
        rows = given["input"].cpu().long()
        if self._size and table.training:
            if len(output) != self._size:
                raise ValueError(
                    f"{name} looks up {len(output)} rows of ids for {self._size} samples; counters "
                    "need the first dimension of an embedding's output to be the batch"
                )
            places = torch.arange(rows.numel(), device="cpu")
            if (offsets := given.get("offsets")) is None:
                samples = places // max(rows[0].numel(), 1)
            else:
                samples = torch.bucketize(places, offsets.cpu(), right=True) - 1
            real = rows.flatten() != (-1 if table.padding_idx is None else table.padding_idx)
            self._shown.append((name, rows.flatten()[real], samples[real]))
        if not self._options.cvm:
            return output
        shows, clicks = self.counts[name][rows].float().log1p().unbind(-1)
        return torch.cat([torch.stack([shows, clicks - shows], -1).to(output), output], -1)

    def weighted(self, losses: Tensor, weights: Tensor | None = None) -> Tensor:
        """Returns the per-sample `losses` times `weights` (by default 1).

        A rare sample's weight is raised. A sample is rare if one of its embedding rows was looked
        up fewer than `rare_below` times.
        """
        threshold, ratio = self._options.rare_below, self._options.rare_ratio
        raised = (
            torch.ones(len(losses))
            if weights is None
            else weights.detach().to("cpu", torch.float32, copy=True)
        )
        for name, rows, samples in self._shown:
            if threshold and ratio:
                lack = (threshold - self.counts[name][rows, 0]).float() / threshold
                raised.scatter_reduce_(
                    0, samples[lack > 0], (math.e + ratio * lack[lack > 0]).log(), "amax"
                )
        return losses * raised.to(losses)

    def after_step(self, step: Step) -> None:
        additions = []
        for name, rows, samples in self._shown:
            clicks = (
                torch.as_tensor(step.values.get("click", step.values["target"])).cpu().flatten()
            )
            if len(clicks) != step.size or (clicks != clicks.long()).any():
                raise ValueError(
                    "counters need a whole number for each sample, as 'click' or 'target'"
                )
            additions.append(
                (name, rows, torch.stack([torch.ones_like(rows), clicks.long()[samples]], 1))
            )
        with step.lock or nullcontext():
            for own in [additions] if step.lock else _ranks.gather(additions):
                for name, rows, amounts in own:
                    self.counts[name].index_add_(0, rows, amounts)
        self._shown, self._size = [], None

    def after_accumulation(self, step: Step) -> None:
        self.after_step(step)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.counts)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in self.counts.items()}:
            raise ValueError(
                "the saved counters are of other tables: their names or sizes differ from those "
                f"of the counted embeddings, {list(self.counts)}"
            )
        for name, counts in self.counts.items():
            counts.copy_(state[name])


class ScaleHook(Hook):
    """A training hook that multiplies the gradients of the embedding `tables` by the batch size.

    Those tables then train as if the loss were a sum over the samples, and not a mean.
    """

    def __init__(self, model: nn.Module, tables: Collection[str]) -> None:
        super().__init__()
        self._weights = {table.weight for table in tables_of(model, tables).values()}

    def before_step(self, step: Step) -> None:
        for weight in self._weights:
            if weight.grad is not None:
                weight.grad *= step.total or step.size


class CopyHook(Hook):
    """A training hook that copies embedding tables or tensors of the model onto others in it.

    It copies `sources` to `destinations` every `period` batches, and at the end of its `with`
    block. With `touched_only`, it copies only the rows that have had a gradient since the last
    copy.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self._options = copy = Copy(**options)
        named = unwrap(model).state_dict(keep_vars=True)
        named |= {
            name: m.weight for name, m in unwrap(model).named_modules() if isinstance(m, TABLES)
        }
        self._pairs, self._touched = [], []
        for names in zip(copy.sources, copy.destinations, strict=True):
            source, destination = (named[choose("table or tensor", name, named)] for name in names)
            if source.shape != destination.shape or source is destination:
                raise ValueError(
                    "{} cannot be copied to {}, which must be another tensor of its shape".format(
                        *names
                    )
                )
            if copy.touched_only and not (source.requires_grad and source.ndim):
                raise ValueError(
                    f"touched_only needs rows with gradients, but {names[0]} is frozen or a scalar"
                )
            self._pairs.append((source, destination))
            self._touched.append(source.new_zeros(source.shape[:1], dtype=torch.bool))

    def before_step(self, step: Step) -> None:
        for (source, _), touched in zip(self._pairs, self._touched, strict=True):
            if self._options.touched_only and (gradient := source.grad) is not None:
                if gradient.is_sparse:
                    touched[gradient.coalesce().indices()[0]] = True
                else:
                    touched |= gradient.unsqueeze(-1).flatten(1).any(1)

    def after_step(self, step: Step) -> None:
        if step.number % self._options.period == 0:
            self._copy()

    def after_accumulation(self, step: Step) -> None:
        self.after_step(step)

    def __exit__(self, *error: Any) -> None:
        if error[0] is None:
            self._copy()

    @torch.no_grad()
    def _copy(self) -> None:
        for (source, destination), touched in zip(self._pairs, self._touched, strict=True):
            rows: Any = touched if self._options.touched_only else ...
            destination[rows] = source[rows].to(destination)
            touched.zero_()

    def state_dict(self) -> dict[str, Any]:
        return {"touched": self._touched}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for touched, saved in zip(self._touched, state["touched"], strict=True):
            touched.copy_(saved)
