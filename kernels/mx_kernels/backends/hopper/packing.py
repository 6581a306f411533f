"""The tiles in which both Hopper GEMMs stream a folded weight.

A packed weight is ``[ceil(N / 64), ceil(K / 128), bytes of a tile]``. A tile covers 64 rows and 128 columns, padded
with zeros, so that a pipeline stage is one bulk copy.

MXFP8, 8192 bytes: the folded e4m3 elements as wgmma reads them from shared memory. Element (r, k) is at
``r * 128 + (k // 16 ^ r % 8) * 16 + k % 16``.

FP8 is the same. With block scales, a weight's tiles are followed by eight float32 *factors* for each, in the same
order: one for every eight of its rows. The shape counts them as 32 more bytes a tile, though they do not lie in it.

MXFP4, 4224 bytes: e2m1 codes in the order of wgmma's register fragments, then 4-bit block exponents. With
``r = 16 * warp + 8 * half + group`` and ``k = 32 * block + 16 * high + 4 * quad + i``:

- 32-bit word ``512 * half + 4 * (32 * warp + 4 * group + quad) + block`` holds the magnitude of element (r, k) at bit
  ``16 * high + 4 * i``, where a byte permute takes its selector, and the sign at bit ``8 * i + 7 - 4 * high``.
- Nibble ``half`` of byte ``4096 + 4 * (8 * warp + group) + block`` holds an exponent s from 0 to 11. The folded element
  is ``code * 2 ** (s - 5)``, which is always a normal e4m3 number or zero.
- The magnitudes in each run of 256 columns add up to at most 2^15. The CUTLASS GEMM relies on that to convert a run's
  sum to fp16 without scaling it.

NVFP4, 4608 bytes: codes as for MXFP4, but that magnitudes 2 and 3 change places, then a scale for each block of 16.

- Byte ``4096 + 16 * (8 * warp + group) + 8 * half + 2 * block + high`` holds an e4m3 scale s, from 16 to 103 as a byte,
  in padding too. Bit 7 is set where its mantissa is 1 to 5, so that ``t = s + 4 + bit 7`` is the byte nearest to 1.5 s.
- The stored magnitudes 0 to 7 then stand for the e4m3 bytes ``0, s - 8, t, s, s + 8, t + 8, s + 16, t + 16``. The swap
  makes s and t alternate, so that both halves of that table are one word plus a constant.
"""

import torch
import torch.nn.functional as F

from mx_kernels.backends.hopper.layout import CODE_BYTES, FACTOR_BYTES, TILE_BYTES, TILE_K, TILE_N
from mx_kernels.spec import fp8, nvfp4, reference
from mx_kernels.spec.formats import BLOCK, FP8, FP8_BLOCK, MXFP4, MXFP8, NVFP4, Format, ceil_div, round_up

FP4_WINDOW, FP4_BIAS, FP4_RUN_LIMIT = 11, 5, 2**15
NVFP4_WINDOW = (2.0**-5, 60.0)
"""The block scales that a tile holds. Every element times one of them rounds to a normal e4m3 number or zero."""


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


def elements_of(tiles: torch.Tensor, format: Format) -> torch.Tensor:
    """A view of the tiles of one FP8 weight or of a stack, without any factors."""
    grid, size = tiles.shape[-3:-1], TILE_BYTES[FP8]
    return tiles if format == FP8 else tiles.flatten(-3)[..., : grid.numel() * size].unflatten(-1, (*grid, size))


def factors_of(tiles: torch.Tensor) -> torch.Tensor:
    """A view of the factors, as ``[..., row tiles, column tiles, 8]``."""
    grid = tiles.shape[-3:-1]
    return tiles.flatten(-3)[..., -grid.numel() * FACTOR_BYTES :].view(torch.float32).unflatten(-1, (*grid, -1))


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


def pack_fp4(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    halves = _to_tiles(exponents, TILE_K // BLOCK).flatten(2).unflatten(2, (4, 2, 32))
    return torch.cat([_pack_codes(codes), (halves[..., 0, :] | halves[..., 1, :] << 4).flatten(2)], dim=-1)


def _unpack_fp4(tiles: torch.Tensor) -> torch.Tensor:
    grid = tiles.shape[:2]
    pairs = tiles[..., CODE_BYTES:].reshape(*grid, 4, 32)
    exponents = _from_tiles(torch.stack([pairs & 15, pairs >> 4], dim=-2).view(*grid, TILE_N, TILE_K // BLOCK))
    return times_powers(reference.decode(_unpack_codes(tiles)), exponents.int() - FP4_BIAS)


def _swap_codes(payload: torch.Tensor) -> torch.Tensor:
    """Exchanges magnitudes 2 and 3 in both halves of each byte."""
    return payload ^ (payload >> 1 & ~(payload >> 2) & 0x11)


def pack_nvfp4(payload: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    held = _to_tiles(scales.view(torch.uint8), TILE_K // NVFP4.block).clamp(min=16)
    held = held | ((held - 1 & 7) < 5).to(torch.uint8) << 7
    # (warp, half, group, block) -> (warp, group, half, block)
    held = held.unflatten(2, (4, 2, 8)).transpose(3, 4).flatten(2)
    return torch.cat([_pack_codes(reference.unpack_nibbles(_swap_codes(payload))), held], dim=-1)


def unpack_nvfp4(tiles: torch.Tensor) -> reference.Quantized:
    held = (tiles[..., CODE_BYTES:] & 127).unflatten(2, (4, 8, 2, 8)).transpose(3, 4).flatten(2, 4)
    return _swap_codes(_unpack_codes(tiles)), _from_tiles(held).view(nvfp4.SCALE_DTYPE)


def times_powers(elements: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Multiplies each block by a power of two. Past 2^64 either way, every element saturates or vanishes alike."""
    return (reference.blocks(elements) * reference.power_of_two(exponents.clamp(-64, 64))[..., None]).flatten(-2)


def folded_elements(
    tiles: torch.Tensor, format: Format, n: int, k: int, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """The ``[n, k]`` values that a GEMM sums, before the row scales. Those with factors are exact only in float64."""
    if format == NVFP4:
        return reference.encode(nvfp4.scaled(*unpack_nvfp4(tiles)), MXFP8)[:n, :k].to(dtype)
    if format == MXFP4:
        return _unpack_fp4(tiles)[:n, :k].to(dtype)
    if format == FP8_BLOCK:
        elements = folded_elements(elements_of(tiles, format), FP8, n, k, FP8.dtype)
        return fp8.values(elements, factors_of(tiles).transpose(1, 2).flatten(0, 1), format, dtype)
    rows = _from_tiles(_swizzle(tiles.view(torch.uint8)).unflatten(-1, (TILE_N, TILE_K)))
    return rows[:n, :k].view(MXFP8.dtype).to(dtype)
