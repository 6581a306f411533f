"""Device functions that quantize a float32 tile of ``[blocks, 32]``, fold it for a weight's shifts, and store it."""

# Triton grows its tuples as it unrolls a loop.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from mx_kernels.backends.triton.elements import (
    FOLDED,
    NAN_SCALE,
    bits_of,
    from_bits,
    pack_e2m1,
    pack_e4m3,
    pack_rescaled,
    power_of_two,
    round_to_format,
    scale_byte,
    scale_offset,
    scale_value,
)
from mx_kernels.spec import formats

_RCEIL_CARRY = tl.constexpr(formats.scale_carry(formats.MXFP8, "rceil"))


@triton.jit
def tile_columns(tile: tl.tensor, BLOCKS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, BLOCKS) + tile * BLOCKS)[:, None] * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def _max_keeping_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def store_words(payload: tl.tensor, words: tl.tensor, row: tl.tensor, tile: tl.tensor, K: tl.constexpr) -> None:
    WIDTH: tl.constexpr = words.shape[1]
    columns = tl.arange(0, words.numel) + tile * words.numel
    # A thread stores the eight values that it loaded; a wider store would pass them through shared memory.
    offsets = tl.max_contiguous(row.to(tl.int64) * (K // 32 * WIDTH) + columns, WIDTH // 4)
    tl.store(payload + offsets, tl.reshape(words, (words.numel,)), columns < K // 32 * WIDTH)


@triton.jit
def is_shifted(shifts: tl.tensor, present: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Reads the word that follows a weight's shifts."""
    return tl.load((shifts + K).to(tl.pointer_type(tl.int32)), present, 0) != 0


@triton.jit
def load_shifts(
    shifts: tl.tensor, present: tl.tensor, tile: tl.tensor, BLOCKS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """A thread takes those of its own eight values."""
    columns = tile_columns(tile, BLOCKS, 32)
    return tl.load(tl.max_contiguous(shifts + columns, (1, 8)), present & (columns < K))


@triton.jit
def shifts_for(
    shifts: tl.tensor,
    present: tl.tensor,
    tile: tl.tensor,
    BLOCKS: tl.constexpr,
    K: tl.constexpr,
    LAYOUT: tl.constexpr,
    FEW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether to shift a tile, and the weight's shifts. They may be read before the wait.

    With few rows the tile's are loaded at once, for latency. Many rows cannot spare the registers, and get a pointer.
    """
    if LAYOUT == FOLDED:
        return is_shifted(shifts, present, K), load_shifts(shifts, present, tile, BLOCKS, K) if FEW else shifts
    else:
        return 0, 0


@triton.jit
def shifts_for_each(
    pointers: tl.tuple,
    targets: tl.tensor,
    tile: tl.tensor,
    BLOCKS: tl.constexpr,
    K: tl.constexpr,
    LAYOUT: tl.constexpr,
    FEW: tl.constexpr,
    MOST: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    found = ()
    for target in tl.static_range(MOST):
        found += (shifts_for(pointers[target], targets > target, tile, BLOCKS, K, LAYOUT, FEW),)
    return found


@triton.jit
def _largest(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """The bits of the largest magnitude in each quarter of a block. As integers they keep their order, NaN last."""
    quarters = tl.reshape(tl.abs(x), (x.shape[0], 4, 8))
    return bits_of(tl.reduce(quarters, 2, _max_keeping_nan)) if SM > 0 else tl.max(bits_of(quarters), 2)


@triton.jit
def _block_scales(x: tl.tensor, carry: tl.tensor, FORMAT: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    return scale_byte(tl.max(_largest(x, SM), 1, keep_dims=True), carry, FORMAT)


@triton.jit
def _halved(x: tl.tensor, byte: tl.tensor, FORMAT: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Half of what is left of ``x`` as an element under a scale."""
    return round_to_format(x * power_of_two(127 - byte), FORMAT, SM) * (scale_value(byte) * 0.5)


@triton.jit
def halves_of(x: tl.tensor, carry: tl.tensor, FORMAT: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    return _halved(x, _block_scales(x, carry, FORMAT, SM), FORMAT, SM)


@triton.jit
def _unit(largest_half: tl.tensor) -> tl.tensor:
    """From its bits, the scale byte that a folded segment takes."""
    return tl.minimum(scale_byte(largest_half, _RCEIL_CARRY, "mxfp8") + 1, NAN_SCALE)


@triton.jit
def fold(halves: tl.tensor, shifts: tl.tensor, SM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """``reference.fold`` of a segment: its packed elements, and its unit."""
    halves *= from_bits(shifts.to(tl.int32) << 23)
    unit = _unit(tl.max(tl.reshape(_largest(halves, SM), (halves.shape[0] * 4,))))
    return pack_e4m3(halves * power_of_two(128 - unit), SM), unit


@triton.jit
def _fold_unshifted(
    x: tl.tensor, carry: tl.tensor, FORMAT: tl.constexpr, SM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The same bytes in half the instructions: with no shifts, the largest value is known before any is rounded."""
    maxima = _largest(x, SM)
    byte = scale_byte(tl.max(maxima, 1, keep_dims=True), carry, FORMAT)
    largest = tl.max(tl.reshape(maxima, (x.shape[0] * 4,)))
    unit = _unit(bits_of(_halved(from_bits(largest), scale_byte(largest, carry, FORMAT), FORMAT, 0)) & 0x7FFFFFFF)
    factors = power_of_two(tl.maximum(byte - unit, -64))
    return pack_rescaled(x * power_of_two(127 - byte), factors, FORMAT, SM), unit


@triton.jit
def quantize(
    x: tl.tensor,
    shifts: tl.tuple,
    tile: tl.tensor,
    carry: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """``reference.quantize`` of a float32 tile: its packed elements, and a scale byte for each block or for all."""
    if LAYOUT != FOLDED:
        byte = _block_scales(x, carry, FORMAT, SM)
        factor = power_of_two(127 - byte)
        words = pack_e4m3(x * factor, SM) if FORMAT == "mxfp8" else pack_e2m1(x, factor)
    elif shifts is None:
        words, byte = _fold_unshifted(x, carry, FORMAT, SM)
    elif shifts[0]:
        loaded = load_shifts(shifts[1], True, tile, x.shape[0], K) if len(shifts[1].shape) == 0 else shifts[1]
        words, byte = fold(halves_of(x, carry, FORMAT, SM), loaded, SM)
    else:
        words, byte = _fold_unshifted(x, carry, FORMAT, SM)
    return words, byte


@triton.jit
def store_quantized(
    payload: tl.tensor,
    scales: tl.tensor,
    words: tl.tensor,
    byte: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    K: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row of scales is padded to ``COLUMNS``."""
    BLOCKS: tl.constexpr = words.shape[0]
    store_words(payload, tl.where(byte == NAN_SCALE, 0, words), row, tile, K)
    if LAYOUT == FOLDED:
        tl.store(scales + row.to(tl.int64) * triton.cdiv(K, BLOCKS * 32) + tile, scale_value(byte))
    else:
        # Four threads hold each scale, and the first stores it.
        thread = tl.arange(0, BLOCKS * 4)
        block, held = (thread >> 2) + tile * BLOCKS, tl.reshape(tl.broadcast_to(byte, (BLOCKS, 4)), (BLOCKS * 4,))
        pointers = scales + scale_offset(row, block, K // 32, LAYOUT)
        tl.store(pointers, tl.where(block < K // 32, held, 0), (thread & 3 == 0) & (block < COLUMNS))


@triton.jit
def quantize_and_store(
    x: tl.tensor,
    shifts: tl.tuple,
    targets: tl.tensor,
    payload: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    carry: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """A target takes the bytes of the one before it if neither has shifts."""
    words, byte = quantize(x, shifts[0], tile, carry, K, FORMAT, LAYOUT, SM)
    store_quantized(payload, scales, words, byte, row, tile, K, LAYOUT, COLUMNS)
    for target in tl.static_range(1, len(shifts)):
        if target < targets:
            if shifts[target][0] | shifts[target - 1][0]:
                words, byte = quantize(x, shifts[target], tile, carry, K, FORMAT, LAYOUT, SM)
            store_quantized(payload, scales, words, byte, row + target * rows.to(tl.int64), tile, K, LAYOUT, COLUMNS)
