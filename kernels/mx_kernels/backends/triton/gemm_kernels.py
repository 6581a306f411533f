"""The portable GEMM's kernels. MX values are exact in bfloat16, so they multiply there and add in float32.

So is an NVFP4 element times its block scale, and the global scale multiplies the sum. FP8's scales multiply
sums too. The activation is decoded once. The weight is decoded as it streams, and takes the matrix unit's long side.
"""

import triton
import triton.language as tl

from mx_kernels.backends.hopper.layout import TILE_BYTES
from mx_kernels.backends.triton.elements import (
    FOLDED,
    SEGMENT,
    bytes_of,
    decode,
    expand_codes,
    load_elements,
    scale_offset,
    scale_value,
)
from mx_kernels.spec import formats

LAYOUTS = ("row_major", "swizzle_128x4", "swizzle_8x4", "aiter_shuffle", formats.FOLDED)
_FP4_TILE_BYTES = tl.constexpr(TILE_BYTES[formats.MXFP4])
_NVFP4_TILE_BYTES = tl.constexpr(TILE_BYTES[formats.NVFP4])
_FP8_TILE_BYTES = tl.constexpr(TILE_BYTES[formats.FP8])
_GROUP = tl.constexpr(8)


@triton.jit
def mx_decode(
    x: tl.tensor,
    payload: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    layout: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCKS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """``layout`` is an index into ``LAYOUTS``, so that one kernel serves whichever a call brings."""
    row, block = tl.program_id(0), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    elements = load_elements(payload, row, block, blocks, FORMAT, SM)
    if layout == 4:
        segments = scales.to(tl.pointer_type(tl.float32)) + row.to(tl.int64) * tl.cdiv(blocks, SEGMENT // 32)
        factor = tl.load(segments + block // (SEGMENT // 32), block < blocks, 0.0)
    else:
        offsets = scale_offset(row, block, blocks, "row_major")
        offsets = tl.where(layout == 1, scale_offset(row, block, blocks, "swizzle_128x4"), offsets)
        offsets = tl.where(layout == 2, scale_offset(row, block, blocks, "swizzle_8x4"), offsets)
        offsets = tl.where(layout == 3, scale_offset(row, block, blocks, "aiter_shuffle"), offsets)
        factor = scale_value(tl.load(scales + offsets, block < blocks, 0).to(tl.int32))
    offsets = (row.to(tl.int64) * blocks + block)[:, None] * 32 + tl.arange(0, 32)
    tl.store(x + offsets, elements * factor[:, None], (block < blocks)[:, None])


@triton.jit
def _payload(
    weight: tl.tensor, n: tl.tensor, step: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A step's bytes in rows that have ``WIDTH`` of them for each block. Those past the end are zero."""
    column = step * (BLOCKS * WIDTH) + tl.arange(0, BLOCKS * WIDTH)
    return tl.load(weight + (n.to(tl.int64) * (blocks * WIDTH))[:, None] + column, column[None, :] < blocks * WIDTH, 0)


@triton.jit
def _nvfp4_weight(
    weight: tl.tensor,
    scales: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    elements = decode(_payload(weight, n, step, blocks, BLOCKS, 16), "mxfp4", SM)
    factors = decode(_payload(scales, n, step, blocks, BLOCKS, 2), "mxfp8", SM)
    return tl.reshape(elements, (n.shape[0], 2 * BLOCKS, 16)) * factors[:, :, None]


@triton.jit
def _block_scaled_weight(
    weight: tl.tensor,
    scales: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    payload = _payload(weight, n, step, blocks, BLOCKS, 32 if FORMAT == "mxfp8" else 16)
    block = (step * BLOCKS + tl.arange(0, BLOCKS))[None, :]
    byte = tl.load(scales + scale_offset(n[:, None], block, blocks, LAYOUT), block < blocks, 0)
    elements = tl.reshape(decode(payload, FORMAT, SM), (n.shape[0], BLOCKS, 32))
    return elements * scale_value(byte.to(tl.int32))[:, :, None]


@triton.jit
def _folded_weight(
    weight: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """Reads the tiles that ``folding`` describes, without the row scales."""
    block = (step * BLOCKS + tl.arange(0, BLOCKS))[None, :, None]
    r, inside = (n & 63)[:, None, None], block < blocks
    tile = (n >> 6).to(tl.int64)[:, None, None] * tl.cdiv(blocks, 4) + (block >> 2)
    if FORMAT != "mxfp4" and FORMAT != "nvfp4":
        chunk = ((block & 3) * 2 + tl.arange(0, 2)) ^ (r & 7)
        offsets = (tile * 8192 + r * 128 + chunk * 16)[:, :, :, None] + tl.arange(0, 16)
        return decode(tl.load(weight + offsets, inside[:, :, :, None], 0), "mxfp8", SM)
    else:
        BYTES: tl.constexpr = _FP4_TILE_BYTES if FORMAT == "mxfp4" else _NVFP4_TILE_BYTES
        start, half, pair = weight + tile * BYTES, r >> 3 & 1, (r >> 4) * 8 + (r & 7)
        word_at = start.to(tl.pointer_type(tl.int32)) + (512 * half + 16 * pair + 4 * tl.arange(0, 4) + (block & 3))
        if FORMAT == "nvfp4":
            held = tl.load(start.to(tl.pointer_type(tl.uint16)) + (2048 + 8 * pair + 4 * half + (block & 3)), inside, 0)
        else:
            held = tl.load(start + (4096 + 4 * pair + (block & 3)), inside, 0) >> 4 * half & 15
        low, high = expand_codes(tl.load(word_at, inside, 0), held.to(tl.int32), FORMAT)
        # (row, block, quad, high) -> (row, block, high, quad)
        words = tl.reshape(tl.permute(tl.join(low, high), (0, 1, 3, 2)), (n.shape[0], BLOCKS * 8))
        return decode(bytes_of(words), "mxfp8", SM)


@triton.jit
def _fp8_weight(
    weight: tl.tensor, n: tl.tensor, step: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr, SM: tl.constexpr
) -> tl.tensor:
    return decode(_payload(weight, n, step, blocks, BLOCKS, 32), "mxfp8", SM)


@triton.jit
def _fp8_factors(
    weight: tl.tensor,
    scales: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """The block scales of rows ``n``, for one of the ``steps`` of 128 columns in a weight of so many ``rows``."""
    if LAYOUT == FOLDED:
        start = weight + tl.cast((rows + 63) // 64, tl.int64) * steps * _FP8_TILE_BYTES
        return tl.load(start.to(tl.pointer_type(tl.float32)) + (((n >> 6) * steps + step) * 8 + (n >> 3 & 7)))
    else:
        return tl.load(scales + ((n >> 3) * steps + step))


@triton.jit
def _load_bias(bias: tl.tensor, kind: tl.tensor, n: tl.tensor) -> tl.tensor:
    """``kind`` is an index into ``formats.FLOAT_DTYPES``, or -1 for no bias."""
    values = tl.zeros(n.shape, tl.float32)
    if kind == 0:
        values = tl.load(bias.to(tl.pointer_type(tl.bfloat16)) + n).to(tl.float32)
    elif kind == 1:
        values = tl.load(bias.to(tl.pointer_type(tl.float16)) + n).to(tl.float32)
    elif kind == 2:
        values = tl.load(bias.to(tl.pointer_type(tl.float32)) + n)
    return values


@triton.jit
def mx_gemm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    bias_kind: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """The grid's second axis splits K. Each split writes its own ``[rows, columns]``, and the first adds the bias."""
    # Programs that run together cover a few tiles of rows, which then stay in L2.
    group_size = _GROUP * tl.cdiv(columns, TILE_N)
    first, within = tl.program_id(0) // group_size * _GROUP, tl.program_id(0) % group_size
    height = tl.minimum(tl.cdiv(rows, TILE_M) - first, _GROUP)
    m = (first + within % height) * TILE_M + tl.arange(0, TILE_M)
    n = within // height * TILE_N + tl.arange(0, TILE_N)
    # Past an edge the last row is read again, and its results are not stored.
    x_rows, weight_rows = x + tl.minimum(m, rows - 1).to(tl.int64) * (blocks * 32), tl.minimum(n, columns - 1)

    split, steps = tl.program_id(1), tl.cdiv(blocks, BLOCKS)
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    for step in range(split * steps // tl.num_programs(1), (split + 1) * steps // tl.num_programs(1)):
        k = (step * (BLOCKS * 32) + tl.arange(0, BLOCKS * 32))[:, None]
        values = tl.load(x_rows[None, :] + k, k < blocks * 32, 0.0)
        if LAYOUT == FOLDED:
            tile = _folded_weight(weight, weight_rows, step, blocks, BLOCKS, FORMAT, SM)
        elif FORMAT == "nvfp4":
            block_scales = weight + columns.to(tl.int64) * blocks * 16
            tile = _nvfp4_weight(weight, block_scales, weight_rows, step, blocks, BLOCKS, SM)
        elif FORMAT == "fp8" or FORMAT == "fp8_block":
            tile = _fp8_weight(weight, weight_rows, step, blocks, BLOCKS, SM)
        else:
            tile = _block_scaled_weight(weight, scales, weight_rows, step, blocks, BLOCKS, FORMAT, LAYOUT, SM)
        elements = tl.reshape(tile.to(tl.bfloat16), (TILE_N, BLOCKS * 32))
        if FORMAT == "fp8_block":
            factors = _fp8_factors(weight, scales, weight_rows, step, columns, steps, LAYOUT)
            total += tl.dot(elements, values) * factors[:, None]
        else:
            total = tl.dot(elements, values, total)

    if LAYOUT == FOLDED or FORMAT == "nvfp4" or FORMAT == "fp8":
        total *= tl.load(scales + weight_rows)[:, None]
    total += _load_bias(bias, tl.where(split == 0, bias_kind, -1), weight_rows)[:, None]
    offsets = ((split * rows + m).to(tl.int64) * columns)[None, :] + n[:, None]
    tl.store(out + offsets, total, (m < rows)[None, :] & (n < columns)[:, None])


@triton.jit
def mx_sum_splits(
    out: tl.tensor, parts: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr, TILE: tl.constexpr, SM: tl.constexpr
) -> None:
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.load(parts + offsets, offsets < size)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * size + offsets, offsets < size)
    tl.store(out + offsets, total, offsets < size)
