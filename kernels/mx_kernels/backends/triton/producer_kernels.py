"""Kernels that compute a row's values in tiles of ``[blocks, 32]``, and hand them to ``quantizing``.

``ACCESS`` says how inputs are read: "dense" rows are aligned and contiguous, "interleaved" ones hold gate and up in
turn, and "strided" ones are anything else.

A tile in the folded layout is a whole segment. It is folded for each of the ``targets``, the weights that will multiply
it, into rows of their own. With no targets it is folded once, and not shifted. A variant takes up to ``MOST`` targets.
"""

# Triton grows its tuples as it unrolls a loop.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from mx_kernels.backends.triton.elements import (
    FOLDED,
    load_elements,
    scale_offset,
    scale_value,
)
from mx_kernels.backends.triton.quantizing import (
    fold,
    quantize_and_store,
    shifts_for_each,
    store_quantized,
    tile_columns,
)

PADDING_ROWS = tl.constexpr(8)
"""The rows of scale padding that each program past the last row clears."""
_HELD_TILES = tl.constexpr(4)
_LOG2_E = tl.constexpr(1.4426950408889634)
_ROUND_TO_BF16 = tl.constexpr("""{
.reg .b32 pair;
cvt.rn.bf16x2.f32 pair, $3, $2;
shl.b32 $0, pair, 16;
and.b32 $1, pair, 0xffff0000;
}""")


@triton.jit
def _let_next_start(SM: tl.constexpr) -> None:
    if SM >= 90:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _wait(SM: tl.constexpr) -> None:
    """For the previous kernel."""
    if SM >= 90:
        tl.extra.cuda.gdc_wait()


@triton.jit
def _start(TILES: tl.constexpr, SM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Lets the next kernel start, waits for the previous one, and returns this program's row and tile."""
    _let_next_start(SM)
    _wait(SM)
    return _place(TILES)


@triton.jit
def _place(TILES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row and tile."""
    program = tl.program_id(0).to(tl.uint32)
    return (program // TILES).to(tl.int32), (program % TILES).to(tl.int32)


@triton.jit
def _load(row: tl.tensor, step: tl.tensor, columns: tl.tensor, K: tl.constexpr, ACCESS: tl.constexpr) -> tl.tensor:
    pointers = row + (columns * step if ACCESS == "strided" else columns)
    if K % columns.numel.value == 0:
        return tl.load(pointers)
    else:
        return tl.load(pointers, columns < K, 0.0)


@triton.jit
def _round_to(x: tl.tensor, DTYPE: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Rounds float32 values to those of ``DTYPE``, in pairs where the single conversion is a slow instruction."""
    if SM >= 80 and tl.bfloat16 == DTYPE:
        return tl.inline_asm_elementwise(_ROUND_TO_BF16, "=r,=r,r,r", [x], tl.float32, True, 2)
    else:
        return x.to(DTYPE).to(tl.float32)


@triton.jit
def _clear_padding(
    scales: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    BLOCKS: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Padding ends on a multiple of ``PADDING_ROWS``, so only the first program meets real rows."""
    padding = (rows // PADDING_ROWS + row - rows) * PADDING_ROWS + tl.arange(0, PADDING_ROWS)
    block = tile_columns(tile, BLOCKS, 1)
    tl.store(scales + scale_offset(padding, block, COLUMNS, LAYOUT), 0, (padding >= rows) & (block < COLUMNS))


@triton.jit
def _times_sigmoid(x: tl.tensor, negated_log2: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    denominator = 1.0 + tl.exp2(negated_log2)
    if SM > 0:
        return x * tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [denominator], tl.float32, True, 1)
    else:
        return x / denominator


@triton.jit
def _act_mul(
    gate: tl.tensor,
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL)
    if BETA != 0:
        up += BETA
    if ACTIVATION == "silu":
        gate = _times_sigmoid(gate, gate * (-ALPHA * _LOG2_E), SM)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z).
        SLOPE: tl.constexpr = -2 * 0.7978845608028654 * _LOG2_E
        gate = _times_sigmoid(gate, gate * (gate * gate * (0.044715 * SLOPE) + SLOPE), SM)
    else:
        gate = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    return gate * up


@triton.jit
def mx_quantize(
    payload: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    carry: tl.tensor,
    targets: tl.tensor,
    shifts_0: tl.tensor,
    shifts_1: tl.tensor,
    shifts_2: tl.tensor,
    shifts_3: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    x_step: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEW: tl.constexpr,
    MOST: tl.constexpr,
    ACCESS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    _let_next_start(SM)
    row, tile = _place(triton.cdiv(K, BLOCKS * 32))
    shifts = shifts_for_each((shifts_0, shifts_1, shifts_2, shifts_3), targets, tile, BLOCKS, K, LAYOUT, FEW, MOST)
    _wait(SM)
    if (LAYOUT != FOLDED and LAYOUT != "row_major") and row >= rows:
        _clear_padding(scales, row, rows, tile, BLOCKS, LAYOUT, COLUMNS)
    else:
        values = _load(x + row * _stride(x_stride, ACCESS), x_step, tile_columns(tile, BLOCKS, 32), K, ACCESS).to(
            tl.float32
        )
        quantize_and_store(
            values, shifts, targets, payload, scales, rows, row, tile, carry, K, FORMAT, LAYOUT, COLUMNS, SM
        )


@triton.jit
def _stride(stride: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    """Aligned rows are a multiple of eight elements apart, and the compiler needs to see that."""
    return stride if ACCESS == "strided" else (stride >> 3) * 8


@triton.jit
def mx_act_mul_and_quant(
    payload: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    carry: tl.tensor,
    targets: tl.tensor,
    shifts_0: tl.tensor,
    shifts_1: tl.tensor,
    shifts_2: tl.tensor,
    shifts_3: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    gate_step: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    up_step: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEW: tl.constexpr,
    MOST: tl.constexpr,
    ACCESS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    _let_next_start(SM)
    row, tile = _place(triton.cdiv(K, BLOCKS * 32))
    shifts = shifts_for_each((shifts_0, shifts_1, shifts_2, shifts_3), targets, tile, BLOCKS, K, LAYOUT, FEW, MOST)
    _wait(SM)
    if (LAYOUT != FOLDED and LAYOUT != "row_major") and row >= rows:
        _clear_padding(scales, row, rows, tile, BLOCKS, LAYOUT, COLUMNS)
    else:
        gate_row = gate + row * _stride(gate_stride, ACCESS)
        if ACCESS == "interleaved":
            pairs = _load(gate_row, gate_step, tile_columns(tile, BLOCKS, 64), 2 * K, ACCESS)
            g, u = tl.split(tl.reshape(pairs, (BLOCKS, 32, 2)))
        else:
            g = _load(gate_row, gate_step, tile_columns(tile, BLOCKS, 32), K, ACCESS)
            u = _load(up + row * _stride(up_stride, ACCESS), up_step, tile_columns(tile, BLOCKS, 32), K, ACCESS)
        product = _act_mul(g.to(tl.float32), u.to(tl.float32), ACTIVATION, LIMIT, ALPHA, BETA, SM)
        values = _round_to(product, g.dtype, SM)
        quantize_and_store(
            values, shifts, targets, payload, scales, rows, row, tile, carry, K, FORMAT, LAYOUT, COLUMNS, SM
        )


@triton.jit
def _load_sum(
    x: tl.tensor,
    x_step: tl.tensor,
    residual: tl.tensor,
    residual_step: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    ACCESS: tl.constexpr,
    ADD: tl.constexpr,
) -> tl.tensor:
    values = _load(x, x_step, columns, K, ACCESS).to(tl.float32)
    if ADD:
        values += _load(residual, residual_step, columns, K, ACCESS).to(tl.float32)
    return values


@triton.jit
def mx_rms_norm_and_quant(
    payload: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    carry: tl.tensor,
    targets: tl.tensor,
    shifts_0: tl.tensor,
    shifts_1: tl.tensor,
    shifts_2: tl.tensor,
    shifts_3: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    x_step: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    residual_step: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEW: tl.constexpr,
    MOST: tl.constexpr,
    ACCESS: tl.constexpr,
    ADD: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program a row. It holds the row's first tiles in registers, and reads any others twice."""
    TILES: tl.constexpr = triton.cdiv(K, BLOCKS * 32)
    HELD: tl.constexpr = min(TILES, _HELD_TILES)
    _let_next_start(SM)
    row, _ = _place(1)
    pointers, shifts = (shifts_0, shifts_1, shifts_2, shifts_3), ()
    for held in tl.static_range(HELD):
        shifts += (shifts_for_each(pointers, targets, held, BLOCKS, K, LAYOUT, FEW, MOST),)
    _wait(SM)
    if (LAYOUT != FOLDED and LAYOUT != "row_major") and row >= rows:
        for tile in range(TILES):
            _clear_padding(scales, row, rows, tile, BLOCKS, LAYOUT, COLUMNS)
    else:
        x_row, residual_row = x + row * _stride(x_stride, ACCESS), residual + row * _stride(residual_stride, ACCESS)
        total_row = total + row.to(tl.int64) * K
        sums, gains = (), ()
        for held in tl.static_range(HELD):
            columns = tile_columns(held, BLOCKS, 32)
            sums += (_load_sum(x_row, x_step, residual_row, residual_step, columns, K, ACCESS, ADD),)
            gains += (_load(weight, 1, columns, K, "dense"),)
        squares = sums[0] * sums[0]
        for held in tl.static_range(1, HELD):
            squares += sums[held] * sums[held]
        for tile in range(HELD, TILES):
            again = _load_sum(
                x_row, x_step, residual_row, residual_step, tile_columns(tile, BLOCKS, 32), K, ACCESS, ADD
            )
            squares += again * again
        inverse = tl.rsqrt(tl.sum(tl.reshape(squares, (BLOCKS * 32,))) * (1.0 / K) + eps)
        for held in tl.static_range(HELD):
            columns = tile_columns(held, BLOCKS, 32)
            values = _normalize(sums[held], inverse, gains[held], total_row, columns, K, ADD, SM)
            quantize_and_store(
                values, shifts[held], targets, payload, scales, rows, row, held, carry, K, FORMAT, LAYOUT, COLUMNS, SM
            )
        for tile in range(HELD, TILES):
            columns = tile_columns(tile, BLOCKS, 32)
            again = _load_sum(x_row, x_step, residual_row, residual_step, columns, K, ACCESS, ADD)
            late = shifts_for_each(pointers, targets, tile, BLOCKS, K, LAYOUT, False, MOST)
            values = _normalize(again, inverse, _load(weight, 1, columns, K, "dense"), total_row, columns, K, ADD, SM)
            quantize_and_store(
                values, late, targets, payload, scales, rows, row, tile, carry, K, FORMAT, LAYOUT, COLUMNS, SM
            )


@triton.jit
def _normalize(
    sums: tl.tensor,
    inverse: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    ADD: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """Stores the sums if they are wanted, and returns their norm."""
    if ADD:
        tl.store(total + columns, sums, columns < K)
    return _round_to(sums * inverse * gain.to(tl.float32), total.dtype.element_ty, SM)


@triton.jit
def mx_fold(
    folded: tl.tensor,
    units: tl.tensor,
    payload: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """``reference.fold``."""
    row, tile = _start(triton.cdiv(K, BLOCKS * 32), SM)
    block = tile * BLOCKS + tl.arange(0, BLOCKS)
    elements = load_elements(payload, row, block, K // 32, FORMAT, SM)
    byte = tl.load(scales + scale_offset(row, block, K // 32, LAYOUT), block < K // 32, 0).to(tl.int32)
    own = _load(shifts, 1, tile_columns(tile, BLOCKS, 32), K, "dense")
    words, unit = fold(elements * (scale_value(byte) * 0.5)[:, None], own, SM)
    store_quantized(folded, units, words, unit, row, tile, K, FOLDED, K // 32)
