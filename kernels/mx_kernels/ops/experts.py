"""Prepares a layer's experts, once, in the form that its device's grouped GEMMs read."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mx_kernels.backends import Problem, aligned
from mx_kernels.backends.cpu import dequantize_weight
from mx_kernels.backends.hopper import experts as storage
from mx_kernels.backends.hopper.layout import scales_size, shifts_of
from mx_kernels.build import machine
from mx_kernels.ops.weights import keep_exact, refuse_reload
from mx_kernels.plan import dispatch
from mx_kernels.plan import options as settings
from mx_kernels.plan.options import Options
from mx_kernels.spec import checks, formats, fp8, nvfp4, reference
from mx_kernels.spec.formats import FOLDED, FP8, GEMM_FORMATS, MIXED

LAYOUTS = (FOLDED, MIXED, "row_major")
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
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gated: bool = True

    @property
    def width(self) -> int:
        """The N of the first GEMM."""
        return (1 + self.gated) * self.intermediate

    def halves(self) -> "tuple[Experts, Experts]":
        """Mixed experts as folded ones and as row-major ones. Each expert is right in one of the two."""
        format = GEMM_FORMATS[self.format]
        first = storage.exact_views(self.gate_up, self.gate_up_scales, format, self.width, self.hidden)
        second = storage.exact_views(self.down, self.down_scales, format, self.hidden, self.intermediate)
        first_scales = self.gate_up_scales[:, : scales_size(self.width, self.hidden)]
        second_scales = self.down_scales[:, : scales_size(self.hidden, self.intermediate)]
        exact = dict(zip(("gate_up", "gate_up_scales", "down", "down_scales"), (*first, *second), strict=True))
        return (
            replace(self, gate_up_scales=first_scales, down_scales=second_scales, layout=FOLDED),
            replace(self, **exact, layout="row_major"),  # type: ignore[arg-type]
        )

    def _half_with(self, expert: int) -> "Experts":
        return self.halves()[int(storage.is_exact(self.down_scales)[expert])] if self.layout == MIXED else self

    def shifts(self, expert: int) -> tuple[Tensor | None, Tensor | None]:
        """Those of an expert's gate_up and down, if they are folded and take MX activations."""
        if (own := self._half_with(expert)).layout != FOLDED or self.activation_scales is not None:
            return None, None
        return shifts_of(own.gate_up_scales[expert], self.hidden), shifts_of(own.down_scales[expert], self.intermediate)

    def values(self, expert: int) -> tuple[Tensor, Tensor]:
        """The values of an expert's gate_up and down, in float64, with the gate's rows first."""
        own, (first_shifts, second_shifts) = self._half_with(expert), self.shifts(expert)

        def dequantize(data: Tensor, scales: Tensor, shifts: Tensor | None, n: int, k: int, paired: bool) -> Tensor:
            if own.layout != FOLDED:
                return dequantize_weight(data[expert], scales[expert], own.format, own.layout, k, torch.float64)
            shifted = storage.values(data[expert], scales[expert, :n], GEMM_FORMATS[own.format], n, k, paired)
            return shifted if shifts is None else shifted * reference.shift_factors(shifts)

        return (
            dequantize(own.gate_up, own.gate_up_scales, first_shifts, self.width, self.hidden, self.gated),
            dequantize(own.down, own.down_scales, second_shifts, self.hidden, self.intermediate, False),
        )


class _Source(NamedTuple):
    """One of the two matrices of every expert, as it was given."""

    name: str
    payload: Tensor
    scales: Tensor
    paired: bool
    interleaved: bool
    global_scales: Tensor | None = None
    """NVFP4's, as ``[E, N]`` with the gate's first."""

    def in_order(self, rows: Tensor) -> Tensor:
        return aligned(storage.gate_first(rows) if self.interleaved else rows)

    def row_major(self) -> list[Tensor]:
        payload, scales = self.in_order(self.payload), self.in_order(self.scales)
        return [payload, scales] if self.global_scales is None else [nvfp4.join(payload, scales), self.global_scales]


def problem_of(
    arch: str,
    format: str,
    layout: str,
    hidden: int,
    intermediate: int,
    dtype: torch.dtype,
    options: Options,
    gated: bool = True,
    static: bool = False,
) -> Problem:
    """A layer as plans and tuning tables know it: by the N and K of its gate_up, and its folded experts' layout.

    ``static`` activations are plain FP8, with a scale that was given.
    """
    activations = "fp8" if static else "mxfp4" if options.activations == "mxfp4" else "mxfp8"
    layout = FOLDED if layout == MIXED else layout
    return Problem(arch, f"{format}-experts", activations, (1 + gated) * intermediate, hidden, layout, dtype)


def mx_layout(arch: str, options: Options) -> str:
    """The layout in which experts are prepared, unless folding would harm one."""
    return FOLDED if arch == "sm_90" and options.gemm_backend != "triton" else "row_major"


def _sizes(gate_up: Tensor, down: Tensor, format: str, gated: bool) -> tuple[int, int]:
    """Checks the payloads, and returns the hidden and the intermediate size."""
    formats.check_choice("format", format, (*formats.WEIGHT_FORMATS, FP8.name))
    element, widths = GEMM_FORMATS[format], []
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
    checks.shape("gate_up", gate_up, (len(down), (1 + gated) * intermediate, gate_up.shape[2]))
    checks.shape("down", down, (len(down), hidden, down.shape[2]))
    return hidden, intermediate


def _float_scales(source: _Source, name: str, scales: Tensor) -> Tensor:
    """A scale for each row as it was given, from one for each expert, for each of its projections or for each row."""
    experts, n, _ = source.payload.shape
    checks.same_device(name, scales, source.name, source.payload)
    counts = dict.fromkeys((1, 1 + source.paired, n))
    if scales.shape[:1] != (experts,) or scales[0].numel() not in counts or any(size != 1 for size in scales.shape[2:]):
        choices = " or ".join(str([experts, count]) for count in counts)
        raise ValueError(f"{name} has shape {list(scales.shape)}; expected {choices}")
    given = scales.reshape(experts, -1)
    copies = n // given.shape[1]
    return given.repeat(1, copies) if source.interleaved else given.repeat_interleave(copies, 1)


def _checked(source: _Source, format: str, global_scales: Tensor | None) -> _Source:
    """Checks a matrix's scales, and gives it its global ones."""
    names, name = (source.name, f"{source.name}_scales"), f"{source.name}_global_scales"
    if format == "nvfp4":
        nvfp4.check(source.payload, source.scales, names)
        given = _float_scales(source, name, nvfp4.check_global(name, global_scales).to(source.payload.device))
        return source._replace(global_scales=source.in_order(given))
    if global_scales is not None:
        raise ValueError(f"{name} applies to format='nvfp4' only, not to format={format!r}")
    if format == FP8.name:
        return source
    checks.quantized(source.payload, scales := formats.scale_bytes_of(source.scales), "row_major", names)
    return source._replace(scales=scales)


def _with_fp8_scales(
    sources: list[_Source], block: fp8.Block | None, powers_of_two: bool | None, dummy: bool
) -> tuple[list[_Source], str]:
    """Both matrices with the scales of the format that suits them, and its name."""
    given = {f"{each.name}_scales": each.scales for each in sources}
    checked = {name: fp8.check_scales(name, scales, dummy) for name, scales in given.items()}
    element, found = fp8.format_for(given, block, powers_of_two, dummy), []
    for source, (name, scales) in zip(sources, checked.items(), strict=True):
        checks.same_device(name, scales, source.name, source.payload)
        if block is None:
            scales = _float_scales(source, name, scales)
        elif source.interleaved:
            raise ValueError("interleaved=True does not go with a block, since gate and up have blocks of their own")
        else:
            widths = [source.payload.shape[1] // 2] * 2 if source.paired else None
            scales = fp8.block_scales(name, scales, element, source.payload.shape, block, widths)
        found.append(source._replace(scales=scales))
    return found, element.name


def _bias(source: _Source, bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return None
    checks.float_dtype(name := f"{source.name}_bias", bias.dtype)
    checks.same_device(name, bias, source.name, source.payload)
    checks.shape(name, bias, source.payload.shape[:2])
    return source.in_order(bias.detach().float())


def _per_tensor_scales(scales: Tensor, gate_up: Tensor) -> Tensor:
    checks.vector("activation_scales", scales, 2, "gate_up", gate_up)
    if not (scales.isfinite() & (scales >= 2.0**-126) & (scales > 0)).all():
        raise ValueError(f"activation_scales={scales.tolist()} are not both positive and finite")
    return aligned(scales.detach().float())


def _report(name: str, objections: list[str | None], layout: str | None, options: Options) -> list[int]:
    """The experts that may not be folded. That is logged, or is an error where they would have to be."""
    if bad := [expert for expert, objection in enumerate(objections) if objection]:
        others = f" (like {len(bad) - 1} more)" if len(bad) > 1 else ""
        reason = f"folding {name} of expert {bad[0]}{others} {objections[bad[0]]}"
        if layout == FOLDED:
            refuse_reload(reason)
        keep_exact(reason, options)
    return bad


def _fold(
    sources: list[_Source], format: str, layout: str | None, options: Options, dummy: bool
) -> tuple[list[Tensor], str]:
    """Both matrices' tiles and scales. With no ``layout`` given, they are mixed only if an expert needs that."""
    folded, bad = [], set()
    for source in sources:
        tiles, scales, objections = storage.fold(GEMM_FORMATS[format], *source[1:], dummy)
        folded.append((tiles, scales))
        bad.update(_report(source.name, objections, layout, options))
    layout = layout or (MIXED if bad else FOLDED)
    tensors: list[Tensor] = []
    for (tiles, scales), source in zip(folded, sources, strict=True):
        if layout == MIXED:
            scales = storage.mix(
                tiles, scales, GEMM_FORMATS[format], source.payload, source.scales, sorted(bad), *source[4:]
            )
        tensors += tiles, scales
    return tensors, layout


def prepare_in_layout(
    layout: str | None,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    format: str,
    *,
    activation_scales: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    gated: bool = True,
    gate_up_global_scales: Tensor | None = None,
    down_global_scales: Tensor | None = None,
    block: fp8.Block | None = None,
    powers_of_two: bool | None = None,
    dummy: bool = False,
    **options: object,
) -> Experts:
    """``prepare_experts`` with shapes that do not depend on the values, for reloads and for ranks that must agree.

    Values that the layout cannot hold are refused, unless they are a ``dummy`` for some that will come later.
    ``powers_of_two`` is as for a dense weight.
    """
    overrides = settings.encode(**options)
    resolved, (hidden, intermediate) = settings.from_json(overrides), _sizes(gate_up, down, format, gated)
    dispatch.follow_table(resolved)
    for name, given in (("activation_scales", activation_scales), ("block", block)):
        if given is not None and format != FP8.name:
            raise ValueError(f"{name} applies to format='fp8' only, not to format={format!r}")
    if layout is not None:
        formats.check_choice("layout", layout, LAYOUTS if activation_scales is None else (FOLDED,))
    if interleaved and not gated:
        raise ValueError("interleaved=True needs gate and up rows, which gated=False leaves out")
    if activation_scales is not None:
        # One scale for a whole input is folded for no weight, so there are no shifts to choose or to judge.
        activation_scales, layout, powers_of_two = _per_tensor_scales(activation_scales, gate_up), FOLDED, False
    sources = [
        _Source("gate_up", gate_up.detach(), gate_up_scales, gated, interleaved),
        _Source("down", down.detach(), down_scales, False, False),
    ]
    sources = [_checked(sources[0], format, gate_up_global_scales), _checked(sources[1], format, down_global_scales)]
    if format == FP8.name:
        sources, format = _with_fp8_scales(sources, block, powers_of_two, dummy)
    biases = _bias(sources[0], gate_up_bias), _bias(sources[1], down_bias)

    def prepared(tensors: list[Tensor], layout: str) -> Experts:
        fields = *tensors, activation_scales, format, layout, hidden, intermediate, overrides, *biases, bool(gated)
        return Experts(*fields)  # type: ignore[arg-type]

    if (layout or mx_layout(arch := machine.device_arch(gate_up.device), resolved)) == "row_major":
        return prepared([*sources[0].row_major(), *sources[1].row_major()], "row_major")
    if layout is None:
        problem = problem_of(arch, format, FOLDED, hidden, intermediate, torch.bfloat16, resolved, gated)
        dispatch.choose(problem, resolved)
    return prepared(*_fold(sources, format, layout, resolved, dummy or activation_scales is not None))


def prepare_experts(
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    format: str,
    *,
    activation_scales: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    gated: bool = True,
    gate_up_global_scales: Tensor | None = None,
    down_global_scales: Tensor | None = None,
    block: fp8.Block | None = None,
    **options: object,
) -> Experts:
    """Prepares ``[E, 2I, H]`` and ``[E, H, I]`` weights for ``fused_experts`` on their device.

    The gate's rows come first, or with ``interleaved`` alternate with up's, in the scales and the bias too. With
    ``gated=False`` the first weight is ``[E, I, H]``. A bias has a number for each row of each expert.

    "mxfp8" and "mxfp4" take row-major E8M0 scales. "fp8" takes a scale for each expert, for each of its rows, or for
    each ``block`` of rows and columns, of which the gate and up have their own. Its activations are MXFP8 too, unless
    ``activation_scales`` holds one scale for each of the two GEMMs' inputs.
    "nvfp4" takes e4m3 block scales, and global scales that multiply: ``[E]``, or ``[E, 2]`` for the gate and up.
    """
    return prepare_in_layout(
        None,
        gate_up,
        gate_up_scales,
        down,
        down_scales,
        format,
        activation_scales=activation_scales,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        interleaved=interleaved,
        gated=gated,
        gate_up_global_scales=gate_up_global_scales,
        down_global_scales=down_global_scales,
        block=block,
        powers_of_two=None,
        dummy=False,
        **options,
    )
