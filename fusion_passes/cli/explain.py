"""Say how much of a model runs on our kernels, what fuses, and what would give more, from its config alone."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from fusion_passes.catalog import configs, expert_layers, families
from fusion_passes.catalog.placement import Model, Placed
from fusion_passes.catalog.projections import Linear
from fusion_passes.cli import answer, arguments, tracing, workload
from fusion_passes.cli.tracing import PassForArch
from fusion_passes.cli.workload import any_layer, counted, print_section
from fusion_passes.report import Gemm
from mx_kernels.backends import Fused, Problem
from mx_kernels.build import machine
from mx_kernels.plan import dispatch
from mx_kernels.spec import formats
from mx_kernels.spec.experts import Gating


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name, a folder or a config file")
    parser.add_argument("--arch", type=arguments.arch, help="such as sm_100 or gfx950; default: this GPU, or sm_90")
    workload.add_ranks(parser, with_experts=True)
    weights, choices = list(formats.GEMM_FORMATS), list(formats.FORMATS)
    parser.add_argument("--weights", type=arguments.name, choices=weights, help="default: the checkpoint's, or mxfp8")
    parser.add_argument("--activations", type=arguments.name, choices=choices, help="default: the best for the GPU")
    parser.add_argument("--trace", action="store_true", help="also run the pass on transformers' code for a checkpoint")
    parser.add_argument("--layers", type=arguments.positive, help="trace only this many layers, which is quicker")


def _gemm(layer: Linear, problem: Problem, model: Model, fusion: PassForArch) -> Gemm:
    """With the steps that it takes on. Only the pass moves an activation, and it does not see shared experts."""

    def spans(plain: Problem, **step: Any) -> tuple[range, ...]:
        chosen = fusion.buckets(plain, fusion.options)
        return tuple(dispatch.fusing(Fused(**vars(plain), **step), chosen, fusion.options).values())

    gemm = Gemm(problem.n, problem.k, fusion.buckets(problem, fusion.options), "auto")
    rounds = spans(problem, rounding="rceil") if problem.activations == "mxfp8" else ()
    if layer.after is None:
        return dataclasses.replace(gemm, quantizes=rounds)
    in_halves = layer.label in ("gate_up", "down") and families.activation(model.config) != "swigluoai"
    gating = families.gating(model.config) if in_halves else None
    if not gating or not families.is_compiled(model.config) or "act" in fusion.options.disable:
        return gemm
    if layer.label == "gate_up":
        return dataclasses.replace(gemm, gates=spans(problem, gating=Gating(*gating)))
    gates = spans(dataclasses.replace(problem, n=2 * problem.k, k=problem.n), gating=Gating(*gating))
    return dataclasses.replace(gemm, quantizes=dispatch.overlaps(rounds, gates))


def _describe(layer: Placed, model: Model, fusion: PassForArch) -> str:
    arch, options, weights = fusion.named, fusion.options, layer.scheme.format
    activations = dispatch.default_activations(arch, weights, options)
    if layer.linear is None:
        shard = expert_layers.layers(
            model.config, model.ranks, model.expert_parallel, weights, arch, torch.bfloat16, options
        )[-1]
        chosen = dispatch.choose(shard, options)
        sizes = f"{shard.experts} experts of H={shard.hidden} I={shard.intermediate}, top {shard.top_k}"
        how = f"{sizes}, {families.activation(model.config)}: fused_experts on {chosen.for_experts()}"
    elif shape := layer.linear.shape:
        how = str(_gemm(layer.linear, Problem(arch, weights, activations, *shape, "row_major"), model, fusion))
    else:
        how = "the config does not give the shapes of this block"
    remarks = ", which the checkpoint does not ask for" * (layer.scheme.activations != "quantized")
    remarks += f"; scales that are powers of two make it {weights}" * layer.scheme.powers_of_two
    remarks += "; a rotation of its input keeps it from fusing" * layer.scheme.rotated
    return f"{any_layer(layer.name)}: {layer.scheme.title} weights, {activations} activations{remarks}\n    {how}"


def _print_layers(layers: Sequence[Placed], model: Model, fusion: PassForArch) -> None:
    ours = [each for each in layers if each.refusal is None]
    # Layers of one kind have one description, which reads the tuning tables.
    kinds = [(any_layer(each.name), each.scheme, each.linear and each.linear.shape) for each in ours]
    texts = {kind: _describe(each, model, fusion) for kind, each in dict(zip(kinds, ours, strict=True)).items()}
    print_section("On our kernels in vLLM", counted(texts[kind] for kind in kinds))
    print_section("Left to vLLM", workload.left_to_vllm(layers))
    head = "" if any(each.name == "lm_head" for each in layers) else ", the output head"
    print(f"\nEmbeddings, routers{head} and any vision tower are not listed")


def _print_title(model: Model, arch: str, assumed: str | None) -> None:
    name = (model.file.get("architectures") or [f"A {model.file.get('model_type')} model"])[0]
    if assumed:
        print(f"{name} on {arch}, once it is quantized to {assumed}")
    else:
        held = " and ".join(dict.fromkeys(each.title for each in model.quantization.schemes)) or "no format"
        print(f"{name} on {arch}; its {model.quantization.method} config declares weights in {held}")


def run(args: argparse.Namespace) -> int:
    arch = args.arch or (machine.device_arch(torch.device("cuda")) if torch.cuda.is_available() else "sm_90")
    fusion = PassForArch(arch, activations=args.activations)
    model = Model(args.model, args.tp, args.dp, args.expert_parallel)
    chosen = workload.chosen_formats(model, args.weights and [args.weights], ["mxfp8"])
    assumed = next((each for each in chosen if not model.holds(each)), None)
    _print_title(model, arch, assumed)
    try:
        outcome = answer.Outcome.of(model, arch, fusion.options, assumed)
    except configs.UnknownLayoutError as unknown:  # Such a model can still be traced.
        print(f"\nIts layers in vLLM are not listed, since {unknown.cause}")
        layers, works = [], False
    else:
        layers, works = list(outcome.layers), bool(outcome.ours or outcome.fused)
        workload.print_if_unchecked(model)
        answer.print_answer(outcome)
        _print_layers(layers, model, fusion)
    if assumed or args.trace or args.layers or not layers:
        works |= bool(tracing.trace(model, layers, assumed, args.layers, fusion).fused)
    falls_back = any(each.refusal and each.refusal.is_fallback for each in layers)
    return int(fusion.options.strict and (falls_back or not works))
