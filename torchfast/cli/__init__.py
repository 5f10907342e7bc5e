"""The `torchfast` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from torchfast.cli import data, flops, fold, graph, info, memory, train

_COMMANDS = {
    "info": info,
    "flops": flops,
    "memory": memory,
    "fold": fold,
    "graph": graph,
    "data": data,
    "train": train,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchfast")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        command.configure(subparsers.add_parser(name, help=summary, description=summary))
    options = parser.parse_args(argv)
    try:
        _COMMANDS[options.command].run(options)
    except (ValueError, TypeError, OSError, ImportError, RuntimeError, ArithmeticError) as error:
        print(f"torchfast {options.command}: {error}", file=sys.stderr)
        if options.command == "train" and error.__cause__:  # the worker's traceback
            print(error.__cause__, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
