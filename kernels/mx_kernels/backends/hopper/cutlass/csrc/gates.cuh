// What lies between gate_up and down, with the arithmetic of the Triton kernels that otherwise do it. NaN is kept.
#pragma once

#include "common.cuh"

namespace mx {

CUTLASS_DEVICE float times_sigmoid(float x, float negated_log2) {
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(negated_log2));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  return x * sigmoid;
}

struct Silu {
  static CUTLASS_DEVICE float activate(const Sizes& p, float gate) { return times_sigmoid(gate, gate * p.slope); }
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

}  // namespace mx
