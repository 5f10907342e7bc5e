"""ModelEMA, the public interface. Its updates run in engine.py."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchfast.common import _checks, _deepspeed, _files, _held_ema, _sharding
from torchfast.common._contents import public_attributes
from torchfast.common._internals import call_uncompiled, is_called_from
from torchfast.common._wrappers import require_module, unwrap
from torchfast.ema import applying, export, legacy, statistics, transfer
from torchfast.ema import state as states
from torchfast.ema.attachment import Attachment
from torchfast.ema.counts import UpdateCounts
from torchfast.ema.engine import Engine
from torchfast.ema.libraries import shadow
from torchfast.ema.rules import COPY, Policy, TensorRules, must_be_copied
from torchfast.ema.schedules import Schedule
from torchfast.ema.slots import buffer_names, slots_of
from torchfast.ema.timing import Timing, as_schedule
from torchfast.ema.unusual import attributes
from torchfast.ema.unusual.independence import CopiedHooks, guard_patched_methods

_PICKLE_FORMAT = 2
_OWN_ATTRIBUTES = {"_engine", "_attachment", "_copied_hooks", "_pickled_dtypes", "_is_resumed"}
_OWN_ATTRIBUTES |= vars(nn.Module()).keys()


class ModelEMA(nn.Module):
    """An exponential moving average of everything in a model's state_dict.

        ema = ModelEMA(model)
        ema.update(model)  # after each optimizer step
        ema.ema(images)  # a plain copy of the model, in eval mode

    A module that holds it as an attribute saves, loads and moves it. The averages are not among
    that module's parameters, and keep their dtype and their eval mode.

    Args:
        model: The model to average. It may be compiled, wrapped in DDP or sharded by FSDP2.
        decay: A number, which is ramped up as `decay * (1 - exp(-n / tau))`; a schedule, which is
            used as it is; or a list of either, for several averages.
        tau: The time constant of that ramp, in updates. 0 makes the decay constant.
        updates: The initial update count.
        start: Up to this update the average copies the model. The schedule begins after it.
        every: The average moves at every Nth update only, by the product of the N decays.
        policy: "average", "copy" or "ignore" by the name of a tensor or module, as in
            `{"*.running_*": "copy"}`; the first match holds. Or a function of name and tensor,
            whose None keeps the default. `applied` and `copy_to` leave ignored tensors alone.
        trainable_only: Shares frozen parameters and buffers with the model instead of copying them,
            except in layers with running statistics.
        skip_nonfinite: Skips an update if a weight is not finite, and counts it in `skipped`. A
            constant `-inf` mask does not count. The check reads the model once more.
        dtype: The averages' dtype: float32, float64, or bfloat16, which is rounded stochastically.
        device: Where the averages are kept. "cpu" offloads them if the model is on a GPU.
    """

    # Bypassing nn.Module registers no submodules, so a parent module finds no parameters here.
    __setattr__, __delattr__ = object.__setattr__, object.__delattr__  # type: ignore[assignment]
    __jit_unused_properties__ = ("ema", "emas", "decay", "decays", "updates", "skipped")

    def __init__(
        self,
        model: nn.Module,
        decay: float | Schedule | Sequence[float | Schedule] = 0.9999,
        tau: float = 2000,
        updates: int = 0,
        *,
        start: int = 0,
        every: int = 1,
        policy: Policy | None = None,
        trainable_only: bool = False,
        skip_nonfinite: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        nn.Module.__init__(self)
        require_module(model)
        _sharding.reshard(model)
        _sharding.refuse_fsdp1(model)
        _deepspeed.refuse_stage_3(model)
        timing = Timing.of(decay, tau, start, every)
        counts = UpdateCounts(_checks.integer("updates", updates))
        rules = TensorRules.for_model(model, policy, trainable_only, dtype)
        device = None if device is None else torch.device(device)
        averages = [rules.copy_of(model, device) for _ in timing.decays]
        for average in averages:
            guard_patched_methods(average, model)
        self._engine = Engine(averages, timing, rules, counts, skip_nonfinite, device)
        self._engine.begin(model)
        self._attachment: Attachment | None = None
        self._copied_hooks = CopiedHooks(model, tuple(averages))
        self._pickled_dtypes: dict[str, torch.dtype] = {}
        self._is_resumed = updates > 0  # a resumed EMA may reuse a folder of snapshots

    @property
    def ema(self) -> nn.Module:
        """The first average: a plain copy of the model, in eval mode."""
        return self.emas[0]

    @ema.setter
    def ema(self, average: nn.Module) -> None:
        self._engine.wait()[0] = average

    @property
    def emas(self) -> list[nn.Module]:
        """All averages, in the order of their decays."""
        self._copied_hooks.drop_removed()
        return self._engine.wait()

    @emas.setter
    def emas(self, averages: Sequence[nn.Module]) -> None:
        self._engine.wait()[:] = averages

    @property
    def decays(self) -> tuple[Schedule, ...]:
        """The decay schedule of each average."""
        return self._engine.timing.decays

    @property
    def decay(self) -> Schedule:
        """The first average's decay schedule. Assigning a number sets a constant decay."""
        return self.decays[0]

    @decay.setter
    def decay(self, decay: float | Schedule) -> None:
        decays = (as_schedule(decay), *self.decays[1:])
        self._engine.timing = dataclasses.replace(self._engine.timing, decays=decays)

    @property
    def updates(self) -> int:
        """The number of updates so far. Reading it may synchronize with the GPU."""
        return self._engine.read_counts()[0]

    @updates.setter
    def updates(self, value: int) -> None:
        self._engine.counts.write(_checks.integer("updates", value), self.skipped)
        self._is_resumed = value > 0

    @property
    def skipped(self) -> int:
        """The number of updates that `skip_nonfinite` has skipped. Reading it may synchronize."""
        return self._engine.read_counts()[1]

    @skipped.setter
    def skipped(self, value: int) -> None:
        self._engine.counts.write(self.updates, _checks.integer("skipped", value))

    def update(self, model: nn.Module | None = None) -> None:
        """Counts an update, and moves the averages towards the model's weights.

        Args:
            model: The live model. The default is the one that this EMA was last given.
        """
        call_uncompiled(self._engine.update, model)  # the compiler cannot trace it

    def attach(self, optimizer: Optimizer | Sequence[Optimizer], *others: Optimizer) -> "ModelEMA":
        """Updates after each optimizer step, except skipped ones, until `detach`.

        The EMA also follows any other optimizer that steps the model, such as a replacement.

        Args:
            optimizer: Any optimizer, or a list of them. Those of `torchfast.optim` update the
                averages in the same kernel as the weights.
            others: Further optimizers. There is then one update after all have stepped.

        Returns:
            This EMA.
        """
        if self._attachment:
            raise ValueError(
                "the EMA is attached already, and would update twice; detach() it, or give all "
                "optimizers to one attach()"
            )
        optimizers = (
            [*optimizer, *others] if isinstance(optimizer, list | tuple) else [optimizer, *others]
        )
        if not optimizers:
            raise ValueError("attach needs at least one optimizer")
        self._attach(optimizers, discovers=True)
        return self

    def _attach(self, optimizers: Sequence[Any], discovers: bool) -> None:
        self._attachment = Attachment(self, ModelEMA.update, optimizers, discovers)

    def detach(self) -> None:
        """Undoes `attach`, if the EMA is attached."""
        if self._attachment:
            self._attachment.remove()
        self._attachment = None
        self._engine.wait()

    def to(self, device: torch.device | str | int) -> "ModelEMA":  # type: ignore[override]
        """Moves the averages. Tensors that they share with the model stay where they are.

        Args:
            device: The new device. "cpu" offloads the averages if the model is on a GPU.

        Returns:
            This EMA.
        """
        self._engine.move_to(device := torch.device(device))
        self._engine.device = device
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ModelEMA":
        """Follows a parent module to its new device, unless the user has set the EMA's device."""
        engine = self._engine
        for slot in islice(engine.rules.followed(slots_of(self.ema)).values(), 1):
            here = slot.tensor.device
            there = fn(torch.empty(0, device=here)).device
            if engine.device is None and here != there and "meta" not in (here.type, there.type):
                engine.move_to(there)
        return self

    @contextmanager
    def applied(self, index: int = 0) -> Iterator[nn.Module]:
        """Loads an average into the live model for a `with` block, then restores it bit for bit.

        Args:
            index: Which average to load.

        Yields:
            The live model.
        """
        with self._applied(index, None) as model:
            yield model

    @contextmanager
    def _applied(self, index: int, training: applying.Training | None) -> Iterator[nn.Module]:
        engine = self._engine
        self._copied_hooks.drop_removed()
        with ExitStack() as stack:
            with engine.lock:
                engine.refuse_while_applied()
                model = engine.model_or_last(None)
                engine.make_pending_update()
                stack.callback(setattr, engine, "is_applied", False)
                engine.is_applied = True
                with engine.weights() as averages:
                    average, edited = averages[index], engine.forms.edited
                    stack.enter_context(
                        applying.applied(average, model, engine.rules, edited, training)
                    )
            yield model

    def copy_to(self, model: nn.Module, index: int = 0) -> None:
        """Overwrites a model's weights with an average.

        Args:
            model: The live model, or another instance of its architecture.
            index: Which average to copy.
        """
        require_module(model)
        engine = self._engine
        self._copied_hooks.drop_removed()
        with engine.weights() as averages:
            is_live = engine.last_model is not None and unwrap(model) is unwrap(engine.last_model)
            if is_live:
                engine.refuse_while_applied()
            transfer.copy_into(averages[index], model, engine.rules, engine.forms.edited)
            others = [] if is_live else [model]  # the live model's extra state is the newer one
            attributes.copy_extra_state(attributes.pairs_with_extra_state(averages[index], others))

    def independent_copy(self, index: int = 0, *, dtype: export.DTypeChoice = None) -> nn.Module:
        """Copies an average for editing, such as merging a LoRA. If sharded, call on all ranks.

        Args:
            index: Which average to copy.
            dtype: The dtype of all floating-point tensors, or "model" for each tensor's dtype in
                the model. By default the copy keeps the average's dtypes, but uses the model's if
                shared frozen 16-bit weights would otherwise make its forward pass fail.

        Returns:
            An unsharded module that shares no tensor with the model or with this EMA.
        """
        engine = self._engine
        with engine.lock:
            return export.independent_copy(
                self.emas[index], engine.rules, dtype, self._model_dtypes()
            )

    def _model_dtypes(self) -> dict[str, torch.dtype]:
        model = self._engine.last_model
        return self._pickled_dtypes if model is None else export.dtypes_of(model)

    def update_bn(
        self,
        loader: Iterable[Any],
        index: int = 0,
        *,
        forward: Callable[[nn.Module, Any], Any] | None = None,
    ) -> None:
        """Recomputes the BatchNorm statistics of an average from data. The live model is not used.

        Dropout stays off. Call it after training, since later updates average the statistics again.

        Args:
            loader: The batches: tensors, tuples that begin with the input, or dicts of keyword
                arguments. They are converted to the average's device and dtype.
            index: Which average.
            forward: Runs the average on a batch of another form.
        """
        with self._engine.lock:
            self._engine.refuse_while_applied()
            statistics.recompute_(self.emas[index], loader, forward or statistics.call_on_batch)

    def update_attr(
        self,
        model: nn.Module,
        include: Collection[str] = (),
        exclude: Collection[str] = ("process_group", "reducer"),
    ) -> None:
        """Copies plain Python attributes, such as a list of labels, onto the averaged models.

        From the model's submodules, it copies only the attributes that are numbers, strings, scalar
        tensors or containers of numbers and strings, such as a temperature.

        Args:
            model: The model whose public attributes are copied.
            include: If not empty, only these attributes are copied.
            exclude: Attributes that are not copied.
        """
        for source in dict.fromkeys([model, unwrap(model)] if include else [unwrap(model)]):
            for name, value in public_attributes(source, include, exclude).items():
                computed = isinstance(value, Tensor) and not value.is_leaf  # as by weight_norm
                # The average stays in eval mode, and its methods must not be bound to the model.
                is_method = callable(value) and callable(getattr(type(source), name, None))
                if name not in ("training", "forward") and not (computed or is_method):
                    for average in self.emas:
                        setattr(average, name, value)
        with self._engine.weights() as averages, self._engine.forms.live_weights_unmerged(model):
            for average in averages:
                for pair in islice(attributes.module_pairs(model, average), 1, None):
                    attributes.copy_settings(*pair, include, exclude)

    def _state(self, even_if_applied: bool = False) -> states.State:
        engine = self._engine
        with engine.weights() as averages:
            if not even_if_applied:
                engine.refuse_while_applied()
            to_clone = engine.forms.edited or ()  # the next use of `.ema` would modify views
            weights = [states.weights_of(average, engine.rules, to_clone) for average in averages]
            return states.State(weights, *engine.read_counts(), engine.timing)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """Returns a dict of the averages' state_dicts, the update counts and the schedules.

        Args:
            args: Passed only by the `state_dict` of a parent module, which gets flat keys.
            kwargs: As for `args`.
        """
        if args or kwargs.get("destination") is not None:
            return super().state_dict(*args, **kwargs)
        return self._state().to_dict()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        flat = _held_ema.flatten(*self._state(even_if_applied=True)[:3])
        destination.update({prefix + key: value for key, value in flat.items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Loads this EMA's entries, those under `prefix`, from a parent module's state_dict.

        If there are none and this EMA has had no update yet, it takes the model's weights instead.
        """
        flat = {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}
        if (found := _held_ema.unflatten(flat, len(self.decays))) is None:
            if not self.updates and not any(p.is_meta for p in self.ema.parameters()):
                self._engine.unloaded = list(slots_of(self.ema))
            return super()._load_from_state_dict(state, prefix, *rest)
        if any(parameter.is_meta for parameter in self.ema.parameters()):
            raise ValueError(
                f"{prefix[:-1]} is an EMA on the meta device; create it once its model has memory"
            )
        report = self.load_state_dict(self.state_dict() | found, strict=False)
        missing, unexpected, errors = rest[-3:]
        missing += [f"{prefix}ema.{key}" for key in report.missing_keys]
        unexpected += [f"{prefix}ema.{key}" for key in report.unexpected_keys]
        errors += [f"size mismatch for {prefix}ema.{key}" for key in report.mismatched_keys]

    @torch.jit.unused
    def forward(self, values: Any) -> Any:
        """Returns its input if called by a parent `nn.Sequential`, and raises otherwise.

        Args:
            values: The output of the last layer.

        Returns:
            `values`, unchanged.
        """
        if not (torch.compiler.is_compiling() or is_called_from(nn.Sequential.__module__)):
            raise TypeError("a ModelEMA is not callable; write ema.ema(inputs) to run the average")
        return values

    def __getattr__(self, name: str) -> Any:
        """Resolves `ema_1`, `ema_2` and so on, so that each state_dict key is an attribute path."""
        is_average = (
            name.startswith("ema_") and name[4:].isdigit() and int(name[4:]) < len(self.decays)
        )
        return self.emas[int(name[4:])] if is_average else object.__getattribute__(self, name)

    def load_state_dict(  # type: ignore[override]
        self, state: Mapping[str, Any], updates: int | None = None, *, strict: bool = True
    ) -> states.LoadReport:
        """Restores a checkpoint. If it does not match, this raises and changes nothing.

        Args:
            state: The result of `state_dict`, or the state_dict of a model, an `AveragedModel`,
                diffusers' `EMAModel` or torch-ema.
            updates: The update count. It is required for a model's state_dict, which has none.
            strict: If false, skips tensors that are missing, unexpected or of another shape.

        Returns:
            The names of the skipped tensors.
        """
        engine, report = self._engine, states.LoadReport()
        with engine.lock:
            current = self._state()
            with engine.weights() as averages:
                if shadow.is_shadow_state(state):
                    updates = shadow.updates_in(state) if updates is None else updates
                    state = shadow.named(
                        state, engine.last_model or averages[0], current.averages[0]
                    )
                new = states.read(state, updates, current, engine.rules, averages[0])
                resizable = buffer_names(slots_of(averages[0]))
            model = engine.last_model if engine.rules.trainable_only else None
            unloaded = states.unsaved_norm_tensors(state, model)
            kept = {name: value for name, value in current.averages[0].items() if name in unloaded}
            new = new._replace(averages=[kept | dict(each) for each in new.averages])
            if not strict:  # an averaged buffer of another shape belongs to another layer
                resizable = {name for name in resizable if engine.rules.of(name) == COPY}
                new, report = states.keep_what_fits(new, current, resizable)
            states.require_loadable(new, current, resizable, strict)
            if new.timing != current.timing:
                states.warn_of_saved_timing(new.timing, current.timing)
            merged = [name for name in engine.forms.edited or () if engine.rules.is_saved(name)]
            is_merged = bool(merged) and not states.is_own(state)
            if is_merged:
                states.warn_of_merged_weights(min(merged))
            with nullcontext(engine.wait()) if is_merged else engine.weights() as averages:
                for weights, average in zip(new.averages, averages, strict=True):
                    states.write(weights, average, engine.rules)
            engine.counts.write(new.updates, new.skipped)
            engine.unloaded = unloaded
            engine.timing, self._is_resumed = new.timing, new.updates > 0
        return report

    def __getstate__(self) -> dict[str, Any]:
        engine = self._engine
        engine.refuse_while_applied()
        return {
            "pickle_format": _PICKLE_FORMAT,
            "averages": self.emas,
            "updates": self.updates,
            "skipped": self.skipped,
            "skip_nonfinite": engine.skip_nonfinite,
            "device": engine.device,
            "decays": list(self.decays),
            "start": engine.timing.start,
            "every": engine.timing.every,
            "rules": engine.rules.by_name,
            "dtype": engine.rules.dtype,
            "trainable_only": engine.rules.trainable_only,
            "model_dtypes": self._model_dtypes(),
            "attributes": {k: v for k, v in vars(self).items() if k not in _OWN_ATTRIBUTES},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pickle_format" in state:
            _files.require_format(state["pickle_format"], _PICKLE_FORMAT, "the pickled ModelEMA")
        else:
            state = legacy.upgraded(state)
        nn.Module.__init__(self)
        vars(self).update(state["attributes"], _unpickled=state)
        self._attachment, self._copied_hooks = None, CopiedHooks()
        self._pickled_dtypes = state.get("model_dtypes", {})
        self._is_resumed = state["updates"] > 0

    @cached_property
    def _engine(self) -> Engine:
        """Builds an unpickled EMA's engine on first use. `__setstate__` is too early: if a model
        holds its own EMA, the averages are not fully unpickled by then."""
        state = vars(self).pop("_unpickled")
        averages, rules = state["averages"], state["rules"]
        if "pickle_format" not in state:  # format 1 averaged masks and observers
            rules = {n: COPY for n, s in slots_of(averages[0]).items() if must_be_copied(s)} | rules
        return Engine(
            averages,
            Timing.of(state["decays"], 0, state["start"], state["every"]),
            TensorRules(dict(rules), state["dtype"], state.get("trainable_only", False)),
            UpdateCounts(state["updates"], state["skipped"]),
            state["skip_nonfinite"],
            state["device"],
        )
