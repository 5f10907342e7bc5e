"""The FLOPs per token of a model that is given as a transformers config."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor

from torchfast.cli.model import errors_of_config
from torchfast.common import _checks, _text
from torchfast.common._extras import import_transformers
from torchfast.flops import count_flops

_TITLES = {
    "params": "Parameters (N)",
    "forward_flops_per_token": "Forward FLOPs per token",
    "training_flops_per_token": "Training FLOPs per token",
    "masked_training_flops_per_token": "Training FLOPs per token, without masked scores",
    "six_n": "The 6ND estimate, per token (6N)",
}


def on_meta(config_name: str) -> Any:
    """Builds a transformers model on the meta device, in training mode and without LayerDrop.

    `config_name` is a folder or a hub name, as `AutoConfig.from_pretrained` takes it.
    """
    transformers = import_transformers()
    with errors_of_config(config_name):
        config = transformers.AutoConfig.from_pretrained(config_name, trust_remote_code=False)
        for name in list(vars(config)):
            if name.endswith("layerdrop"):  # it would skip layers at random
                setattr(config, name, 0.0)
        model = _model_of(transformers, config)
    _warn_if_every_expert_runs(transformers, model)
    return model


def count(config_name: str, length: int) -> dict[str, Any]:
    """Returns a language model's parameter count and its forward and training FLOPs per token.

    The model is built from the transformers config `config_name`, and counted on one sequence of
    `length` tokens.
    """
    _checks.integer("--seq-len", length, 1)
    model = on_meta(config_name)
    inputs = inputs_for(model.config, length)
    dense, masked = (
        count_flops(model, (), inputs, backward=True, masked=masked) for masked in (False, True)
    )
    return {
        "model": type(model).__name__,
        "seq_len": length,
        "params": dense.params,
        "forward_flops_per_token": round(dense.flops / length),
        "training_flops_per_token": round(dense.model_flops / length),
        "masked_training_flops_per_token": (
            None if masked.ignored_masks else round(masked.model_flops / length)
        ),
        "six_n": 6 * dense.params,
    }


def inputs_for(config: Any, length: int, batch: int = 1) -> dict[str, Tensor]:
    tokens = torch.zeros(batch, length, dtype=torch.long)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if config.is_encoder_decoder:
        inputs |= {f"decoder_{name}": value for name, value in inputs.items()}
    return inputs


def _warn_if_every_expert_runs(transformers: Any, model: Any) -> None:
    """Warns if a mixture-of-experts model runs every expert on every token.

    That shows as a FLOP count that stays the same when `num_experts_per_tok` is changed.
    """
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    if not isinstance(routed := getattr(text, "num_experts_per_tok", None), int):
        return
    text.num_experts_per_tok = routed - 1 or 2
    own, other = (
        count_flops(each, (), inputs_for(config, 8)).macs
        for each in (model, _model_of(transformers, config))
    )
    if own == other:
        warnings.warn(
            f"the count does not depend on num_experts_per_tok: {type(model).__name__} runs every "
            f"expert on every token, so the count is higher than that of {routed} routed experts",
            stacklevel=2,
        )


def _model_of(transformers: Any, config: Any) -> torch.nn.Module:
    with torch.device("meta"):
        model = _class_of(transformers, config)._from_config(config)
    model.train()
    return model


def _class_of(transformers: Any, config: Any) -> Any:
    """Returns the transformers model class that `config.architectures` names.

    Without one, returns the config's class with a language-modelling head, or raises ValueError.
    """
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for head in ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"):
        classes = getattr(transformers, f"MODEL_FOR_{head}_MAPPING")
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"{config.model_type} is no language model; count it with --input")


def table(counts: dict[str, Any]) -> str:
    rows = [
        [title, counts[key], None if key == "params" else f"{counts[key] / counts['six_n']:.2f}"]
        for key, title in _TITLES.items()
        if counts[key] is not None
    ]
    title = f"{counts['model']}, sequences of {counts['seq_len']:,} tokens"
    return _text.table(("Figure", "Count", "Relative to 6N"), rows, title)
