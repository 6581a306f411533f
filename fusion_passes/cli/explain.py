"""Say which of a model's layers run on our kernels, and what fuses, from its config alone."""

import argparse
import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

import mx_kernels as mx
from fusion_passes import inspection
from fusion_passes.catalog import configs, expert_layers, families
from fusion_passes.catalog.placement import AT_LOAD, Model, Placed
from fusion_passes.catalog.projections import Linear
from fusion_passes.cli import arguments, workload
from fusion_passes.cli.workload import any_layer, counted, print_section
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.report import Gemm, Report, Site
from mx_kernels.backends import Fused, Problem
from mx_kernels.build import machine
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options
from mx_kernels.spec import formats
from mx_kernels.spec.experts import Gating

_NO_CLASS = "transformers has no class for this model's decoder"


class _PassForArch(FusionPass):
    """Lowers as on a named GPU that has every backend installed, and with weights prepared for it."""

    def __init__(self, arch: str, **options: object) -> None:
        super().__init__(**options)
        self.named = arch

    def arch(self, device: torch.device) -> str:
        return self.named

    def buckets(self, problem: Problem, options: Options) -> dispatch.Buckets:
        layout = dispatch.weight_layout(self.named, problem.weights, problem.activations, problem.n, problem.k, options)
        return dispatch.choose(dataclasses.replace(problem, weight_layout=layout), options)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name, a folder or a config file")
    parser.add_argument("--arch", type=arguments.arch, help="such as sm_100 or gfx950; default: this GPU, or sm_90")
    workload.add_ranks(parser, with_experts=True)
    weights, choices = list(formats.WEIGHT_FORMATS), list(formats.FORMATS)
    parser.add_argument("--weights", type=arguments.name, choices=weights, help="default: the checkpoint's, or mxfp8")
    parser.add_argument("--activations", type=arguments.name, choices=choices, help="default: the best for the GPU")
    parser.add_argument("--layers", type=arguments.positive, help="trace only this many layers, which is quicker")


def _gemm(layer: Linear, problem: Problem, model: Model, fusion: _PassForArch) -> Gemm:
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


def _describe(layer: Placed, model: Model, fusion: _PassForArch) -> str:
    arch, options, weights = fusion.named, fusion.options, layer.scheme.weights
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
    remarks += "; a rotation of its input keeps it from fusing" * layer.scheme.rotated
    return f"{any_layer(layer.name)}: {weights} weights, {activations} activations{remarks}\n    {how}"


def _list(layers: Iterable[Placed], model: Model, fusion: _PassForArch) -> list[Placed]:
    """Prints whose each layer is, and returns them. A config that does not give their shapes can still be traced."""
    try:
        listed = list(layers)
        ours = [each for each in listed if each.refusal is None]
        # Layers of one kind have one description, which reads the tuning tables.
        kinds = [(any_layer(each.name), each.scheme, each.linear and each.linear.shape) for each in ours]
        texts = {kind: _describe(each, model, fusion) for kind, each in dict(zip(kinds, ours, strict=True)).items()}
    except configs.UnknownLayoutError as unknown:
        print(f"\nIts layers in vLLM are not listed, since {unknown.cause}")
        return []
    print_section("On our kernels in vLLM", counted(texts[kind] for kind in kinds))
    print_section("Left to vLLM", workload.left_to_vllm(listed))
    return listed


def _grouped(sites: Iterable[Site]) -> list[str]:
    return counted(str(dataclasses.replace(each, module=any_layer(each.module))) for each in sites)


def _prepare_for(layer: mx.MXLinear, fusion: _PassForArch) -> None:
    """Gives a layer with no values the shapes of a folded weight, if the named GPU would fold it."""
    problem = layer.weights, layer.activations, layer.out_features, layer.in_features
    if dispatch.weight_layout(fusion.named, *problem, fusion.options) == formats.FOLDED:
        layer._hold(layer._prepare(layer._unpack(), formats.FOLDED))


def _trace(module: Any, fusion: _PassForArch, left: dict[str, str]) -> Report:
    # Inductor drops all work on the meta device, so the model becomes fake CPU tensors, which hold no data either.
    with FakeTensorMode(allow_non_fake_inputs=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dynamo detected")  # about transformers' code, which the user cannot change
        tokens = torch.zeros(1, 8, dtype=torch.long)
        for layer in module.to_empty(device="cpu").modules():
            if isinstance(layer, mx.MXLinear):
                _prepare_for(layer, fusion)
        report = inspection.report_of(fusion.run, module, tokens, use_cache=False)
    print_section("Fused", _grouped(report.fused))
    print_section("Skipped", _grouped(report.skipped))
    print_section("Quantized on their own", _grouped(report.plain))
    print_section("Not quantized", counted(f"{any_layer(name)}: {reason}" for name, reason in left.items()))
    passed_over = (f"  {why}" for gemm in report.gemms for why in gemm.buckets.passed_over)
    print_section("Backends passed over", list(dict.fromkeys(passed_over)))
    print(f"\n{report.summary()}")
    return report


def _as_quantized_here(model: Model, weights: str, depth: int | None, fusion: _PassForArch) -> bool:
    """A model that is yet to be quantized. Returns whether anything of ours would run it."""
    activations = dispatch.default_activations(fusion.named, weights, fusion.options)
    module = configs.weightless(model.file, depth) if configs.has_decoder(model.file) else None
    name = _architecture(model) if module is None else type(module).__name__
    print(f"{name} with {weights} weights and {activations} activations on {fusion.named}", flush=True)
    if module is None:
        layers = _list(model.layers(fusion.named, fusion.options, weights), model, fusion)
        print(f"\nNo fusion sites are listed, since {_NO_CLASS}")
        return any(each.refusal is None for each in layers)
    layers = _list(
        chain(model.experts(fusion.named, fusion.options, weights), model.head(fusion.options)), model, fusion
    )
    left, listed = mx.quantize_model(module, weights, activations), {each.name for each in layers if each.linear}
    report = _trace(module, fusion, {name: reason for name, reason in left.items() if name not in listed})
    return bool(report.fused) or any(each.refusal is None for each in layers)


def _architecture(model: Model) -> str:
    return (model.file.get("architectures") or [f"A {model.file.get('model_type')} model"])[0]


def _depth(layers: Sequence[Placed]) -> int:
    """How many layers show every kind of dense one, and a norm that follows another layer."""
    first = {(any_layer(each.name), each.scheme): int(each.name.split(".")[2]) for each in reversed(layers)}
    return max(2, 1 + max(first.values(), default=0))


def _trace_checkpoint(model: Model, dense: Sequence[Placed], depth: int | None, fusion: _PassForArch) -> Report:
    """The layers have been listed by now, and that answer stands if transformers' code cannot run without values."""
    module = configs.weightless(model.file, depth)
    head = module.get_output_embeddings()
    converted = {
        part.name for each in dense if each.linear and each.scheme is AT_LOAD for part in each.linear.unmerged()
    }
    for name, layer in list(module.named_modules()):
        if type(layer) is torch.nn.Linear and layer is not head and layer.in_features % formats.BLOCK == 0:
            scheme = AT_LOAD if name in converted else model.quantization.dense(name)
            if scheme.is_supported and not scheme.rotated:
                activations = dispatch.default_activations(fusion.named, scheme.weights, fusion.options)
                module.set_submodule(name, mx.MXLinear.from_linear(layer, scheme.weights, activations))
    count = module.config.num_hidden_layers
    print(f"\nThe pass on transformers' {type(module).__name__}, with {count} of its layers:", flush=True)
    try:
        return _trace(module, fusion, {})
    except RuntimeError as problem:
        print(f"It cannot be traced without weights: {str(problem).strip().splitlines()[0]}")
        return Report()


def _as_stored(model: Model, depth: int | None, fusion: _PassForArch) -> bool:
    """A quantized checkpoint. Returns whether anything of ours runs it, with no layer falling back."""
    held = " and ".join(dict.fromkeys(each.weights for each in model.quantization.schemes)) or "no quantized"
    print(f"{_architecture(model)} on {fusion.named}; its {model.quantization.method} config declares {held} weights")
    layers = _list(model.layers(fusion.named, fusion.options), model, fusion)
    dense = [each for each in layers if each.linear and each.linear.kind != "head"]
    head = "" if any(each.linear and each.linear.kind == "head" for each in layers) else ", the output head"
    print(f"\nEmbeddings, routers{head} and any vision tower are not listed")
    reached = [
        each for each in dense if each.scheme.is_supported and not (each.scheme.weights == "nvfp4" and each.refusal)
    ]
    obstacles = {
        "no dense layer takes MX activations": not (reached if dense else model.formats),
        "vLLM does not compile this model": not families.is_compiled(model.config) and depth is None,
        _NO_CLASS: not configs.has_decoder(model.file),
    }
    if obstacle := next((reason for reason, holds in obstacles.items() if holds), None):
        print(f"No fusion sites are listed, since {obstacle}")
    fused = not obstacle and _trace_checkpoint(model, dense, depth or _depth(dense), fusion).fused
    falls_back = any(each.refusal and each.refusal.is_fallback for each in layers)
    return not falls_back and (bool(fused) or any(each.refusal is None for each in layers))


def run(args: argparse.Namespace) -> int:
    arch = args.arch or (machine.device_arch(torch.device("cuda")) if torch.cuda.is_available() else "sm_90")
    fusion = _PassForArch(arch, activations=args.activations)
    model = Model(args.model, args.tp, args.dp, args.expert_parallel)
    chosen = workload.chosen_formats(model, args.weights and [args.weights], ["mxfp8"])
    if model.quantization.method and set(chosen) <= set(model.formats):
        works = _as_stored(model, args.layers, fusion)
    else:
        works = _as_quantized_here(model, chosen[0], args.layers, fusion)
    return int(fusion.options.strict and not works)
