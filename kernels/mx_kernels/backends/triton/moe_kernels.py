"""The kernels around a layer's grouped GEMMs. ``backends.experts`` describes pairs, rows and the table of tiles.

Nothing depends on the order in which programs run: a pair's row is the number of pairs that sort before it.
"""

# Triton grows its tuples as it unrolls a loop.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from mx_kernels.backends.triton.elements import FOLDED, SEGMENT, pack_e4m3
from mx_kernels.backends.triton.producer_kernels import (
    _LOG2_E,
    _act_mul,
    _load,
    _round_to,
    _start,
    _times_sigmoid,
)
from mx_kernels.backends.triton.quantizing import (
    fold,
    halves_of,
    is_shifted,
    load_shifts,
    quantize,
    shifts_for,
    store_quantized,
    store_words,
    tile_columns,
)
from mx_kernels.backends.triton.sort_kernels import expert_of
from mx_kernels.spec import formats

FEW_PAIRS = tl.constexpr(512)
"""Up to this many, each pair finds its own row, which saves the launch of ``mx_moe_sort``."""
_CARRY_FP8 = tl.constexpr(formats.scale_carry(formats.MXFP8, "rceil"))
_CARRY_FP4 = tl.constexpr(formats.scale_carry(formats.MXFP4, "rceil"))


@triton.jit
def _list_tiles(table: tl.tensor, sizes: tl.tensor, tokens: tl.tensor) -> None:
    """Fills the table from each expert's number of rows."""
    tiles = (sizes + tokens - 1) // tokens
    entries, starts = table + 4 * (1 + tl.cumsum(tiles, 0) - tiles), tl.cumsum(sizes, 0) - sizes
    tl.store(table, tl.sum(tiles))
    tl.store(table + 1, tl.sum(sizes))
    tl.store(table + 2 + tl.arange(0, 2), 0)
    for tile in range(tl.max(tiles)):
        tl.store(entries + 4 * tile, tl.arange(0, sizes.shape[0]), tile < tiles)
        tl.store(entries + 4 * tile + 1, starts + tile * tokens, tile < tiles)
        tl.store(entries + 4 * tile + 2, tl.minimum(sizes - tile * tokens, tokens), tile < tiles)
        tl.store(entries + 4 * tile + 3, tiles, tile < tiles)


@triton.jit
def _quantize_row(
    values: tl.tensor,
    shifts: tl.tuple,
    tile: tl.tensor,
    given_scale: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The packed elements and the scales of a tile. Plain FP8 has the scale that was given."""
    if FORMAT == "fp8":
        scale = tl.load(given_scale)
        return pack_e4m3(values * tl.div_rn(1.0, scale), SM), scale
    else:
        return quantize(values, shifts, tile, _CARRY_FP8 if FORMAT == "mxfp8" else _CARRY_FP4, K, FORMAT, LAYOUT, SM)


@triton.jit
def _store_row(
    payload: tl.tensor,
    scales: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Plain FP8's scale is stored for each segment, so that GEMMs read the row as a folded one."""
    if FORMAT == "fp8":
        store_words(payload, words, row, tile, K)
        tl.store(scales + row * triton.cdiv(K, SEGMENT) + tile, scale)
    else:
        store_quantized(payload, scales, words, scale, row, tile, K, LAYOUT, K // 32)


@triton.jit
def mx_moe_group(
    payload: tl.tensor,
    scales: tl.tensor,
    given_scales: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    shifted: tl.tensor,
    shifts: tl.tensor,
    shifts_stride: tl.tensor,
    down_shifts: tl.tensor,
    down_stride: tl.tensor,
    out: tl.tensor,
    row_pairs: tl.tensor,
    factors: tl.tensor,
    weights: tl.tensor,
    tokens_per_tile: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    DOWN_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
    TOP_K: tl.constexpr,
    WEIGHT_ON_INPUT: tl.constexpr,
    FEW: tl.constexpr,
    SLOTS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Each program quantizes a token once, into the rows of ``SLOTS`` of its pairs. The first lists the tiles instead.

    It folds the token again for each slot only if one of their experts has shifts.
    With one slot a token, the down GEMM writes ``out`` itself, so a token that gets no row is cleared here.
    """
    SHIFTS: tl.constexpr = LAYOUT == FOLDED and FORMAT != "fp8"
    program, tile = _start(triton.cdiv(K, BLOCKS * 32), SM)
    first, columns = (program - 1) * SLOTS, tile_columns(tile, BLOCKS, 32)
    if FEW:
        everyone = expert_of(tl.arange(0, FEW_PAIRS), pairs, ids, expert_map, EXPERTS, MAPPED)
    if first >= 0:
        experts, lowest = (), EXPERTS
        for slot in tl.static_range(SLOTS):
            experts += (expert_of(first + slot, pairs, ids, expert_map, EXPERTS, MAPPED),)
            lowest = tl.minimum(lowest, experts[slot])
        if lowest < EXPERTS:
            values = _load(x + (first // TOP_K).to(tl.int64) * K, 1, columns, K, "dense").to(tl.float32)
            places, given, notes, apart, lone = (), (), (), False, None
            if SHIFTS:
                if SLOTS == 1:
                    lone = shifts_for(shifts + lowest * shifts_stride, True, tile, BLOCKS, K, LAYOUT, FEW)
                for slot in tl.static_range(SLOTS):
                    later = is_shifted(down_shifts + experts[slot] * down_stride, experts[slot] < EXPERTS, DOWN_K)
                    notes += (tl.where(later, experts[slot], -1),)
                    if SLOTS > 1:
                        apart |= is_shifted(shifts + experts[slot] * shifts_stride, experts[slot] < EXPERTS, K)
            for slot in tl.static_range(SLOTS):
                given += (tl.load(weights + first + slot).to(tl.float32),)
                if FEW:
                    order = everyone * FEW_PAIRS + tl.arange(0, FEW_PAIRS)
                    places += (tl.sum((order < experts[slot] * FEW_PAIRS + first + slot).to(tl.int32)),)
                else:
                    places += (tl.load(rows + first + slot, experts[slot] < EXPERTS),)
            if WEIGHT_ON_INPUT:
                values = _round_to(tl.where(columns < K, values * given[0], 0.0), x.dtype.element_ty, SM)
            if apart:
                halves = halves_of(values, _CARRY_FP8 if FORMAT == "mxfp8" else _CARRY_FP4, FORMAT, SM)
                for turn in range(SLOTS):  # Unrolled, it would take three times the registers.
                    expert, place = experts[0], places[0]
                    for slot in tl.static_range(1, SLOTS):
                        expert = tl.where(turn == slot, experts[slot], expert)
                        place = tl.where(turn == slot, places[slot], place)
                    if expert < EXPERTS:
                        own = load_shifts(shifts + expert * shifts_stride, True, tile, BLOCKS, K)
                        own_words, unit = fold(halves, own, SM)
                        _store_row(payload, scales, own_words, unit, place, tile, K, FORMAT, LAYOUT)
            else:
                words, scale = _quantize_row(values, lone, tile, given_scales, K, FORMAT, LAYOUT, SM)
                for slot in tl.static_range(SLOTS):
                    if experts[slot] < EXPERTS:
                        _store_row(payload, scales, words, scale, places[slot], tile, K, FORMAT, LAYOUT)
            for slot in tl.static_range(SLOTS):
                if experts[slot] < EXPERTS:
                    if SHIFTS:
                        tl.store(shifted + places[slot], notes[slot], tile == 0)
                    tl.store(row_pairs + places[slot], first + slot, tile == 0)
                    tl.store(factors + places[slot], 1.0 if WEIGHT_ON_INPUT else given[slot], tile == 0)
        elif TOP_K == 1:
            tl.store(out + first.to(tl.int64) * K + columns, 0.0, columns < K)
    elif tile == 0:
        BINS: tl.constexpr = max(64, triton.next_power_of_2(EXPERTS + 1))
        real = tl.arange(0, BINS) < EXPERTS
        sizes = tl.histogram(everyone, BINS) if FEW else tl.load(counts + tl.arange(0, BINS), real)
        _list_tiles(table, tl.where(real, sizes, 0), tokens_per_tile)


@triton.jit
def _saturated(x: tl.tensor, SIZE: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """``SIZE * tanh(x / SIZE)``. Near zero the exponential would cancel, so there it is the series."""
    z = x * (1 / SIZE)
    far = _times_sigmoid(2.0 * SIZE, z * (-2 * _LOG2_E), SM) - SIZE
    return tl.where(tl.abs(z) < 0.0625, x - x * (z * z * (1 / 3)), far)


@triton.jit
def _load_halves(start: tl.tensor, columns: tl.tensor, K: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """A row's gate and up."""
    if INTERLEAVED:
        both = 2 * columns[:, :, None] + tl.arange(0, 2)
        return tl.split(tl.load(start + both, both < 2 * K, 0.0).to(tl.float32))
    else:
        gate = _load(start, 1, columns, K, "dense").to(tl.float32)
        return gate, _load(start + K, 1, columns, K, "dense").to(tl.float32)


@triton.jit
def mx_moe_activate(
    payload: tl.tensor,
    scales: tl.tensor,
    given_scales: tl.tensor,
    gate_up: tl.tensor,
    table: tl.tensor,
    shifted: tl.tensor,
    shifts: tl.tensor,
    shifts_stride: tl.tensor,
    row_pairs: tl.tensor,
    added: tl.tensor,
    inner: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    GATE_SIZE: tl.constexpr,
    UP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Activates and quantizes a number of rows that only the device knows. The last, still in L2, come first.

    Unless they are None, ``added`` is added first, and ``inner`` gets the activations. Both are in the pairs' order.
    """
    GATED: tl.constexpr = ACTIVATION is not None and ACTIVATION != "relu2"
    program, tile = _start(triton.cdiv(K, BLOCKS * 32), SM)
    end = tl.load(table + 1) - program * ROWS
    for step in tl.static_range(ROWS):
        row = end - 1 - step
        if row >= 0:
            start, columns = gate_up + row.to(tl.int64) * (2 * K if GATED else K), tile_columns(tile, BLOCKS, 32)
            values, own = _load(start, 1, columns, K, "dense").to(tl.float32), None
            if GATED:
                up = _load(start + K, 1, columns, K, "dense").to(tl.float32)
            if added is not None:
                pair = tl.load(row_pairs + row).to(tl.int64)
                if GATED:
                    more, more_up = _load_halves(added + pair * (2 * K), columns, K, INTERLEAVED)
                    up = _round_to(up + more_up, gate_up.dtype.element_ty, SM)
                else:
                    more = _load(added + pair * K, 1, columns, K, "dense").to(tl.float32)
                values = _round_to(values + more, gate_up.dtype.element_ty, SM)
            if LAYOUT == FOLDED and FORMAT != "fp8":
                expert = tl.load(shifted + row)
                own = expert >= 0, load_shifts(shifts + expert * shifts_stride, expert >= 0, tile, BLOCKS, K)
            if GATED:
                if ACTIVATION == "situ":
                    if UP_SIZE is not None:
                        up = _saturated(up, UP_SIZE, SM)
                    values = _times_sigmoid(_saturated(values, GATE_SIZE, SM), values * -_LOG2_E, SM) * up
                else:
                    values = _act_mul(values, up, ACTIVATION, LIMIT, ALPHA, BETA, SM)
            elif ACTIVATION == "relu2":
                values = tl.where(values < 0, 0.0, values * values)
            if ACTIVATION is not None:
                values = _round_to(values, gate_up.dtype.element_ty, SM)
            if inner is not None:
                tl.store(inner + pair * K + columns, values, columns < K)
            words, scale = _quantize_row(values, own, tile, given_scales + 1, K, FORMAT, LAYOUT, SM)
            _store_row(payload, scales, words, scale, row, tile, K, FORMAT, LAYOUT)


@triton.jit
def mx_moe_add_parts(
    out: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    weigh: tl.tensor,
    pairs: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    K: tl.constexpr,
    TILE: tl.constexpr,
    EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
    TOP_K: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Adds a token's weighted results in the order of its slots."""
    token, tile = _start(triton.cdiv(K, TILE), SM)
    column, total = tile * TILE + tl.arange(0, TILE), tl.zeros((TILE,), tl.float32)
    for slot in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        pair = token * TOP_K + slot
        written = expert_of(pair, pairs, ids, expert_map, EXPERTS, MAPPED) < EXPERTS
        part = tl.load(parts + pair.to(tl.int64) * K + column, written & (column < K), 0.0).to(tl.float32)
        total += part * tl.load(weights + pair, written & (weigh != 0), 1.0).to(tl.float32)
    tl.store(out + token.to(tl.int64) * K + column, total, column < K)
