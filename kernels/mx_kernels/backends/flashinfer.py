"""FlashInfer's MX GEMMs for Blackwell, which read both operands' scales in the 128x4 layout."""

import dataclasses
import functools

import flashinfer
import torch
from flashinfer.autotuner import AutoTuner

from mx_kernels.backends import Launcher, Operands, Problem, Settings
from mx_kernels.spec import formats

LAYOUT = "swizzle_128x4"
VENDOR_NAMES = {"cutedsl": "cute-dsl", "cutlass": "cutlass", "cudnn": "cudnn"}
LARGEST_WARM_M = 512


def _multiply(name: str, alpha: torch.Tensor, call: Operands) -> None:
    payload, weight, out = call.payload, call.weight.t(), call.out
    keywords = {"out": out, "out_dtype": out.dtype, "backend": VENDOR_NAMES[name]}
    if payload.dtype == formats.MXFP8.dtype:
        flashinfer.mm_mxfp8(payload, weight, call.scales.view(-1), call.weight_scales.view(-1), **keywords)
    else:
        columns = formats.round_up(payload.shape[1] * 2 // formats.BLOCK, 4)
        scales, weight_scales = call.scales.view(-1, columns), call.weight_scales.view(-1, columns).t()
        flashinfer.mm_fp4(payload, weight, scales, weight_scales, alpha, block_size=32, use_nvfp4=False, **keywords)
    if call.bias is not None:
        out += call.bias


def _first_rows(call: Operands, m: int, k: int) -> Operands:
    """The layout stores whole tiles of 128 rows in order, so the first rows' scales are a prefix."""
    (size,) = formats.scale_shape(LAYOUT, [m], k)
    return dataclasses.replace(call, payload=call.payload[:m], scales=call.scales.view(-1)[:size], out=call.out[:m])


def _zeros(problem: Problem, m: int, device: torch.device) -> Operands:
    def operand(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        like = torch.empty((), device=device).expand(rows, problem.k)
        payload, scales = formats.empty_quantized(like, formats.get_format(problem.weights), LAYOUT)
        return payload.zero_(), scales.zero_()

    out = torch.empty(m, problem.n, dtype=problem.out_dtype, device=device)
    return Operands(*operand(m), LAYOUT, *operand(problem.n), LAYOUT, None, out)


def prepare(problem: Problem, options: Settings, device: torch.device, name: str) -> Launcher:
    alpha = torch.ones(1, dtype=torch.float32, device=device)
    launch, low = functools.partial(_multiply, name, alpha), options.low_m_max or 0

    # FlashInfer compiles on first use, and picks its kernel by the power of two above M.
    largest = min(low, LARGEST_WARM_M) if low and name == "cutedsl" else LARGEST_WARM_M
    zeros = _zeros(problem, largest, device)
    for exponent in range((largest - 1).bit_length() + 1):
        if (m := min(1 << exponent, largest)) > low or name == "cutedsl":
            launch(_first_rows(zeros, m, problem.k))

    def launch_and_tune_low(call: Operands) -> None:
        """An autotuning run is made at the largest M, which alone would never reach the low bucket's backend."""
        if AutoTuner.get().is_tuning_mode:
            _multiply("cutedsl", alpha, _first_rows(call, min(low, call.out.shape[0]), problem.k))
        launch(call)

    return launch_and_tune_low if low and name == "cutlass" else launch
