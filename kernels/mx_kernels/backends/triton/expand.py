"""Expands folded 4-bit tiles into MXFP8's, so that at large M the FP8 GEMM can multiply them with no decoding."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from mx_kernels.backends.hopper.layout import CODE_BYTES, TILE_BYTES
from mx_kernels.backends.triton import launch
from mx_kernels.backends.triton.elements import expand_codes
from mx_kernels.backends.triton.launch import Variant
from mx_kernels.spec import formats

_CODE_BYTES, _FP8_TILE_BYTES = tl.constexpr(CODE_BYTES), tl.constexpr(TILE_BYTES[formats.MXFP8])


@triton.jit
def mx_expand(
    source: tl.tensor, target: tl.tensor, FORMAT: tl.constexpr, BYTES: tl.constexpr, SM: tl.constexpr
) -> None:
    """A program takes a tile. ``packing`` describes both forms."""
    tile, four = tl.program_id(0).to(tl.int64), tl.arange(0, 4)[None, :]
    source, target = source + tile * BYTES, target + tile * _FP8_TILE_BYTES
    piece = tl.arange(0, 256)[:, None]
    half, pair = piece >> 7, piece >> 2 & 31
    words = tl.load(source.to(tl.pointer_type(tl.int32)) + (4 * piece + four), eviction_policy="evict_first")
    if FORMAT == "nvfp4":
        scales = tl.load((source + _CODE_BYTES).to(tl.pointer_type(tl.uint16)) + (8 * pair + 4 * half + four))
    else:
        scales = tl.load(source + _CODE_BYTES + (4 * pair + four)) >> 4 * half & 15
    low, high = expand_codes(words, scales.to(tl.int32), FORMAT)
    # (row, quad, block, high) -> (row, block, high, quad), where the rows are in the source's order
    chunks = tl.reshape(tl.permute(tl.reshape(tl.join(low, high), (64, 4, 8)), (0, 2, 1)), (512, 4))
    chunk = tl.arange(0, 512)[:, None]
    r = (chunk >> 6 & 3) * 16 + (chunk >> 8) * 8 + (chunk >> 3 & 7)
    tl.store(target.to(tl.pointer_type(tl.int32)) + (4 * (8 * r + ((chunk ^ r) & 7)) + four), chunks)


def variants(format: str) -> list[Variant]:
    formats.check_choice("format", format, ("mxfp4", "nvfp4"))
    return [Variant(mx_expand, ("*u8:16", "*u8:16"), (format, TILE_BYTES[formats.weight_format(format)]), 4)]


def expander(format: str, device: torch.device) -> Callable[[int, int, int], None]:
    """Takes the addresses of the source and the target, and the number of tiles. The row scales stay as they are.

    The kernel starts when the one before it has ended, and does not let the next start early.
    """
    kernel = launch.load(variants(format)[0], device)
    return lambda source, target, tiles: kernel((tiles, 1, 1), source, target)
