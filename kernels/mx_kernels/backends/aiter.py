"""AITER's Triton MXFP4 GEMM for gfx950, which reads row-major scales and takes any N and K."""

import torch
from aiter.ops.triton.gemm_afp4wfp4 import _get_config, gemm_afp4wfp4

from mx_kernels.backends import Launcher, Operands, Problem, Settings
from mx_kernels.spec.formats import BLOCK

LARGEST_WARM_M = 512


def prepare(problem: Problem, options: Settings, device: torch.device, name: str) -> Launcher:
    # AITER's tables change the tiles and the split of K with M, and so the order of a row's sum.
    fixed = None
    if options.batch_invariant:
        fixed = {**_get_config(LARGEST_WARM_M, problem.n, problem.k // 2)[0], "NUM_KSPLIT": 1}

    def launch(call: Operands) -> None:
        gemm_afp4wfp4(call.payload, call.weight, call.scales, call.weight_scales, call.out.dtype, call.out, fixed)
        if call.bias is not None:
            call.out += call.bias

    def zeros(rows: int) -> list[torch.Tensor]:
        return [torch.zeros(rows, problem.k // step, dtype=torch.uint8, device=device) for step in (2, BLOCK)]

    # Its kernels compile on first use, and the tables step at powers of two.
    weight, weight_scales = zeros(problem.n)
    for exponent in range(LARGEST_WARM_M.bit_length()):
        payload, scales = zeros(1 << exponent)
        out = payload.new_empty(len(payload), problem.n, dtype=problem.out_dtype)
        launch(Operands(payload, scales, "row_major", weight, weight_scales, "row_major", None, out))
    return launch
