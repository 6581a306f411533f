"""The reference GEMM as a backend. It reads every layout, and defines what a ``Fused`` problem computes."""

import functools

import torch

from mx_kernels.backends import Fused, Launcher, Operands, Problem, Settings
from mx_kernels.backends.hopper import folding
from mx_kernels.backends.hopper.layout import shifts_of
from mx_kernels.spec import formats, fp8, nvfp4, reference
from mx_kernels.spec.experts import Gating, activate
from mx_kernels.spec.formats import FOLDED, MXFP8, NVFP4


def dequantize_weight(
    data: torch.Tensor, scales: torch.Tensor, format: str, layout: str, k: int, dtype: torch.dtype
) -> torch.Tensor:
    """The ``[N, k]`` values of a prepared weight."""
    if layout == FOLDED:
        wide = torch.promote_types(dtype, torch.float32)
        return folding.values(data, scales, formats.gemm_format(format), k, wide).to(dtype)
    if format in formats.FP8_FORMATS:
        return fp8.values(data, scales, formats.gemm_format(format), dtype)
    if format == NVFP4.name:
        # A mixed layer of experts marks its exact ones by the sign.
        return nvfp4.dequantize(*nvfp4.split(data, scales.shape[0], k), scales.abs(), dtype)
    return reference.dequantize(data, scales, layout, dtype)


def _launch(format: str, gating: Gating | None, rounding: str | None, call: Operands) -> None:
    quantized = call.payload, call.scales
    if rounding:
        shifts = shifts_of(call.weight_scales, call.payload.shape[1])
        quantized = reference.quantize(call.payload, MXFP8, rounding, FOLDED, shifts)
    x = reference.dequantize(*quantized, call.layout, torch.float64)
    held, k = (call.weight, call.weight_scales), x.shape[1]
    if call.weight_layout == FOLDED:
        weight = folding.shifted_values(*held, formats.gemm_format(format), k, torch.float64)
    else:
        weight = dequantize_weight(*held, format, call.weight_layout, k, torch.float64)
    result = reference.gemm(x, weight, call.bias, call.out.dtype)
    call.out.copy_(activate(result, gating) if gating else result)


def prepare(problem: Problem, options: Settings, device: torch.device, name: str) -> Launcher:
    return functools.partial(
        _launch, problem.weights, *((problem.gating, problem.rounding) if isinstance(problem, Fused) else (None, None))
    )
