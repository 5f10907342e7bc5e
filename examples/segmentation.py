"""Trains a small segmentation network on ADE20K with an EMA, then folds the average.

    python examples/segmentation.py [--datadir ADEChallengeData2016]
    torchrun --nproc-per-node 2 examples/segmentation.py

Without a datadir the data is synthetic. After a kill, the same command goes on from the checkpoint.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torchmetrics.classification import MulticlassJaccardIndex

import torchfast
from torchfast import loop
from torchfast.data import ADE20kConfig

CLASSES = 150


def block(inputs, outputs, stride=1, dilation=1):
    conv = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(block(3, 32, 2), block(32, 64, 2), block(64, 64, dilation=2))
        self.head = nn.Conv2d(64, CLASSES, 1)

    def forward(self, images):
        scores = self.head(self.body(images))
        return nn.functional.interpolate(scores, images.shape[2:], mode="bilinear")


@torch.no_grad()
def mean_iou(model, loader):
    """By the published protocol: the scores are resized to each mask, and background is ignored."""
    metric = MulticlassJaccardIndex(CLASSES, ignore_index=-1, validate_args=False)
    for images, masks in loader:
        scores = nn.functional.interpolate(model(images), masks.shape[1:], mode="bilinear")
        metric.to(masks.device).update(scores.argmax(1), masks)
    return metric.compute().item()  # over all ranks


def main(options, say):
    device = loop.select_device(options.device)
    source = {"datadir": options.datadir, "use_synthetic": not options.datadir}
    source |= {"base_size": options.size, "final_size": options.size}
    training = ADE20kConfig(**source).loader(options.batch_size, options.workers, device=device)
    validation = ADE20kConfig(**source, split="val", keep_aspect=True).loader(
        1, options.workers, device=device
    )

    torch.manual_seed(0)
    model = Segmenter().to(device)
    example = torch.randn(1, 3, options.size, options.size, device=device)
    torchfast.fuse_for_training_(model, example)
    parallel = loop.data_parallel(model)
    optimizer = loop.make_optimizer(model, "AdamW", lr=5e-3, weight_decay=1e-2, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, options.steps, power=0.5)
    ema = torchfast.ModelEMA(model, decay=0.999, tau=options.steps).attach(optimizer)

    run = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "ema": ema,
        "data": training,
    }
    if options.checkpoint.exists():
        loop.load_checkpoint(options.checkpoint, **run)
        say(f"resuming after step {ema.updates}")

    while ema.updates < options.steps:
        for images, masks in training:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(parallel(images), masks, ignore_index=-1)
            loss.backward()
            optimizer.step()
            scheduler.step()
            if ema.updates % options.save_every == 0:
                loop.save_checkpoint(options.checkpoint, all_ranks=True, **run)
                say(f"step {ema.updates}, loss {loss.item():.3f}", flush=True)
            if ema.updates == options.steps:
                break

    folded, report = torchfast.fuse_model(ema.ema, example)
    model.eval()
    for name, each in {"raw": model, "averaged": ema.ema, "folded": folded}.items():
        say(f"mIoU, {name}: {mean_iou(each, validation):.2%}")
    say(report)
    say(torchfast.profile(example, {"averaged": ema.ema, "folded": folded}, n=50, backward=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--datadir")
    parser.add_argument("--device")
    parser.add_argument("--size", type=int, default=64, help="512 is usual for the real data")
    parser.add_argument("--batch-size", type=int, default=8, help="of each process")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, default="segmentation.pt")
    with loop.process_group() as rank:
        main(parser.parse_args(), say=print if rank == 0 else lambda *text, **options: None)
