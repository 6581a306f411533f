"""Runs the pass on transformers' code for a model, with no weights, for ``explain``."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

import mx_kernels as mx
from fusion_passes import inspection
from fusion_passes.catalog import configs
from fusion_passes.catalog.placement import AT_LOAD, Model, Placed
from fusion_passes.cli.workload import any_layer, counted, print_section
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.report import Report, Site
from fusion_passes.schemes import Scheme
from mx_kernels.backends import Problem
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options
from mx_kernels.spec import formats


class PassForArch(FusionPass):
    """Lowers as on a named GPU that has every backend installed, and with weights prepared for it."""

    def __init__(self, arch: str, **options: object) -> None:
        super().__init__(**options)
        self.named = arch

    def arch(self, device: torch.device) -> str:
        return self.named

    def buckets(self, problem: Problem, options: Options) -> dispatch.Buckets:
        layout = dispatch.weight_layout(self.named, problem.weights, problem.activations, problem.n, problem.k, options)
        return dispatch.choose(dataclasses.replace(problem, weight_layout=layout), options)


def _grouped(sites: Iterable[Site]) -> list[str]:
    return counted(str(dataclasses.replace(each, module=any_layer(each.module))) for each in sites)


def _prepare_for(layer: mx.MXLinear, fusion: PassForArch) -> None:
    """Gives a layer with no values the shapes of a folded weight, if the named GPU would fold it."""
    problem = layer.weights, layer.activations, layer.out_features, layer.in_features
    if dispatch.weight_layout(fusion.named, *problem, fusion.options) == formats.FOLDED:
        layer._hold(layer._prepare(layer._unpack(), formats.FOLDED))


def _run(module: Any, fusion: PassForArch, left: dict[str, str]) -> Report:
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


def _depth(layers: Sequence[Placed]) -> int:
    """How many layers show every kind of dense one, and a norm that follows another layer."""
    first = {(any_layer(each.name), each.scheme): int(each.name.split(".")[2]) for each in reversed(layers)}
    return max(2, 1 + max(first.values(), default=0))


def _traced_format(scheme: Scheme) -> str:
    return "mxfp8" if scheme.weights == "fp8" else scheme.weights


def _quantize_as_stored(module: Any, model: Model, dense: Sequence[Placed], fusion: PassForArch) -> None:
    head = module.get_output_embeddings()
    converted = {
        part.name for each in dense if each.linear and each.scheme is AT_LOAD for part in each.linear.unmerged()
    }
    for name, layer in list(module.named_modules()):
        if type(layer) is torch.nn.Linear and layer is not head and layer.in_features % formats.BLOCK == 0:
            scheme = AT_LOAD if name in converted else model.quantization.dense(name)
            if scheme.is_supported and not scheme.rotated:
                activations = dispatch.default_activations(fusion.named, scheme.format, fusion.options)
                module.set_submodule(name, mx.MXLinear.from_linear(layer, _traced_format(scheme), activations))


def trace(
    model: Model, layers: Sequence[Placed], assumed: str | None, depth: int | None, fusion: PassForArch
) -> Report:
    """Prints each site. The model is quantized as its checkpoint is, or as ``quantize_model`` would to ``assumed``."""
    if not configs.has_decoder(model.file):
        print("\nNothing is traced, since transformers has no class for this model's decoder")
        return Report()
    dense = [each for each in layers if each.linear and each.linear.kind != "head"]
    module, left = configs.weightless(model.file, depth or (None if assumed else _depth(dense))), {}
    count = module.config.num_hidden_layers
    print(f"\nThe pass under torch.compile, on transformers' {type(module).__name__} with {count} layers:", flush=True)
    if any(each.scheme.weights == "fp8" for each in dense):
        print("FP8 layers are traced as MXFP8, which has the same sites")
    if assumed:
        activations = dispatch.default_activations(fusion.named, assumed, fusion.options)
        left = mx.quantize_model(module, _traced_format(Scheme.of(assumed)), activations)
    else:
        _quantize_as_stored(module, model, dense, fusion)
    try:
        return _run(module, fusion, left)
    except RuntimeError as problem:  # The answer for vLLM stands without it.
        print(f"It cannot be traced without weights: {str(problem).strip().splitlines()[0]}")
        return Report()
