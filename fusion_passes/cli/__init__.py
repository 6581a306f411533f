"""The ``mx-fusion`` command. Each subcommand is a module with a docstring, ``add_arguments`` and ``run``."""

import argparse
import sys
from collections.abc import Sequence

from fusion_passes.cli import demo, doctor, explain, tune, warmup

COMMANDS = (demo, explain, doctor, warmup, tune)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mx-fusion", description="Fused MXFP8 and MXFP4 inference for torch.compile.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in COMMANDS:
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.__doc__)
        command.description = module.__doc__
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return args.run(args) or 0
    except (ImportError, OSError, RuntimeError, TypeError, ValueError) as problem:
        print(f"mx-fusion {args.command}: error: {problem}", file=sys.stderr)
        return 1
