"""The public functions, which put keyword arguments and prepared weights in the operators' terms."""

import torch
from torch import Tensor

from mx_kernels import ops
from mx_kernels.ops.weights import Weight
from mx_kernels.spec import checks, formats, nvfp4

Stored = tuple[Tensor, ...]
"""A weight as a checkpoint has it: the payload, its row-major block scales, and for NVFP4 the global scale."""


def quantize(x: Tensor, format: str, rounding: str = "rceil", layout: str = "row_major") -> tuple[Tensor, Tensor]:
    """Quantizes ``[..., K]`` in blocks of 32 along K, and returns the payload and its E8M0 scales."""
    return ops.quantize(x, format, rounding, layout, [])  # Compiled code would dispatch a call that left one out.


def act_mul_and_quant(
    x: Tensor,
    format: str,
    activation: str = "silu",
    rounding: str = "rceil",
    layout: str = "row_major",
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantizes ``act(gate) * (up + beta)`` in one kernel, where ``x`` is ``[..., 2K]`` with the gate first.

    ``activation`` is "silu", which is ``gate * sigmoid(alpha * gate)``, "gelu" or "gelu_tanh". ``limit`` first clamps
    the gate from above and up from both sides. With ``interleaved``, gate and up alternate along the last axis.
    gpt-oss's SwiGLU is ``limit=7.0, alpha=1.702, beta=1.0, interleaved=True``.
    """
    checks.float_dtype("x", x.dtype)
    if x.dim() == 0 or x.shape[-1] % 2:
        raise ValueError(f"x has shape {list(x.shape)}; its last axis holds gate and up, so it must be even")
    k = x.shape[-1] // 2
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :k], x[..., k:])
    checks.width("each half of x", gate)
    return ops.act_mul_and_quant(gate, up, format, rounding, layout, activation, limit, alpha, beta, [])


def dequantize(
    payload: Tensor, scales: Tensor, format: str, layout: str = "row_major", dtype: torch.dtype = torch.float32
) -> Tensor:
    """The values that a payload and its scales stand for."""
    checks.payload_dtype(payload, formats.payload_format(formats.get_format(format), layout).name)
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise TypeError(f"dtype={dtype} is not a floating-point type of 16 bits or more")
    return ops.dequantize(payload, formats.scale_bytes_of(scales), layout, dtype)


def quantize_weight(weight: Tensor, format: str, rounding: str = "rceil", global_scale: Tensor | None = None) -> Stored:
    """An ``[N, K]`` weight in any weight format. ``rounding`` is for MX, and ``global_scale`` for NVFP4."""
    if formats.weight_format(format) == formats.NVFP4:
        return nvfp4.quantize(weight, global_scale)
    return ops.quantize(weight, format, rounding, "row_major")


def dequantize_stored(stored: Stored, dtype: torch.dtype) -> Tensor:
    if len(stored) == 2:
        return ops.dequantize(*stored, "row_major", dtype)
    return nvfp4.dequantize(stored[0], stored[1], stored[2], dtype)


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
    if weight.layout == formats.FOLDED:  # A folded activation from ``quantize`` lacks this weight's shifts.
        formats.check_choice("layout", layout, formats.LAYOUTS)
    scales = formats.scale_bytes_of(scales)
    tensors = payload, scales, weight.data, weight.scales, bias
    return ops.gemm(*tensors, layout, weight.format, weight.layout, out_dtype, "auto", weight.options)
