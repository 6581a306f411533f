"""How a layer's experts are stored for Hopper: each is a weight of ``folding``, stacked along a first axis.

In the tiles of gate_up, gate and up rows are paired: row ``16 j + i`` is gate row ``8 j + i``, and the eight after
those are the same rows of up. Scales and biases always have the gate's rows first.

Each expert has the scales of a folded weight, shifts included.

In the mixed layout an expert's scales are followed by room for those that it was given. An exact expert has negative
row scales, its own scales there, and its row-major payload at the start of its tiles. So everything about an expert
lies in its own row of each tensor, and moves with it. NVFP4 needs no room: an exact expert's block scales follow its
payload, and its row scales are its global scales, negated.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mx_kernels.backends.hopper import folding, fp8_tiles, packing
from mx_kernels.backends.hopper.layout import PAIRED_ROWS, scales_size
from mx_kernels.spec import fp8, nvfp4
from mx_kernels.spec.formats import BLOCK, FP8_FORMATS, NVFP4, Format, round_up


def gate_first(rows: Tensor) -> Tensor:
    """Interleaved ``[E, 2I, ...]`` rows, with the gate's first."""
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def row_order(n: int, paired: bool, device: torch.device) -> Tensor:
    """The row that each row of the tiles holds."""
    rows = torch.arange(n, device=device)
    return rows.view(2, -1, PAIRED_ROWS).transpose(0, 1).flatten() if paired else rows


def _source_order(n: int, paired: bool, interleaved: bool, device: torch.device) -> Tensor:
    order = row_order(n, paired, device)
    return gate_first(torch.arange(n, device=device)[None])[0, order] if interleaved else order


def fold(
    format: Format,
    payload: Tensor,
    scales: Tensor,
    paired: bool,
    interleaved: bool,
    global_scales: Tensor | None,
    dummy: bool,
) -> tuple[Tensor, Tensor, list[str | None]]:
    """The tiles, the scales, and any objection to each expert. NVFP4's ``global_scales`` have the gate's first."""
    n, device = payload.shape[1], payload.device
    order, source_order = row_order(n, paired, device), _source_order(n, paired, interleaved, device)
    if format.name in FP8_FORMATS:
        tiles, folded_scales, _, objections = fp8_tiles.pack_stack(payload, scales, format, source_order, not dummy)
    else:
        overall = None if global_scales is None else global_scales[:, order]
        tiles, folded_scales, objections = folding.fold_stack(payload, scales, source_order, overall, dummy)
    folded_scales[:, :n] = folded_scales[:, order.argsort()]
    return tiles, folded_scales, objections


def values(tiles: Tensor, row_scales: Tensor, format: Format, n: int, k: int, paired: bool) -> Tensor:
    """One folded expert in float64, with the gate's rows first and its columns still shifted."""
    elements = packing.folded_elements(tiles, format, n, k, torch.float64)[row_order(n, paired, tiles.device).argsort()]
    return elements * row_scales[:, None]


def mixed_width(n: int, k: int, format: Format) -> int:
    if format.name in FP8_FORMATS:
        return scales_size(n, k) + round_up(math.prod(fp8.scale_shape(format, n, k)), 4)
    return scales_size(n, k) + (0 if format == NVFP4 else n * k // BLOCK // 4)


def exact_views(tiles: Tensor, scales: Tensor, format: Format, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Mixed experts as row-major ones. Only the exact ones make sense there."""
    if format == NVFP4:
        return tiles.flatten(1)[:, : nvfp4.joined_size(n, k)], scales[:, :n]
    payload, room = (
        tiles.flatten(1)[:, : n * k // format.per_byte].unflatten(1, (n, -1)),
        scales[:, scales_size(n, k) :],
    )
    if format.name in FP8_FORMATS:
        shape = fp8.scale_shape(format, n, k)
        return payload, room[:, : math.prod(shape)].unflatten(1, shape)
    return payload, room.view(torch.uint8).unflatten(1, (n, -1))


def is_exact(scales: Tensor) -> Tensor:
    return scales[:, 0] < 0


def mix(
    tiles: Tensor,
    folded_scales: Tensor,
    format: Format,
    payload: Tensor,
    scales: Tensor,
    exact: list[int],
    interleaved: bool,
    global_scales: Tensor | None = None,
) -> Tensor:
    """Puts the ``exact`` experts' own bytes in their tiles, and returns the mixed scales."""
    n, k = payload.shape[1], payload.shape[2] * format.per_byte
    mixed = F.pad(folded_scales, (0, mixed_width(n, k, format) - scales_size(n, k)))
    mixed[exact, :n] = -1 if global_scales is None else -global_scales[exact]
    views = exact_views(tiles, mixed, format, n, k)
    for target, source in zip(
        nvfp4.split(views[0], n, k) if format == NVFP4 else views, (payload, scales), strict=True
    ):
        for own in (slice(expert, expert + 1) for expert in exact):
            target[own] = gate_first(source[own]) if interleaved else source[own]
    return mixed
