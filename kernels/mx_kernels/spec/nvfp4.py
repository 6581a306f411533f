"""NVFP4 weights: a value is an e2m1 element, times its block's e4m3 scale, times a float32 global scale.

A payload is uint8 ``[..., N, K / 2]``, as for MXFP4, and its block scales are float8_e4m3fn ``[..., N, K / 16]``. Each
row may have its own global scale, so that projections can be fused with nothing rounded.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mx_kernels.spec import checks, reference
from mx_kernels.spec.formats import MXFP8, NVFP4, empty_quantized

SCALE_DTYPE = torch.float8_e4m3fn
GLOBAL_RANGE = (2.0**-100, 2.0**100)
_LEAST_SCALE = 2.0**-9


def _blocks(x: Tensor) -> Tensor:
    return reference.blocks(x, NVFP4.block)


def check(payload: Tensor, scales: Tensor, names: tuple[str, str] = ("payload", "scales")) -> int:
    """Checks that a payload and its block scales belong together, and returns K."""
    checks.payload_dtype(payload, NVFP4.name, names[0])
    k = checks.width(names[0], payload, NVFP4.per_byte)
    if scales.dtype != SCALE_DTYPE:
        raise TypeError(f"{names[1]} has dtype {scales.dtype}; NVFP4's block scales are {SCALE_DTYPE}")
    checks.same_device(names[1], scales, names[0], payload)
    checks.shape(names[1], scales, (*payload.shape[:-1], k // NVFP4.block))
    codes = scales.view(torch.uint8)
    if checks.has_values(scales) and (bad := (codes > 0x80) | (codes == 0x7F)).any():
        at = bad.nonzero()[0].tolist()
        raise ValueError(f"{names[1]}{at} is {scales[tuple(at)].item()}; a block scale may not be negative or NaN")
    return k


def check_global(name: str, scale: object) -> Tensor:
    """Checks one or more global scales, and returns them in float32."""
    if scale is None:
        raise ValueError(f"{name} is missing; an NVFP4 value is an element times its block scale times a global scale")
    if isinstance(scale, bool) or not isinstance(scale, Tensor | int | float):
        raise TypeError(f"{name} is a {type(scale).__name__}; expected a number or a tensor")
    given = scale if isinstance(scale, Tensor) else torch.tensor(float(scale), dtype=torch.float64, device="cpu")
    if not given.is_floating_point() or given.itemsize == 1:
        raise TypeError(f"{name} has dtype {given.dtype}; expected torch.float32")
    values = given.detach().float()
    if checks.has_values(values) and (bad := ~((values >= GLOBAL_RANGE[0]) & (values <= GLOBAL_RANGE[1]))).any():
        raise ValueError(f"{name} holds {given[bad][0].item()}; a global scale is positive, from 2^-100 to 2^100")
    return values


def row_scales(name: str, scale: object, n: int, widths: Sequence[int] | None = None) -> Tensor:
    """The global scale of each of ``n`` rows, from one for all, for each row, or for each run of ``widths`` rows."""
    return checks.per_row(name, check_global(name, scale), n, widths)


def global_scale_for(weights: Iterable[tuple[str, Tensor]]) -> Tensor:
    """One scale for some named weights, under which their largest block gets the largest block scale.

    It is a reciprocal, so it comes back exactly from a checkpoint that stores reciprocals.
    """
    sizes = []
    for name, weight in weights:
        checks.float_dtype(name, weight.dtype)
        sizes.append(torch.stack(weight.detach().aminmax()).abs().amax().float())
        if checks.has_values(weight) and not sizes[-1].isfinite():
            raise ValueError(f"{name} holds NaN or Inf")
    largest, limit = torch.stack([each.to(sizes[0].device) for each in sizes]).amax(), MXFP8.largest * NVFP4.largest
    return torch.where(largest > 0, limit / largest, 1).reciprocal().clamp(*GLOBAL_RANGE)


def quantize(x: Tensor, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """A weight's payload, block scales and global scale. Scales and elements round to nearest, and saturate."""
    overall = global_scale_for([("weight", x)]) if global_scale is None else global_scale.to(x.device)
    if not checks.has_values(x):
        return *empty_quantized(x, NVFP4, "row_major"), overall

    def rows(x: Tensor) -> reference.Quantized:
        values = _blocks(x.float().contiguous())
        wanted = values.abs().amax(-1) / NVFP4.largest / overall
        scales = reference.encode(wanted.clamp(min=_LEAST_SCALE), MXFP8)
        return reference.encode((values / (scales.float() * overall)[..., None]).flatten(-2), NVFP4), scales

    payload, scales = reference.by_rows(rows, x)
    return payload, scales, overall


def scaled(payload: Tensor, scales: Tensor) -> Tensor:
    """Each element times its block scale, which float32 and bfloat16 both hold exactly."""
    return (_blocks(reference.decode(payload)) * scales.float()[..., None]).flatten(-2)


def dequantize(payload: Tensor, scales: Tensor, global_scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """``global_scales`` broadcasts to ``[..., N]``. The result is exact in float64."""

    def rows(payload: Tensor, scales: Tensor, overall: Tensor) -> tuple[Tensor]:
        return ((scaled(payload, scales).to(torch.promote_types(dtype, torch.float32)) * overall).to(dtype),)

    return reference.by_rows(rows, payload, scales, global_scales.expand(payload.shape[:-1])[..., None])[0]


def rounded(payload: Tensor, scales: Tensor, global_scales: Tensor) -> Tensor:
    """The float64 operands of Hopper's FP8 GEMMs: each element times its block scale, rounded to e4m3's four bits."""
    bits = scaled(payload, scales).view(torch.int32)
    nearest = bits + 0x7FFFF + (bits >> 20 & 1) & -0x100000
    return nearest.view(torch.float32).double() * global_scales[..., None]


def joined_size(n: int, k: int) -> int:
    return n * (k // NVFP4.per_byte + k // NVFP4.block)


def join(payload: Tensor, scales: Tensor) -> Tensor:
    """The prepared row-major form, in which a weight is one run of bytes: its payload, and then its block scales."""
    return torch.cat([payload.flatten(-2), scales.view(torch.uint8).flatten(-2)], -1)


def prepared(payload: Tensor, scales: Tensor, global_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors of that form, with no checks. Each of the ``[..., P]`` global scales covers N / P rows."""
    overall = torch.atleast_1d(global_scales)
    return join(payload, scales), overall.repeat_interleave(payload.shape[-2] // overall.shape[-1], -1)


def split(data: Tensor, n: int, k: int) -> reference.Quantized:
    """Views of what ``join`` was given."""
    size = n * k // NVFP4.per_byte
    return data[..., :size].unflatten(-1, (n, -1)), data[..., size:].unflatten(-1, (n, -1)).view(SCALE_DTYPE)
