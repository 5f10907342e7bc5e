"""Compares `count_memory` with the allocator's real peak on public architectures, made smaller.

    python benchmarks/memory_models.py [--device cuda] [NAME ...]

It prints a table, and fails if a count is off by more than 5%, or 10% for a conv net.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from allocator import steady_peak

import torchfast

BATCH, LENGTH, WORDS = 4, 128, 2000
DECODER = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "vocab_size": WORDS,
}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
SPEECH = {"hidden_size": 192, "intermediate_size": 384, "num_hidden_layers": 2, "layerdrop": 0.0}
SPEECH |= {"conv_dim": (256,) * 7}


class Case(NamedTuple):
    model: Callable
    batch: Callable
    optimizer: Callable | None = torch.optim.AdamW
    autocast: torch.dtype | None = None
    accumulate: int = 1
    has_ema: bool = False


def language_model(kind, is_checkpointed=False, lora=None, dtype=torch.float32, **sizes):
    import transformers

    known = getattr(transformers, kind)
    model = known(known.config_class(**sizes)).to(dtype)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
    return model


def vision_model(name, **options):
    import torchvision

    return torchvision.models.get_model(name, **options)


def timm_model(name, **options):
    import timm

    return timm.create_model(name, **options)


def tokens(with_labels=True):
    ids = torch.randint(3, WORDS, (BATCH, LENGTH))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | (
        {"labels": ids} if with_labels else {}
    )


def images(size=64, count=8):
    return {"x": torch.randn(count, 3, size, size)}


def speech():
    return {"input_values": torch.randn(4, 16000), "labels": torch.randint(1, 30, (4, 12))}


def muon(model):
    return torchfast.optim.Muon(torchfast.optim.muon_groups(model))


def on_all(kind, **options):
    return lambda model: kind([p for p in model.parameters() if p.requires_grad], **options)


def text(kind, optimizer=None, sizes=DECODER, model=(), **options):
    make = partial(language_model, kind, **sizes, **dict(model))
    return Case(make, tokens, optimizer or on_all(torch.optim.AdamW), **options)


def vision(make, name, optimizer=None, batch=images, model=(), **options):
    optimizer = optimizer or on_all(torch.optim.SGD, momentum=0.9)
    return Case(partial(make, name, **dict(model)), batch, optimizer, **options)


LLAMA, BF16 = "LlamaForCausalLM", torch.bfloat16
CASES = {
    "Llama": text(LLAMA),
    "Llama, checkpointed": text(LLAMA, model={"is_checkpointed": True}),
    "Llama, LoRA": text(LLAMA, model={"lora": 8}),
    "Llama, autocast, 2 batches a step": text(LLAMA, autocast=BF16, accumulate=2),
    "Llama, bfloat16, packed moments, EMA": text(
        LLAMA, on_all(torchfast.optim.AdamW, moments="packed"), model={"dtype": BF16}, has_ema=True
    ),
    "Llama, inference": Case(
        partial(language_model, LLAMA, **DECODER), partial(tokens, False), None
    ),
    "Qwen3, Muon": text("Qwen3ForCausalLM", muon, model={"head_dim": 32}),
    "Gemma 2, tied weights": text("Gemma2ForCausalLM", model={"head_dim": 32}),
    "GPT-2": text(
        "GPT2LMHeadModel", sizes={"n_embd": 128, "n_layer": 3, "n_head": 4, "vocab_size": WORDS}
    ),
    "BERT, fused AdamW": text("BertForMaskedLM", on_all(torch.optim.AdamW, fused=True)),
    "T5, Adafactor": text(
        "T5ForConditionalGeneration",
        on_all(torch.optim.Adafactor),
        {
            "d_model": 128,
            "d_ff": 256,
            "num_layers": 2,
            "num_heads": 2,
            "vocab_size": WORDS,
            "decoder_start_token_id": 0,
        },
    ),
    "Mixtral": text("MixtralForCausalLM"),
    "Qwen3-MoE, a loop over experts": text(
        "Qwen3MoeForCausalLM",
        model={
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 96,
            "experts_implementation": "eager",
        },
    ),
    "ViT-B/32, foreach AdamW": vision(
        vision_model,
        "vit_b_32",
        on_all(torch.optim.AdamW, foreach=True),
        model={"image_size": 64},
    ),
    "Swin-T": vision(vision_model, "swin_t", batch=partial(images, 112, 4)),
    "ResNet-50": vision(vision_model, "resnet50"),
    "ResNet-18, inference": Case(partial(vision_model, "resnet18"), partial(images, 224), None),
    "MobileNetV3-small": vision(vision_model, "mobilenet_v3_small", batch=partial(images, 128, 16)),
    "EfficientNet-B0": vision(timm_model, "efficientnet_b0"),
    "ConvNeXt-Atto": vision(timm_model, "convnext_atto", batch=partial(images, 128)),
    "EdgeNeXt-XXS": vision(timm_model, "edgenext_xx_small", batch=partial(images, 128, 4)),
    "wav2vec 2.0, CTC loss": Case(
        partial(language_model, "Wav2Vec2ForCTC", **SPEECH), speech, on_all(torch.optim.AdamW)
    ),
}


def parts_of(case, device):
    with torch.device(device):
        model, batch = case.model().train(case.optimizer is not None), case.batch()
    optimizer = case.optimizer and case.optimizer(model)
    return (
        model,
        batch,
        optimizer,
        torchfast.ModelEMA(model).attach(optimizer) if case.has_ema else None,
    )


def real_step(case, device):
    model, batch, optimizer, ema = parts_of(case, device)

    def loss():
        with torch.autocast(device, case.autocast, enabled=case.autocast is not None):
            output = model(**batch)
            return output.sum() if isinstance(output, torch.Tensor) else output.loss

    def train(_=ema):
        optimizer.zero_grad()
        for _ in range(case.accumulate):
            loss().backward()
        optimizer.step()

    return train if optimizer else torch.no_grad()(lambda: model(**batch))


def counted_and_real(case, device="cpu"):
    model, batch, optimizer, ema = parts_of(case, device)
    options = {"autocast": case.autocast, "accumulate": case.accumulate}
    report = torchfast.count_memory(model, (), batch, optimizer=optimizer, ema=ema, **options)
    del model, batch, optimizer, ema
    return report.peak, steady_peak(partial(real_step, case, device), device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CASES)
    parser.add_argument("--device", default="cpu")
    options, has_failed = parser.parse_args(), False
    print("| Model | Real peak, MiB | Count |\n| --- | ---: | ---: |")
    for name in options.names:
        try:
            counted, real = counted_and_real(CASES[name], options.device)
        except ModuleNotFoundError as error:
            print(f"| {name} | needs {error.name} | |")
            continue
        print(f"| {name} | {real / 2**20:,.1f} | {counted / real - 1:+.1%} |", flush=True)
        has_failed |= abs(counted / real - 1) > 0.01
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
