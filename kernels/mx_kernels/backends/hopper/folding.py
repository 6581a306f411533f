"""Folds weights for Hopper: shifts their columns, and multiplies their block scales into elements of one unit a row.

The result is the tiles of ``packing``, and the float32 ``scales`` of ``layout.scales_size``. An NVFP4 row's scale there
is its unit times its global scale.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mx_kernels.backends.hopper import fidelity, packing, shifts
from mx_kernels.backends.hopper.layout import (
    RUN,
    TILE_N,
    rows_of,
    scales_size,
    set_shifts,
    shifts_of,
    tiled_shape,
)
from mx_kernels.backends.hopper.packing import FP4_BIAS, FP4_RUN_LIMIT, FP4_WINDOW, NVFP4_WINDOW, times_powers
from mx_kernels.spec import nvfp4, reference
from mx_kernels.spec.formats import (
    BLOCK,
    MXFP4,
    MXFP8,
    NAN_SCALE,
    NO_SHIFT,
    NVFP4,
    Format,
    ceil_div,
    format_of,
    round_up,
)

_CHUNK_ELEMENTS = 1 << 23
_Residue = TypeVar("_Residue")


@dataclass(frozen=True, eq=False)
class Residue:
    """What folding forgot, kept on the host: the block scales, and the payload bytes that it altered."""

    scales: Tensor
    positions: Tensor
    values: Tensor


@dataclass(frozen=True, eq=False)
class Folded(Generic[_Residue]):
    tiles: Tensor
    scales: Tensor
    residue: _Residue
    objection: str | None
    """Why it may not be used, in words that follow "folding this weight"."""


class _Rows(NamedTuple):
    """Row-major ``[E, N, K]`` weights. Only NVFP4's have ``[E, N]`` global scales."""

    payload: Tensor
    scales: Tensor
    global_scales: Tensor | None

    @property
    def format(self) -> Format:
        return format_of(self.payload) if self.global_scales is None else NVFP4

    def chunks(self) -> list[tuple[slice, "_Rows"]]:
        count, n, width = self.payload.shape
        return [
            (rows, _Rows(*(None if each is None else each[:, rows] for each in self)))  # type: ignore[arg-type]
            for rows in row_chunks(n, count * width * self.format.per_byte)
        ]

    def values(self, elements: Tensor) -> Tensor:
        """In float64, with zeros for NaN, which spoils its row however that is folded."""
        if self.global_scales is None:
            sizes = reference.decode_scales(self.scales).double()
        else:
            sizes = self.scales.double() * self.global_scales[..., None]
        return (reference.blocks(elements, self.format.block) * sizes[..., None]).flatten(-2).nan_to_num_(0)


def row_chunks(n: int, k: int) -> list[slice]:
    """Whole tiles of rows, few enough at a time that the temporaries stay small."""
    step = round_up(max(1, _CHUNK_ELEMENTS // k), TILE_N)
    return [slice(start, min(n, start + step)) for start in range(0, n, step)]


def stack_chunks(count: int, n: int, k: int) -> list[slice]:
    """The weights of a stack that share a chunk. A large one is alone."""
    step = max(1, _CHUNK_ELEMENTS // (round_up(n, TILE_N) * k))
    return [slice(first, first + step) for first in range(0, count, step)]


def tile_rows(rows: slice) -> slice:
    return slice(rows.start // TILE_N, ceil_div(rows.stop, TILE_N))


def _fold_mxfp8(elements: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Some rows' tiles, each row's unit as a scale byte, and the elements in that unit."""
    largest = reference.blocks(elements).abs().nan_to_num(0).amax(-1)
    least = torch.where(largest == 0, 0, scales + reference.scale_bytes(largest, MXFP8, "rceil") - 127)
    units = least.amax(-1, keepdim=True).clamp(1, 254)
    folded = reference.encode(times_powers(elements, scales - units), MXFP8)
    return packing.tile_e4m3(folded), units, folded.float()


def _fold_mxfp4(elements: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's largest block gets the top of the window, or up to two steps less if a run is nearly as large."""
    sums = reference.blocks(elements).abs().sum(-1)
    units = ((scales * (sums > 0)).amax(-1, keepdim=True) - (FP4_WINDOW - FP4_BIAS)).clamp(1, 252)
    sums = F.pad(sums * reference.power_of_two((scales - units).clamp(-64, 64)), (0, -sums.shape[1] % (RUN // BLOCK)))
    heaviest = sums.unflatten(1, (-1, RUN // BLOCK)).sum(-1).amax(-1, keepdim=True)
    units = units + (heaviest > FP4_RUN_LIMIT) + (heaviest > 2 * FP4_RUN_LIMIT)
    exponents = scales - units + FP4_BIAS
    payload = reference.encode(times_powers(elements, exponents.clamp(max=0)), MXFP4)
    held = exponents.clamp(0, FP4_WINDOW)
    tiles = packing.pack_fp4(reference.unpack_nibbles(payload), held.to(torch.uint8))
    return tiles, units, times_powers(reference.decode(payload), held - FP4_BIAS)


def _fold_nvfp4(elements: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for float32 scales and units. The elements are those from before the tensor cores' rounding to e4m3.

    The largest scale of a block that is not all zeros lands in the window's top binade. A block that then lies under
    the window takes its least scale, and its elements are rounded again.
    """
    elements = reference.blocks(elements, NVFP4.block)
    top = (scales * (elements != 0).any(-1)).amax(-1, keepdim=True).clamp(min=2.0**-9)
    units = reference.power_of_two((top.view(torch.int32) >> 23) - 127 - 5)
    held = (scales / units).clamp(*NVFP4_WINDOW)
    payload = reference.encode((elements * (scales / units / held).clamp(max=1)[..., None]).flatten(-2), NVFP4)
    return packing.pack_nvfp4(payload, held.to(nvfp4.SCALE_DTYPE)), units, nvfp4.scaled(payload, held)


def _fold_rows(given: _Rows, elements: Tensor, column_shifts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tiles of whole stacks or of some rows of one weight, their row scales, and the float64 values of both."""
    format, leading = given.format, elements.shape[:2]
    of_blocks, of_elements = (each[:, None] for each in shifts.split(column_shifts, format))
    elements = (elements * reference.power_of_two(of_elements)).flatten(0, 1)
    if given.global_scales is None:
        fold = _fold_mxfp8 if format == MXFP8 else _fold_mxfp4
        tiles, units, held = fold(elements, (given.scales + of_blocks).flatten(0, 1))
        spoiled = (given.scales == NAN_SCALE).any(-1)
        row_scales = reference.decode_scales(torch.where(spoiled, NAN_SCALE, units.view(leading)))
    else:
        scales = given.scales.float().abs() * reference.power_of_two(of_blocks)
        tiles, units, held = _fold_nvfp4(elements, scales.flatten(0, 1))
        row_scales = units.view(leading) * given.global_scales
    return tiles, row_scales, held.unflatten(0, leading) * row_scales[..., None].double()


def _survey(weights: _Rows) -> tuple[Tensor, Tensor]:
    """The shifts that each weight needs, and the sum of each row's squares."""
    columns, peaks, rows = [], [], []
    for _, some in weights.chunks():
        elements = reference.decode(some.payload)
        squares = some.values(elements).square_()
        columns.append(squares.sum(1))
        peaks.append(elements.abs().amax(1))
        rows.append(squares.sum(2))
    norms = torch.stack(columns).sum(0).sqrt()
    return shifts.choose(norms, torch.stack(peaks).amax(0), weights.format), torch.cat(rows, 1)


def _fold_into(tiles: Tensor, scales: Tensor, weights: _Rows, dummy: bool) -> Tensor:
    """Fills the tiles and the zeroed scales of a stack, and returns ``fidelity``'s errors, with no wait for them.

    Several weights must have whole tiles of rows, and fit one chunk together. The scales may leave that padding out.
    """
    k, tally = weights.payload.shape[2] * weights.format.per_byte, fidelity.Tally()
    n = rows_of(scales, k)
    if dummy:
        column_shifts = scales.new_full((len(scales), k), NO_SHIFT, dtype=torch.uint8)
    else:
        column_shifts, row_squares = _survey(weights)
    set_shifts(scales, column_shifts)
    growth = torch.where(column_shifts == 0, 0, reference.shift_factors(column_shifts).double().reciprocal())[:, None]
    for rows, some in weights.chunks():
        elements = reference.decode(some.payload)
        own_tiles, row_scales, held = _fold_rows(some, elements, column_shifts)
        tiles[:, tile_rows(rows)] = own_tiles.unflatten(0, (len(tiles), -1))
        scales[:, :n][:, rows] = row_scales[:, : n - rows.start]
        if not dummy:
            given = some.values(elements).mul_(growth)
            tally.add(given, torch.where((given == 0) | held.isnan(), 0, held - given))
    return fidelity.no_errors(len(scales)) if dummy else tally.errors(row_squares)


def fold(payload: Tensor, scales: Tensor, global_scales: Tensor | None = None, dummy: bool = False) -> Folded[Residue]:
    """Folds a row-major ``[N, K]`` weight on its own device. It is NVFP4 if its rows have ``global_scales``.

    The values of a ``dummy`` mean nothing, so it gets neither shifts nor an objection.
    """
    weight = _Rows(payload[None], scales[None], None if global_scales is None else global_scales[None])
    n, k = payload.shape[0], payload.shape[1] * weight.format.per_byte
    tiles = payload.new_empty(tiled_shape(weight.format, n, k))
    folded_scales = payload.new_zeros(scales_size(n, k), dtype=torch.float32)
    errors = _fold_into(tiles[None], folded_scales[None], weight, dummy)
    positions, values = [], []
    for rows in row_chunks(n, k):
        original = payload[rows].contiguous().view(torch.uint8).flatten()
        restored = _restored(tiles, folded_scales, weight.format, scales, rows).view(torch.uint8).flatten()
        altered = (restored != original).nonzero()[:, 0]
        positions.append(altered.cpu() + rows.start * payload.shape[1])
        values.append(original[altered].cpu())
    residue = Residue(scales.to("cpu", copy=True).contiguous(), torch.cat(positions), torch.cat(values))
    return Folded(tiles, folded_scales, residue, fidelity.objections(errors)[0])


def fold_stack(
    payload: Tensor, scales: Tensor, order: Tensor, global_scales: Tensor | None = None, dummy: bool = False
) -> tuple[Tensor, Tensor, list[str | None]]:
    """Folds ``[E, N, K]`` weights for good: their tiles and scales, with the rows in ``order``, and any objections.

    Small weights share a chunk. NVFP4's ``global_scales`` are ``[E, N]``, and in that order already.
    """
    format, (count, n, width) = _Rows(payload, scales, global_scales).format, payload.shape
    k, padding = width * format.per_byte, -n % TILE_N
    tiles = payload.new_empty(count, *tiled_shape(format, n, k))
    folded_scales = payload.new_zeros(count, scales_size(n, k), dtype=torch.float32)
    errors = []
    for some in stack_chunks(count, n, k):
        own, own_scales = (
            F.pad(each[some].view(torch.uint8)[:, order], (0, 0, 0, padding)).view(each.dtype)
            for each in (payload, scales)
        )
        overall = None if global_scales is None else F.pad(global_scales[some], (0, padding))
        errors.append(_fold_into(tiles[some], folded_scales[some], _Rows(own, own_scales, overall), dummy))
    return tiles, folded_scales, fidelity.objections(torch.cat(errors))


def shifted_values(tiles: Tensor, scales: Tensor, format: Format, k: int, dtype: torch.dtype) -> Tensor:
    """The ``[N, k]`` values by which a GEMM multiplies an activation that was folded for this weight."""
    n = rows_of(scales, k)
    return packing.folded_elements(tiles, format, n, k, dtype) * scales[:n, None]


def values(tiles: Tensor, scales: Tensor, format: Format, k: int, dtype: torch.dtype) -> Tensor:
    """The ``[N, k]`` values of a folded weight, in float32 or float64."""
    return shifted_values(tiles, scales, format, k, dtype) * reference.shift_factors(shifts_of(scales, k))


def _restored(tiles: Tensor, folded_scales: Tensor, format: Format, scales: Tensor, rows: slice) -> Tensor:
    """Some rows of the payload that goes with the original ``scales``, as far as the tiles hold it."""
    own = tiles[tile_rows(rows)]
    n, k = rows.stop - rows.start, scales.shape[1] * format.block
    of_blocks, of_elements = shifts.split(shifts_of(folded_scales, k), format)
    if format == NVFP4:
        elements = reference.decode(packing.unpack_nvfp4(own)[0])[:n, :k]
    else:
        units = (folded_scales[rows].view(torch.int32) >> 23 & 255)[:, None]
        elements = times_powers(packing.folded_elements(own, format, n, k), units - scales[rows] - of_blocks)
    return reference.encode(elements * reference.power_of_two(-of_elements), format)


def unfold(tiles: Tensor, folded_scales: Tensor, format: Format, residue: Residue) -> tuple[Tensor, Tensor]:
    """The row-major payload and scales that ``fold`` was given, on the tiles' device."""
    scales = residue.scales.to(tiles.device, copy=True)
    n, k = scales.shape[0], scales.shape[1] * format.block
    payload = tiles.new_empty(n, k // format.per_byte)
    for rows in row_chunks(n, k):
        payload[rows] = _restored(tiles, folded_scales, format, scales, rows)
    payload.view(torch.uint8).view(-1)[residue.positions.to(tiles.device)] = residue.values.to(tiles.device)
    return payload, scales
