// A consumer thread's running total over K, and its rounding to the output's type.
//
// Hopper's FP8 accumulator truncates each product to 13 bits below the largest value so far. After a large activation
// the small ones are lost, so it starts again with every run. A float32 total would not fit beside a
// 256-token tile, so the running total is fp16, which rounds to nearest, in units that rule out overflow.
#pragma once

#include "mainloop.cuh"

namespace mx {

constexpr int kChunkPairs = kChunk / 4;
constexpr uint32_t kOnes = 0x3C003C00;  // a pair of them, in fp16

template <class T>
struct Total {
  using Slot = typename T::Slot;

  const Sizes& p;
  const int group, thread;
  __half2 pairs[T::kChunks * kChunkPairs] = {};

  // Adds the next `k_tiles` of one segment, for `Width` tokens. Its scales are in `slot` once `ready` ends `phase`.
  template <int Width>
  CUTLASS_DEVICE void add_segment(Mainloop<T>& mainloop, int k_tiles, const Slot& slot, Barrier& ready, int phase) {
    // A dense tile has the same bits whether or not it is cut in halves.
    constexpr bool kInFloat = (T::Scheduler::kRagged ? Width : T::kTokens) <= T::kNarrow;
    auto acc = cute::make_tensor<typename T::Sum>(cute::Int<Width / 2>{});
    [[maybe_unused]] float sums[Width / 2] = {};
    // Left unset, each width's would count as live through all the others' loops.
    [[maybe_unused]] uint4 held[cute::ceil_div(Width, kChunk)] = {};
    const auto stored = [&](int chunk) { return reinterpret_cast<const uint4*>(slot.ratio)[4 * chunk + thread % 4]; };
    int left = k_tiles;
    const auto await_scales = [&] {
      if (kInFloat || left != k_tiles) return;
      ready.wait(phase);
      if constexpr (T::kHoldsRatios) {
#pragma unroll
        for (int chunk = 0; chunk * kChunk < Width; ++chunk) held[chunk] = stored(chunk);
      }
    };
    const auto keep = [&] {
      float2 factors = {1.f, 1.f};
      if constexpr (T::Format::kHasFactors) factors = mainloop.weight.factors;
      if constexpr (kInFloat) {
#pragma unroll
        for (int index = 0; index < Width / 2; ++index) sums[index] += acc(index) * (index & 2 ? factors.y : factors.x);
      } else if constexpr (T::kHoldsRatios) {
        add<Width>(acc, factors, [&](int chunk) { return held[chunk]; });
      } else if (T::kSparesRatios && p.segments == 1) {
        add<Width>(acc, factors, [](int) { return uint4{kOnes, kOnes, kOnes, kOnes}; });
      } else {
        add<Width>(acc, factors, stored);
      }
    };
    mainloop.prepare();
    if constexpr (T::Format::kHasFactors) {
      if constexpr (T::Format::kRescales && !kInFloat) {
#pragma unroll 1
        for (; left >= kRun; left -= kRun) {
          mainloop.template multiply<Width, 1>(acc, false, await_scales);
          mainloop.template extend<Width>(acc);
          keep();
        }
      } else {
#pragma unroll 1
        for (; left > 0; --left) {
          mainloop.template multiply<Width, 1>(acc, false, await_scales);
          keep();
        }
      }
    } else {
#pragma unroll 1
      for (; left >= kRun; left -= kRun) {
        mainloop.template multiply<Width, kRun>(acc, left > kRun, await_scales);
        keep();
      }
    }
    if (T::kSparesPadding && left > 0 && (p.k - 1) % kTileK < kTileK / 2) {
      mainloop.template multiply<Width, 1, 2>(acc, false, await_scales);
      keep();
    } else if (left > 0) {
      mainloop.template multiply<Width, 1>(acc, false, await_scales);
      keep();
    }
    if constexpr (kInFloat) {
      ready.wait(phase);
      add<Width>(sums, {1.f, 1.f}, stored);
    }
  }

  // `ratios_of` a chunk are those of this thread's eight tokens in it, and `factors` are those of its two rows.
  template <int Width, class Sums, class Ratios>
  CUTLASS_DEVICE void add(const Sums& sums, float2 factors, Ratios ratios_of) {
    [[maybe_unused]] const float shrink[] = {p.shrink * factors.x, p.shrink * factors.y};
#pragma unroll
    for (int chunk = 0; chunk * kChunk < Width; ++chunk) {
      const uint4 ratios = ratios_of(chunk);
#pragma unroll
      for (int inside = 0; inside < kChunkPairs && 4 * inside < Width; ++inside) {
        const int pair = chunk * kChunkPairs + inside;
        __half2 product;
        if constexpr (T::kHalfRuns) {
          product = reinterpret_cast<const __half2&>(cute::recast<uint32_t>(sums)(pair));
        } else {
          product = __floats2half2_rn(sums[2 * pair] * shrink[pair % 2], sums[2 * pair + 1] * shrink[pair % 2]);
        }
        pairs[pair] = __hfma2(product, reinterpret_cast<const __half2*>(&ratios)[inside / 2], pairs[pair]);
      }
    }
  }

  // The factor from the total's units, and the bias, of one of this thread's two weight rows.
  CUTLASS_DEVICE float2 row(const Slot& slot, int half) const {
    const float2 stored = slot.row[kTileN * group + thread / 32 * 16 + 8 * half + thread % 32 / 4];
    return {stored.x * p.grow, stored.y};
  }

  // Half a chunk in the output's type. Word `2 * octet + row` has two tokens of one of the `rows`.
  template <class Pair>
  CUTLASS_DEVICE void round(int chunk, int half, const Slot& slot, const float2 (&rows)[2],
                            uint32_t (&words)[4]) const {
    const float4 largest = reinterpret_cast<const float4*>(slot.largest)[8 * chunk + thread % 4 * 2 + half];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float2 sum = __half22float2(pairs[chunk * kChunkPairs + 4 * half + index]), row = rows[index % 2];
      words[index] = narrowed<Pair>({fmaf(sum.x * row.x, (&largest.x)[index / 2 * 2], row.y),
                                     fmaf(sum.y * row.x, (&largest.x)[index / 2 * 2 + 1], row.y)});
    }
  }
};

}  // namespace mx
