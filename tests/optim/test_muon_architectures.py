"""muon_groups on real architectures on the meta device, with an example and without one."""

import re
from fnmatch import fnmatchcase

import pytest
import torch

from torchfast.optim import Muon, muon_groups

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
torchvision, diffusers = pytest.importorskip("torchvision"), pytest.importorskip("diffusers")
pytestmark = pytest.mark.slow


def language(kind, **options):
    def make():
        config = transformers.AutoConfig.for_model(kind, **options)
        auto = (
            "Seq2SeqLM"
            if config.is_encoder_decoder
            else "MaskedLM"
            if "bert" in kind
            else "CausalLM"
        )
        inputs = {"input_ids": torch.ones(2, 8, dtype=torch.long, device="cpu")}
        inputs |= {"decoder_input_ids": inputs["input_ids"]} if config.is_encoder_decoder else {}
        return getattr(transformers, f"AutoModelFor{auto}").from_config(config), (), inputs

    return make


def vision(make, name, size=224, **options):
    return lambda: (make(name, **options), (torch.empty(2, 3, size, size),), {})


def diffusion(name, *shapes, **options):
    def make():
        inputs = [
            torch.empty(s) if len(s) > 1 else torch.ones(s, dtype=torch.long, device="cpu")
            for s in shapes
        ]
        return getattr(diffusers, name)(**options), tuple(inputs), {}

    return make


def retina_head():
    head = torchvision.models.detection.retinanet.RetinaNetHead(16, 3, 5)
    return head, ([torch.empty(1, 16, 8, 8)],), {}


TWO = {"num_hidden_layers": 2}
FEW = TWO | {"num_local_experts": 4, "num_experts_per_tok": 2}
WORDS = "*embed_tokens* lm_head*"
DEPTHWISE = "*conv_dw*"
from_timm, from_torchvision = timm.create_model, torchvision.models.get_model
# The parameters with two axes or more that must go to AdamW. With an example, all others get Muon.
CASES = {
    "Llama": (language("llama", **TWO), WORDS),
    "Qwen3": (language("qwen3", **TWO), WORDS),
    "Gemma 2": (language("gemma2", **TWO), WORDS),
    "Phi-3": (language("phi3", **TWO), WORDS),
    "Cohere": (language("cohere", use_qk_norm=True, **TWO), WORDS + " *_norm.weight"),
    "Mixtral": (language("mixtral", **FEW), WORDS),
    "Qwen3-MoE": (language("qwen3_moe", **TWO), WORDS),
    "gpt-oss": (language("gpt_oss", **FEW), WORDS + " *_bias"),
    "Llama 4": (language("llama4_text", **FEW), WORDS),
    "GPT-2": (language("gpt2", n_layer=2), "*wte* *wpe*"),
    "GPT-NeoX": (language("gpt_neox", **TWO), "*embed_in* embed_out* lm_head*"),
    "OPT": (language("opt", **TWO), "*embed_*"),
    "Mamba": (language("mamba", **TWO), "*embeddings* lm_head* *A_log *conv1d*"),
    "XLNet": (language("xlnet", n_layer=2), "*embedding* *_bias *seg_embed *mask_emb"),
    "BERT": (language("bert", **TWO), "*_embeddings*"),
    "T5": (language("t5", num_layers=2), "shared* lm_head* *relative_attention_bias*"),
    "BART": (language("bart", encoder_layers=1, decoder_layers=1), "*shared* *embed_*"),
    "ViT": (vision(from_timm, "vit_tiny_patch16_224"), "pos_embed patch_embed* head*"),
    "DeiT": (vision(from_timm, "deit_tiny_distilled_patch16_224"), "pos_embed patch_embed* head*"),
    "Swin": (vision(from_timm, "swin_tiny_patch4_window7_224"), "*bias_table patch_embed* head*"),
    "ConvNeXt": (vision(from_timm, "convnext_atto"), f"stem* head* {DEPTHWISE}"),
    "EfficientNet": (vision(from_timm, "efficientnet_b0"), f"conv_stem* classifier* {DEPTHWISE}"),
    "NFNet": (vision(from_timm, "nf_resnet26"), "stem* head*"),
    "MLP-Mixer": (vision(from_timm, "mixer_s32_224"), "stem* head*"),
    "ResNet": (vision(from_torchvision, "resnet18"), "conv1* fc*"),
    "GoogLeNet": (
        vision(from_torchvision, "googlenet", init_weights=False),
        "conv1* fc* aux?.fc2*",
    ),
    "torchvision's ViT": (vision(from_torchvision, "vit_b_32"), "conv_proj* *pos_embedding heads*"),
    "DeepLab": (
        vision(from_torchvision, "deeplabv3_resnet50", weights_backbone=None, aux_loss=True),
        "backbone.conv1* *classifier.4*",
    ),
    "RetinaNet's head": (retina_head, "*cls_logits* *bbox_reg*"),
    "VAE": (diffusion("AutoencoderKL", (1, 3, 16, 16)), "encoder.conv_in* decoder.conv_out*"),
    "UNet": (diffusion("UNet2DModel", (1, 3, 32, 32), (1,)), "conv_in* conv_out*"),
    "DiT": (
        diffusion("DiTTransformer2DModel", (1, 4, 32, 32), (1,), (1,), num_layers=2),
        "pos_embed* *embedding_table* proj_out_2*",
    ),
}


def matrices_for_adamw(groups):
    return {
        name
        for group in Muon(groups).param_groups
        for name, parameter in zip(group["param_names"], group["params"], strict=True)
        if group["rule"] == "adamw" and parameter.squeeze().ndim > 1
    }


@pytest.mark.parametrize("name", CASES)
def test_what_goes_to_adamw(name):
    make, patterns = CASES[name]
    with torch.device("meta"):
        model, args, kwargs = make()
    matrices = {key for key, each in model.train().named_parameters() if each.squeeze().ndim > 1}
    expected = {key for key in matrices if any(fnmatchcase(key, p) for p in patterns.split())}
    assert matrices_for_adamw(muon_groups(model, args, kwargs)) == expected
    cautious = matrices_for_adamw(muon_groups(model))
    assert cautious >= expected and len(matrices - cautious) >= 0.25 * len(matrices - expected)


@pytest.mark.parametrize(
    ("name", "options", "has_known_layout"),
    [
        ("Mixtral", {}, True),
        ("gpt-oss", {"split_dim": 1, "interleaved": True}, True),
        ("Llama 4", {"split_dim": 1}, False),
    ],
)
def test_gate_and_up_are_split_along_the_outputs(name, options, has_known_layout):
    with torch.device("meta"):
        model, *example = CASES[name][0]()
    for given in (example, ())[: 1 + has_known_layout]:
        [group] = [
            g for g in muon_groups(model, *given, split={"*.gate_up_proj": 2}) if "split" in g
        ]
        assert {k: group[k] for k in ("split_dim", "interleaved") if k in group} == options


def test_a_split_leaves_loras_first_factor_whole():
    peft = pytest.importorskip("peft")
    model, *example = language("gpt2", n_layer=2, n_embd=32, n_head=4)()
    config = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
    model = peft.get_peft_model(model, config)
    for given in (example, ()):
        found = {
            (re.search("lora_.", name)[0], group["rule"], group.get("split"))
            for group in muon_groups(model, *given, split={"*.c_attn": 3})
            for name, _ in group["params"]
        }
        assert found == {("lora_A", "muon", None), ("lora_B", "muon", 3), ("lora_B", "muon", None)}
