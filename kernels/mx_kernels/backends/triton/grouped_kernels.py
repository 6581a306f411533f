"""The Triton grouped GEMM. As in the dense kernels, the weight takes the matrix unit's long side.

Folded operands multiply as FP8. Hopper's accumulator truncates, so it is emptied into float32 every 128 columns.
Row-major operands multiply exactly, as bfloat16.
"""

import triton
import triton.language as tl

from mx_kernels.backends.hopper.layout import PAIRED_ROWS, TILE_BYTES, TILE_K
from mx_kernels.backends.triton.elements import FOLDED, SEGMENT, bytes_of, decode, expand_codes
from mx_kernels.backends.triton.gemm_kernels import _block_scaled_weight, _fp8_factors, _fp8_weight, _nvfp4_weight
from mx_kernels.backends.triton.producer_kernels import _start
from mx_kernels.spec.formats import MXFP4, MXFP8, NVFP4

_STEP = tl.constexpr(TILE_K)
_FP8_TILE_BYTES, _FP4_TILE_BYTES = tl.constexpr(TILE_BYTES[MXFP8]), tl.constexpr(TILE_BYTES[MXFP4])
_NVFP4_TILE_BYTES = tl.constexpr(TILE_BYTES[NVFP4])
_BAND, _PAIRED = tl.constexpr(8), tl.constexpr(PAIRED_ROWS)


@triton.jit
def _load_e4m3(pointers: tl.tensor, mask: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    if SM >= 89:
        return tl.load(pointers.to(tl.pointer_type(tl.float8e4nv)), mask, None if mask is None else 0.0)
    else:
        return decode(tl.load(pointers, mask, None if mask is None else 0), "mxfp8", SM).to(tl.bfloat16)


@triton.jit
def _decode_fp4(tile: tl.tensor, r: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Row ``r`` of each tile as e4m3."""
    half, pair = (r >> 3 & 1)[:, None], ((r >> 4) * 8 + (r & 7))[:, None]
    start = tile.to(tl.pointer_type(tl.int32))[:, None]
    words = tl.reshape(tl.load(start + (512 * half + 16 * pair + tl.arange(0, 16))), (r.shape[0], 4, 4))
    if FORMAT == "nvfp4":
        both = tl.load(start + (1024 + 4 * pair + 2 * half + tl.arange(0, 2)))
        scales = tl.reshape(tl.join(both, both >> 16), (r.shape[0], 4))
    else:
        scales = tl.load(start + (1024 + pair)) >> 4 * half + 8 * tl.arange(0, 4) & 15
    low, high = expand_codes(words, scales[:, None, :], FORMAT)
    # (row, quad, block, high) -> (row, block, high, quad), and then each word's bytes
    ordered = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 3, 1)), (r.shape[0], 32))
    return bytes_of(ordered).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _folded_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    STEPS: tl.constexpr = triton.cdiv(K, _STEP)
    SEGMENTS: tl.constexpr = triton.cdiv(K, SEGMENT)
    BYTES: tl.constexpr = (
        _NVFP4_TILE_BYTES if FORMAT == "nvfp4" else _FP4_TILE_BYTES if FORMAT == "mxfp4" else _FP8_TILE_BYTES
    )
    tiles, r, k = weight + (n >> 6).to(tl.int64) * (STEPS * BYTES), n & 63, tl.arange(0, _STEP)
    swizzled = r[:, None] * _STEP + (k[None, :] ^ (r[:, None] & 7) << 4)
    swizzled = tl.max_contiguous(tl.multiple_of(swizzled, (1, 16)), (1, 16))
    columns = x + (row.to(tl.int64) * K)[None, :] + k[:, None]

    total = tl.zeros((n.shape[0], row.shape[0]), tl.float32)
    for segment in range(SEGMENTS):
        scale = tl.load(x_scales + row * SEGMENTS + segment)[None, :]
        for step in range(segment * (SEGMENT // _STEP), tl.minimum((segment + 1) * (SEGMENT // _STEP), STEPS)):
            inside = real[None, :] if K == STEPS * _STEP else real[None, :] & (k[:, None] < K - step * _STEP)
            values = _load_e4m3(columns + step * _STEP, inside, SM)
            if FORMAT == "mxfp4" or FORMAT == "nvfp4":
                elements = _decode_fp4(tiles + step * BYTES, r, FORMAT)
            else:
                elements = _load_e4m3(tiles[:, None] + swizzled + step * BYTES, None, SM)
            product = tl.dot(elements, values)
            if FORMAT == "fp8_block":
                product *= _fp8_factors(weight, weight, n, step, N, STEPS, FOLDED)[:, None]
            total += product * scale
    return total


@triton.jit
def mx_grouped_gemm(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    biased: tl.tensor,
    weight_stride: tl.tensor,
    scale_stride: tl.tensor,
    table: tl.tensor,
    pairs: tl.tensor,
    factors: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    DOWN: tl.constexpr,
    PAIRED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    ACTIVATIONS: tl.constexpr,
    LAYOUT: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """The grid allows for the longest table. Programs that run together cover a band of its tiles, for L2's sake."""
    ROW_TILES: tl.constexpr = triton.cdiv(N, ROWS)
    program, _ = _start(1, SM)
    listed = tl.load(table)
    if program < listed * ROW_TILES:
        band, within = program // (_BAND * ROW_TILES) * _BAND, program % (_BAND * ROW_TILES)
        width = tl.minimum(listed - band, _BAND)
        entry = table + 4 * (1 + band + within % width)
        expert, first, size = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
        # Past an edge the last row is read again, and its results are not stored.
        token, column = tl.arange(0, TOKENS), within // width * ROWS + tl.arange(0, ROWS)
        row, n = first + tl.minimum(token, size - 1), tl.minimum(column, N - 1)
        weight, weight_scales = weight + expert * weight_stride, weight_scales + expert * scale_stride
        if LAYOUT == FOLDED:
            total = _folded_product(x, x_scales, row, token < size, weight, n, N, K, WEIGHTS, SM)
            inside = column < N
            if PAIRED:
                first_column = column // _PAIRED // 2 * _PAIRED + column // _PAIRED % 2 * (N // 2)
                column = tl.max_contiguous(tl.multiple_of(first_column + column % _PAIRED, _PAIRED), _PAIRED)
                n = tl.minimum(column, N - 1)
            total *= tl.load(weight_scales + n)[:, None]
        else:
            total, inside = tl.zeros((ROWS, TOKENS), tl.float32), column < N
            for step in range(triton.cdiv(K, _STEP)):
                if WEIGHTS == "nvfp4":
                    left = _nvfp4_weight(weight, weight + N * (K // 2), n, step, K // 32, 4, SM)
                elif WEIGHTS == "fp8" or WEIGHTS == "fp8_block":
                    left = _fp8_weight(weight, n, step, K // 32, 4, SM)
                else:
                    left = _block_scaled_weight(weight, weight_scales, n, step, K // 32, 4, WEIGHTS, LAYOUT, SM)
                right = _block_scaled_weight(x, x_scales, row, step, K // 32, 4, ACTIVATIONS, LAYOUT, SM)
                values = tl.reshape(right.to(tl.bfloat16), (TOKENS, _STEP))
                elements = tl.reshape(left.to(tl.bfloat16), (ROWS, _STEP))
                if WEIGHTS == "fp8_block":
                    own = _fp8_factors(weight, weight_scales, n, step, N, triton.cdiv(K, _STEP), LAYOUT)
                    total += tl.dot(elements, tl.trans(values)) * own[:, None]
                else:
                    total = tl.dot(elements, tl.trans(values), total)
            if WEIGHTS == "nvfp4" or WEIGHTS == "fp8":  # A mixed layer marks its exact NVFP4 experts by the sign.
                total *= tl.abs(tl.load(weight_scales + n))[:, None]
        total += tl.load(bias + expert * N + n, biased != 0, 0.0)[:, None]
        if DOWN:
            total *= tl.load(factors + row, biased == 0, 1.0)[None, :]
            row = tl.load(pairs + row)
        offsets = (row.to(tl.int64) * N)[None, :] + column[:, None]
        tl.store(out + offsets, total, (token < size)[None, :] & inside[:, None])
