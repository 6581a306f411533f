"""Packs FP8 weights for Hopper, in the form of folded ones. Elements only ever grow by powers of two, so none rounds.

A column grows by its shift, as far as its elements have room or its block's scale can take that on. A row then grows
until its largest element is in e4m3's top binade, since the CUTLASS GEMM's total has the range of fp16. For the same
reason block scales become *factors* of a power of two, under which no element times its factor exceeds 448.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mx_kernels.backends.hopper import fidelity, folding, packing, shifts
from mx_kernels.backends.hopper.layout import TILE_K, TILE_N, scales_size, set_shifts, shifts_of, tiled_shape
from mx_kernels.spec import reference
from mx_kernels.spec.formats import FP8, MXFP8, NO_SHIFT, Format, round_up
from mx_kernels.spec.fp8 import BLOCK_ROWS


@dataclass(frozen=True, eq=False)
class Residue:
    """What gives the checkpoint's bytes back, kept on the host: its scales, and the exponent by which each row grew."""

    scales: Tensor
    growth: Tensor


class Packed(NamedTuple):
    """A stack of weights."""

    tiles: Tensor
    scales: Tensor
    growth: Tensor
    objections: list[str | None]


class _Stack(NamedTuple):
    """``[E, N, K]`` weights with the scales of their format, and the row that each row of the tiles is to hold."""

    payload: Tensor
    scales: Tensor
    format: Format
    order: Tensor

    def read(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Some rows padded to whole tiles: float32 elements ``[E, R, K]``, and float64 scales ``[E, R, K / 128]``."""
        picked, k = self.order[rows], round_up(self.payload.shape[2], TILE_K)
        padding = -len(picked) % TILE_N
        codes = F.pad(self.payload.view(torch.uint8)[:, picked], (0, k - self.payload.shape[2], 0, padding))
        picked = torch.cat([picked, picked[-1:].expand(padding)])
        scales = self.scales[:, picked, None] if self.format == FP8 else self.scales[:, picked // BLOCK_ROWS]
        return codes.view(FP8.dtype).float(), scales.double().expand(-1, -1, k // TILE_K)


def _choose_shifts(stack: _Stack, chunks: list[slice]) -> tuple[Tensor, Tensor]:
    """Each weight's shifts, padding included, and ``fidelity``'s errors."""
    columns, peaks, rows = [], [], []
    for elements, scales in map(stack.read, chunks):
        sizes = elements.abs_().nan_to_num_(0)
        squares = (reference.blocks(sizes, TILE_K) * scales[..., None]).square_().flatten(2)
        columns.append(squares.sum(1))
        peaks.append(sizes.amax(1))
        rows.append(squares.sum(2))
    norms = torch.stack(columns).sum(0).sqrt()
    chosen = shifts.choose(norms, torch.stack(peaks).amax(0), stack.format)
    shifted = torch.where(chosen == 0, 0, norms / reference.shift_factors(chosen))
    return chosen, fidelity.exact_errors(shifted, torch.cat(rows, 1))


def _factors(scales: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """The factor of each block, and the unit of each row, from the scale and the largest element of each row's blocks.

    A block of zeros may have any scale, so it has no say in the unit.
    """
    scales, peaks = scales[:, ::BLOCK_ROWS], peaks.unflatten(1, (-1, BLOCK_ROWS)).amax(2)
    largest = (scales * peaks).amax(-1, keepdim=True) / FP8.largest
    units = reference.power_of_two(largest.log2().ceil().clamp(-100, 127))
    return torch.where(peaks > 0, scales / units, 1).float(), units[..., 0].repeat_interleave(BLOCK_ROWS, 1)


def _pack_into(packed: Packed, stack: _Stack, shifted: bool) -> Tensor:
    """Fills the tensors of a few weights, and returns ``fidelity``'s errors, with no wait for them."""
    (count, n, k), format = stack.payload.shape, stack.format
    chunks = folding.row_chunks(n, count * k)
    if shifted:
        chosen, errors = _choose_shifts(stack, chunks)
    else:
        chosen = packed.scales.new_full((count, round_up(k, TILE_K)), NO_SHIFT, dtype=torch.uint8)
        errors = fidelity.no_errors(count)
    set_shifts(packed.scales, chosen[:, :k])
    of_blocks, of_elements = (reference.power_of_two(each)[:, None] for each in shifts.split(chosen, format))
    for rows in chunks:
        elements, scales = stack.read(rows)
        peaks = reference.blocks(elements.mul_(of_elements), TILE_K).abs().nan_to_num_(0).amax(-1)
        largest = peaks.amax(-1)
        growth = torch.where(largest > 0, 127 - reference.scale_bytes(largest, MXFP8, "rceil"), 0)
        grown, own = reference.power_of_two(growth), folding.tile_rows(rows)
        tiles = packing.tile_e4m3(elements.mul_(grown[..., None]).flatten(0, 1).to(FP8.dtype))
        packing.elements_of(packed.tiles, format)[:, own] = tiles.unflatten(0, (count, -1))
        units = scales[..., 0]
        if format != FP8:
            factors, units = _factors(scales * of_blocks, peaks * grown[..., None])
            packing.factors_of(packed.tiles)[:, own] = factors.unflatten(1, (-1, TILE_N // BLOCK_ROWS)).transpose(2, 3)
        packed.scales[:, rows] = (units / grown)[:, : rows.stop - rows.start]
        packed.growth[:, rows] = growth[:, : rows.stop - rows.start]
    return errors


def pack_stack(payload: Tensor, scales: Tensor, format: Format, order: Tensor, shifted: bool = True) -> Packed:
    """Packs ``[E, N, K]`` weights with their rows in ``order``, which keeps a block's rows together.

    Unless they are to be ``shifted``, they get no objection either.
    """
    count, n, k = payload.shape
    tensors = (
        payload.new_empty(count, *tiled_shape(format, n, k)),
        payload.new_zeros(count, scales_size(n, k), dtype=torch.float32),
        payload.new_empty(count, n, dtype=torch.uint8),
    )
    errors = []
    for some in folding.stack_chunks(count, n, k):
        tiles, row_scales, growth = (each[some] for each in tensors)
        stack = _Stack(payload[some], scales[some], format, order)
        errors.append(_pack_into(Packed(tiles, row_scales, growth, []), stack, shifted))
    return Packed(*tensors, fidelity.objections(torch.cat(errors)))


def pack(payload: Tensor, scales: Tensor, format: Format, dummy: bool = False) -> folding.Folded[Residue]:
    order = torch.arange(len(payload), device=payload.device)
    tiles, row_scales, growth, (objection,) = pack_stack(payload[None], scales[None], format, order, not dummy)
    return folding.Folded(tiles[0], row_scales[0], Residue(scales.to("cpu", copy=True), growth[0].cpu()), objection)


def unpack(tiles: Tensor, scales: Tensor, format: Format, k: int, residue: Residue) -> tuple[Tensor, Tensor]:
    """The payload and the scales that ``pack`` was given, on the tiles' device."""
    growth, chosen = residue.growth.to(tiles.device).int(), F.pad(shifts_of(scales, k), (0, -k % TILE_K))
    payload, of_elements = tiles.new_empty(len(growth), k), shifts.split(chosen, format)[1][:k]
    for rows in folding.row_chunks(len(growth), k):
        own = packing.elements_of(tiles, format)[folding.tile_rows(rows)]
        elements = packing.folded_elements(own, FP8, rows.stop - rows.start, k)
        payload[rows] = (elements * reference.power_of_two(-growth[rows, None] - of_elements)).to(FP8.dtype)
    return payload, residue.scales.to(tiles.device, copy=True)
