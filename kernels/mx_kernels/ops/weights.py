"""Prepares a weight, once, in the form that its device's GEMMs read."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import guard_or_false

from mx_kernels.backends.hopper import folding
from mx_kernels.backends.hopper.layout import rows_of, scales_size, tiled_shape
from mx_kernels.build import machine
from mx_kernels.plan import dispatch
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats, nvfp4, reference
from mx_kernels.spec.formats import FOLDED, NVFP4

logger = logging.getLogger("mx_kernels")


@dataclass(frozen=True, eq=False)
class Weight:
    """An ``[n, k]`` weight from ``prepare_weight``. ``data`` and ``scales`` are private to the kernels.

    In every layout NVFP4 keeps its block scales in ``data``, and ``scales`` has a float32 number for each row.
    """

    data: torch.Tensor
    scales: torch.Tensor
    format: str
    layout: str
    n: int
    k: int
    options: str = "{}"
    residue: folding.Residue | None = None

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The payload and row-major scales from which this was prepared, byte for byte.

        A folded weight with no residue is a meta or fake tensor, which has only a shape to give back.
        """
        if self.residue is not None:
            return folding.unfold(self.data, self.scales, formats.weight_format(self.format), self.residue)
        if self.format == NVFP4.name:
            data = self.data.new_empty(nvfp4.joined_size(self.n, self.k)) if self.layout == FOLDED else self.data
            return nvfp4.split(data, self.n, self.k)
        if self.layout == FOLDED:
            values = self.data.new_empty(self.n, self.k)
            return formats.empty_quantized(values, formats.get_format(self.format), "row_major")
        return self.data, reference.row_major_scales(self.data, self.scales, self.layout)


def check_prepared(data: torch.Tensor, scales: torch.Tensor, format: str, layout: str, k: int) -> int:
    """Checks a prepared weight against the activation's K, and returns N."""
    element = formats.weight_format(format, "weight_format")
    checks.payload_dtype(data, format, "weight")
    joined = layout == "row_major" and element == NVFP4
    if layout != FOLDED and not joined:
        if data.dim() != 2:
            raise ValueError(f"weight has shape {list(data.shape)}; expected [N, K]")
        weight_k = checks.quantized(data, scales, layout, ("weight", "weight_scales"))
        if guard_or_false(weight_k != k):
            raise ValueError(f"payload has K={k}, but weight has K={weight_k}")
        return data.shape[0]
    if scales.dtype != torch.float32 or scales.dim() != 1:
        raise TypeError(f"weight_scales is {scales.dtype} {list(scales.shape)}; expected a vector of torch.float32")
    checks.same_device("weight_scales", scales, "weight", data)
    n = scales.shape[0] if joined else rows_of(scales, k)
    checks.shape("weight", data, (nvfp4.joined_size(n, k),) if joined else tiled_shape(element, n, k))
    return n


def check_targets(targets: Sequence[torch.Tensor], layout: str, argument: str, x: torch.Tensor) -> None:
    """Checks the scales of the weights for which an activation is to be folded."""
    if len(targets) > (most := formats.MOST_TARGETS if layout == FOLDED else 0):
        raise ValueError(f"targets has {len(targets)} weights; layout={layout!r} takes {most}")
    for each in targets:
        checks.same_device("a target", each, argument, x)
        if each.dtype != torch.float32 or each.dim() != 1 or guard_or_false(rows_of(each, x.shape[-1]) < 1):
            raise ValueError(f"a target is {each.dtype} {list(each.shape)}; expected the scales of a folded weight")


def keep_exact(reason: str, options: settings.Options) -> None:
    """Logs that a weight is not folded, which is an error where no fallback is allowed."""
    reason += ", so it needs the exact and slower Triton GEMM"
    if options.strict or options.gemm_backend != "auto":
        setting = "strict mode" if options.strict else f"gemm_backend={options.gemm_backend!r}"
        raise RuntimeError(f"{setting}: {reason}")
    logger.warning(reason)


def refuse_reload(reason: str) -> NoReturn:
    raise RuntimeError(
        f"{reason}, but the layer must stay folded for the graphs that may read it; load these weights into a new "
        "layer, with assign=True or at the server's start, or set MX_FUSION_GEMM_BACKEND=triton before the first load"
    )


def _checked(
    payload: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    layout: str,
    overrides: str,
    global_scale: torch.Tensor | float | None,
    widths: Sequence[int] | None,
) -> Weight:
    """A weight in the row-major layout."""
    formats.check_choice("layout", layout, formats.LAYOUTS)
    checks.payload_dtype(payload, format)
    if payload.dim() != 2 or payload.shape[0] == 0:
        raise ValueError(f"payload has shape {list(payload.shape)}; a weight is [N, K] with N of 1 or more")
    if format == NVFP4.name:
        if layout != "row_major":
            raise ValueError(f"layout={layout!r} does not apply to format='nvfp4', whose block scales are row_major")
        n, k = payload.shape[0], nvfp4.check(payload, scales)
        rows = nvfp4.row_scales("global_scale", global_scale, n, widths).to(payload.device)
        return Weight(nvfp4.join(payload, scales.detach()), rows, format, "row_major", n, k, overrides)
    if global_scale is not None or widths is not None:
        raise ValueError(f"global_scale and widths apply to format='nvfp4' only, not to format={format!r}")
    scales = formats.scale_bytes_of(scales)
    n, k = payload.shape[0], checks.quantized(payload, scales, layout)
    scales = reference.row_major_scales(payload, scales, layout)
    return Weight(payload.detach().contiguous(), scales, format, "row_major", n, k, overrides)


def _arranged(plain: Weight, layout: str, otherwise: Callable[[str], None], dummy: bool = False) -> Weight:
    """A row-major weight in ``layout``. If it may not be folded it stays as it is, and ``otherwise`` is told why."""
    payload, n, k, is_nvfp4 = plain.data, plain.n, plain.k, plain.format == NVFP4.name
    if is_nvfp4:
        formats.check_choice("layout", layout, ("row_major", FOLDED))
    if layout != FOLDED:
        return replace(plain, scales=reference.arrange_scales(plain.scales, layout), layout=layout)
    if payload.is_meta or is_fake(payload):
        tiles = payload.new_empty(tiled_shape(formats.weight_format(plain.format), n, k))
        return replace(
            plain, data=tiles, scales=payload.new_empty(scales_size(n, k), dtype=torch.float32), layout=FOLDED
        )
    folded = folding.fold(*plain.unpack(), plain.scales if is_nvfp4 else None, dummy)
    if folded.objection:
        otherwise(f"folding the {plain.format} weight of N={n}, K={k} {folded.objection}")
        return plain
    return replace(plain, data=folded.tiles, scales=folded.scales, layout=FOLDED, residue=folded.residue)


def prepare_weight(
    payload: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    *,
    layout: str = "row_major",
    global_scale: torch.Tensor | float | None = None,
    widths: Sequence[int] | None = None,
    **options: object,
) -> Weight:
    """Prepares an ``[N, K]`` weight for ``gemm`` on the device where it lies. ``options`` apply to its GEMMs.

    "nvfp4" takes e4m3 block scales, and a ``global_scale`` that multiplies them: one number, one for each row, or one
    for each of the fused projections whose numbers of rows are ``widths``.
    """
    overrides = settings.encode(**options)
    resolved = settings.from_json(overrides)
    plain = _checked(payload, scales, format, layout, overrides, global_scale, widths)
    arch = machine.device_arch(payload.device)
    activations = dispatch.default_activations(arch, format, resolved)
    wanted = dispatch.weight_layout(arch, format, activations, plain.n, plain.k, resolved, machine.missing)
    return _arranged(plain, wanted, lambda reason: keep_exact(reason, resolved))


def prepare_in_layout(
    layout: str,
    payload: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    *,
    global_scale: torch.Tensor | float | None = None,
    widths: Sequence[int] | None = None,
    dummy: bool = False,
    **options: object,
) -> Weight:
    """``prepare_weight`` into a given layout, from row-major scales. Values that it cannot hold are refused.

    The result's shapes depend on the layout alone, so it can be copied over a weight that captured graphs read. A
    ``dummy`` weight only stands in for one that will come later, and is folded whatever its values.
    """
    checks.layout_name(layout)
    plain = _checked(payload, scales, format, "row_major", settings.encode(**options), global_scale, widths)
    return _arranged(plain, layout, refuse_reload, dummy)
