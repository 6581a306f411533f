"""Prepares a layer's experts, once, in the form that its device's grouped GEMMs read.

In the folded layout each expert is a weight of ``folding``, stacked along a first axis. FP8 experts are always in
that layout, since tiling changes none of their values. Their float32 scales stay as many as were given: ``[E, S]``,
where each covers N / S rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mx_kernels.backends import Problem, aligned
from mx_kernels.backends.hopper import folding
from mx_kernels.build import machine
from mx_kernels.ops import weights
from mx_kernels.plan import dispatch
from mx_kernels.plan import options as settings
from mx_kernels.plan.options import Options
from mx_kernels.spec import checks, formats
from mx_kernels.spec.formats import FOLDED, MXFP4, MXFP8, Format

ELEMENTS = {"fp8": MXFP8, "mxfp8": MXFP8, "mxfp4": MXFP4}
MAX_EXPERTS, MAX_WIDTH = 4096, 1 << 16


@dataclass(frozen=True, eq=False)
class Experts:
    """A layer's experts from ``prepare_experts``. The tensors are private to the kernels."""

    gate_up: Tensor
    gate_up_scales: Tensor
    down: Tensor
    down_scales: Tensor
    activation_scales: Tensor | None
    format: str
    layout: str
    hidden: int
    intermediate: int
    options: str = "{}"

    def values(self, expert: int) -> tuple[Tensor, Tensor]:
        """The gate_up and down values that the GEMMs multiply, in float64."""

        def dequantize(data: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
            if self.layout == FOLDED:
                scales = scales.double().repeat_interleave(n // len(scales))
            return weights.dequantize_weight(data, scales, self.layout, k, torch.float64)

        return (
            dequantize(self.gate_up[expert], self.gate_up_scales[expert], 2 * self.intermediate, self.hidden),
            dequantize(self.down[expert], self.down_scales[expert], self.hidden, self.intermediate),
        )


def problem_of(
    arch: str, format: str, layout: str, hidden: int, intermediate: int, dtype: torch.dtype, options: Options
) -> Problem:
    """A layer as dispatch and tuning tables know it: by the N and K of its gate_up."""
    activations = "fp8" if format == "fp8" else "mxfp4" if options.activations == "mxfp4" else "mxfp8"
    return Problem(arch, f"{format}-experts", activations, 2 * intermediate, hidden, layout, dtype)


def mx_layout(arch: str, options: Options) -> str:
    """The layout in which MX experts are prepared, unless folding would harm one."""
    return FOLDED if arch == "sm_90" and options.gemm_backend != "triton" else "row_major"


def _sizes(gate_up: Tensor, down: Tensor, format: str) -> tuple[int, int]:
    """Checks the payloads, and returns the hidden and the intermediate size."""
    formats.check_choice("format", format, ELEMENTS)
    element, widths = ELEMENTS[format], []
    for name, payload in (("gate_up", gate_up), ("down", down)):
        if payload.dtype != element.dtype:
            raise TypeError(f"{name} has dtype {payload.dtype}; format={format!r} is stored as {element.dtype}")
        if payload.dim() != 3 or not 1 <= len(payload) <= MAX_EXPERTS:
            raise ValueError(f"{name} has shape {list(payload.shape)}; expected [E, N, K], E from 1 to {MAX_EXPERTS}")
        widths.append(checks.width(name, payload, element.per_byte))
        if widths[-1] > MAX_WIDTH:
            raise ValueError(f"{name} has K={widths[-1]}; the limit for experts is {MAX_WIDTH}")
    hidden, intermediate = widths
    checks.same_device("down", down, "gate_up", gate_up)
    checks.shape("gate_up", gate_up, (len(down), 2 * intermediate, gate_up.shape[2]))
    checks.shape("down", down, (len(down), hidden, down.shape[2]))
    return hidden, intermediate


def _fp8_scales(name: str, payload: Tensor, scales: Tensor, matrices: int) -> Tensor:
    experts, n, _ = payload.shape
    checks.float_dtype(name, scales.dtype)
    checks.same_device(name, scales, name.removesuffix("_scales"), payload)
    counts = dict.fromkeys((1, matrices, n))
    if scales.shape[:1] != (experts,) or scales[0].numel() not in counts or any(size != 1 for size in scales.shape[2:]):
        choices = " or ".join(str([experts, count]) for count in counts)
        raise ValueError(f"{name} has shape {list(scales.shape)}; expected {choices}")
    return aligned(scales.detach().float().reshape(experts, -1))


def _per_tensor_scales(scales: Tensor, format: str, gate_up: Tensor) -> Tensor:
    if format != "fp8":
        raise ValueError(f"activation_scales applies to format='fp8' only, not to format={format!r}")
    checks.vector("activation_scales", scales, 2, "gate_up", gate_up)
    if not (scales.isfinite() & (scales >= 2.0**-126) & (scales > 0)).all():
        raise ValueError(f"activation_scales={scales.tolist()} are not both positive and finite")
    return aligned(scales.detach().float())


def _empty_tiles(payload: Tensor, element: Format) -> Tensor:
    experts, n, width = payload.shape
    return payload.new_empty(experts, *checks.tiled_shape(element, n, width * element.per_byte))


def _tile(payload: Tensor) -> Tensor:
    tiles = _empty_tiles(payload, MXFP8)
    for expert, rows in enumerate(payload):
        tiles[expert] = folding.tile_e4m3(rows)
    return tiles


def _fold(name: str, payload: Tensor, scales: Tensor, options: Options) -> tuple[Tensor, Tensor] | None:
    """The tiles and row scales, or None if folding would harm an expert."""
    tiles = _empty_tiles(payload, formats.format_of(payload))
    row_scales = payload.new_empty(payload.shape[:2], dtype=torch.float32)
    for expert in range(len(payload)):
        folded = folding.fold(payload[expert], scales[expert])
        if not weights.is_faithful(folded, f"{name} of expert {expert}", options):
            return None
        tiles[expert], row_scales[expert] = folded.tiles, folded.row_scales
    return tiles, row_scales


def prepare_experts(
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    format: str,
    *,
    activation_scales: Tensor | None = None,
    **options: object,
) -> Experts:
    """Prepares ``[E, 2I, H]`` and ``[E, H, I]`` weights, gate rows first, for ``fused_experts`` on their device.

    "mxfp8" and "mxfp4" take row-major E8M0 scales. "fp8" takes a scale for each expert or for each of its rows, and
    quantizes each token with its own scale unless ``activation_scales`` holds one for each of the two GEMMs' inputs.
    """
    overrides = settings.encode(**options)
    resolved, (hidden, intermediate) = settings.from_json(overrides), _sizes(gate_up, down, format)
    gate_up, down = gate_up.detach(), down.detach()
    if activation_scales is not None:
        activation_scales = _per_tensor_scales(activation_scales, format, gate_up)

    def prepared(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], layout: str) -> Experts:
        return Experts(*first, *second, activation_scales, format, layout, hidden, intermediate, overrides)

    if format == "fp8":
        gate_up_scales = _fp8_scales("gate_up_scales", gate_up, gate_up_scales, matrices=2)
        down_scales = _fp8_scales("down_scales", down, down_scales, matrices=1)
        return prepared((_tile(gate_up), gate_up_scales), (_tile(down), down_scales), FOLDED)

    gate_up_scales, down_scales = formats.scale_bytes_of(gate_up_scales), formats.scale_bytes_of(down_scales)
    checks.quantized(gate_up, gate_up_scales, "row_major", ("gate_up", "gate_up_scales"))
    checks.quantized(down, down_scales, "row_major", ("down", "down_scales"))
    if mx_layout(arch := machine.device_arch(gate_up.device), resolved) == FOLDED:
        dispatch.choose(problem_of(arch, format, FOLDED, hidden, intermediate, torch.bfloat16, resolved), resolved)
        first = _fold("gate_up", gate_up, gate_up_scales, resolved)
        if first and (second := _fold("down", down, down_scales, resolved)):
            return prepared(first, second, FOLDED)
    return prepared((aligned(gate_up), aligned(gate_up_scales)), (aligned(down), aligned(down_scales)), "row_major")
