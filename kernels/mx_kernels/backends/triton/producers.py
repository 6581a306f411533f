"""Launches the producers. A width's first call builds the kernels for every M.

Each ``*_quantizer`` returns a function of its operator's arguments, which reads only the tensors and eps. It takes any
with the same shapes, strides, dtypes and device as those given, and that device must be current.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from mx_kernels.backends import aligned, aligned_weight, allocator
from mx_kernels.backends.hopper.layout import rows_of, shifts_offset
from mx_kernels.backends.triton import launch, producer_kernels
from mx_kernels.backends.triton.launch import TYPES, Launch, Variant
from mx_kernels.spec import formats
from mx_kernels.spec.formats import BLOCK, FOLDED, MOST_TARGETS, SEGMENT, Format, ceil_div, round_up
from mx_kernels.spec.reference import Quantized

Settings = tuple[Any, ...]
"""An operator's last arguments. They end with its targets, if it has any."""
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
    shared: bool = False,
) -> list[Variant]:
    """The kernels for many rows and for few. Those that are ``shared`` take several targets."""
    pointer = f"*{TYPES[dtype]}"
    first = (pointer if access == "strided" else f"{pointer}:16", "i64", "i64")
    second = () if producer == "quantize" else (f"{pointer}:16" if access == "dense" else pointer, "i64", "i64")
    results, targets = ("*i32:16", f"*{TYPES[formats.scale_dtype(layout)]}:16"), ("i32", *["*u8:16"] * MOST_TARGETS)
    signature = (*results, "i32", "i32", *targets, *first, *second, *more_types)
    columns = round_up(k // BLOCK, formats.SCALE_PADDING.get(layout, (1, 1))[1])
    both = []
    for few_rows in (False, True):
        tile, warps = geometry(producer, layout, k, few_rows)
        folding = few_rows and layout == FOLDED, MOST_TARGETS if shared else 1
        constants = (k, tile // BLOCK, format, layout, columns, *folding, access, *more_constants)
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


def _access(inputs: Sequence[Tensor], may_interleave: bool) -> str:
    """The fastest that the strides allow. A call whose addresses do not allow it too is "strided"."""
    strides = {x.stride() for x in inputs}
    if all(stride % 8 == 0 and step == 1 for stride, step in strides):
        return "dense"
    if may_interleave and len(strides) == 1 and all(stride % 8 == 0 and step == 2 for stride, step in strides):
        return "interleaved"
    return "strided"


def _shifts_finder(targets: Sequence[Tensor], k: int) -> Callable[[Settings], tuple[Any, ...]]:
    """Gives a kernel's arguments for targets like these. The shifts of one that is out of line go as a copy."""
    offsets = [shifts_offset(rows_of(each, k)) for each in targets]
    unused, contiguous = (0,) * (MOST_TARGETS - len(targets)), all(each.is_contiguous() for each in targets)
    if not targets:
        return lambda settings: (0, *unused)

    def find(settings: Settings) -> tuple[Any, ...]:
        found: list[Any] = [len(offsets)]
        for each, offset in zip(settings[-1], offsets, strict=True):
            usable = not (address := each.data_ptr()) & 15 and contiguous
            found.append(address + offset if usable else aligned_weight(each)[offset // 4 :])
        return *found, *unused

    def find_one(settings: Settings) -> tuple[Any, ...]:
        address = settings[-1][0].data_ptr()
        return find(settings) if address & 15 else (1, address + offsets[0], *unused)

    return find_one if len(targets) == 1 and contiguous else find


def _producer(
    producer: str,
    tensors: Sequence[Tensor],
    targets: Sequence[Tensor],
    format: Format,
    rounding: str,
    layout: str,
    more_types: tuple[str, ...] = (),
    more_constants: tuple[object, ...] = (),
) -> Callable[..., Quantized]:
    """A function of the settings, the first input, the second or None, and the kernel's further arguments."""
    new_payload, new_scales = map(allocator, formats.empty_quantized(tensors[0], format, layout, len(targets)))
    k = tensors[0].shape[-1]
    find_shifts = _shifts_finder(targets, k)
    # Reshaping one row would give it another stride, and so perhaps a kernel that more rows did not build.
    inputs = [each if each.dim() == 2 else each.reshape(-1, k) for each in tensors]
    rows, device, dtype = len(inputs[0]), inputs[0].device, inputs[0].dtype
    access = _access(inputs, producer == "act")

    def plan(access: str) -> _Plan:
        more = more_types, more_constants, len(targets) > 1
        return _plan(producer, device, dtype, k, format.name, layout, access, *more)[rows <= FEW_ROWS]

    fastest, programs_per_row = plan(access)
    if not rows:
        return lambda *arguments: (new_payload(), new_scales())
    padding = 0 if layout == FOLDED else ceil_div(-rows % formats.SCALE_PADDING[layout][0], _PADDING_ROWS)
    grid = (rows + padding) * programs_per_row, 1, 1
    carry = formats.scale_carry(format, rounding)
    (stride, step), (second_stride, second_step) = inputs[0].stride(), inputs[-1].stride()
    gap = dtype.itemsize if access == "interleaved" else 0

    def produce(settings: Settings, x: Tensor, second: Tensor | None = None, *more: object) -> Quantized:
        payload, scales, first, shifts = new_payload(), new_scales(), x.data_ptr(), find_shifts(settings)
        if second is None:
            run = plan("strided").launch if first & 15 else fastest
            run(grid, payload.data_ptr(), scales.data_ptr(), rows, carry, *shifts, first, stride, step)
        else:
            other = second.data_ptr()
            run = plan("strided").launch if first & 15 or (other - first != gap if gap else other & 15) else fastest
            inputs = first, stride, step, other, second_stride, second_step
            run(grid, payload.data_ptr(), scales.data_ptr(), rows, carry, *shifts, *inputs, *more)
        return payload, scales

    def produce_from_copies(settings: Settings, x: Tensor, second: Tensor | None = None, *more: object) -> Quantized:
        return produce(settings, x.reshape(-1, k), None if second is None else second.reshape(-1, k), *more)

    leading_axes_merge = all(x.data_ptr() == given.data_ptr() for x, given in zip(inputs, tensors, strict=True))
    return produce if leading_axes_merge else produce_from_copies


def quantizer(
    x: Tensor, format: Format, rounding: str, layout: str, targets: Sequence[Tensor]
) -> Callable[..., Quantized]:
    produce = _producer("quantize", [x], targets, format, rounding, layout)
    return lambda x, *settings: produce(settings, x)


def act_mul_quantizer(
    gate: Tensor,
    up: Tensor,
    format: Format,
    rounding: str,
    layout: str,
    gating: tuple[object, ...],
    targets: Sequence[Tensor],
) -> Callable[..., Quantized]:
    """``gating`` is the activation, limit, alpha and beta."""
    produce = _producer("act", [gate, up], targets, format, rounding, layout, more_constants=gating)
    return lambda gate, up, *settings: produce(settings, gate, up)


def norm_quantizer(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    format: Format,
    rounding: str,
    layout: str,
    targets: Sequence[Tensor],
) -> Callable[..., tuple[Tensor, ...]]:
    """With a residual, its results end with the sum."""
    inputs, types = [x, x if residual is None else residual], norm_types(x.dtype, weight.dtype)
    produce = _producer("norm", inputs, targets, format, rounding, layout, types, (residual is not None,))
    new_total = allocator(x)

    def norm(x: Tensor, weight: Tensor, eps: float, *settings: Any) -> tuple[Tensor, ...]:
        weight = aligned(weight)
        address = weight.data_ptr()  # The kernel leaves alone what stands in for the residual and the sum.
        return produce(settings, x, x, address, address, eps)

    def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *settings: Any) -> tuple[Tensor, ...]:
        weight, total = aligned(weight), new_total()
        return *produce(settings, x, residual, weight.data_ptr(), total.data_ptr(), eps), total

    return norm if residual is None else add_and_norm


@functools.cache
def _fold_plan(device: torch.device, k: int, format: str, layout: str) -> Launch:
    tile, warps = geometry("fold", FOLDED, k, few_rows=False)
    signature, constants = ("*i32:16", "*fp32:16", "*u8:16", "*u8", "*u8:16"), (k, tile // BLOCK, format, layout)
    return launch.load(Variant(producer_kernels.mx_fold, signature, constants, warps, dependent_launch=True), device)


def fold(payload: Tensor, scales: Tensor, layout: str, shifts: Tensor) -> Quantized:
    """An MX activation, folded for a weight with these shifts."""
    format = formats.format_of(payload)
    leading, k = payload.shape[:-1], payload.shape[-1] * format.per_byte
    folded = payload.new_empty((*leading, k), dtype=formats.MXFP8.dtype)
    units = payload.new_empty(formats.scale_shape(FOLDED, leading, k), dtype=torch.float32)
    run = _fold_plan(payload.device, k, format.name, layout)
    if units.numel():
        run((units.numel(), 1, 1), folded, units, aligned(payload), scales.contiguous(), aligned(shifts))
    return folded, units
