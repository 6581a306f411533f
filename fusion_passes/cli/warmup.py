"""Build the kernels that a model needs, ahead of its first start. With --arch this needs no GPU."""

import argparse
import os
from typing import Any

import torch
from tqdm import tqdm

from fusion_passes.catalog import expert_layers, families
from fusion_passes.catalog.projections import Linear
from fusion_passes.cli import arguments, workload
from mx_kernels.build import jit, machine
from mx_kernels.plan import options
from mx_kernels.spec import formats

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser, with_experts=True)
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


def _after(layer: Linear, config: Any) -> list[Any]:
    """What may come before a projection. For a bare shape that is anything."""
    if layer.after == "any":
        return ["norm", *((name, None, 1.0, 0.0) for name in formats.ACTIVATIONS)]
    if layer.after == "act":
        return [gating] if (gating := families.gating(config)) else []
    return [layer.after] if layer.after else []


def _dtype(config: Any) -> str:
    stated = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)
    return "float16" if stated == "float16" else "bfloat16"


def _nothing_to_build(cause: str, settings: options.Options) -> None:
    """In strict mode that is an error, so that an image is not built around an empty cache."""
    if settings.strict:
        raise RuntimeError(f"strict mode: {cause}, so there is nothing to build")
    print(f"{cause}, so there is nothing to build")


def run(args: argparse.Namespace) -> None:
    arch, settings = _arch(args.arch), options.resolve(activations=args.activations)
    work = workload.from_arguments(args, arch, settings)
    config = work.model and work.model.config
    if not work.formats:
        return _nothing_to_build("The quantization_config has no FP8, MXFP8, MXFP4 or NVFP4 layer", settings)
    if not (work.dense or work.experts):
        return _nothing_to_build("No layer of a known shape would run on our kernels", settings)
    if settings.strict and (first := next(iter(work.fallbacks), None)):
        raise RuntimeError(f"strict mode: {first.name} would keep vLLM's kernel, since {first.refusal}")

    from mx_kernels.tools import warmup  # It imports Triton, which the other commands can do without.

    kernels = warmup.Kernels(
        arch, _DTYPES[dtype := args.dtype or _dtype(config)], settings, shares_inputs=args.unmerged
    )
    kinds = ((weights, each.shape, tuple(_after(each, config))) for weights, each in work.dense if each.shape)
    for weights, (n, k), after in dict.fromkeys(kinds):
        kernels.add(weights, n, k, after)
    for weights in work.experts:
        ranks = args.tp * args.dp, args.expert_parallel
        for layer in expert_layers.layers(config, *ranks, weights, arch, kernels.dtype, settings):
            delivered = [layer, *(expert_layers.as_delivered(layer) if args.dp > 1 else ())]
            for form in dict.fromkeys(form for each in delivered for form in kernels.forms(each)):
                kernels.add_experts(form)
    if work.model and work.model.merged and (work.dense or work.experts):
        kernels.add_rotary()
        if work.experts:
            kernels.add_top_k()
            kernels.add_router(expert_layers.hidden(config))
        kernels.add_projections(expert_layers.hidden(config))
    total, jobs = len(kernels.needed), args.jobs or len(os.sched_getaffinity(0))
    print(f"{total} kernels for {' and '.join(work.formats)} weights, in {dtype}, on {arch}", flush=True)
    for _ in tqdm(kernels.build(jobs), total=total, unit="kernel"):
        pass
    print(f"They are in {jit.cache_dir(settings.cache_dir)}")
    for vendor in sorted(kernels.left_to):
        print(f"{vendor} builds its own GEMMs, at the first start on the GPU")
