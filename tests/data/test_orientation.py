"""Photos with an EXIF orientation, and names with accents, in files and in shards."""

import io
import unicodedata

import numpy as np
import pictures
import pytest
import torch
from PIL import Image, ImageOps

from torchfast.cli import main
from torchfast.data import ADE20kConfig, EvalTransform, TrainTransform

ORIENTATIONS = range(1, 9)
# The EXIF standard says on which side of the scene the first stored row and column lie.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.T,
    6: lambda a: a.T[::-1],
    7: lambda a: a.T[::-1, ::-1],
    8: lambda a: a.T[:, ::-1],
}


def scene(width=48, height=32):
    """Each quarter has a label of its own, so any wrong turn shows."""
    return np.array([[1, 2], [3, 4]], np.uint8).repeat(height // 2, 0).repeat(width // 2, 1)


def save(pixels, file, orientation, tagged=True, **options):
    tags = Image.Exif()
    if tagged:
        tags[0x0112] = orientation
    Image.fromarray(STORED[orientation](pixels)).save(file, exif=tags, **options)


def write(root, masks, width=48, suffix="jpg"):
    """One sample in each orientation. `masks` is "upright", "stored" or "tagged"."""
    pictures.write(root, "val", 0)
    for n in ORIENTATIONS:
        save(scene(width) * 50, root / f"images/val/{n}.{suffix}", n)
        turn = 1 if masks == "upright" else n
        save(scene(width), root / f"annotations/val/{n}.png", turn, masks == "tagged")
    return root


def assert_upright(count=8, **settings):
    config = ADE20kConfig(split="val", final_size=32, ignore_background=False, **settings)
    [(images, masks)] = config.loader(count)
    expected = torch.from_numpy(scene(32)).long().expand(count, 32, 32)
    assert torch.equal(masks, expected)
    shades = ((images[:, 0] * 58.395 + 123.675) / 50).round()
    assert torch.equal(shades[:, 4::16, 4::16].long(), expected[:, 4::16, 4::16])


@pytest.mark.parametrize("width", [32, 48])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(
    ("masks", "setting"),
    [
        ("upright", "upright"),
        ("stored", "stored"),
        ("tagged", None),
        ("tagged", "stored"),
        ("tagged", "upright"),
    ],
)
def test_photos_and_masks_come_out_upright(tmp_path, masks, setting, suffix, width):
    assert_upright(datadir=write(tmp_path, masks, width, suffix), mask_orientation=setting)


@pytest.mark.parametrize("masks", ["stored", "upright"])
def test_without_a_setting_the_sizes_decide_or_it_is_an_error(tmp_path, masks):
    write(tmp_path, masks)
    for n in (2, 3, 4):
        with pytest.raises(ValueError, match=rf"{n}\.png: .*orientation {n}.*Set mask_orientation"):
            assert_upright(datadir=tmp_path)
        (tmp_path / f"images/val/{n}.jpg").unlink()
    assert_upright(5, datadir=tmp_path)


@pytest.mark.parametrize(("masks", "setting"), [("stored", "upright"), ("upright", "stored")])
def test_a_size_that_contradicts_the_setting_is_named(tmp_path, masks, setting):
    with pytest.raises(ValueError, match=r"5\.png: the mask is 32x48.*EXIF"):
        assert_upright(datadir=write(tmp_path, masks), mask_orientation=setting)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize(
    "transform", [EvalTransform(16), TrainTransform(base_size=16, final_size=16)]
)
def test_transforms_turn_a_picture_and_leave_the_original(transform, orientation):
    save(scene() * 50, file := io.BytesIO(), orientation, format="PNG")
    photo = Image.open(file)
    for mask in (scene(), None, scene()):
        if mask is not None and orientation in (2, 3, 4):
            with pytest.raises(ValueError, match="give a transform an upright photo"):
                transform(photo, mask, np.random.default_rng(0))
            continue
        found = transform(photo, mask, np.random.default_rng(0))
        torch.testing.assert_close(found, transform(scene() * 50, mask, np.random.default_rng(0)))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("damage", ["value", "header", "short header", "short entry"])
def test_a_damaged_tag_means_upright(kind, damage):
    (tags := Image.Exif())[0x0112] = 9
    data = tags.tobytes()
    damaged = {
        "value": data,
        "header": data[:6] + b"nonsense",
        "short header": data[:11],
        "short entry": data[:20],
    }
    Image.fromarray(scene() * 50).save(file := io.BytesIO(), kind, exif=damaged[damage])
    expected = EvalTransform(8)(np.asarray(Image.open(file)), scene())
    torch.testing.assert_close(EvalTransform(8)(Image.open(file), scene()), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("masks", ["upright", "stored", "tagged"])
def test_converted_shards_line_up_for_any_reader(tmp_path, masks, suffix):
    streaming = pytest.importorskip("streaming")
    write(tmp_path, masks, suffix=suffix)
    options = ["--mask-orientation", masks] * (masks != "tagged")
    assert main(["data", "convert", str(tmp_path), f"{tmp_path}/out", *options]) == 0
    for setting in (None, "upright", "stored"):
        assert_upright(local=tmp_path / "out", mask_orientation=setting)
    shards = streaming.StreamingDataset(
        remote=f"{tmp_path}/out", local=f"{tmp_path}/cache", split="val", batch_size=1
    )
    for sample in map(shards.get_item, range(8)):
        shades = np.asarray(sample["x"].convert("L")) / 50
        assert np.array_equal(shades.round(), sample["y"])
        assert np.array_equal(ImageOps.exif_transpose(sample["y"]), scene())


@pytest.mark.parametrize("masks", ["upright", "stored"])
def test_shards_with_untagged_masks_follow_the_setting(tmp_path, masks):
    streaming = pytest.importorskip("streaming")
    write(tmp_path, masks)
    columns = {"uid": "bytes", "x": "jpeg", "y": "png"}
    with streaming.MDSWriter(out=f"{tmp_path}/out/val", columns=columns) as writer:
        for n in ORIENTATIONS:
            x, y = tmp_path / f"images/val/{n}.jpg", tmp_path / f"annotations/val/{n}.png"
            writer.write({"uid": b"%d" % n, "x": x.read_bytes(), "y": y.read_bytes()})
    assert_upright(local=tmp_path / "out", mask_orientation=masks)


def write_names(root, names, image_form, mask_form):
    pictures.write(root, "val", len(names))
    for kind, form in (("images", image_form), ("annotations", mask_form)):
        for path, name in zip(sorted((root / kind / "val").iterdir()), names, strict=True):
            path.rename(path.with_stem(unicodedata.normalize(form, name)))


@pytest.mark.parametrize("image_form", ["NFC", "NFD"])
@pytest.mark.parametrize("mask_form", ["NFC", "NFD"])
def test_pairs_and_their_order_do_not_depend_on_the_unicode_form(tmp_path, image_form, mask_form):
    write_names(tmp_path, ["flur", "été", "が", "방"], image_form, mask_form)
    [(_, masks)] = ADE20kConfig(datadir=tmp_path, split="val", final_size=8).loader(4)
    assert masks[:, 0, 0].tolist() == [0, 1, 2, 3]


def test_one_name_in_both_unicode_forms_is_refused(tmp_path):
    write_names(tmp_path, ["é"], "NFC", "NFC")
    if (twin := tmp_path / "images/val/e\u0301.jpg").exists():
        pytest.skip("this file system takes both forms for one name")
    pictures.pair()[0].save(twin)
    with pytest.raises(ValueError, match="the same sample"):
        ADE20kConfig(datadir=tmp_path, split="val").loader(1)
