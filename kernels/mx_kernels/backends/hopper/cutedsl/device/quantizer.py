"""A warp quantizes one stage of one token to MXFP8, eight columns a lane, and folds it against one power of two."""

import functools
from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from .access import bits_of, evaluate, from_bits

RCEIL_CARRY = 0x1FFFFF
_NAN_SCALE = 255
_LARGER = "{ .reg .f32 a, b; abs.f32 a, $1; abs.f32 b, $2; max.NaN.f32 $0, a, b; }"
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


def quantize(values: Sequence[Float32], carry: Int32) -> tuple[list[Int32], Float32]:
    """Two words of e4m3, and their unit. That is NaN if the stage holds NaN or Inf, whatever the words are then."""
    largest = bits_of(functools.reduce(lambda a, b: evaluate(Float32, _LARGER, "=f,f,f", a, b), values))
    for distance in (1, 2):  # As integers, maxima keep their order and NaN is the largest.
        largest = cutlass.max(largest, Int32(cute.arch.shuffle_sync_bfly(largest, distance)))
    byte = _select(largest >= 0x7F800000, _NAN_SCALE, cutlass.max(((largest + carry) >> 23) - 8, 0))
    unit = cutlass.max(evaluate(Int32, "redux.sync.max.s32 $0, $1, -1;", "=r,r", byte, pure=False), 1)
    inverse, factor = from_bits((254 - byte) << 23), from_bits((cutlass.max(byte - unit, -64) + 127) << 23)
    pairs = [
        evaluate(cutlass.Int16, _RESCALED_PAIR, "=h,f,f,f", values[at] * inverse, values[at + 1] * inverse, factor)
        for at in range(0, 8, 2)
    ]
    words = [evaluate(Int32, "mov.b32 $0, {$1, $2};", "=r,h,h", *pairs[at : at + 2]) for at in (0, 2)]
    return words, from_bits(_select(unit == _NAN_SCALE, 0x7FC00000, unit << 23))
