// The running total of the FP8 formats, in float32. A run joins it with one instruction for each sum.
//
// It is kept in the scale of the segment that is being summed. A slot's ratios lead to the next segment's scale, or
// after a block's last one, to each token's largest.
#pragma once

#include "mainloop.cuh"

namespace mx {

template <class T>
struct FloatTotal {
  using Slot = typename T::Slot;

  const Sizes& p;
  const int group, thread;
  float sums[2 * T::kChunks * kChunkPairs] = {};

  // Adds the next `k_tiles` of one segment, for `Width` tokens. Its scales are in `slot` once `ready` ends `phase`.
  template <int Width>
  CUTLASS_DEVICE void add_segment(Mainloop<T>& mainloop, int k_tiles, const Slot& slot, Barrier& ready, int phase) {
    const auto keep = [&](const auto& acc, int first_token) {
      const float2 factors = mainloop.weight.factors();
#pragma unroll
      for (int index = 0; index < cute::size(acc); ++index) {
        float& sum = sums[first_token / 2 + index];
        sum += acc(index) * (index & 2 ? factors.y : factors.x);
        cute::warpgroup_fence_operand(sum);  // so that the registers of `acc` are free for the next product
      }
    };
    // Beside the widest tile's total there are registers for half as many sums.
    constexpr int kStep = T::kTokens < 256 || Width <= 128 ? Width : Width > 192 ? 128 : 96;
    constexpr int kTiles = T::Format::kHasFactors ? 1 : kRun;
    int left = k_tiles;
#pragma unroll 1
    for (; left >= kTiles; left -= kTiles) {
      if constexpr (T::Format::kHasFactors && T::kTokens == 256) {
        mainloop.template multiply_overlapping<Width>(keep);
      } else {
        mainloop.template multiply_in_parts<Width, kStep, kTiles>(keep);
      }
    }
    if constexpr (kTiles > 1) {
      if (left > 0) mainloop.template multiply_in_parts<Width, kStep, 1>(keep);
    }
    ready.wait(phase);
    if (p.segments > 1) rescale<Width>(slot);
  }

  template <int Width>
  CUTLASS_DEVICE void rescale(const Slot& slot) {
#pragma unroll
    for (int chunk = 0; chunk * kChunk < Width; ++chunk) {
      const uint4 words = reinterpret_cast<const uint4*>(slot.ratio)[4 * chunk + thread % 4];
#pragma unroll
      for (int index = 0; index < 2 * kChunkPairs && 2 * index < Width; ++index) {
        const float2 ratios = widened<__nv_bfloat162>((&words.x)[index / 4]);
        sums[2 * chunk * kChunkPairs + index] *= index % 2 ? ratios.y : ratios.x;
      }
    }
  }

  CUTLASS_DEVICE float unit() const { return 1.f; }
  CUTLASS_DEVICE float2 in_float(int pair) const { return {sums[2 * pair], sums[2 * pair + 1]}; }

  // Blocks that split K exchange their totals in fp16.
  CUTLASS_DEVICE __half2 in_half(int pair) const {
    return __floats2half2_rn(sums[2 * pair] * p.shrink, sums[2 * pair + 1] * p.shrink);
  }
  CUTLASS_DEVICE void set(int pair, __half2 value) {
    sums[2 * pair] = __low2float(value) * p.grow, sums[2 * pair + 1] = __high2float(value) * p.grow;
  }
};

}  // namespace mx
