// What lies between gate_up and down, with the arithmetic of the Triton kernels that otherwise do it. NaN is kept.
#pragma once

#include "common.cuh"

namespace mx {

constexpr float kLog2E = 1.4426950408889634f;

CUTLASS_DEVICE float times_sigmoid(float x, float negated_log2) {
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(negated_log2));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  return x * sigmoid;
}

struct Silu {
  static CUTLASS_DEVICE float activate(const Sizes& p, float gate) { return times_sigmoid(gate, gate * p.slope); }
};

struct Gelu {
  static CUTLASS_DEVICE float activate(const Sizes&, float gate) {
    return .5f * gate * (1 + erff(gate * 0.7071067811865476f));
  }
};

struct GeluTanh {
  static CUTLASS_DEVICE float activate(const Sizes&, float gate) {
    constexpr double kSlope = -2 * 0.7978845608028654 * 1.4426950408889634;
    return times_sigmoid(gate, gate * (gate * gate * float(0.044715 * kSlope) + float(kSlope)));
  }
};

template <class Activation>
struct Product {
  static CUTLASS_DEVICE float apply(const Sizes& p, float gate, float up) { return Activation::activate(p, gate) * up; }
};

// With no limit, `limit` is infinite.
template <class Activation>
struct Clamped {
  static CUTLASS_DEVICE float apply(const Sizes& p, float gate, float up) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(p.limit));
    asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(up) : "f"(p.limit), "f"(-p.limit));
    return Activation::activate(p, gate) * (up + p.beta);
  }
};

// Saturates the gate at `limit`, and up at `beta` unless that is 0.
struct Situ {
  static CUTLASS_DEVICE float saturated(float x, float size, float inverse) {
    const float z = x * inverse, far = times_sigmoid(2 * size, z * (-2 * kLog2E)) - size;
    return fabsf(z) < 0.0625f ? x - x * (z * z * (1.f / 3)) : far;
  }

  static CUTLASS_DEVICE float apply(const Sizes& p, float gate, float up) {
    const float product = times_sigmoid(saturated(gate, p.limit, p.per_limit), gate * -kLog2E);
    return product * (p.beta > 0 ? saturated(up, p.beta, p.per_beta) : up);
  }
};

}  // namespace mx
