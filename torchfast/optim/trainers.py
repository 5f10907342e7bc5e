"""Detects trainers that clip gradients before the step, which would defeat `skip_grad_norm`."""

import math
import sys
import traceback
from operator import attrgetter

from torch import Tensor

# The module and the name of each trainer's class, and the path to its limit for clipping.
_TRAINERS = (
    ("lightning.pytorch", "Trainer", "gradient_clip_val"),
    ("pytorch_lightning", "Trainer", "gradient_clip_val"),
    ("transformers.trainer", "Trainer", "args.max_grad_norm"),
)
_HOOK = "configure_gradient_clipping"


def refuse_clipping_before_skip(skip_norm: float | Tensor) -> None:
    """Raises if the trainer on the call stack clips so that `skip_grad_norm` cannot be reached."""
    if not isinstance(skip_norm, Tensor) and skip_norm == math.inf:
        return
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe())]
    for home, name, path in _TRAINERS:
        kind = getattr(sys.modules.get(home), name, ())
        for trainer in (owner for owner in owners if issubclass(type(owner), kind)):
            limit = attrgetter(path)(trainer)
            by_value = getattr(trainer, "gradient_clip_algorithm", None) == "value"
            own = getattr(getattr(trainer, "lightning_module", None), _HOOK, None)
            if own and not own.__module__.startswith(home):
                setting = f"{_HOOK} is overridden"
            elif limit and limit > 0 and (by_value or limit <= skip_norm):
                setting = f"{path}={limit}"
            else:
                continue
            raise ValueError(
                "skip_grad_norm would never see a large norm, since the Trainer first clips the "
                f"gradients ({setting}). Turn that off, and give the optimizer max_grad_norm"
            )
