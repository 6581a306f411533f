"""Write an MXFP8, MXFP4 or NVFP4 copy of a Hugging Face model, for vLLM, transformers and load_model."""

import argparse
from collections import defaultdict

import torch
from tqdm import tqdm

from fusion_passes.cli import arguments
from mx_kernels.models.stream import quantize_checkpoint
from mx_kernels.spec import formats

_LARGEST = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def choice(flag: str, choices: list[str], default: str | None, help: str) -> None:
        parser.add_argument(flag, type=arguments.name, choices=choices, default=default, help=help)

    parser.add_argument(
        "model", help="a Hugging Face name or folder, with 16-bit, 32-bit or FP8 weights in safetensors files"
    )
    parser.add_argument("output", help="a folder that is empty or does not exist")
    choice("--weights", list(formats.WEIGHT_FORMATS), "mxfp8", "default: %(default)s")
    choice("--rounding", list(formats.ROUNDINGS), None, "the rule for MX weights' scales; default: even")
    parser.add_argument(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="also leave the layers whose name ends in a match for a shell pattern, such as 'layers.0.*'",
    )
    choice("--only", ["experts"], None, "leave everything but the routed experts")
    choice("--device", ["cpu", "cuda"], None, "default: the GPU if there is one")
    parser.add_argument("--revision", help="a branch, tag or commit of a Hugging Face name")


def run(args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch sees no GPU")
    if args.weights == "nvfp4" and args.rounding:
        raise ValueError("--rounding applies to MX weights only; NVFP4's block scales round to nearest")
    outcome = quantize_checkpoint(
        args.model,
        args.output,
        args.weights,
        args.rounding or "even",
        ignore=args.ignore,
        only_experts=args.only == "experts",
        device=args.device or ("cuda" if torch.cuda.is_available() else "cpu"),
        revision=args.revision,
    )
    before, after = (tqdm.format_sizeof(size, "B") for size in (outcome.bytes_before, outcome.bytes_after))
    print(f"Wrote {args.output}: {after}, from {before}. {len(outcome.errors)} layers are {args.weights}.")
    if args.weights == "nvfp4":
        print("It declares 16-bit activations, so serve it with MX_FUSION_ACTIVATIONS=mxfp8 to use our kernels.")
    layers = defaultdict(list)
    for name, reason in outcome.left.items():
        layers[reason].append(name)
    for reason, (first, *rest) in layers.items():
        print(f"Left {first}{f' and {len(rest)} more' if rest else ''} alone: {reason}")
    if outcome.other_tensors:
        first, *rest = outcome.other_tensors
        print(f"Copied {first}{f' and {len(rest)} more' if rest else ''} as they are: the model has no place for them")
    if outcome.other_files:
        print(f"Not copied, since no loader reads them with this model: {', '.join(outcome.other_files)}")
    print("Largest errors in the weights (relative L2):")
    for name, error in sorted(outcome.errors.items(), key=lambda each: -each[1])[:_LARGEST]:
        print(f"  {error:.2%}  {name}")
