"""Prepares a weight, once, in the form that its device's GEMMs read."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from mx_kernels.backends.hopper import folding, fp8_tiles
from mx_kernels.backends.hopper.layout import rows_of, scales_size, tiled_shape
from mx_kernels.build import machine
from mx_kernels.plan import dispatch
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats, fp8, nvfp4, reference
from mx_kernels.spec.formats import FOLDED, FP8, FP8_FORMATS, NVFP4

logger = logging.getLogger("mx_kernels")


@dataclass(frozen=True, eq=False)
class Weight:
    """An ``[n, k]`` weight from ``prepare_weight``. ``data`` and ``scales`` are private to the kernels.

    In every layout NVFP4 keeps its block scales in ``data``, and ``scales`` has a float32 number for each row.
    The ``format`` of an FP8 weight is one of the three in ``spec.fp8``.
    """

    data: torch.Tensor
    scales: torch.Tensor
    format: str
    layout: str
    n: int
    k: int
    options: str = "{}"
    residue: folding.Residue | fp8_tiles.Residue | None = None

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The payload and row-major scales from which this was prepared, byte for byte. FP8's scales are those of
        its ``format``.

        A folded weight with no residue is a meta or fake tensor, which has only a shape to give back.
        """
        if isinstance(self.residue, fp8_tiles.Residue):
            return fp8_tiles.unpack(self.data, self.scales, FP8_FORMATS[self.format], self.k, self.residue)
        if self.format in FP8_FORMATS:
            if self.layout != FOLDED:
                return self.data, self.scales
            shape = fp8.scale_shape(FP8_FORMATS[self.format], self.n, self.k)
            return self.data.new_empty(self.n, self.k), self.scales.new_empty(shape)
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
    element = formats.gemm_format(format, "weight_format")
    checks.payload_dtype(data, format, "weight")
    if layout != FOLDED and element != NVFP4 and data.dim() != 2:
        raise ValueError(f"weight has shape {list(data.shape)}; expected [N, K]")
    if layout != FOLDED and format in formats.FORMATS:
        weight_k = checks.quantized(data, scales, layout, ("weight", "weight_scales"))
        if guard_or_false(weight_k != k):
            raise ValueError(f"payload has K={k}, but weight has K={weight_k}")
        return data.shape[0]
    formats.check_choice("weight_layout", layout, ("row_major", FOLDED))
    checks.same_device("weight_scales", scales, "weight", data)
    is_plain_fp8 = layout != FOLDED and format in FP8_FORMATS
    if scales.dtype != torch.float32 or (scales.dim() != 1 and not is_plain_fp8):
        raise TypeError(f"weight_scales is {scales.dtype} {list(scales.shape)}; expected a vector of torch.float32")
    if is_plain_fp8:
        checks.shape("weight", data, (n := data.shape[0], k))
        checks.shape("weight_scales", scales, fp8.scale_shape(element, n, k))
        return n
    n = rows_of(scales, k) if layout == FOLDED else scales.shape[0]
    checks.shape("weight", data, tiled_shape(element, n, k) if layout == FOLDED else (nvfp4.joined_size(n, k),))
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


def _check_payload(payload: torch.Tensor, format: str) -> None:
    formats.check_choice("format", format, (*formats.WEIGHT_FORMATS, FP8.name))
    checks.payload_dtype(payload, format)
    if payload.dim() != 2 or payload.shape[0] == 0:
        raise ValueError(f"payload has shape {list(payload.shape)}; a weight is [N, K] with N of 1 or more")


def _plain_fp8(
    payload: torch.Tensor,
    scales: torch.Tensor,
    block: fp8.Block | None,
    widths: Sequence[int] | None,
    powers_of_two: bool | None,
    dummy: bool,
) -> Weight:
    n, k, values = len(payload), checks.width("payload", payload), fp8.check_scales("scales", scales, dummy)
    element = fp8.format_for({"scales": scales}, block, powers_of_two, dummy)
    if block is None:
        held = checks.per_row("scales", values, n, widths)
    else:
        held = fp8.block_scales("scales", values, element, payload.shape, block, widths)
    return Weight(payload.detach().contiguous(), held.to(payload.device), element.name, "row_major", n, k)


def _plain(
    payload: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    layout: str,
    global_scale: torch.Tensor | float | None,
    widths: Sequence[int] | None,
    block: fp8.Block | None,
    powers_of_two: bool | None = None,
    dummy: bool = False,
) -> Weight:
    """Checks a weight, and puts it in the row-major layout."""
    formats.check_choice("layout", layout, formats.LAYOUTS)
    _check_payload(payload, format)
    for name, given, takers in (
        ("global_scale", global_scale, (NVFP4.name,)),
        ("widths", widths, (NVFP4.name, FP8.name)),
        ("block", block, (FP8.name,)),
    ):
        if given is not None and format not in takers:
            raise ValueError(
                f"{name} applies to format={' or '.join(map(repr, takers))} only, not to format={format!r}"
            )
    if format not in formats.FORMATS and layout != "row_major":
        raise ValueError(f"layout={layout!r} does not apply to format={format!r}, whose block scales are row_major")
    if format == FP8.name:
        return _plain_fp8(payload, scales, block, widths, powers_of_two, dummy)
    if format == NVFP4.name:
        n, k = payload.shape[0], nvfp4.check(payload, scales)
        rows = nvfp4.row_scales("global_scale", global_scale, n, widths).to(payload.device)
        return Weight(nvfp4.join(payload, scales.detach()), rows, format, "row_major", n, k)
    scales = formats.scale_bytes_of(scales)
    n, k = payload.shape[0], checks.quantized(payload, scales, layout)
    scales = reference.row_major_scales(payload, scales, layout)
    return Weight(payload.detach().contiguous(), scales, format, "row_major", n, k)


def _arranged(plain: Weight, layout: str, otherwise: Callable[[str], None], dummy: bool = False) -> Weight:
    """A row-major weight in ``layout``. If it may not be folded it stays as it is, and ``otherwise`` is told why."""
    payload, n, k, element = plain.data, plain.n, plain.k, formats.gemm_format(plain.format)
    if plain.format not in formats.FORMATS:
        formats.check_choice("layout", layout, ("row_major", FOLDED))
    if layout != FOLDED:
        return replace(plain, scales=reference.arrange_scales(plain.scales, layout), layout=layout)
    if not checks.has_values(payload):
        tiles = payload.new_empty(tiled_shape(element, n, k))
        return replace(
            plain, data=tiles, scales=payload.new_empty(scales_size(n, k), dtype=torch.float32), layout=FOLDED
        )
    folded = (
        fp8_tiles.pack(payload, plain.scales, element, dummy)
        if plain.format in FP8_FORMATS
        else folding.fold(*plain.unpack(), plain.scales if element == NVFP4 else None, dummy)
    )
    if folded.objection:
        otherwise(f"folding the {plain.format} weight of N={n}, K={k} {folded.objection}")
        return plain
    return replace(plain, data=folded.tiles, scales=folded.scales, layout=FOLDED, residue=folded.residue)


def _in_best_layout(plain: Weight, dummy: bool = False) -> Weight:
    arch, resolved = machine.device_arch(plain.data.device), settings.from_json(plain.options)
    activations = dispatch.default_activations(arch, plain.format, resolved)
    wanted = dispatch.weight_layout(arch, plain.format, activations, plain.n, plain.k, resolved, machine.missing)
    return _arranged(plain, wanted, lambda reason: keep_exact(reason, resolved), dummy)


def prepare_weight(
    payload: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    *,
    layout: str = "row_major",
    global_scale: torch.Tensor | float | None = None,
    widths: Sequence[int] | None = None,
    block: fp8.Block | None = None,
    **options: object,
) -> Weight:
    """Prepares an ``[N, K]`` weight for ``gemm`` on the device where it lies. ``options`` apply to its GEMMs.

    "nvfp4" takes e4m3 block scales, and a ``global_scale`` that multiplies them: one number, one for each row, or one
    for each of the fused projections whose numbers of rows are ``widths``.

    "fp8" takes ``scales`` of those three kinds, or one for each ``block`` of rows and columns, such as ``(128, 128)``.
    The last blocks of each projection may be partial. The scales multiply.
    """
    overrides = settings.encode(**options)
    plain = _plain(payload, scales, format, layout, global_scale, widths, block)
    return _in_best_layout(replace(plain, options=overrides))


def prepare_in_layout(
    layout: str | None,
    payload: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    *,
    global_scale: torch.Tensor | float | None = None,
    widths: Sequence[int] | None = None,
    block: fp8.Block | None = None,
    powers_of_two: bool | None = None,
    dummy: bool = False,
    **options: object,
) -> Weight:
    """``prepare_weight`` into a given layout, from row-major scales. Values that it cannot hold are refused.

    The result's shapes depend on the layout alone, so it can be copied over a weight that captured graphs read. For
    FP8's blocks they also depend on whether the scales are ``powers_of_two``. Either may be None, to follow the values.
    A ``dummy`` weight only stands in for one that will come later, and is folded whatever its values.
    """
    overrides = settings.encode(**options)
    plain = _plain(payload, scales, format, "row_major", global_scale, widths, block, powers_of_two, dummy)
    if layout is None:
        return _in_best_layout(replace(plain, options=overrides), dummy)
    checks.layout_name(layout)
    return _arranged(replace(plain, options=overrides), layout, refuse_reload, dummy)
