"""Support for DeepSpeed, which is looked up in `sys.modules` and never imported here."""

import sys
from typing import Any

from torch import Tensor, nn

ATTACH_ADVICE = (
    "DeepSpeed steps copies of the weights, one group at a time, so attach() cannot follow it. "
    "Call ema.update() yourself after each step that the engine takes: "
    "`if engine.was_step_applied()` after `engine.step()`, or with accelerate "
    "`if accelerator.sync_gradients and not optimizer.step_was_skipped`"
)


def is_in_use() -> bool:
    return "deepspeed" in sys.modules


def is_engine(model: object) -> bool:
    return isinstance(
        model, getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    )


def steps_taken(engine: Any) -> int:
    """The engine's optimizer steps, except those that it skipped after a gradient overflow."""
    return engine.global_steps - engine.skipped_steps


def wraps_an_optimizer(optimizer: object) -> bool:
    """True for DeepSpeed's engine and optimizer wrappers, and accelerate's wrappers of them."""
    homes = ("deepspeed.runtime.", "accelerate.utils.deepspeed")
    is_wrapper = is_engine(optimizer) or hasattr(optimizer, "optimizer")
    return is_wrapper and type(optimizer).__module__.startswith(homes)


def refuse_stage_3(model: nn.Module) -> None:
    for name, parameter in model.named_parameters() if is_in_use() else ():
        if hasattr(parameter, "ds_id"):
            raise ValueError(
                f"{name} is partitioned by DeepSpeed's ZeRO stage 3, which leaves no weights in "
                "the model to average; use stage 1 or 2, or FSDP2"
            )


def attributes_to_copy(value: object) -> dict[str, Any]:
    """Returns the attributes of `value` that a copy of it should get.

    For a tensor, this omits DeepSpeed ZeRO's links to master weights and optimizer state.
    """
    attributes = vars(value)
    if not (isinstance(value, Tensor) and "_hp_mapping" in attributes):
        return attributes
    links = ("_dp_group", "grad_accum", "param_idx_in_group", "_index_in_param_group")
    return {k: v for k, v in attributes.items() if "_hp_" not in k and k not in links}


def remove_hooks(copy: nn.Module) -> None:
    """Removes DeepSpeed's forward hooks from a copy, where they would still call the engine."""
    for module in copy.modules() if is_in_use() else ():
        tables = [
            t
            for name, t in vars(module).items()
            if name.startswith("_forward_") and isinstance(t, dict)
        ]
        for key, hook in [item for table in tables for item in table.items()]:
            if str(getattr(hook, "__module__", "")).startswith("deepspeed."):
                for table in tables:
                    table.pop(key, None)
