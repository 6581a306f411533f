"""Argument checks that the operators and their fakes share. None of them guards on a symbolic row count."""

import math
from collections.abc import Sequence

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import guard_or_false

from mx_kernels.spec import formats
from mx_kernels.spec.formats import BLOCK, FLOAT_DTYPES, FOLDED, LAYOUTS, ROUNDINGS, Format

MAX_K = 1 << 20
MAX_ROWS = (1 << 31) - 1024


def _differ(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    return len(left) != len(right) or any(guard_or_false(a != b) for a, b in zip(left, right, strict=True))


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))


def float_dtype(argument: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{argument} has dtype {dtype}; expected torch.bfloat16, torch.float16 or torch.float32")


def same_device(argument: str, tensor: torch.Tensor, other_argument: str, other: torch.Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{argument} is on device {tensor.device}, but {other_argument} is on {other.device}")


def shape(argument: str, tensor: torch.Tensor, expected: tuple[int, ...]) -> None:
    if _differ(tuple(tensor.shape), expected):
        raise ValueError(f"{argument} has shape {list(tensor.shape)}; expected {list(expected)}")


def alike(argument: str, tensor: torch.Tensor, other_argument: str, other: torch.Tensor) -> None:
    if tensor.dtype != other.dtype:
        raise TypeError(f"{argument} has dtype {tensor.dtype}, but {other_argument} has {other.dtype}")
    same_device(argument, tensor, other_argument, other)
    shape(argument, tensor, tuple(other.shape))


def vector(argument: str, tensor: torch.Tensor, size: int, other_argument: str, other: torch.Tensor) -> None:
    float_dtype(argument, tensor.dtype)
    same_device(argument, tensor, other_argument, other)
    shape(argument, tensor, (size,))


def width(argument: str, tensor: torch.Tensor, per_byte: int = 1) -> int:
    """K, which must be a positive multiple of the block."""
    if tensor.dim() == 0:
        raise ValueError(f"{argument} has shape []; expected [..., K]")
    k = tensor.shape[-1] * per_byte
    if guard_or_false(k % BLOCK != 0) or guard_or_false(k == 0):
        raise ValueError(f"{argument} has K={k}, which is not a positive multiple of {BLOCK}")
    if isinstance(k, int) and k > MAX_K:
        raise ValueError(f"{argument} has K={k}; the limit is {MAX_K}")
    rows = math.prod(tensor.shape[:-1])
    if isinstance(rows, int) and rows > MAX_ROWS:
        raise ValueError(f"{argument} has {rows} rows; the limit is {MAX_ROWS}")
    return k


def widths(given: Sequence[int], n: int) -> Sequence[int]:
    """The rows of each of the projections that a weight joins."""
    if sum(given) != n or min(given) < 1:
        raise ValueError(f"widths={list(given)} are not positive numbers that add up to the weight's {n} rows")
    return given


def per_row(name: str, scales: torch.Tensor, n: int, fused: Sequence[int] | None = None) -> torch.Tensor:
    """The scale of each of ``n`` rows, from one for all, for each row, or for each projection of ``fused`` rows."""
    counts = dict.fromkeys((1, n) if fused is None else (1, len(widths(fused, n)), n))
    if scales.numel() not in counts or any(size != 1 for size in scales.shape[1:]):
        hint = ", or one for each projection with their rows in `widths`" if fused is None else ""
        raise ValueError(
            f"{name} has shape {list(scales.shape)}; expected {' or '.join(map(str, counts))} numbers{hint}"
        )
    flat = scales.flatten()
    parts = zip(flat, fused, strict=True) if fused and len(flat) == len(fused) else [(flat, n)]
    return torch.cat([each.expand(rows) for each, rows in parts])


def layout_name(layout: str, argument: str = "layout") -> None:
    if layout != FOLDED:
        formats.check_choice(argument, layout, LAYOUTS)


def producer(argument: str, x: torch.Tensor, format: str, rounding: str, layout: str) -> Format:
    """Checks what every quantizing operator takes."""
    element = formats.get_format(format)
    formats.check_choice("rounding", rounding, ROUNDINGS)
    layout_name(layout)
    float_dtype(argument, x.dtype)
    width(argument, x)
    return element


def quantized(
    payload: torch.Tensor, scales: torch.Tensor, layout: str, names: tuple[str, str] = ("payload", "scales")
) -> int:
    """Checks that a payload and its scales belong together, and returns K. Swizzled scales may have any shape."""
    layout_name(layout)
    k = width(names[0], payload, formats.format_of(payload, names[0]).per_byte)
    if layout == FOLDED and payload.dtype != formats.MXFP8.dtype:
        raise TypeError(f"{names[0]} has dtype {payload.dtype}; layout {layout} holds torch.float8_e4m3fn")
    if scales.dtype != formats.scale_dtype(layout):
        raise TypeError(f"{names[1]} has dtype {scales.dtype}; expected {formats.scale_dtype(layout)}")
    same_device(names[1], scales, names[0], payload)
    expected = formats.scale_shape(layout, payload.shape[:-1], k)
    exact = layout in (FOLDED, "row_major")
    if _differ(tuple(scales.shape), expected) if exact else guard_or_false(scales.numel() != math.prod(expected)):
        raise ValueError(
            f"{names[1]} has shape {list(scales.shape)}; expected {list(expected)} "
            f"for {names[0]} of shape {list(payload.shape)} in layout {layout}"
        )
    return k


def payload_dtype(payload: torch.Tensor, format: str, argument: str = "payload") -> None:
    if payload.dtype != (expected := formats.gemm_format(format, "format").dtype):
        raise TypeError(f"{argument} has dtype {payload.dtype}; format={format!r} is stored as {expected}")
