// A consumer thread's running total over K, and its way to shared memory in the output's type.
//
// Hopper's FP8 accumulator truncates each product to 13 bits below the largest value so far. After a large activation
// the small ones are lost, so it starts again with every run. A second float32 accumulator would not fit beside a
// 256-token tile, so the running total is fp16, which rounds to nearest, in units that rule out overflow.
#pragma once

#include "mainloop.cuh"

namespace mx {

constexpr int kChunkPairs = kChunk / 4;

template <class T>
struct Total {
  using Slot = typename T::Slot;

  const Sizes& p;
  const int group, thread;
  __half2 pairs[T::kChunks * kChunkPairs] = {};

  // Adds the next `k_tiles` of one segment, for `Width` tokens. Its scales are in `slot` once `ready` ends `phase`.
  template <int Width>
  CUTLASS_DEVICE void add_segment(Mainloop<T>& mainloop, int k_tiles, const Slot& slot, Barrier& ready, int phase) {
    constexpr bool kInFloat = Width <= T::kNarrow && !T::kRatiosShrink;
    auto acc = cute::make_tensor<float>(cute::Int<Width / 2>{});
    [[maybe_unused]] float sums[Width / 2] = {};
    int left = k_tiles;
    const auto await_scales = [&] {
      if (!kInFloat && left == k_tiles) ready.wait(phase);
    };
    const auto keep = [&] {
      if constexpr (kInFloat) {
#pragma unroll
        for (int index = 0; index < Width / 2; ++index) sums[index] += acc(index);
      } else {
        add<Width>(acc, slot);
      }
    };
    mainloop.prepare();
#pragma unroll 1
    for (; left >= kRun; left -= kRun) {
      mainloop.template multiply<Width, kRun>(acc, left > kRun, await_scales);
      keep();
    }
    if (left > 0) {
      mainloop.template multiply<Width, 1>(acc, false, await_scales);
      keep();
    }
    if constexpr (kInFloat) {
      ready.wait(phase);
      add<Width>(sums, slot);
    }
  }

  template <int Width, class Sums>
  CUTLASS_DEVICE void add(const Sums& sums, const Slot& slot) {
    const float shrink = T::kRatiosShrink ? 1.f : p.shrink;
#pragma unroll
    for (int chunk = 0; chunk * kChunk < Width; ++chunk) {
      const uint4 ratios = reinterpret_cast<const uint4*>(slot.ratio)[4 * chunk + thread % 4];
#pragma unroll
      for (int inside = 0; inside < kChunkPairs && 4 * inside < Width; ++inside) {
        const int pair = chunk * kChunkPairs + inside;
        const __half2 product = __floats2half2_rn(sums[2 * pair] * shrink, sums[2 * pair + 1] * shrink);
        pairs[pair] = __hfma2(product, reinterpret_cast<const __half2*>(&ratios)[inside / 2], pairs[pair]);
      }
    }
  }

  // The factor from the total's units, and the bias, of one of this thread's two weight rows.
  CUTLASS_DEVICE float2 row(const Slot& slot, int half) const {
    const float2 stored = slot.row[kTileN * group + thread / 32 * 16 + 8 * half + thread % 32 / 4];
    return {stored.x * p.grow, stored.y};
  }

  // Scales a chunk, and writes it to `buffer` in the output's type: a swizzled 128-byte line a token.
  template <class Pair>
  CUTLASS_DEVICE void stage(int chunk, const Slot& slot, const float2 (&rows)[2], uint8_t* buffer) const {
    const int warp = thread / 32, lane = thread % 32;
    const int offset = (lane / 16 * 8 + lane % 8) * 128 + ((2 * warp + lane / 8 % 2) ^ lane % 8) * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 largest = reinterpret_cast<const float4*>(slot.largest)[8 * chunk + lane % 4 * 2 + half];
      uint32_t packed[4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const float2 sum = __half22float2(pairs[chunk * kChunkPairs + 4 * half + index]), row = rows[index % 2];
        packed[index] = narrowed<Pair>({fmaf(sum.x * row.x, (&largest.x)[index / 2 * 2], row.y),
                                        fmaf(sum.y * row.x, (&largest.x)[index / 2 * 2 + 1], row.y)});
      }
      cute::SM90_U16x8_STSM_T::copy(packed[0], packed[1], packed[2], packed[3],
                                    *reinterpret_cast<cute::uint128_t*>(buffer + 2048 * half + offset));
    }
  }
};

}  // namespace mx
