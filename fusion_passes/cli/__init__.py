"""The ``mx-fusion`` command. Each subcommand is a module with a docstring, ``add_arguments`` and ``run``."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata

from fusion_passes.cli import arguments, compare, demo, doctor, explain, quantize, tune, warmup

COMMANDS = (demo, quantize, explain, compare, doctor, warmup, tune)
_WORDED = (ImportError, OSError, RuntimeError, TypeError, ValueError)
"""The errors whose message stands alone."""


class _Version(argparse.Action):
    """Looks the version up only when asked, so that a checkout which is not installed runs every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:  # type: ignore[override]
        print(f"{parser.prog} {metadata.version('mx-fusion-passes')}")
        parser.exit()


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """``compare`` hands what follows ``--`` to vLLM, so argparse must not read that."""
    if next((each for each in words if not each.startswith("-")), None) != "compare":
        return parser.parse_args(words)
    args, unknown = parser.parse_known_args(words[: (split := [*words, "--"].index("--"))])
    if unknown:
        parser.error(f"compare does not take {unknown[0].partition('=')[0]}; the flags of vllm serve go after --")
    args.flags = words[split + 1 :]
    return args


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mx-fusion", description="Faster quantized language models in vLLM and torch.compile."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in COMMANDS:
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.__doc__)
        command.description = module.__doc__
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = _parse(parser, list(sys.argv[1:] if argv is None else argv))
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print(f"mx-fusion {args.command}: interrupted", file=sys.stderr)
        return 130
    except Exception as problem:  # A mistake in a model's files reaches us from transformers as any kind of error.
        if args.traceback:
            raise
        message = str(problem)
        if not isinstance(problem, _WORDED):
            message = f"{type(problem).__name__}: {message} (mx-fusion --traceback {args.command} ... shows where)"
        print(f"mx-fusion {args.command}: error: {message}", file=sys.stderr)
        return 2 if isinstance(problem, arguments.UsageError) else 1
