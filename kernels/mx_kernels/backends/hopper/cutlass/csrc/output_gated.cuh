// Stores SwiGLU of paired rows, which is half their width. It has the bits that the activation's own kernel would give.
#pragma once

#include "output_rows.cuh"

namespace mx {

// With no limit, `limit` is infinite. NaN is kept.
CUTLASS_DEVICE float swiglu(const Sizes& p, float gate, float up) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(p.limit));
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(up) : "f"(p.limit), "f"(-p.limit));
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * p.slope));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  return gate * sigmoid * (up + p.beta);
}

// Four threads take a token, each with eight columns of the gate and the same eight of up.
struct Gated {
  uint4 gate, up;
  int row;

  static CUTLASS_DEVICE int column(const Sizes& p, int first_row, int thread) {
    const int row = first_row + thread % 4 * 16;
    return row < p.n ? row / 2 : -1;
  }

  CUTLASS_DEVICE Gated(const uint4* staged, const int* destinations, int thread)
      : gate(staged_values(staged, thread / 4, thread % 4 * 2)),
        up(staged_values(staged, thread / 4, thread % 4 * 2 + 1)),
        row(destinations[thread / 4]) {}

  template <class Pair>
  CUTLASS_DEVICE void write(const Sizes& p, int column) const {
    const auto product = [&](uint32_t gates, uint32_t ups) {
      const float2 g = widened<Pair>(gates), u = widened<Pair>(ups);
      return narrowed<Pair>({swiglu(p, g.x, u.x), swiglu(p, g.y, u.y)});
    };
    const uint4 values = {product(gate.x, up.x), product(gate.y, up.y), product(gate.z, up.z), product(gate.w, up.w)};
    store_values(p, row, column, values);
  }
};

using GatedRows = RowStore<Gated>;

}  // namespace mx
