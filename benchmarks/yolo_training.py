"""ultralytics' trainer with and without `use_torchfast`, on generated pictures of boxes.

    python benchmarks/yolo_training.py

Each run has a process of its own, since importing ultralytics patches torch and OpenCV.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def write_dataset(folder, count, side):
    random = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number in range(count):
        pixels, label = random.integers(0, 80, (side, side, 3), dtype=np.uint8), number % 2
        (x, y), size = random.integers(0, side // 2, 2), int(random.integers(side // 4, side // 2))
        pixels[y : y + size, x : x + size, label] = 255
        Image.fromarray(pixels).save(folder / f"images/{number}.png")
        box = np.array([x + size / 2, y + size / 2, size, size]) / side
        (folder / f"labels/{number}.txt").write_text(" ".join(map(str, [label, *box])))
    settings = {"path": str(folder), "train": "images", "val": "images", "names": ["red", "green"]}
    (folder / "data.yaml").write_text(json.dumps(settings))
    return folder / "data.yaml"


def offline_environment(folder):
    """Without a font in its folder, ultralytics would try to download one."""
    (settings := folder / "settings/Ultralytics").mkdir(parents=True, exist_ok=True)
    (settings / "Arial.ttf").touch()
    names = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    return names | {"YOLO_CONFIG_DIR": str(settings.parent)}


def train(model, data, name, **options):
    usual = {"device": "cpu", "workers": 0, "plots": False, "amp": False, "pretrained": False}
    model.train(data=str(data), project=str(Path(data).parent), name=name, **usual | options)


def measure(data, is_ours):
    """The median seconds of a training step, and the most bytes that the process has held."""
    import resource

    from ultralytics import YOLO

    from torchfast.integrations.ultralytics import use_torchfast

    model, times, peaks = YOLO("yolo11n.yaml"), [], []
    model.add_callback("on_train_batch_start", lambda _: times.append(-time.perf_counter()))
    model.add_callback(
        "on_train_batch_end", lambda _: times.append(times.pop() + time.perf_counter())
    )
    model.add_callback(
        "on_train_epoch_end",
        lambda _: peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss),
    )
    options = {"imgsz": 320, "batch": 16, "nbs": 16, "epochs": 1, "optimizer": "AdamW"}
    train(use_torchfast(model) if is_ours else model, data, "run", **options)
    return statistics.median(times[1:]), 1024 * peaks[0]


def main():
    if len(sys.argv) > 1:
        return print(*measure(sys.argv[1], sys.argv[2] == "torchfast"))
    found = {"stock": [], "torchfast": []}
    with tempfile.TemporaryDirectory() as name:
        data = write_dataset(folder := Path(name), 96, 320)
        for trainer in [*found] * 3:
            command = [sys.executable, __file__, data, trainer]
            output = subprocess.check_output(command, env=os.environ | offline_environment(folder))
            found[trainer].append([float(each) for each in output.split()[-2:]])
    print("| Trainer | Seconds a step | Peak of the process, GiB |\n| --- | ---: | ---: |")
    for trainer, runs in found.items():
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        print(f"| {trainer} | {seconds:.2f} | {peak / 2**30:.2f} |")


if __name__ == "__main__":
    main()
