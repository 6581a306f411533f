"""Launches the producers. A shape's first call builds the kernels for every M."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from mx_kernels.backends import aligned
from mx_kernels.backends.triton import launch, producer_kernels
from mx_kernels.backends.triton.launch import TYPES, Launch, Variant
from mx_kernels.spec import formats
from mx_kernels.spec.formats import BLOCK, FOLDED, SEGMENT, Format, ceil_div, round_up
from mx_kernels.spec.reference import Quantized

FEW_ROWS = 64
_KERNELS = {
    "quantize": producer_kernels.mx_quantize,
    "act": producer_kernels.mx_act_mul_and_quant,
    "norm": producer_kernels.mx_rms_norm_and_quant,
}
_PADDING_ROWS = producer_kernels.PADDING_ROWS.value


def geometry(producer: str, layout: str, k: int, few_rows: bool) -> tuple[int, int]:
    """The columns of a tile and the warps of a program, for up to ``FEW_ROWS`` rows or for more.

    Few rows want short threads, for latency. A folded tile must be a segment, and a norm's geometry must not depend on
    the rows, since it sets the order of a sum. ``_plan`` caches the result.
    """
    if producer == "norm":
        tile, per_thread = SEGMENT, 8 if k > SEGMENT else 16
    elif layout == FOLDED:
        tile, per_thread = SEGMENT, 8 if few_rows else 32 if producer == "quantize" else 16
    else:
        tile, per_thread = (1024, 8) if few_rows else (2048, 16)
    tile = min(tile, max(256, triton.next_power_of_2(k)))
    return tile, max(1, tile // (32 * per_thread))


def variants(
    producer: str,
    dtype: torch.dtype,
    k: int,
    format: str,
    layout: str,
    access: str = "dense",
    more_types: tuple[str, ...] = (),
    more_constants: tuple[object, ...] = (),
) -> list[Variant]:
    """The kernels for many rows and for few."""
    pointer = f"*{TYPES[dtype]}"
    first = (pointer if access == "strided" else f"{pointer}:16", "i64", "i64")
    second = () if producer == "quantize" else (f"{pointer}:16" if access == "dense" else pointer, "i64", "i64")
    signature = ("*i32:16", f"*{TYPES[formats.scale_dtype(layout)]}:16", "i32", "i32", *first, *second, *more_types)
    columns = round_up(k // BLOCK, formats.SCALE_PADDING.get(layout, (1, 1))[1])
    both = []
    for few_rows in (False, True):
        tile, warps = geometry(producer, layout, k, few_rows)
        constants = (k, tile // BLOCK, format, layout, columns, access, *more_constants)
        both.append(Variant(_KERNELS[producer], signature, constants, warps, dependent_launch=True))
    return both


def norm_types(dtype: torch.dtype, weight_dtype: torch.dtype) -> tuple[str, ...]:
    """A norm's further arguments: the weight, the sum and eps."""
    return f"*{TYPES[weight_dtype]}:16", f"*{TYPES[dtype]}:16", "fp32"


class _Plan(NamedTuple):
    launch: Launch
    programs_per_row: int


@functools.cache
def _plan(
    producer: str, device: torch.device, dtype: torch.dtype, k: int, format: str, layout: str, *rest: Any
) -> tuple[_Plan, ...]:
    """The plans for many rows and for few. ``rest`` goes to ``variants``."""
    plans = []
    for few_rows, variant in zip((False, True), variants(producer, dtype, k, format, layout, *rest), strict=True):
        tile, _ = geometry(producer, layout, k, few_rows)
        plans.append(_Plan(launch.load(variant, device), 1 if producer == "norm" else ceil_div(k, tile)))
    return tuple(plans)


def _rows_of(x: Tensor) -> tuple[Tensor, int, int]:
    """A tensor with the strides of its rows and columns. It is a copy only if the leading axes cannot be merged."""
    if x.dim() != 2:
        x = x.reshape(-1, x.shape[-1])
    return x, *x.stride()  # type: ignore[return-value]


def _access(inputs: Sequence[tuple[Tensor, int, int]], may_interleave: bool) -> str:
    if all(step == 1 and stride % 8 == 0 and x.data_ptr() % 16 == 0 for x, stride, step in inputs):
        return "dense"
    if may_interleave:
        (gate, stride, step), (up, *up_strides) = inputs
        adjacent = up.data_ptr() == gate.data_ptr() + gate.element_size() and up_strides == [stride, step]
        if adjacent and step == 2 and stride % 8 == 0 and gate.data_ptr() % 16 == 0:
            return "interleaved"
    return "strided"


def _produce(
    producer: str,
    tensors: Sequence[Tensor],
    format: Format,
    rounding: str,
    layout: str,
    more: tuple[Any, ...] = (),
    more_types: tuple[str, ...] = (),
    more_constants: tuple[object, ...] = (),
) -> Quantized:
    payload, scales = formats.empty_quantized(tensors[0], format, layout)
    inputs = [_rows_of(each) for each in tensors]
    x = inputs[0][0]
    rows, k = x.shape
    access = _access(inputs, producer == "act")
    plans = _plan(producer, x.device, x.dtype, k, format.name, layout, access, more_types, more_constants)
    if rows:
        plan = plans[rows <= FEW_ROWS]
        padding = 0 if layout == FOLDED else ceil_div(-rows % formats.SCALE_PADDING[layout][0], _PADDING_ROWS)
        grid = ((rows + padding) * plan.programs_per_row, 1, 1)
        strided = [each for triple in inputs for each in triple]
        plan.launch(grid, payload, scales, rows, formats.scale_carry(format, rounding), *strided, *more)
    return payload, scales


def quantize(x: Tensor, format: Format, rounding: str, layout: str) -> Quantized:
    return _produce("quantize", [x], format, rounding, layout)


def act_mul_and_quant(
    gate: Tensor,
    up: Tensor,
    format: Format,
    rounding: str,
    layout: str,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Quantized:
    return _produce("act", [gate, up], format, rounding, layout, more_constants=(activation, limit, alpha, beta))


def _norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, format: Format, rounding: str, layout: str
) -> tuple[Tensor, Tensor, Tensor]:
    """With no residual, the kernel leaves alone what stands in for it and for the sum."""
    weight = aligned(weight)
    inputs, total = ([x, x], weight) if residual is None else ([x, residual], x.new_empty(x.shape))
    more, types = (weight, total, float(eps)), norm_types(x.dtype, weight.dtype)
    return *_produce("norm", inputs, format, rounding, layout, more, types, (residual is not None,)), total


def rms_norm_and_quant(x: Tensor, weight: Tensor, eps: float, format: Format, rounding: str, layout: str) -> Quantized:
    return _norm(x, None, weight, eps, format, rounding, layout)[:2]


def add_rms_norm_and_quant(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, format: Format, rounding: str, layout: str
) -> tuple[Tensor, Tensor, Tensor]:
    return _norm(x, residual, weight, eps, format, rounding, layout)


@functools.cache
def _fold_plan(device: torch.device, k: int, format: str, layout: str) -> Launch:
    tile, warps = geometry("fold", FOLDED, k, few_rows=False)
    signature, constants = ("*i32:16", "*fp32:16", "*u8:16", "*u8"), (k, tile // BLOCK, format, layout)
    return launch.load(Variant(producer_kernels.mx_fold, signature, constants, warps, dependent_launch=True), device)


def fold(payload: Tensor, scales: Tensor, layout: str) -> Quantized:
    """An MX activation in the folded layout."""
    format = formats.format_of(payload)
    leading, k = payload.shape[:-1], payload.shape[-1] * format.per_byte
    folded = payload.new_empty((*leading, k), dtype=formats.MXFP8.dtype)
    units = payload.new_empty(formats.scale_shape(FOLDED, leading, k), dtype=torch.float32)
    run = _fold_plan(payload.device, k, format.name, layout)
    if units.numel():
        run((units.numel(), 1, 1), folded, units, aligned(payload), scales.contiguous())
    return folded, units
