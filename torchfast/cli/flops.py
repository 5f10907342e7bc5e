"""Count the FLOPs of a model: in eval mode, or with --backward in training mode."""

import argparse
import json

from torchfast.cli import model
from torchfast.flops import count_flops


def configure(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser)
    parser.add_argument("--backward", action="store_true", help="count the backward pass too")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    parser.add_argument("--depth", type=int, default=1, help="levels of modules in the table")


def run(options: argparse.Namespace) -> None:
    module, args = model.load(options)
    module.train(options.backward)
    report = count_flops(module, args, backward=options.backward)
    print(json.dumps(report.to_dict(), indent=2) if options.json else report.table(options.depth))
