"""Notices training that an attached EMA misses, by watching a few parameters of the model.

A witness counts the backward passes that reach it. If it changes after one, it has been trained.
An edit right after a step, such as a clamp, or a load, comes before any, and so does not count.
"""

import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchfast.common import _sharding
from torchfast.ema.rules import TensorRules
from torchfast.ema.slots import slots_of
from torchfast.ops import backends, memory
from torchfast.ops.internals import version_of

# The order of the optimizers is checked over this many updates: at first, and again whenever the
# number of updates has doubled, since an optimizer may start late.
_ORDER_CHECKS = 3


class _Mark(NamedTuple):
    """A parameter at one moment. Fused optimizers and `.data` change only its values."""

    version: int
    values: Tensor | None

    def differs_from(self, other: "_Mark", may_wait: bool) -> bool:
        if self.values is None or other.values is None:
            return self.version != other.version
        if backends.is_asynchronous(self.values.device) and not may_wait:
            return self.version != other.version
        own, others = self.values.nan_to_num(), other.values.to(self.values).nan_to_num()
        return not torch.equal(own, others)


class _Witness:
    def __init__(self, name: str, parameter: Tensor, is_foreign: bool) -> None:
        self.name, self._parameter = name, parameter
        self._passes = self._usual_passes = self._marks_compared = 0
        self._since: _Mark | None = None
        # A parameter of no attached optimizer is marked at the first backward pass and the update.
        self._marks: list[_Mark] = []
        self._marks_to_take = 0
        if is_foreign:
            self.watch_order()

    def watch_order(self) -> None:
        if not self._marks_to_take:
            self._marks, self._marks_to_take = [], 2 * _ORDER_CHECKS + 1

    def after_backward(self, _: Tensor) -> None:
        """In a steady run this copies nothing."""
        if torch.compiler.is_compiling():
            return
        self._passes += 1
        if self._passes == 1 and self._marks_to_take:
            self._take_mark()
        if self._passes == self._usual_passes + 1:
            self._since = self._mark()
        elif self._since is None:
            self._since = _Mark(version_of(self._parameter), None)

    def after_update(self) -> None:
        if self._passes:
            if self._marks_to_take:
                self._take_mark()
            self._usual_passes, self._passes, self._since = self._passes, 0, None

    def forget(self) -> None:
        """The EMA itself has written the model, or has been loaded."""
        self._passes, self._since, self._marks = 0, None, []

    def was_trained(self, is_update_due: bool) -> bool:
        """While an update is due, only more than the usual number of backward passes counts."""
        needed = max(self._usual_passes, 1) + is_update_due  # fewer are a part of an accumulation
        if self._since is None or self._passes < needed:
            return False
        return self._since.differs_from(self._mark(), may_wait=True)

    def is_stepped_too_late(self, may_wait: bool) -> bool:
        """Whether it stood still from a backward pass to the update, and moved before the next."""
        marks = self._marks
        return any(
            not before.differs_from(at, may_wait) and at.differs_from(after, may_wait)
            for before, at, after in zip(marks[::2], marks[1::2], marks[2::2], strict=False)
        )

    def has_new_marks(self) -> bool:
        """True once after a series of marks has grown."""
        count, self._marks_compared = self._marks_compared, len(self._marks)
        return count != len(self._marks) > 2

    def _take_mark(self) -> None:
        self._marks.append(self._mark())
        self._marks_to_take -= 1

    def _mark(self) -> _Mark:
        values = _sharding.local(self._parameter).detach()
        can_copy = memory.is_plain(values) and not backends.capturing(values.device)
        if not (can_copy and values.untyped_storage().nbytes()):
            return _Mark(version_of(self._parameter), None)
        flat = values.flatten()
        return _Mark(version_of(self._parameter), flat[:: len(flat) // 256 + 1].clone())


class Witnesses:
    """Warns once if the model is trained without updates, or partly after each update."""

    def __init__(
        self, model: nn.Module | None, rules: TensorRules, optimizers: Sequence[Optimizer]
    ) -> None:
        attached = {id(p) for each in optimizers for g in each.param_groups for p in g["params"]}
        slots = rules.followed(slots_of(model)) if model else {}
        named = [(n, slot.tensor) for n, slot in slots.items() if slot.table == "_parameters"]
        trained = [(n, p) for n, p in named if p.requires_grad and not nn.parameter.is_lazy(p)]
        self._all: list[_Witness] = []
        self._foreign: list[_Witness] = []
        hooks = ExitStack()
        self.remove = weakref.finalize(self, hooks.close)
        for is_foreign in (False, True):
            kind = [(n, p) for n, p in trained if (id(p) not in attached) == is_foreign]
            vectors = [(n, p) for n, p in kind if p.ndim < 2] or kind  # these have no idle rows
            for name, parameter in dict(vectors[:1] + vectors[-1:] + kind[:1]).items():
                self._all.append(witness := _Witness(name, parameter, is_foreign))
                self._foreign += [witness] * is_foreign
                hook = parameter.register_post_accumulate_grad_hook(witness.after_backward)
                hooks.callback(hook.remove)
        self._updates = 0
        self._has_warned = False

    def after_update(self, is_by_hand: bool = False) -> None:
        if is_by_hand:  # the user knows when the model is ready
            self._foreign = []
        for witness in self._all:
            witness.after_update()
        self._updates += 1
        if [witness for witness in self._foreign if witness.has_new_marks()]:
            self._warn_of_order(may_wait=False)
        if self._updates.bit_count() == 1:
            for witness in self._foreign:
                witness.watch_order()

    def forget(self) -> None:
        for witness in self._all:
            witness.forget()

    def before_read(self, is_update_due: bool) -> None:
        self._warn_of_order(may_wait=True)
        trained = (each for each in self._all if each.was_trained(is_update_due))
        if not self._has_warned and (witness := next(trained, None)):
            self._warn(
                f"{witness.name} has been trained since the EMA's last update, so the average is "
                "out of date. An optimizer that the EMA is attached to has been replaced, waits, "
                "or does not call step(); attach the EMA to those that step, or call ema.update()"
            )

    def _warn_of_order(self, may_wait: bool) -> None:
        for witness in self._foreign:
            if not self._has_warned and witness.is_stepped_too_late(may_wait):
                self._warn(
                    f"{witness.name} is stepped after the optimizer that the EMA is attached to, "
                    "so its average lags a step behind. Write ema.attach(first, second)"
                )

    def _warn(self, message: str) -> None:
        self._has_warned, self._foreign = True, []
        warnings.warn(message, RuntimeWarning, stacklevel=2)
