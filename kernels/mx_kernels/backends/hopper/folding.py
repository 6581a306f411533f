"""Folds weights against one exponent a row, and packs them in the tiles that both Hopper GEMMs stream.

A packed weight is ``[ceil(N / 64), ceil(K / 128), bytes of a tile]`` with a float32 scale for each of the N rows. A
tile covers 64 rows and 128 columns, padded with zeros, so that a pipeline stage is one bulk copy.

MXFP8, 8192 bytes: the folded e4m3 elements as wgmma reads them from shared memory. Element (r, k) is at
``r * 128 + (k // 16 ^ r % 8) * 16 + k % 16``.

MXFP4, 4224 bytes: e2m1 codes in the order of wgmma's register fragments, then 4-bit block exponents. With
``r = 16 * warp + 8 * half + group`` and ``k = 32 * block + 16 * high + 4 * quad + i``:

- 32-bit word ``512 * half + 4 * (32 * warp + 4 * group + quad) + block`` holds the magnitude of element (r, k) at bit
  ``16 * high + 4 * i``, where a byte permute takes its selector, and the sign at bit ``8 * i + 7 - 4 * high``.
- Nibble ``half`` of byte ``4096 + 4 * (8 * warp + group) + block`` holds an exponent s from 0 to 11. The folded element
  is ``code * 2 ** (s - 5)``, which is always a normal e4m3 number or zero.
- The magnitudes in each run of 256 columns add up to at most 2^15. The CUTLASS GEMM relies on that to convert a run's
  sum to fp16 without scaling it.

NVFP4, 4608 bytes: codes as for MXFP4, but that magnitudes 2 and 3 change places, then the scales of ``nvfp4.windowed``.

- Byte ``4096 + 16 * (8 * warp + group) + 8 * half + 2 * block + high`` holds an e4m3 scale s, from 16 to 103 as a byte,
  in padding too. Bit 7 is set where its mantissa is 1 to 5, so that ``t = s + 4 + bit 7`` is the byte nearest to 1.5 s.
- The stored magnitudes 0 to 7 then stand for the e4m3 bytes ``0, s - 8, t, s, s + 8, t + 8, s + 16, t + 16``. The swap
  makes s and t alternate, so that both halves of that table are one word plus a constant.
- A row's scale is its unit times its global scale.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from mx_kernels.backends.hopper.layout import RUN, TILE_K, TILE_N, prepared_format, tiled_shape
from mx_kernels.spec import nvfp4, reference
from mx_kernels.spec.formats import BLOCK, MXFP4, MXFP8, NAN_SCALE, NVFP4, Format, ceil_div, format_of, round_up

FP4_WINDOW, FP4_BIAS, FP4_RUN_LIMIT = 11, 5, 2**15
MAX_COLUMN_CHANGE = 0.01
"""A weight is not folded if that would change a group of 32 input columns by more than this, in relative L2 norm."""
CODE_BYTES = TILE_N * TILE_K // 2
_CHUNK_ELEMENTS = 1 << 24


@dataclass(frozen=True, eq=False)
class Residue:
    """What folding forgot, kept on the host: the block scales, and the payload bytes that it altered."""

    scales: torch.Tensor
    positions: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True, eq=False)
class Folded:
    tiles: torch.Tensor
    row_scales: torch.Tensor
    residue: Residue
    column_change: float


def _to_tiles(x: torch.Tensor, width: int) -> torch.Tensor:
    """``[rows, columns]`` as ``[row tiles, column tiles, TILE_N, width]``."""
    rows, columns = x.shape
    x = F.pad(x, (0, round_up(columns, width) - columns, 0, round_up(rows, TILE_N) - rows))
    return x.view(-1, TILE_N, ceil_div(columns, width), width).transpose(1, 2)


def _from_tiles(tiles: torch.Tensor) -> torch.Tensor:
    return tiles.transpose(1, 2).flatten(2).flatten(0, 1)


def _swizzle(tiles: torch.Tensor) -> torch.Tensor:
    """Applies or undoes the 128-byte swizzle of ``[..., 8192]`` tiles."""
    chunk = torch.arange(TILE_N * 8, device=tiles.device)
    return tiles.unflatten(-1, (-1, 16))[..., chunk ^ (chunk // 8 % 8), :].flatten(-2)


def tile_e4m3(elements: torch.Tensor) -> torch.Tensor:
    return _swizzle(_to_tiles(elements.view(torch.uint8), TILE_K).flatten(2)).view(MXFP8.dtype)


def _fp4_bit_positions(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Where the magnitude and the sign of element ``4 * high + i`` of a word lie."""
    element = torch.arange(8, dtype=torch.int32, device=device)
    return 4 * element, 8 * (element % 4) + 7 - 4 * (element // 4)


def _pack_codes(codes: torch.Tensor) -> torch.Tensor:
    tiles = _to_tiles(codes, TILE_K)
    grid = tiles.shape[:2]
    # (warp, half, group, block, high, quad, i) -> (half, warp, group, quad, block, high, i)
    elements = tiles.reshape(-1, 4, 2, 8, 4, 2, 4, 4).permute(0, 2, 1, 3, 6, 4, 5, 7).reshape(*grid, -1, 8).int()
    magnitude_at, sign_at = _fp4_bit_positions(codes.device)
    return ((elements & 7) << magnitude_at | (elements >> 3) << sign_at).sum(-1, dtype=torch.int32).view(torch.uint8)


def _unpack_codes(tiles: torch.Tensor) -> torch.Tensor:
    """As a row-major payload, with the padding."""
    grid, words = tiles.shape[:2], tiles[..., :CODE_BYTES].contiguous().view(torch.int32)[..., None]
    magnitude_at, sign_at = _fp4_bit_positions(tiles.device)
    elements = (words >> magnitude_at & 7 | (words >> sign_at & 1) << 3).to(torch.uint8)
    codes = elements.view(-1, 2, 4, 8, 4, 4, 2, 4).permute(0, 2, 1, 3, 5, 6, 4, 7).reshape(*grid, TILE_N, TILE_K)
    codes = _from_tiles(codes)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _pack_fp4(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    halves = _to_tiles(exponents, TILE_K // BLOCK).flatten(2).unflatten(2, (4, 2, 32))
    return torch.cat([_pack_codes(codes), (halves[..., 0, :] | halves[..., 1, :] << 4).flatten(2)], dim=-1)


def _unpack_fp4(tiles: torch.Tensor) -> torch.Tensor:
    grid = tiles.shape[:2]
    pairs = tiles[..., CODE_BYTES:].reshape(*grid, 4, 32)
    exponents = _from_tiles(torch.stack([pairs & 15, pairs >> 4], dim=-2).view(*grid, TILE_N, TILE_K // BLOCK))
    return _shift(reference.decode(_unpack_codes(tiles)), exponents.int() - FP4_BIAS)


def _swap_codes(payload: torch.Tensor) -> torch.Tensor:
    """Exchanges magnitudes 2 and 3 in both halves of each byte."""
    return payload ^ (payload >> 1 & ~(payload >> 2) & 0x11)


def _pack_nvfp4(payload: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    held = _to_tiles(scales.view(torch.uint8), TILE_K // NVFP4.block).clamp(min=16)
    held = held | ((held - 1 & 7) < 5).to(torch.uint8) << 7
    # (warp, half, group, block) -> (warp, group, half, block)
    held = held.unflatten(2, (4, 2, 8)).transpose(3, 4).flatten(2)
    return torch.cat([_pack_codes(reference.unpack_nibbles(_swap_codes(payload))), held], dim=-1)


def _unpack_nvfp4(tiles: torch.Tensor) -> reference.Quantized:
    held = (tiles[..., CODE_BYTES:] & 127).unflatten(2, (4, 8, 2, 8)).transpose(3, 4).flatten(2, 4)
    return _swap_codes(_unpack_codes(tiles)), _from_tiles(held).view(nvfp4.SCALE_DTYPE)


def _shift(elements: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Multiplies each block by a power of two. Past 2^64 either way, every element saturates or vanishes alike."""
    return (reference.blocks(elements) * reference.power_of_two(exponents.clamp(-64, 64))[..., None]).flatten(-2)


def folded_elements(tiles: torch.Tensor, n: int, k: int) -> torch.Tensor:
    """The ``[n, k]`` float32 values that the tensor cores multiply, before the row scales."""
    if (format := prepared_format(tiles)) == NVFP4:
        return reference.encode(nvfp4.scaled(*_unpack_nvfp4(tiles)), MXFP8)[:n, :k].float()
    if format == MXFP4:
        return _unpack_fp4(tiles)[:n, :k]
    rows = _from_tiles(_swizzle(tiles.view(torch.uint8)).unflatten(-1, (TILE_N, TILE_K)))
    return rows[:n, :k].view(MXFP8.dtype).float()


def _fp4_units(elements: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Each row's largest block gets the top of the window, or up to two steps less if a run is nearly as large."""
    sums = reference.blocks(elements).abs().sum(-1)
    units = ((scales * (sums > 0)).amax(-1, keepdim=True) - (FP4_WINDOW - FP4_BIAS)).clamp(min=1)
    sums = F.pad(sums * reference.power_of_two((scales - units).clamp(-64, 64)), (0, -sums.shape[1] % (RUN // BLOCK)))
    heaviest = sums.unflatten(1, (-1, RUN // BLOCK)).sum(-1).amax(-1, keepdim=True)
    return units + (heaviest > FP4_RUN_LIMIT) + (heaviest > 2 * FP4_RUN_LIMIT)


def _fold_rows(elements: torch.Tensor, scales: torch.Tensor, format: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """The tiles of some rows, and each row's unit as a scale byte."""
    if format == MXFP8:
        units = reference.tight_scales(elements, scales).amax(-1, keepdim=True).clamp(1, 254)
        return tile_e4m3(reference.encode(_shift(elements, scales - units), MXFP8)), units
    units = _fp4_units(elements, scales)
    exponents = scales - units + FP4_BIAS
    codes = reference.unpack_nibbles(reference.encode(_shift(elements, exponents.clamp(max=0)), MXFP4))
    return _pack_fp4(codes, exponents.clamp(0, FP4_WINDOW).to(torch.uint8)), units


def _row_chunks(n: int, k: int) -> list[slice]:
    """Whole tiles of rows, few enough at a time that the float32 temporaries stay small."""
    step = round_up(max(1, _CHUNK_ELEMENTS // k), TILE_N)
    return [slice(start, min(n, start + step)) for start in range(0, n, step)]


def _tile_rows(rows: slice) -> slice:
    return slice(rows.start // TILE_N, ceil_div(rows.stop, TILE_N))


def _unfold(tiles: torch.Tensor, units: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Folded rows as float32 elements under their original block scales."""
    n, columns = scales.shape
    return _shift(folded_elements(tiles, n, columns * BLOCK), units - scales)


def _squares(left: torch.Tensor, given: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Those of the change and of the weight, summed over each tile's rows for each block of columns."""
    squares = torch.stack([reference.blocks(each).square().nansum(-1) for each in (left - given, given)], 1)
    squares = squares * factors.double().square()[:, None]
    return F.pad(squares, (0, 0, 0, 0, 0, -len(given) % TILE_N)).unflatten(0, (-1, TILE_N)).sum(1)


def _fold_nvfp4(payload: torch.Tensor, scales: torch.Tensor, global_scales: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The change is what the window loses. The rounding to e4m3 is the same for every weight, and is left out."""
    kept, held, units = nvfp4.windowed(payload, scales)
    squares = _squares(nvfp4.scaled(kept, held) * units[:, None], nvfp4.scaled(payload, scales), global_scales[:, None])
    return _pack_nvfp4(kept, held), units * global_scales, kept, squares


def _fold_chunk(payload: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    """Some rows' tiles and row scales, what folding left of them, and their ``_squares``.

    What is left is float32 elements, or with NVFP4's global scales in ``overall`` a payload.
    """
    if overall is not None:
        return _fold_nvfp4(payload, scales, overall)
    elements, scales = reference.decode(payload), scales.int()
    tiles, units = _fold_rows(elements, scales, format_of(payload))
    spoiled = (scales == NAN_SCALE).any(-1, keepdim=True)
    units = torch.where(spoiled, NAN_SCALE, units)
    restored = _unfold(tiles, units, scales)
    squares = _squares(restored, elements, torch.where(spoiled, 0, reference.decode_scales(scales)))
    return tiles, reference.decode_scales(units[:, 0]), restored, squares


def _column_change(squares: torch.Tensor) -> torch.Tensor:
    """From ``[..., row tiles, 2, blocks]``."""
    change, size = squares.sum(-3).unbind(-2)
    return (change / size).nan_to_num(0).amax(-1).sqrt()


def fold(payload: torch.Tensor, scales: torch.Tensor, global_scales: torch.Tensor | None = None) -> Folded:
    """Folds a row-major ``[N, K]`` weight on its own device. It is NVFP4 if its rows have ``global_scales``."""
    format = format_of(payload) if global_scales is None else NVFP4
    n, k = payload.shape[0], payload.shape[1] * format.per_byte
    tiles, row_scales = payload.new_empty(tiled_shape(format, n, k)), payload.new_empty(n, dtype=torch.float32)
    squares, positions, values = [], [], []
    for rows in _row_chunks(n, k):
        original, overall = payload[rows].contiguous(), None if global_scales is None else global_scales[rows]
        tiles[_tile_rows(rows)], row_scales[rows], restored, summed = _fold_chunk(original, scales[rows], overall)
        squares.append(summed)
        original = original.view(torch.uint8).flatten()
        restored = restored if format == NVFP4 else reference.encode(restored, format).view(torch.uint8)
        altered = (restored.flatten() != original).nonzero()[:, 0]
        positions.append(altered.cpu() + rows.start * payload.shape[1])
        values.append(original[altered].cpu())
    residue = Residue(scales.to("cpu", copy=True).contiguous(), torch.cat(positions), torch.cat(values))
    return Folded(tiles, row_scales, residue, _column_change(torch.cat(squares)).item())


def fold_stack(
    payload: torch.Tensor, scales: torch.Tensor, order: torch.Tensor, global_scales: torch.Tensor | None = None
) -> tuple[torch.Tensor, ...]:
    """Folds ``[E, N, K]`` weights for good: their tiles, with the rows in ``order``, the scales of those rows, and each
    weight's column change. Small weights share a chunk, and nothing waits for the device. NVFP4's ``global_scales``
    are ``[E, N]``, and in that order already.
    """
    format, (count, n, width) = format_of(payload) if global_scales is None else NVFP4, payload.shape
    k, padded = width * format.per_byte, round_up(n, TILE_N)
    tiles = payload.new_empty(count, *tiled_shape(format, n, k))
    row_scales = payload.new_empty(count, padded, dtype=torch.float32)
    changes = payload.new_empty(count, dtype=torch.float64)
    step = max(1, _CHUNK_ELEMENTS // (padded * k))
    for some in (slice(first, first + step) for first in range(0, count, step)):
        own, own_scales = (
            F.pad(each[some].view(torch.uint8)[:, order], (0, 0, 0, padded - n)).flatten(0, 1)
            for each in (payload, scales)
        )
        squares, own_tiles, own_row_scales = [], tiles[some].flatten(0, 1), row_scales[some].flatten()
        for rows in _row_chunks(len(own), k):
            overall = None if global_scales is None else F.pad(global_scales[some], (0, padded - n)).flatten()[rows]
            chunk = _fold_chunk(own[rows].view(format.dtype), own_scales[rows].view(scales.dtype), overall)
            own_tiles[_tile_rows(rows)], own_row_scales[rows] = chunk[:2]
            squares.append(chunk[3])
        changes[some] = _column_change(torch.cat(squares).unflatten(0, (-1, padded // TILE_N)))
    return tiles, row_scales[:, :n], changes


def unfold(tiles: torch.Tensor, row_scales: torch.Tensor, residue: Residue) -> tuple[torch.Tensor, torch.Tensor]:
    """The row-major payload and scales that ``fold`` was given, on the tiles' device."""
    format, scales = prepared_format(tiles), residue.scales.to(tiles.device, copy=True)
    n, k = scales.shape[0], scales.shape[1] * format.block
    units = (row_scales.view(torch.int32) >> 23 & 255)[:, None]
    payload = tiles.new_empty(n, k // format.per_byte)
    for rows in _row_chunks(n, k):
        own = tiles[_tile_rows(rows)]
        if format == NVFP4:
            payload[rows] = _unpack_nvfp4(own)[0][: rows.stop - rows.start, : payload.shape[1]]
        else:
            payload[rows] = reference.encode(_unfold(own, units[rows], scales[rows].int()), format)
    payload.view(torch.uint8).view(-1)[residue.positions.to(tiles.device)] = residue.values.to(tiles.device)
    return payload, scales
