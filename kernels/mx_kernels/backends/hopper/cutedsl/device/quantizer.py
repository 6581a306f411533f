"""A warp quantizes one stage of one token to MXFP8, eight columns a lane, and folds it against one power of two."""

import functools
from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from .access import bits_of, evaluate, from_bits
from .sizes import RCEIL_CARRY

_NAN_SCALE = 255
_LARGER = "{ .reg .f32 a, b; abs.f32 a, $1; abs.f32 b, $2; max.NaN.f32 $0, a, b; }"
_PAIR = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
_WIDENED = """{
.reg .b16 low, high;
.reg .b32 wide;
cvt.rn.f16x2.e4m3x2 wide, $1;
mov.b32 {low, high}, wide;
cvt.f32.f16 $0, %s;
}"""
# The factor is at most 1, and whatever float16 cannot hold exactly rounds to zero in e4m3 either way.
_RESCALED_PAIR = """{
.reg .b16 pair;
.reg .b32 wide, factor;
cvt.rn.satfinite.e4m3x2.f32 pair, $2, $1;
cvt.rn.f16x2.e4m3x2 wide, pair;
cvt.rn.f16x2.f32 factor, $3, $3;
mul.rn.f16x2 wide, wide, factor;
cvt.rn.satfinite.e4m3x2.f16x2 $0, wide;
}"""


def _select(condition: cutlass.Boolean, chosen: int, other: Int32) -> Int32:
    return Int32(cutlass.select_(condition, Int32(chosen), other))


def _largest(values: Sequence[Float32]) -> Int32:
    """The bits of the largest magnitude. As integers they keep their order, NaN last."""
    return bits_of(functools.reduce(lambda a, b: evaluate(Float32, _LARGER, "=f,f,f", a, b), values))


def _scale_byte(largest: Int32, carry: Int32 | int) -> Int32:
    return _select(largest >= 0x7F800000, _NAN_SCALE, cutlass.max(((largest + carry) >> 23) - 8, 0))


def _warp_max(value: Int32) -> Int32:
    return evaluate(Int32, "redux.sync.max.s32 $0, $1, -1;", "=r,r", value, pure=False)


def _scale_value(byte: Int32) -> Float32:
    return from_bits(_select(byte == _NAN_SCALE, 0x7FC00000, cutlass.max(byte << 23, 1 << 22)))


def _pairs(code: str, values: Sequence[Float32], *more: Float32) -> list[cutlass.Int16]:
    constraints = "=h,f,f" + ",f" * len(more)
    return [evaluate(cutlass.Int16, code, constraints, *values[at : at + 2], *more) for at in range(0, 8, 2)]


def _fold(scaled: Sequence[Float32], byte: Int32) -> tuple[list[cutlass.Int16], Int32]:
    unit = cutlass.max(_warp_max(byte), 1)
    return _pairs(_RESCALED_PAIR, scaled, from_bits((cutlass.max(byte - unit, -64) + 127) << 23)), unit


def _shift_and_fold(
    scaled: Sequence[Float32], byte: Int32, shifts: Sequence[Int32]
) -> tuple[list[cutlass.Int16], Int32]:
    """As ``reference.fold`` does it, on halved values."""
    half_scale, halves = _scale_value(byte) * 0.5, []
    for index, pair in enumerate(_pairs(_PAIR, scaled)):
        for place, half in enumerate(("low", "high"), 2 * index):
            element = evaluate(Float32, _WIDENED % half, "=f,h", pair)
            halves.append(element * half_scale * from_bits((shifts[place // 4] >> 8 * (place % 4) & 255) << 23))
    unit = cutlass.min(_scale_byte(_warp_max(_largest(halves)), RCEIL_CARRY) + 1, _NAN_SCALE)
    return _pairs(_PAIR, [each * from_bits((255 - unit) << 23) for each in halves]), unit


def quantize(values: Sequence[Float32], carry: Int32, shifts: Sequence[Int32] | None) -> tuple[list[Int32], Float32]:
    """Two words of e4m3, and their unit. That is NaN if the stage holds NaN or Inf, whatever the words are then.

    ``shifts`` has those of the eight columns in two words, or is None if the stage has none.
    """
    largest = _largest(values)
    for distance in (1, 2):
        largest = cutlass.max(largest, Int32(cute.arch.shuffle_sync_bfly(largest, distance)))
    byte = _scale_byte(largest, carry)
    scaled = [each * from_bits((254 - byte) << 23) for each in values]
    pairs, unit = _fold(scaled, byte) if shifts is None else _shift_and_fold(scaled, byte, shifts)
    words = [evaluate(Int32, "mov.b32 $0, {$1, $2};", "=r,h,h", *pairs[at : at + 2]) for at in (0, 2)]
    return words, from_bits(_select(unit == _NAN_SCALE, 0x7FC00000, unit << 23))
