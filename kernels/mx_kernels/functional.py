"""The public functions, which put keyword arguments and prepared weights in the operators' terms."""

import torch
from torch import Tensor

from mx_kernels import checks, formats, ops
from mx_kernels.weights import Weight


def quantize(x: Tensor, format: str, rounding: str = "rceil", layout: str = "row_major") -> tuple[Tensor, Tensor]:
    """Quantizes ``[..., K]`` in blocks of 32 along K, and returns the payload and its E8M0 scales."""
    return ops.quantize(x, format, rounding, layout)


def act_mul_and_quant(
    x: Tensor, format: str, activation: str = "silu", rounding: str = "rceil", layout: str = "row_major"
) -> tuple[Tensor, Tensor]:
    """Quantizes ``act(gate) * up`` in one kernel, where ``x`` is ``[..., 2K]`` with the gate first."""
    if x.dim() == 0 or x.shape[-1] % 2:
        raise ValueError(f"x has shape {list(x.shape)}; its last axis holds gate and up, so it must be even")
    k = x.shape[-1] // 2
    return ops.act_mul_and_quant(x[..., :k], x[..., k:], format, rounding, layout, activation)


def dequantize(
    payload: Tensor, scales: Tensor, format: str, layout: str = "row_major", dtype: torch.dtype = torch.float32
) -> Tensor:
    """The values that a payload and its scales stand for."""
    checks.payload_dtype(payload, formats.payload_format(formats.get_format(format), layout).name)
    return ops.dequantize(payload, scales, layout, dtype)


def gemm(
    payload: Tensor,
    scales: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    layout: str = "row_major",
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """``x @ weight.T + bias`` for the MX activation ``x``, whose scales are in ``layout``."""
    if not isinstance(weight, Weight):
        raise TypeError(f"weight is a {type(weight).__name__}; pass the result of mx_kernels.prepare_weight")
    if (k := checks.width("payload", payload, formats.format_of(payload).per_byte)) != weight.k:
        raise ValueError(f"payload has K={k}, but weight has K={weight.k}")
    return ops.gemm(
        payload, scales, weight.data, weight.scales, bias, layout, weight.layout, out_dtype, "auto", weight.options
    )
