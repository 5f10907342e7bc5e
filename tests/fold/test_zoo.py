"""Real models, with random weights and statistics."""

import pickle
from collections import Counter

import pytest
import torch
from folding import IMAGE, Net, conv, fold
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
        ("levit_128s", 52, 2),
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


def test_save_pretrained_raises_before_it_writes(tmp_path):
    library = pytest.importorskip("transformers")
    config = library.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    model, x = library.ResNetForImageClassification(config), torch.randn(1, 3, 32, 32)
    fused, _ = fuse_model(model, x)
    loaded, _ = fuse_model(model, x, state=fused.state_dict())
    for each in (fused, fused.resnet, loaded, pickle.loads(pickle.dumps(fused))):
        with pytest.raises(RuntimeError, match="cannot store a folded model"):
            each.save_pretrained(tmp_path, max_shard_size="1GB")
    assert not any(tmp_path.iterdir()) and b"torchfast" not in pickle.dumps(fused)
    model.save_pretrained(tmp_path)


@pytest.mark.slow
def test_a_merged_conformer_exports():
    library = pytest.importorskip("transformers")
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "output_hidden_size"), 32)
    config = library.Wav2Vec2BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model, x = library.Wav2Vec2BertModel(config).eval(), torch.randn(1, 20, 160)
    fused, _ = fuse_model(model, x, reparameterize="all")
    torch.testing.assert_close(torch.export.export(fused, (x,)).module()(x)[0], model(x)[0])


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_batch_norm_after_a_deformable_conv(has_mask):
    ops = pytest.importorskip("torchvision.ops")

    def forward(m, x):
        return m.bn(m.deform(x, m.offsets(x), m.mask(x).sigmoid() if has_mask else None))

    def make():
        deform = ops.DeformConv2d(4, 4, 3, padding=1, groups=2, bias=has_mask)
        return Net(forward, deform=deform, offsets=conv(4, 18), mask=conv(4, 9))

    fused, report = fold(make(), reparameterize="all")
    assert report.folded == (("bn", ("deform",)),)
    x = torch.randn(IMAGE).double()
    assert torch.equal(fuse_model(make().double(), x, state=fused.state_dict())[0](x), fused(x))


def operators_of(model, x):
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(x)
    names = Counter(event.name.removeprefix("aten::") for event in profile.events())
    return Counter({name: names[name] for name in ("convolution", "batch_norm", "linear")})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("mobileone_s0", "repvgg_a0", "fastvit_t8", "repvit_m0_9", "repghostnet_050"),
        *("ghostnetv3_050", "efficientvit_m0", "shvit_s1", "levit_conv_128s", "lcnetv2_small"),
    ],
)
def test_reparameterizing_is_exact_and_leaves_no_more_than_timms_own_merge(name):
    timm = pytest.importorskip("timm")
    model = randomise_norms(timm.create_model(name)).double().eval()
    size = 224 if "levit" in name or "efficientvit" in name else 64
    x, other = (torch.randn(batch, 3, size, size, dtype=torch.float64) for batch in (1, 2))
    fused, report = fuse_model(model, x, reparameterize=True, verify=False)
    expected = model(other)
    assert (fused(other) - expected).abs().max() < 1e-11 * expected.abs().max()
    assert report.merged and not report.unmerged
    assert all('only reparameterize="all"' in reason for _, reason in report.skipped)
    own = timm.utils.reparameterize_model(model.float())
    in_heads = sum(name.startswith("head") for name, _ in report.skipped)  # these give the features
    assert operators_of(fused, x) - operators_of(own, x.float()) <= Counter(batch_norm=in_heads)


@pytest.mark.parametrize("reparameterize", [False, True])
def test_the_folding_tools_of_a_library_leave_a_folded_model_as_it_is(reparameterize):
    timm = pytest.importorskip("timm")

    class Detector(torch.nn.Sequential):
        def fuse(self, verbose=True, imgsz=640):
            raise AssertionError("it would look for BatchNorms")

    blocks = timm.models.repvit.RepVggDw(8, 3), timm.models.byobnet.RepVggBlock(8, 8)
    model, x = randomise_norms(Detector(*blocks)).eval(), torch.randn(2, 8, 6, 6)
    fused, _ = fuse_model(model, x, reparameterize=reparameterize)
    assert fused.fuse(verbose=False) is fused
    again = timm.utils.reparameterize_model(fused)
    torch.testing.assert_close(again(x), model(x), rtol=1e-4, atol=1e-4)
