// A consumer thread's running total over K, and its rounding to the output's type.
//
// Hopper's FP8 accumulator truncates each product to 13 bits below the largest value so far. After a large activation
// the small ones are lost, so it starts again with every run. Pair `2 * j + half` of a total is weight row `8 * half`
// and two tokens from `8 * j`, counted from this thread's first.
#pragma once

#include "total_float.cuh"
#include "total_half.cuh"

namespace mx {

template <class T>
struct Total : std::conditional_t<T::kFloatTotal, FloatTotal<T>, HalfTotal<T>> {
  using Slot = typename T::Slot;

  // The factor from the total's units, and the bias, of one of this thread's two weight rows.
  CUTLASS_DEVICE float2 row(const Slot& slot, int half) const {
    const float2 stored = slot.row[kTileN * this->group + this->thread / 32 * 16 + 8 * half + this->thread % 32 / 4];
    return {stored.x * this->unit(), stored.y};
  }

  // Half a chunk in the output's type. Word `2 * octet + row` has two tokens of one of the `rows`.
  template <class Pair>
  CUTLASS_DEVICE void round(int chunk, int half, const Slot& slot, const float2 (&rows)[2],
                            uint32_t (&words)[4]) const {
    const float4 largest = reinterpret_cast<const float4*>(slot.largest)[8 * chunk + this->thread % 4 * 2 + half];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float2 sum = this->in_float(chunk * kChunkPairs + 4 * half + index), row = rows[index % 2];
      words[index] = narrowed<Pair>({fmaf(sum.x * row.x, (&largest.x)[index / 2 * 2], row.y),
                                     fmaf(sum.y * row.x, (&largest.x)[index / 2 * 2 + 1], row.y)});
    }
  }
};

}  // namespace mx
