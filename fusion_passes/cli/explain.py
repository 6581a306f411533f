"""List a model's fusion sites and each GEMM's backend by M, from its config alone."""

import argparse
import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch._subclasses import FakeTensorMode

import mx_kernels as mx
from fusion_passes import inspection
from fusion_passes.cli import arguments, models
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.report import Site
from mx_kernels.backends import Problem
from mx_kernels.build import machine
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options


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
    arguments.add_formats(parser)
    parser.add_argument("--layers", type=arguments.positive, help="trace only this many layers, which is quicker")


def _any_layer(module: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module)


def _grouped(sites: Iterable[Site]) -> Iterator[str]:
    for site, count in Counter(dataclasses.replace(each, module=_any_layer(each.module)) for each in sites).items():
        yield f"{count:3} x {site}".replace("\n", "\n    ")


def run(args: argparse.Namespace) -> int:
    arch = args.arch or (machine.device_arch(torch.device("cuda")) if torch.cuda.is_available() else "sm_90")
    fusion = _PassForArch(arch, activations=args.activations)
    activations = dispatch.default_activations(arch, args.weights, fusion.options)
    model = models.weightless(args.model, args.layers)
    left = mx.quantize_model(model, args.weights, activations)
    print(f"{type(model).__name__} with {args.weights} weights and {activations} activations on {arch}", flush=True)
    # Inductor drops all work on the meta device, so the model becomes fake CPU tensors, which hold no data either.
    with FakeTensorMode(allow_non_fake_inputs=True):
        tokens = torch.zeros(1, 8, dtype=torch.long)
        report = inspection.report_of(fusion.run, model.to_empty(device="cpu"), tokens, use_cache=False)
    sections = {
        "Fused": list(_grouped(report.fused)),
        "Skipped": list(_grouped(report.skipped)),
        "Quantized on their own": list(_grouped(report.plain)),
        "Not quantized": [
            f"{count:3} x {text}"
            for text, count in Counter(f"{_any_layer(name)}: {reason}" for name, reason in left.items()).items()
        ],
        "Backends passed over": list(dict.fromkeys(f"  {why}" for g in report.gemms for why in g.buckets.passed_over)),
    }
    for title, lines in sections.items():
        if lines:
            print(f"\n{title}:", *lines, sep="\n")
    print(f"\n{report.summary()}")
    return int(fusion.options.strict and not report.fused)
