"""The reference GEMM as a backend. It reads every layout."""

import torch

from mx_kernels.backends import Launcher, Operands, Problem, Settings
from mx_kernels.backends.hopper import folding
from mx_kernels.spec import reference
from mx_kernels.spec.formats import FOLDED


def _launch(call: Operands) -> None:
    x = reference.dequantize(call.payload, call.scales, call.layout, torch.float64)
    if call.weight_layout == FOLDED:
        elements = folding.folded_elements(call.weight, call.out.shape[1], x.shape[1])
        weight = elements.double() * call.weight_scales[:, None]
    else:
        weight = reference.dequantize(call.weight, call.weight_scales, call.weight_layout, torch.float64)
    call.out.copy_(reference.gemm(x, weight, call.bias, call.out.dtype))


def prepare(problem: Problem, options: Settings, device: torch.device, name: str) -> Launcher:
    return _launch
