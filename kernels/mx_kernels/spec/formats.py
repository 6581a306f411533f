"""The element formats, scale rules and scale layouts, as data and index formulas."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

BLOCK = 32
"""Consecutive values along K that share one E8M0 scale."""
NAN_SCALE = 255
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    per_byte: int
    largest: float
    max_exponent: int
    mantissa_bits: int
    block: int = BLOCK


MXFP8 = Format("mxfp8", torch.float8_e4m3fn, per_byte=1, largest=448.0, max_exponent=8, mantissa_bits=3)
MXFP4 = Format("mxfp4", torch.uint8, per_byte=2, largest=6.0, max_exponent=2, mantissa_bits=1)
FORMATS = {format.name: format for format in (MXFP8, MXFP4)}
NVFP4 = Format("nvfp4", torch.uint8, per_byte=2, largest=6.0, max_exponent=2, mantissa_bits=1, block=16)
"""For weights only. ``spec.nvfp4`` describes its scales."""
WEIGHT_FORMATS = {**FORMATS, NVFP4.name: NVFP4}
"""Those to which a weight can be quantized."""
FP8 = replace(MXFP8, name="fp8")
FP8_BLOCK = replace(MXFP8, name="fp8_block", block=128)
"""For weights only, and both are "fp8" to a user. ``spec.fp8`` describes their scales."""
FP8_FORMATS = {format.name: format for format in (FP8, FP8_BLOCK)}
GEMM_FORMATS = {**WEIGHT_FORMATS, **FP8_FORMATS}
"""Those that a prepared weight can have."""
EXPERT_FORMATS = tuple(f"{name}-experts" for name in GEMM_FORMATS)
"""What dispatch and tuning tables call the weights of a mixture-of-experts layer."""
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

ROUNDINGS = ("rceil", "floor", "even", "ceil")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
LAYOUTS = ("row_major", "swizzle_128x4", "swizzle_8x4", "aiter_shuffle")

FOLDED = "sm90_folded"
"""Hopper's private layout, in which the block scales are multiplied into e4m3 elements.

An activation is an e4m3 payload ``[..., K]`` in either format, with one float32 power of two for each ``SEGMENT``
columns of a row. It is folded for one weight: each column is first multiplied by that weight's *shift* for it, a byte b
that stands for ``2 ** (b - 127)``, or for zero if it is 0. ``hopper.folding`` describes the weight's form.
"""
SEGMENT = 4096
NO_SHIFT = 127
MOST_TARGETS = 4
"""The weights for which one call can fold an activation."""
MIXED = "sm90_mixed"
"""Folded experts among which some are kept exact, since they fold badly. ``hopper.experts`` describes it."""


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument}={value!r} is not one of {', '.join(choices)}")


def get_format(name: str, argument: str = "format") -> Format:
    if name in (NVFP4.name, FP8.name):
        raise ValueError(f"{argument}={name!r} is not one of {', '.join(FORMATS)}; it is a format for weights only")
    check_choice(argument, name, FORMATS)
    return FORMATS[name]


def weight_format(name: str, argument: str = "weights") -> Format:
    check_choice(argument, name, WEIGHT_FORMATS)
    return WEIGHT_FORMATS[name]


def gemm_format(name: str, argument: str = "weights") -> Format:
    check_choice(argument, name, GEMM_FORMATS)
    return GEMM_FORMATS[name]


def format_of(payload: torch.Tensor, argument: str = "payload") -> Format:
    for format in FORMATS.values():
        if payload.dtype == format.dtype:
            return format
    raise TypeError(
        f"{argument} has dtype {payload.dtype}; expected torch.float8_e4m3fn (mxfp8) or torch.uint8 (mxfp4)"
    )


def scale_bytes_of(scales: torch.Tensor) -> torch.Tensor:
    """Scales as this package holds them, in uint8, where torchao and PyTorch use float8_e8m0fnu."""
    return scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales


def scale_carry(format: Format, rounding: str) -> int:
    """The number that, added to the float32 bits of a block's maximum, carries when the rule raises the scale.

    Every rule is then ``clamp(((bits + carry) >> 23) - format.max_exponent, 0, 254)``.
    """
    one = 1 << 23
    largest_fraction = int(format.largest / 2**format.max_exponent * one) - one
    return {
        "floor": 0,
        "even": one >> (format.mantissa_bits + 1),
        "rceil": one - 1 - largest_fraction,
        "ceil": one - 1,
    }[rounding]


def ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


SCALE_PADDING = {"row_major": (1, 1), "swizzle_128x4": (128, 4), "swizzle_8x4": (8, 4), "aiter_shuffle": (256, 8)}
"""The multiples to which each layout pads its rows and its block columns."""


def scale_shape(layout: str, leading: Sequence[int], k: int) -> tuple[int, ...]:
    """The shape of the scales of a ``[*leading, k]`` tensor. Sizes may be symbolic."""
    if layout == FOLDED:
        return (*leading, ceil_div(k, SEGMENT))
    if layout == "row_major":
        return (*leading, k // BLOCK)
    rows = 1
    for size in leading:
        rows *= size
    row_step, column_step = SCALE_PADDING[layout]
    rows, columns = round_up(rows, row_step), round_up(k // BLOCK, column_step)
    return (rows, columns) if layout == "aiter_shuffle" else (rows * columns,)


def scale_dtype(layout: str) -> torch.dtype:
    return torch.float32 if layout == FOLDED else torch.uint8


def payload_format(format: Format, layout: str) -> Format:
    """How the elements of ``format`` are stored in ``layout``."""
    return MXFP8 if layout == FOLDED else format


def empty_quantized(
    x: torch.Tensor, format: Format, layout: str, targets: int = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Uninitialised, contiguous payload and scales for the values ``x``. Those for several targets are stacked."""
    *leading, k = (targets, *x.shape) if targets > 1 else x.shape
    stored = payload_format(format, layout)
    if format == NVFP4:
        return x.new_empty((*leading, k // 2), dtype=format.dtype), x.new_empty(
            (*leading, k // format.block), dtype=MXFP8.dtype
        )
    return (
        x.new_empty((*leading, k // stored.per_byte), dtype=stored.dtype),
        x.new_empty(scale_shape(layout, leading, k), dtype=scale_dtype(layout)),
    )


def scale_offsets(layout: str, rows: int, columns: int, device: torch.device | str = "cpu") -> torch.Tensor:
    """The byte offset of the scale of each (row, block column), as ``[rows, columns]``."""
    r = torch.arange(rows, device=device)[:, None]
    c = torch.arange(columns, device=device)
    width = round_up(columns, SCALE_PADDING[layout][1])
    if layout == "swizzle_128x4":
        return r // 128 * 128 * width + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    if layout == "swizzle_8x4":
        return r // 8 * 8 * width + c // 4 * 32 + r % 8 * 4 + c % 4
    if layout == "aiter_shuffle":
        return r // 32 * 32 * width + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    return r * width + c
