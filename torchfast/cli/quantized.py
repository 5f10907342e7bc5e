"""Gives a model on the meta device the layers of bitsandbytes."""

from typing import Any

import torch
from torch import nn

from torchfast.common._extras import needing

_OPTIONS = {
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "8bit": {"load_in_8bit": True},
}


def config_of(model: Any) -> dict[str, Any] | None:
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    return config if config is None or isinstance(config, dict) else config.to_dict()


def quantize_(model: Any, option: str | None, config: Any, dtype: torch.dtype) -> None:
    """Replaces a model's linear layers by bitsandbytes' 4-bit or 8-bit ones on the meta device.

    `option` is the value of `--quantize`; without it, the model's own quantization `config`
    applies. The output layer and the modules that the config skips stay, and 4-bit layers compute
    in `dtype`.
    """
    config = _OPTIONS[option] if option else config
    if not (config.get("load_in_4bit") or config.get("load_in_8bit")):
        raise ValueError(
            f"the config's quantization, {config.get('quant_method')}, cannot be counted. With "
            "--quantize 4bit or 8bit, that of bitsandbytes takes its place"
        )
    with needing("qlora"):
        import bitsandbytes

    head = getattr(model, "get_output_embeddings", lambda: None)()
    skipped = set(config.get("llm_int8_skip_modules") or ())
    layers: Any = bitsandbytes.nn
    for name, old in list(model.named_modules()):
        is_transposed = type(old).__name__ == "Conv1D"
        is_skipped = old is head or not skipped.isdisjoint([name, *name.split(".")])
        if is_skipped or not (type(old) is nn.Linear or is_transposed):
            continue
        sizes = old.weight.shape if is_transposed else old.weight.shape[::-1]
        with torch.device("meta"):
            if config.get("load_in_4bit"):
                is_nested = config.get("bnb_4bit_use_double_quant", False)
                layer = layers.Linear4bit(*sizes, old.bias is not None, dtype, is_nested, "nf4")
            else:
                layer = layers.Linear8bitLt(*sizes, old.bias is not None, False)
        layer.bias = old.bias
        model.set_submodule(name, layer)
    # peft chooses its layers by these.
    vars(model)[f"is_loaded_in_{4 if config.get('load_in_4bit') else 8}bit"] = True
