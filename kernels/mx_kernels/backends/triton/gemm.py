"""The portable GEMM as a backend. It reads every layout, and its tiles follow from the shape alone."""

from typing import NamedTuple

import torch

from mx_kernels.backends import Launcher, Operands, Problem, Settings
from mx_kernels.backends.triton import gemm_kernels, launch
from mx_kernels.backends.triton.launch import TYPES, Variant
from mx_kernels.spec import formats
from mx_kernels.spec.formats import BLOCK, ceil_div

_DECODE_BLOCKS, _SUM_TILE = 32, 512
_ENOUGH_PROGRAMS = 256


class Tiling(NamedTuple):
    most_rows: int
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1


def tilings(problem: Problem, batch_invariant: bool) -> list[Tiling]:
    """In order of M; the last takes any M."""
    if batch_invariant:
        return [Tiling(0, 64, 64, 128, 4, 2)]
    splits = 1
    while splits < 8 and splits * ceil_div(problem.n, 64) < _ENOUGH_PROGRAMS and problem.k >= 2048 * splits:
        splits *= 2
    stages = 3 if problem.arch.startswith("sm_") else 2
    if problem.weights == formats.FP8_BLOCK.name:  # A step has one scale, and its product waits beside the total.
        narrow = [Tiling(most, m, 64, 128, 4, stages, splits) for most, m in ((16, 16), (256, 64))]
        return [*narrow, Tiling(0, 128, 128, 128, 8, 2)]
    return [
        Tiling(16, 16, 64, 256, 4, stages, splits),
        Tiling(256, 64, 64, 128, 4, stages, splits),
        Tiling(0, 256, 128, 64, 8, stages) if problem.arch == "sm_90" else Tiling(0, 128, 128, 64, 8, stages),
    ]


def _multiplier(problem: Problem, tiling: Tiling) -> Variant:
    signature = (
        "*fp32:16" if tiling.splits > 1 else f"*{TYPES[problem.out_dtype]}:16",
        "*bf16:16",
        "*u8:16",
        f"*{TYPES[formats.scale_dtype(problem.weight_layout)]}:16"
        if problem.weights in formats.FORMATS
        else "*fp32:16",
        "*u8",
        "i32",
        "i32",
        "i32" if problem.n % 16 else "i32:16",
        "i32" if problem.k // BLOCK % 16 else "i32:16",
    )
    constants = (tiling.m, tiling.n, tiling.k // BLOCK, problem.weights, problem.weight_layout)
    return Variant(gemm_kernels.mx_gemm, signature, constants, tiling.warps, tiling.stages)


def _adder(problem: Problem, splits: int) -> Variant:
    signature = (f"*{TYPES[problem.out_dtype]}:16", "*fp32:16", "i32")
    return Variant(gemm_kernels.mx_sum_splits, signature, (splits, _SUM_TILE), 4)


def _decoder(problem: Problem) -> Variant:
    signature = ("*bf16:16", "*u8:16", "*u8", "i32", "i32")
    return Variant(gemm_kernels.mx_decode, signature, (problem.activations, _DECODE_BLOCKS), 4)


def variants(problem: Problem, options: Settings) -> list[Variant]:
    """Every kernel that a problem launches."""
    chosen = tilings(problem, options.batch_invariant)
    adders = [_adder(problem, each.splits) for each in chosen if each.splits > 1]
    return [_decoder(problem), *(_multiplier(problem, each) for each in chosen), *adders]


def prepare(problem: Problem, options: Settings, device: torch.device, name: str) -> Launcher:
    n, k, blocks = problem.n, problem.k, problem.k // BLOCK
    loaded = {each: launch.load(each, device) for each in variants(problem, options)}
    decode = loaded[_decoder(problem)]
    plans = [
        (each, loaded[_multiplier(problem, each)], loaded.get(_adder(problem, each.splits)))
        for each in tilings(problem, options.batch_invariant)
    ]

    def run(call: Operands) -> None:
        out, m = call.out, call.out.shape[0]
        tiling, multiply, add = next((plan for plan in plans if m <= plan[0].most_rows), plans[-1])
        x = out.new_empty((m, k), dtype=torch.bfloat16)
        layout = gemm_kernels.LAYOUTS.index(call.layout)
        decode((m, ceil_div(blocks, _DECODE_BLOCKS), 1), x, call.payload, call.scales, blocks, layout)

        parts = out if add is None else out.new_empty((tiling.splits, m, n), dtype=torch.float32)
        bias = (x, -1) if call.bias is None else (call.bias, formats.FLOAT_DTYPES.index(call.bias.dtype))
        grid = (ceil_div(m, tiling.m) * ceil_div(n, tiling.n), tiling.splits, 1)
        multiply(grid, parts, x, call.weight, call.weight_scales, *bias, m, n, blocks)
        if add is not None:
            add((ceil_div(m * n, _SUM_TILE), 1, 1), out, parts, m * n)

    return run
