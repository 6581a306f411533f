"""Device functions for MX elements and scales. Where PTX has no instruction, exact float32 arithmetic stands in."""

# Triton grows its tuples as it unrolls a loop.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from mx_kernels.spec import formats

FOLDED = tl.constexpr(formats.FOLDED)
SEGMENT = tl.constexpr(formats.SEGMENT)
NAN_SCALE = tl.constexpr(formats.NAN_SCALE)
_EXPONENT = tl.constexpr(0x7F800000)

_PACK_E4M3 = tl.constexpr("""{
.reg .b16 lo, hi;
cvt.rn.satfinite.e4m3x2.f32 lo, $2, $1;
cvt.rn.satfinite.e4m3x2.f32 hi, $4, $3;
mov.b32 $0, {lo, hi};
}""")
_RESCALE_E4M3 = tl.constexpr("""{
.reg .b16 lo, hi;
.reg .b32 a, b, factor;
cvt.rn.satfinite.e4m3x2.f32 lo, $2, $1;
cvt.rn.satfinite.e4m3x2.f32 hi, $4, $3;
cvt.rn.f16x2.e4m3x2 a, lo;
cvt.rn.f16x2.e4m3x2 b, hi;
cvt.rn.f16x2.f32 factor, $5, $5;
mul.rn.f16x2 a, a, factor;
mul.rn.f16x2 b, b, factor;
cvt.rn.satfinite.e4m3x2.f16x2 lo, a;
cvt.rn.satfinite.e4m3x2.f16x2 hi, b;
mov.b32 $0, {lo, hi};
}""")
_ROUND_TO_E4M3 = tl.constexpr("""{
.reg .b16 pair, lo, hi;
.reg .b32 wide;
cvt.rn.satfinite.e4m3x2.f32 pair, $3, $2;
cvt.rn.f16x2.e4m3x2 wide, pair;
mov.b32 {lo, hi}, wide;
cvt.f32.f16 $0, lo;
cvt.f32.f16 $1, hi;
}""")


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """For exponents from -126 to 127."""
    return from_bits((exponent + 127) << 23)


@triton.jit
def scale_byte(amax_bits: tl.tensor, carry: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """``formats.scale_carry`` explains the rule. No finite maximum gives more than 253."""
    byte = tl.maximum(((amax_bits + carry) >> 23) - (8 if FORMAT == "mxfp8" else 2), 0)
    return tl.where(amax_bits >= _EXPONENT, NAN_SCALE, byte)


@triton.jit
def scale_value(byte: tl.tensor) -> tl.tensor:
    return from_bits(tl.where(byte == NAN_SCALE, 0x7FC00000, tl.maximum(byte << 23, 1 << 22)))


@triton.jit
def scale_offset(row: tl.tensor, block: tl.tensor, blocks: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """``formats.scale_offsets``, for rows of ``blocks`` scales."""
    if LAYOUT == "swizzle_128x4":
        start = (row >> 7).to(tl.int64) * ((blocks + 3) // 4 * 512) + (row & 31) * 16 + (row >> 5 & 3) * 4
        return start + ((block >> 2) * 512 + (block & 3))
    elif LAYOUT == "swizzle_8x4":
        start = (row >> 3).to(tl.int64) * ((blocks + 3) // 4 * 32) + (row & 7) * 4
        return start + ((block >> 2) * 32 + (block & 3))
    elif LAYOUT == "aiter_shuffle":
        start = (row >> 5).to(tl.int64) * ((blocks + 7) // 8 * 256) + (row & 15) * 4 + (row >> 4 & 1)
        return start + ((block >> 3) * 256 + (block & 3) * 64 + (block >> 2 & 1) * 2)
    else:
        return row.to(tl.int64) * blocks + block


@triton.jit
def round_to_format(x: tl.tensor, FORMAT: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """``x`` rounded to an element. With no instruction for that, it is added to a number whose last bit is one step."""
    if SM >= 89 and FORMAT == "mxfp8":
        return tl.inline_asm_elementwise(_ROUND_TO_E4M3, "=r,=r,r,r", [x], tl.float32, True, 2)
    else:
        size = tl.minimum(tl.abs(x), 448.0 if FORMAT == "mxfp8" else 6.0)
        binade = from_bits(bits_of(tl.maximum(size, 2.0**-6 if FORMAT == "mxfp8" else 1.0)) & _EXPONENT)
        magic = binade * (2.0**20 if FORMAT == "mxfp8" else 2.0**22)
        return from_bits(bits_of(size + magic - magic) | bits_of(x) & -(1 << 31))


@triton.jit
def _deal(x: tl.tensor, HANDS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """``x[:, i::HANDS]`` for each i, where ``HANDS`` is a power of two."""
    if HANDS == 1:
        return (x,)
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        evens, odds, hands = _deal(even, HANDS // 2), _deal(odd, HANDS // 2), ()
        for i in tl.static_range(HANDS // 2):
            hands += (evens[i], odds[i])
        return hands


@triton.jit
def pack_e4m3(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """``[blocks, 32]`` float32 as ``[blocks, 8]`` words. Triton's own cast may round twice, through float16."""
    if SM >= 89:
        return tl.inline_asm_elementwise(_PACK_E4M3, "=r,r,r,r,r", _deal(x, 4), tl.int32, True, 1)
    else:
        size = tl.minimum(tl.abs(x), 448.0)
        binade = bits_of(tl.maximum(size, 2.0**-6)) & _EXPONENT
        codes = (bits_of(size + from_bits(binade) * 2.0**20) & 31) + (binade >> 20) - 121 * 8
        codes = tl.where(x != x, 0x7F, codes) | bits_of(x) >> 24 & 0x80
        return tl.sum(tl.reshape(codes, (x.shape[0], 8, 4)) << 8 * tl.arange(0, 4), 2)


@triton.jit
def pack_rescaled(x: tl.tensor, factor: tl.tensor, FORMAT: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Rounds ``x`` to elements, multiplies each block by a power of two, and packs the result as e4m3."""
    if SM >= 89 and FORMAT == "mxfp8":
        # The factor is at most 2, and whatever float16 cannot hold exactly rounds to zero in e4m3 either way.
        first, second, third, fourth = _deal(x, 4)
        operands = first, second, third, fourth, factor
        return tl.inline_asm_elementwise(_RESCALE_E4M3, "=r,r,r,r,r,r", operands, tl.int32, True, 1)
    else:
        return pack_e4m3(round_to_format(x, FORMAT, SM) * factor, SM)


@triton.jit
def pack_e2m1(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """``[blocks, 32]`` float32, times a power of two for each block, as ``[blocks, 4]`` words.

    The code of a size s is ``min(2s, s + 2, s / 2 + 4, 7)`` rounded to even: the low bits of a sum with 2^22.
    """
    values, magic = _deal(x, 8), 2.0**22
    codes, signs = tl.zeros(values[0].shape, tl.uint32), tl.zeros(values[0].shape, tl.uint32)
    for i in tl.static_range(7, -1, -1):
        size = tl.abs(values[i])
        code = tl.minimum(bits_of(size * factor + magic), bits_of(size * (factor * 0.5) + (magic + 1)))
        code = tl.minimum(code, tl.minimum(bits_of(size * (factor * 0.25) + (magic + 2)), 0x4A800007))
        codes = codes * 16 + code.to(tl.uint32)
        signs = signs << 4 | values[i].to(tl.uint32, bitcast=True) >> 28
    # 0x72800000 is what the eight copies of 2^22's own bits add up to.
    return (codes - 0x72800000 | signs & 0x88888888).to(tl.int32)


@triton.jit
def decode_e2m1(magnitude: tl.tensor, sign: tl.tensor) -> tl.tensor:
    """Three bits of magnitude and one of sign as float32."""
    return (magnitude << 9 | sign << 15).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@triton.jit
def decode(payload: tl.tensor, FORMAT: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Payload bytes as float32 elements, along the last axis."""
    if FORMAT == "mxfp4":
        codes = tl.interleave(payload & 15, payload >> 4).to(tl.uint16)
        return decode_e2m1(codes & 7, codes >> 3)
    elif SM >= 89:
        return payload.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        codes = payload.to(tl.uint16)
        halves = tl.where(codes & 0x7F == 0x7F, 0x7E00, (codes & 0x7F) << 7) | (codes & 0x80) << 8
        return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**8


@triton.jit
def _look_up(scale: tl.tensor, selectors: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A byte permute finds four codes in the table of their block's e4m3 magnitudes."""
    if FORMAT == "nvfp4":
        pairs = (scale & 127) * 0x01010101 + (scale >> 7 & 1) * 0x01000100
        small, large = (pairs << 8) + 0x0003F800, pairs + 0x14100C08
    else:
        small, large = scale * 0x08080800 + 0x14100800, scale * 0x08080808 + 0x24201C18
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [small, large, selectors], tl.int32, True, 1
    )


@triton.jit
def expand_codes(words: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each word of a folded 4-bit tile as two words of e4m3. ``scales`` has its exponent, or its two NVFP4 bytes."""
    codes = words & 0x77777777
    low = _look_up(scales, codes, FORMAT) | words & ~0x7F7F7F7F
    high = _look_up(scales >> 8 if FORMAT == "nvfp4" else scales, codes >> 16, FORMAT) | words << 4 & ~0x7F7F7F7F
    return low, high


@triton.jit
def bytes_of(words: tl.tensor) -> tl.tensor:
    """Rows of words as rows of bytes."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (words.shape[0], 4 * words.shape[1]))


@triton.jit
def load_elements(
    payload: tl.tensor, row: tl.tensor, block: tl.tensor, blocks: tl.tensor, FORMAT: tl.constexpr, SM: tl.constexpr
) -> tl.tensor:
    """Some blocks of a row of a contiguous payload, as ``[blocks, 32]`` float32. Those past its end are zero."""
    WIDTH: tl.constexpr = 32 if FORMAT == "mxfp8" else 16
    offsets = block[:, None] * WIDTH + tl.arange(0, WIDTH)
    start = payload + row.to(tl.int64) * blocks * WIDTH
    return decode(tl.load(start + offsets, (block < blocks)[:, None], 0), FORMAT, SM)
