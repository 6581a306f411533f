"""The activations, with the arithmetic of the Triton producers. Which one is chosen at launch."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from .access import evaluate

SILU, GELU, GELU_TANH, SITU, RELU2 = range(5)
"""In the order of ``spec.experts.ACTIVATIONS``."""
_LOG2_E = 1.4426950408889634
_TANH_SLOPE = -2 * 0.7978845608028654 * _LOG2_E


class Gate(NamedTuple):
    kind: Int32
    limit: Float32
    """Infinite where there is none."""
    slope: Float32
    """``-alpha * log2(e)``."""
    beta: Float32


def _at_most(value: Float32, limit: Float32) -> Float32:
    return evaluate(Float32, "min.NaN.f32 $0, $1, $2;", "=f,f,f", value, limit)


def _at_least(value: Float32, limit: Float32) -> Float32:
    return evaluate(Float32, "max.NaN.f32 $0, $1, $2;", "=f,f,f", value, limit)


def _sigmoid(negated_log2: Float32) -> Float32:
    power = evaluate(Float32, "ex2.approx.ftz.f32 $0, $1;", "=f,f", negated_log2)
    return evaluate(Float32, "rcp.approx.ftz.f32 $0, $1;", "=f,f", power + 1.0)


@cute.jit
def act_mul(gate: Gate, gates: cute.Tensor, ups: cute.Tensor) -> None:
    """Replaces ``gates`` with their products under silu or either gelu."""
    count = cute.size(gates)
    for index in cutlass.range_constexpr(count):
        gates[index] = _at_most(gates[index], gate.limit)
    if gate.kind == SILU:
        for index in cutlass.range_constexpr(count):
            gates[index] *= _sigmoid(gates[index] * gate.slope)
    elif gate.kind == GELU_TANH:
        for index in cutlass.range_constexpr(count):
            gates[index] *= _sigmoid(
                gates[index] * (gates[index] * gates[index] * (0.044715 * _TANH_SLOPE) + _TANH_SLOPE)
            )
    else:
        for index in cutlass.range_constexpr(count):
            gates[index] = 0.5 * gates[index] * (1.0 + Float32(cute.math.erf(gates[index] * 0.7071067811865476)))
    for index in cutlass.range_constexpr(count):
        gates[index] *= _at_least(_at_most(ups[index], gate.limit), -gate.limit) + gate.beta


@cute.jit
def _saturated(x: Float32, size: Float32) -> Float32:
    """``size * tanh(x / size)``, or x for a size of 0. Near zero the exponential would cancel, so it is the series."""
    result = x
    if size > 0:
        z = x * evaluate(Float32, "rcp.approx.ftz.f32 $0, $1;", "=f,f", size)
        result = 2.0 * size * _sigmoid(z * (-2 * _LOG2_E)) - size
        if z * z < 0.0625**2:
            result = x - x * (z * z * (1 / 3))
    return result


def situ(gate: Float32, up: Float32, sizes: tuple[Float32, Float32]) -> Float32:
    return _saturated(gate, sizes[0]) * _sigmoid(gate * -_LOG2_E) * _saturated(up, sizes[1])


def relu2(x: Float32) -> Float32:
    positive = _at_least(x, Float32(0))
    return positive * positive
