"""Real models, with random weights and statistics."""

import pytest
import torch
from support import randomise_norms

from torchfast import fuse_model


def counts(model, args):
    _, report = fuse_model(randomise_norms(model), args)
    return len(report.folded) + len(report.skipped), len(report.skipped)


@pytest.mark.parametrize(
    ("name", "norms", "left"),
    [
        ("efficientnet_b0", 49, 0),
        ("regnety_002", 44, 0),
        ("cspdarknet53", 67, 0),
        ("tf_efficientnet_b0", 49, 0),
        ("mobilevit_xxs", 32, 0),
        ("mixnet_s", 49, 0),
        ("levit_128s", 52, 0),
        ("repvgg_a0", 61, 17),
    ],
)
def test_timm(name, norms, left):
    size = 224 if "levit" in name else 64
    model = pytest.importorskip("timm").create_model(name)
    assert counts(model, torch.randn(1, 3, size, size)) == (norms, left)


def test_densenet():
    model = pytest.importorskip("torchvision.models").densenet121()
    assert counts(model, torch.randn(1, 3, 64, 64)) == (121, 62)


def test_faster_rcnn_with_frozen_norms():
    vision = pytest.importorskip("torchvision")
    backbone = vision.models.mobilenet_v3_large(norm_layer=vision.ops.FrozenBatchNorm2d)
    model = vision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)
    for name in model.backbone.body:
        model.backbone.body[name] = backbone.features[int(name)]
    assert counts(model, ([torch.rand(3, 96, 96)],)) == (46, 0)


@pytest.mark.parametrize("family", ["ResNet", "MobileNetV2", "Detr"])
def test_transformers(family):
    library = pytest.importorskip("transformers")
    small = library.ResNetConfig(depths=[1, 1], hidden_sizes=[8, 16], out_features=["stage2"])
    options = {"backbone_config": small, "encoder_layers": 1, "decoder_layers": 1}
    config = getattr(library, f"{family}Config")(**options if family == "Detr" else {})
    norms, left = counts(getattr(library, f"{family}Model")(config), torch.randn(1, 3, 64, 64))
    assert norms > 8 and left == 0
