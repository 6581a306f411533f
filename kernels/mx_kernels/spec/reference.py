"""The specification of every operator, in plain PyTorch. It is also the CPU backend."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake

from mx_kernels.spec.formats import (
    BLOCK,
    E2M1_VALUES,
    FOLDED,
    MXFP8,
    NAN_SCALE,
    SEGMENT,
    Format,
    format_of,
    round_up,
    scale_carry,
    scale_offsets,
    scale_shape,
)

Quantized = tuple[torch.Tensor, torch.Tensor]
_PIECE = 1 << 18


def power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """``2 ** exponent`` in float32, exactly, for integers from -127 to 127."""
    return ((exponent.int() + 127) << 23).clamp(min=1 << 22).view(torch.float32)


def decode_scales(scales: torch.Tensor) -> torch.Tensor:
    return torch.where(scales == NAN_SCALE, math.nan, power_of_two(scales.int() - 127))


def scale_bytes(amax: torch.Tensor, format: Format, rounding: str) -> torch.Tensor:
    """The E8M0 scale of each float32 maximum, as int32."""
    finite = amax.isfinite()
    bits = torch.where(finite, amax, 0).view(torch.int32)
    scales = ((bits + scale_carry(format, rounding)) >> 23) - format.max_exponent
    return torch.where(finite, scales.clamp(0, 254), NAN_SCALE)


def encode(values: torch.Tensor, format: Format) -> torch.Tensor:
    """Rounds float32 values to the format's elements: to nearest even, saturating."""
    if format == MXFP8:
        return values.clamp(-format.largest, format.largest).to(format.dtype)
    size = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for code in range(1, len(E2M1_VALUES)):
        midpoint = (E2M1_VALUES[code - 1] + E2M1_VALUES[code]) / 2
        codes += size > midpoint if code % 2 else size >= midpoint
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(payload: torch.Tensor) -> torch.Tensor:
    return torch.stack([payload & 15, payload >> 4], dim=-1).flatten(-2)


def decode(payload: torch.Tensor) -> torch.Tensor:
    """A payload's elements in float32, without their scales."""
    if format_of(payload) == MXFP8:
        return payload.float()
    values = torch.tensor(E2M1_VALUES, dtype=torch.float32, device=payload.device)
    codes = unpack_nibbles(payload)
    return torch.cat([values, -values]).index_select(0, codes.flatten().int()).view(codes.shape)


def blocks(x: torch.Tensor, size: int = BLOCK) -> torch.Tensor:
    return x.unflatten(-1, (x.shape[-1] // size, size))


def arrange_scales(scales: torch.Tensor, layout: str) -> torch.Tensor:
    """Row-major scales in ``layout``, with zeros as padding."""
    if layout == "row_major":
        return scales.contiguous()
    *leading, columns = scales.shape
    rows = math.prod(leading)
    arranged = scales.new_zeros(scale_shape(layout, leading, columns * BLOCK))
    arranged.view(-1)[scale_offsets(layout, rows, columns, scales.device)] = scales.reshape(rows, columns)
    return arranged


def row_major_scales(payload: torch.Tensor, scales: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "row_major":
        return scales
    *leading, width = payload.shape
    columns = width * format_of(payload).per_byte // BLOCK
    offsets = scale_offsets(layout, math.prod(leading), columns, scales.device)
    return scales.reshape(-1)[offsets].view(*leading, columns)


def shift_factors(shifts: torch.Tensor) -> torch.Tensor:
    """What an activation's columns are multiplied by before they are folded, in float32."""
    return (shifts.int() << 23).view(torch.float32)


def fold(payload: torch.Tensor, scales: torch.Tensor, layout: str, shifts: torch.Tensor | None = None) -> Quantized:
    """Folds an MX activation for a weight with these ``shifts``. A segment's unit is the least that holds its values.

    The values are halved on the way, since MX can round one up to 2^128.
    """
    k = payload.shape[-1] * format_of(payload).per_byte
    sizes = decode_scales(row_major_scales(payload, scales, layout))
    halves = (blocks(decode(payload)) * (sizes / 2)[..., None]).flatten(-2)
    halves = halves if shifts is None else halves * shift_factors(shifts)
    largest = blocks(F.pad(halves.abs(), (0, round_up(k, SEGMENT) - k)), SEGMENT).amax(-1)
    units = (scale_bytes(largest, MXFP8, "rceil") + 1).clamp(max=NAN_SCALE)
    per_column = units.repeat_interleave(SEGMENT, -1)[..., :k]
    elements = torch.where(per_column == NAN_SCALE, 0, halves * power_of_two(128 - per_column))
    return encode(elements, MXFP8), decode_scales(units)


def by_rows(function: Callable[..., tuple[torch.Tensor, ...]], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A function that treats each row alone, applied a few rows at a time so that its temporaries stay small."""
    first = inputs[0]
    if torch.compiler.is_compiling() or is_fake(first) or first.is_meta or first.dim() < 2 or first.numel() <= _PIECE:
        return function(*inputs)
    if len(first) == 1:
        return tuple(each[None] for each in by_rows(function, *(each[0] for each in inputs)))
    outputs: list[torch.Tensor] = []
    step = max(1, (_PIECE if first.is_cpu else 64 * _PIECE) // first[0].numel())
    for start in range(0, len(first), step):
        pieces = [each[start : start + step] for each in inputs]
        results = by_rows(function, *pieces) if step == 1 else function(*pieces)
        outputs = outputs or [each.new_empty(len(first), *each.shape[1:]) for each in results]
        for output, result in zip(outputs, results, strict=True):
            output[start : start + step] = result
    return tuple(outputs)


def quantize(
    x: torch.Tensor, format: Format, rounding: str, layout: str, shifts: torch.Tensor | None = None
) -> Quantized:
    """A block that holds NaN or Inf gets scale byte 255 and a payload of zeros; folded, its segment does."""
    if layout == FOLDED:
        payload, scales = by_rows(lambda rows: fold(*_quantize(rows, format, rounding), "row_major", shifts), x)
        return payload, scales
    payload, scales = by_rows(lambda rows: _quantize(rows, format, rounding), x)
    return payload, arrange_scales(scales, layout)


def _quantize(x: torch.Tensor, format: Format, rounding: str) -> Quantized:
    values = blocks(x.float().contiguous())
    scales = scale_bytes(values.abs().amax(-1), format, rounding)
    scaled = values * power_of_two(127 - scales.clamp(max=254))[..., None]
    payload = encode(torch.where((scales == NAN_SCALE)[..., None], 0, scaled).flatten(-2), format)
    return payload, scales.to(torch.uint8)


def dequantize(payload: torch.Tensor, scales: torch.Tensor, layout: str, dtype: torch.dtype) -> torch.Tensor:
    def values(payload: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor]:
        elements = decode(payload).to(torch.promote_types(dtype, torch.float32))
        if layout == FOLDED:
            scaled = elements * scales.repeat_interleave(SEGMENT, -1)[..., : payload.shape[-1]]
        else:
            scaled = (blocks(elements) * decode_scales(scales)[..., None]).flatten(-2)
        return (scaled.to(dtype).contiguous(),)

    return by_rows(values, payload, scales if layout == FOLDED else row_major_scales(payload, scales, layout))[0]


def act_mul(
    gate: torch.Tensor,
    up: torch.Tensor,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> torch.Tensor:
    """``act(min(gate, limit)) * (clamp(up, -limit, limit) + beta)``, rounded once; silu is ``g * sigmoid(alpha g)``."""
    g, u = gate.float(), up.float()
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    if activation != "silu":
        g = F.gelu(g, approximate="tanh" if activation == "gelu_tanh" else "none")
    else:
        g = F.silu(g) if alpha == 1 else g * torch.sigmoid(alpha * g)
    return (g * (u + beta if beta else u)).to(gate.dtype)


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of ``x + residual`` times ``weight``, and that sum. Both are computed in float32 and rounded once."""
    total = x.float() if residual is None else x.float() + residual.float()
    normed = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight.float()
    return normed.to(x.dtype), total.to(x.dtype).contiguous()


def gemm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
    """The product of dequantized operands, rounded once."""
    return F.linear(x, weight, None if bias is None else bias.to(x.dtype)).to(out_dtype)
