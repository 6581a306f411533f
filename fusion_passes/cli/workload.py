"""Turns a command's arguments into the layers that it works on, and prints those that stay with vLLM."""

import argparse
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fusion_passes.catalog import families
from fusion_passes.catalog.placement import AT_LOAD, Model, Placed
from fusion_passes.catalog.projections import Linear
from fusion_passes.cli import arguments
from mx_kernels.plan.options import Options
from mx_kernels.spec import formats

_BOTH = list(formats.FORMATS)


def chosen_formats(model: Model, asked: Sequence[str] | None, default: Sequence[str]) -> Sequence[str]:
    """``--weights``, or else the checkpoint's formats. Says so where a flag overrides the checkpoint."""
    if (method := model.quantization.method) is None:
        return asked or default
    for weights in (each for each in asked or () if not model.holds(each)):
        print(f"The quantization_config ({method}) has no {weights}, so --weights takes every layer to be in it")
    return asked or model.formats


def print_if_unchecked(model: Model) -> None:
    if not families.is_checked(model.config):
        print(f"We have not checked this kind of {model.config.model_type} model, so its layers may differ from these")


def any_layer(module: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module)


def counted(lines: Iterable[str]) -> list[str]:
    return [f"{count:3} x {line}".replace("\n", "\n    ") for line, count in Counter(lines).items()]


def left_to_vllm(layers: Iterable[Placed]) -> list[str]:
    """One line for each kind of layer that is refused."""
    return counted(
        f"{any_layer(each.name)}: {f'{each.scheme.title}, but ' * each.scheme.is_supported}{each.refusal}"
        for each in layers
        if each.refusal
    )


def print_section(title: str, lines: Sequence[str]) -> None:
    if lines:
        print(f"\n{title}:", *lines, sep="\n", flush=True)


def _shape(text: str) -> tuple[int, int]:
    n, separator, k = text.lower().partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not N x K, such as 4096x14336")
    return arguments.positive(n), arguments.positive(k)


def add_ranks(parser: argparse.ArgumentParser, with_experts: bool) -> None:
    parser.add_argument("--tp", type=arguments.positive, default=1, help="tensor-parallel size (default: 1)")
    if with_experts:
        parser.add_argument("--dp", type=arguments.positive, default=1, help="data-parallel size (default: 1)")
        parser.add_argument("--expert-parallel", action="store_true", help="as vLLM's --enable-expert-parallel")
    else:
        parser.set_defaults(dp=1, expert_parallel=False)


def add_arguments(parser: argparse.ArgumentParser, with_experts: bool) -> None:
    parser.add_argument("model", nargs="?", help="a Hugging Face name, a folder or a config file")
    add_ranks(parser, with_experts)
    parser.add_argument("--unmerged", action="store_true", help="separate q, k, v, gate and up, as in transformers")
    parser.add_argument("--shape", type=_shape, nargs="+", default=[], metavar="NxK", help="further weight shapes")
    parser.add_argument(
        "--weights",
        type=arguments.name,
        choices=list(formats.GEMM_FORMATS),
        nargs="+",
        help="default: the checkpoint's, or else both MX formats",
    )


@dataclass(frozen=True)
class Work:
    """The layers to build or tune for, each with its weights' format. A bare shape's name is ``NxK``."""

    model: Model | None
    formats: Sequence[str]
    dense: list[tuple[str, Linear]]
    experts: list[str]
    """The formats in which there are experts of ours."""
    fallbacks: Sequence[Placed] = ()
    """The layers for which a server in strict mode would not start."""


def from_arguments(args: argparse.Namespace, arch: str, options: Options) -> Work:
    """Prints the quantized layers that it leaves out."""
    if not (args.model or args.shape):
        raise ValueError("name a model, or give --shape NxK")
    for n, k in args.shape:
        if k % formats.BLOCK:
            raise ValueError(f"{n}x{k} has K={k}, which is not a multiple of {formats.BLOCK}")
    model = Model(args.model, args.tp, args.dp, args.expert_parallel, not args.unmerged) if args.model else None
    chosen = chosen_formats(model, args.weights, _BOTH) if model else args.weights or _BOTH
    bare = [(weights, Linear(f"{n}x{k}", (n, k), "any")) for weights in chosen or _BOTH for n, k in args.shape]
    if model is None:
        return Work(None, chosen, bare, [])
    # Where vLLM keeps its own GEMM the quantizers are still ours. Outside vLLM, weight-only layers are ours too.
    dense_options = options if model.merged else replace(options, activations="mxfp8")
    layers: list[Placed] = []
    for weights in chosen:
        anywhere = model.dense("sm_90", dense_options, weights)
        pairs = zip(anywhere, model.dense(arch, dense_options, weights), strict=True)
        linears = (each if each.scheme.weights in formats.FORMATS or not model.merged else own for each, own in pairs)
        found = (*linears, *model.experts(arch, options, weights), *model.head(arch, options))
        layers += (each for each in found if weights in (each.scheme.weights, each.scheme.format))
    layers = list(dict.fromkeys(layers))
    if options.quantize:
        converted = (
            *(each for weights in chosen or [None] for each in model.dense(arch, options, weights)),
            *model.head(arch, options),
        )
        layers += dict.fromkeys(each for each in converted if each.scheme is AT_LOAD and each not in layers)
    ours = [each for each in layers if each.refusal is None]
    unknown = [any_layer(each.name) for each in ours if each.linear and not each.linear.shape]
    print_if_unchecked(model)
    print_section("Left to vLLM", left_to_vllm(layers))
    print_section("The config does not give these shapes, so add them with --shape", counted(unknown))
    dense = [(each.scheme.format, each.linear) for each in ours if each.linear and each.linear.shape]
    with_experts = list(dict.fromkeys(each.scheme.format for each in ours if each.linear is None))
    needed = [*with_experts, *(weights for weights, _ in dense + bare)] or chosen
    fallbacks = [each for each in layers if model.merged and each.refusal and each.refusal.is_fallback]
    return Work(model, list(dict.fromkeys(needed)), dense + bare, with_experts, fallbacks)
