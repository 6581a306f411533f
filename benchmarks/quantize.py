"""Times act_mul_and_quant against a copy, Inductor's own fusion and AITER's kernel, under CUDA-graph replay.

Run it from the repository's root: python -m benchmarks.quantize [--aiter CHECKOUT]
"""

import argparse
import functools
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mx_kernels as mx
from benchmarks import arguments
from benchmarks.mlp_report import markdown
from mx_kernels.spec import formats, reference
from mx_kernels.spec.formats import BLOCK, FOLDED, MXFP8
from mx_kernels.tools import timing

Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]
MAX_ERROR = {"mxfp8": 0.04, "mxfp4": 0.2}
"""A little over the formats' own error on this data."""


def plain_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """What a user would write for Inductor to fuse."""
    values = reference.blocks(reference.act_mul(*x.chunk(2, -1)).float())
    exponents = (values.abs().amax(-1, keepdim=True) / MXFP8.largest).log2().ceil().clamp(-127, 127)
    return (values * torch.exp2(-exponents)).to(MXFP8.dtype).flatten(-2), (exponents[..., 0] + 127).to(torch.uint8)


def aiter_mxfp4(checkout: Path) -> Quantizer:
    """The body of AITER's kernel, with the tiles that its launcher picks for K above 1024."""
    os.environ["AITER_TRITON_ONLY"] = "1"
    sys.path.insert(0, str(checkout))
    with torch._dynamo.config.patch(ignore_logger_methods=set()):  # undoes AITER's setting, which Dynamo cannot log
        module = importlib.import_module("aiter.ops.triton._triton_kernels.activation")
    kernel = module._act_mul_and_dynamic_mxfp4_quant_kernel

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        m, k = x.shape[0], x.shape[1] // 2
        outputs = formats.empty_quantized(x[:, :k], formats.MXFP4, "row_major")
        rows, columns = (min(8, 1 << (m - 1).bit_length()), 128) if m <= 32 else (16, 256)
        tiles = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": columns, "NUM_ITER": 1, "NUM_STAGES": 1}
        scales = {"MXFP4_QUANT_BLOCK_SIZE": BLOCK, "SCALING_MODE": 0, "SHUFFLE": False, "scaleM_pad": 1}
        scales |= {"scaleN": k // BLOCK, "scaleN_pad": k // BLOCK}
        strides = [stride for each in (x, *outputs) for stride in each.stride()]
        launch = kernel[formats.ceil_div(m, rows), formats.ceil_div(k, columns)]
        warps = 1 if rows < 4 else 4
        launch(x, *outputs, *strides, m, k, ACTIVATION="silu", **tiles, **scales, num_warps=warps, num_stages=1)
        return outputs

    return run


def contenders(aiter: Path | None) -> dict[str, tuple[Quantizer, str]]:
    """Each quantizer, with the layout that it writes."""
    found: dict[str, tuple[Quantizer, str]] = {
        f"{format} {label}": (functools.partial(mx.act_mul_and_quant, format=format, layout=layout), layout)
        for format in formats.FORMATS
        for label, layout in (("ours, folded", FOLDED), ("ours, row-major", "row_major"))
    }
    found["mxfp8 Inductor"] = torch.compile(plain_mxfp8, dynamic=False), "row_major"
    if aiter:
        found["mxfp4 AITER"] = aiter_mxfp4(aiter), "row_major"
    return found


def measure(quantizers: dict[str, tuple[Quantizer, str]], m: int, k: int) -> dict[str, dict[str, float]]:
    """A small input is in L2, as after the GEMM that wrote it; a large one overflows L2 by itself."""
    x = torch.randn(m, 2 * k, device="cuda", dtype=torch.bfloat16)
    x[:, k:] *= 1024  # On NVIDIA, AITER's kernel stores a negative scale exponent as 0.
    exact = reference.act_mul(*x[-64:].chunk(2, -1)).float()
    calls: dict[str, Callable[[], Any]] = {"copy": functools.partial(torch.empty_like(x).copy_, x)}
    moved = {"copy": 2 * x.nbytes}
    for name, (quantizer, layout) in quantizers.items():
        payload, scales = quantizer(x)
        values = reference.dequantize(payload[-64:], scales[-64:], layout, torch.float32)
        if not (error := ((values - exact).norm() / exact.norm()).item()) < MAX_ERROR[name.split()[0]]:
            raise RuntimeError(f"{name} is wrong at M={m}: relative error {error:.2g}")
        calls[name], moved[name] = functools.partial(quantizer, x), x.nbytes + payload.nbytes + scales.nbytes
    count = 50 if m <= 512 else 5
    times = timing.replay_times([timing.capture([call] * count) for call in calls.values()])
    return {
        name: {"microseconds": time / count, "bandwidth": moved[name] / time / (moved["copy"] / times[0])}
        for name, time in zip(calls, times, strict=True)
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--k", type=arguments.positive, default=14336)
    parser.add_argument("--m", type=arguments.positive, nargs="+", default=[1, 32, 512, 4096, 16384])
    parser.add_argument("--aiter", type=Path, help="a checkout of https://github.com/ROCm/aiter")
    parser.add_argument("--output", type=Path, default=Path("results/quantize.json"))
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    if args.aiter and not (args.aiter / "aiter/ops/triton").is_dir():
        parser.error(f"{args.aiter} is not a checkout of AITER")
    torch._dynamo.config.recompile_limit = len(args.m)
    quantizers = contenders(args.aiter)
    results = {m: measure(quantizers, m, args.k) for m in args.m}
    gpu = torch.cuda.get_device_name()
    rows = [
        [name, *("{microseconds:.1f} ({bandwidth:.0%})".format(**cell[name]) for cell in results.values())]
        for name in ("copy", *quantizers)
    ]
    print(f"{gpu}, K = {args.k}: microseconds, and bandwidth as a share of the copy's.\n")
    print(markdown(["M =", *results], rows))
    if not args.aiter:
        print("\nAITER skipped: no --aiter checkout was named")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps({"gpu": gpu, "k": args.k, "cells": results}, indent=1))


if __name__ == "__main__":
    main()
