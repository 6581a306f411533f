"""Build the kernels that a model needs, ahead of its first start. With --arch this needs no GPU."""

import argparse
import os
from typing import Any

import torch
from tqdm import tqdm

from fusion_passes.cli import arguments, experts, models, projections
from mx_kernels.build import jit, machine
from mx_kernels.plan import options
from mx_kernels.spec import formats

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"], "gelu_tanh"),
}
"""By their names in transformers."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    projections.add_arguments(parser)
    parser.add_argument("--expert-parallel", action="store_true", help="as vLLM's --enable-expert-parallel")
    parser.add_argument("--arch", type=arguments.arch, help="such as sm_90, sm_100 or gfx950; default: this GPU")
    parser.add_argument(
        "--activations", type=arguments.name, choices=list(formats.FORMATS), help="default: the best for the GPU"
    )
    parser.add_argument("--dtype", type=arguments.name, choices=_DTYPES, help="default: the model's, or bfloat16")
    parser.add_argument("--jobs", type=arguments.positive, help="how many to build at once (default: one a core)")


def _arch(named: str | None) -> str:
    if named is None and not torch.cuda.is_available():
        raise RuntimeError("no GPU was found: name the one to build for, as in --arch sm_90")
    if named == "cpu":
        raise ValueError("--arch cpu has no kernels to build: the PyTorch reference runs there")
    return named or machine.device_arch(torch.device("cuda"))


def _after(projection: str, config: Any) -> list[str]:
    """What may come before a projection. For a bare shape that is anything."""
    if projection[0].isdigit():
        return ["norm", *formats.ACTIVATIONS]
    if projection == "down":
        names = (getattr(config, field, None) for field in ("hidden_act", "hidden_activation"))
        return [_ACTIVATIONS[name] for name in names if name in _ACTIVATIONS]
    return [] if projection == "o" or projection.startswith("shared") else ["norm"]


def _runs_experts(config: Any, arch: str, settings: options.Options) -> bool:
    """Otherwise vLLM keeps its own kernel for them."""
    ours = arch == "sm_90" and "moe" not in settings.disable and settings.gemm_backend != "cutedsl"
    return ours and experts.count(config) > 0 and _after("down", config) == ["silu"]


def run(args: argparse.Namespace) -> None:
    arch, settings = _arch(args.arch), options.resolve(activations=args.activations)
    shapes, config = projections.from_arguments(args), args.model and models.load_config(args.model)
    dtype = args.dtype or ("float16" if getattr(config, "dtype", None) == torch.float16 else "bfloat16")

    from mx_kernels.tools import warmup  # It imports Triton, which the other commands can do without.

    kernels = warmup.Kernels(arch, _DTYPES[dtype], settings)
    for weights in args.weights:
        for name, (n, k) in shapes.items():
            kernels.add(weights, n, k, _after(name, config))
        if _runs_experts(config, arch, settings):
            for layer in experts.layers(config, args.tp, args.expert_parallel, weights, arch, kernels.dtype, settings):
                kernels.add_experts(layer)
    total, jobs = len(kernels.needed), args.jobs or len(os.sched_getaffinity(0))
    print(f"{total} kernels for {' and '.join(args.weights)} weights, in {dtype}, on {arch}", flush=True)
    for _ in tqdm(kernels.build(jobs), total=total, unit="kernel"):
        pass
    print(f"They are in {jit.cache_dir(settings.cache_dir)}")
    for vendor in sorted(kernels.left_to):
        print(f"{vendor} builds its own GEMMs, at the first start on the GPU")
