"""`fuse_for_training_`, which records a run and installs a fused call on each module involved."""

from collections import Counter
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from torchfast.common._contents import require_initialised
from torchfast.common._running import Example, collector_paused, protected_run
from torchfast.common._wrappers import is_compiled, named_modules, require_module, unwrap
from torchfast.fold.planner import is_norm
from torchfast.fold.record import Record
from torchfast.fold.training import internals
from torchfast.fold.training.calls import FusedCall, Proposal
from torchfast.fold.training.proposals import proposals_from
from torchfast.fold.training.report import FusedNorm, TrainingFusionReport


@protected_run()
def fuse_for_training_(
    model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None
) -> TrainingFusionReport:
    """Fuses each BatchNorm with its conv or its activation, so that training takes less memory.

        report = torchfast.fuse_for_training_(model, images)  # then train as before
        report.remove()

    Outputs, gradients and running statistics stay those of the plain model, up to rounding. Its
    classes, parameters and state_dict stay as they are. Copies and pickles of it are not fused.

    Args:
        model: The model, in the mode in which it will train. Call this before `fully_shard`.
        args: An example input: a tensor, or a tuple of arguments. The model runs once on it,
            and does not change. A small batch will do.
        kwargs: The example's keyword arguments.

    Returns:
        A report of how each BatchNorm is fused on the example and why, with the bytes saved.
    """
    example = Example.of(args, kwargs)
    require_module(model)
    require_initialised(model)
    names = {module: each[0] for module, each in named_modules(model).items()}
    if is_compiled(model):
        reason = "the model is compiled, and the compiler decides what is saved"
        rows = (FusedNorm(name, None, None, reason, 0) for m, name in names.items() if is_norm(m))
        return TrainingFusionReport(tuple(rows))

    record, recomputes = _recorded(unwrap(model), example)
    found = list(proposals_from(record, names, recomputes))
    proposals = [proposal for proposal, _ in found if proposal]
    users = Counter(proposal.conv for proposal in proposals)
    chosen: dict[nn.Module, Proposal] = {
        p.conv: p for p in proposals if p.conv and users[p.conv] == 1
    }
    chosen |= {proposal.norm: proposal for proposal in proposals}

    calls: dict[nn.Module, FusedCall] = {}
    for module in names:
        if type(internals.call_of(module)) is FusedCall:
            internals.set_call(module, None)
        if not chosen.keys().isdisjoint(module.modules()):
            internals.set_call(
                module, calls.setdefault(module, FusedCall(module, chosen.get(module), recomputes))
            )
    return TrainingFusionReport(tuple(row for _, row in found), WeakKeyDictionary(calls))


def _recorded(model: nn.Module, example: Example) -> tuple[Record, bool]:
    """Records the operators of one run, and also returns whether saved-tensor hooks can be used.

    They cannot if the model's `forward` calls `torch.func.grad`, which forbids them.
    """
    with collector_paused():
        try:
            with saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
                (record := Record(model, (), None, follow_modules=True)).run(example)
            return record, True
        except RuntimeError as error:  # the forward may use autograd itself
            allows_hooks = "saved tensor hooks" not in str(error)
        (record := Record(model, (), None, follow_modules=True)).run(example, has_gradients=True)
        return record, allows_hooks
