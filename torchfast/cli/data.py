"""Convert ADE20K to MDS shards, or draw augmented samples."""

import argparse
import dataclasses
import itertools
from pathlib import Path
from typing import Any

import torch

import torchfast
from torchfast.common import _checks

_MOST_TILES = 64
_MASK_ORIENTATION: dict[str, Any] = {
    "choices": ("upright", "stored"),
    "help": "how the masks of photos with an EXIF orientation were saved",
}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="{convert,preview}")
    convert = actions.add_parser("convert", help="write the shards of a folder of images")
    convert.add_argument("datadir")
    convert.add_argument("out", type=Path, help="the output folder, with a subfolder per split")
    convert.add_argument(
        "--split", choices=("train", "val", "test"), help="by default, all that exist"
    )
    convert.add_argument("--shard-mib", type=float, default=64)
    convert.add_argument("--mask-orientation", **_MASK_ORIENTATION)
    convert.set_defaults(action=_convert)
    preview = actions.add_parser("preview", help="write a PNG of samples with their masks")
    preview.add_argument("source", help="a datadir, or a file with an ADE20kConfig")
    preview.add_argument("--out", help="by default preview.png, or preview-2.png if that exists")
    preview.add_argument("--split", help="train, which is augmented; val or test")
    preview.add_argument("--count", type=int, default=12, help=f"at most {_MOST_TILES}")
    preview.add_argument("--mask-orientation", **_MASK_ORIENTATION)
    preview.set_defaults(action=_preview)


def run(options: argparse.Namespace) -> None:
    options.action(options)


def _convert(options: argparse.Namespace) -> None:
    from torchfast.data import ade20k, convert, drafts, folder

    present = [split for split in ade20k.SAMPLES if folder.find(options.datadir, "images", split)]
    splits = [options.split] if options.split else present or ["train"]
    size = int(_checks.real("--shard-mib", options.shard_mib, 0.001, 4095) * 2**20)
    out = options.out.expanduser()
    sources = {
        split: folder.Folder(options.datadir, split, options.mask_orientation) for split in splits
    }
    # Every split is validated before the first is written.
    conversions = [convert.Conversion(sources[split], out / split, size) for split in splits]
    for conversion in conversions:
        count = len(conversion.source)
        kept = count - conversion.run()
        note = f", {kept:,} of them from an earlier run" if kept else ""
        print(f"{conversion.target}: {count:,} samples{note}")
    drafts.remove_abandoned(out)


def _preview(options: argparse.Namespace) -> None:
    from torchfast.data.preview import write_preview

    kind = torchfast.data.ADE20kConfig
    count = int(_checks.real("--count", options.count, 1, _MOST_TILES))
    is_file = Path(options.source).expanduser().is_file()
    config = kind.from_file(options.source) if is_file else kind(datadir=options.source)
    config = dataclasses.replace(
        config,
        split=options.split or config.split,
        mask_orientation=options.mask_orientation or config.mask_orientation,
        ignore_background=False,
    )
    loader, samples = config.loader(1), list[torchfast.data.loader.Batch]()
    while len(samples) < count:  # a small folder is read again, with new augmentations
        samples += itertools.islice(loader, count - len(samples))
    images, masks = zip(*samples, strict=True)
    names = itertools.chain(["preview.png"], map("preview-{}.png".format, itertools.count(2)))
    out = options.out or next(name for name in names if not Path(name).exists())
    write_preview(torch.cat(images), None if masks[0] is None else torch.cat(masks), out)
    print(out)
