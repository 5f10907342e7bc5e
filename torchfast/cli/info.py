"""Print the versions, the backend in use, and the reason for any fallback."""

import argparse
import platform

import torch

import torchfast
from torchfast.common import _text
from torchfast.ops import backends


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds no arguments to `parser`, since `torchfast info` has no options."""


def run(options: argparse.Namespace) -> None:
    rows = {
        "torchfast": torchfast.__version__,
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **backends.describe(),
    }
    print(_text.table(("", ""), rows.items()))
