"""Arguments that several subcommands take."""

import argparse

from mx_kernels.plan import support
from mx_kernels.spec import formats


class UsageError(ValueError):
    """Arguments that are wrong in a way that argparse cannot see."""


def name(text: str) -> str:
    return text.strip().lower()


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def arch(text: str) -> str:
    try:
        return support.canonical_arch(text)
    except ValueError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None


def add_formats(parser: argparse.ArgumentParser) -> None:
    weights, choices = list(formats.WEIGHT_FORMATS), list(formats.FORMATS)
    parser.add_argument("--weights", type=name, choices=weights, default="mxfp8", help="default: %(default)s")
    parser.add_argument("--activations", type=name, choices=choices, help="default: the best for the GPU")
