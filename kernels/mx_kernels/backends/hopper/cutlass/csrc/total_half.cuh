// The running total of the 4-bit formats, whose decoded operands leave no registers for float32 beside a 256-token
// tile. It is fp16, which rounds to nearest, in units that rule out overflow.
#pragma once

#include "mainloop.cuh"

namespace mx {

template <class T>
struct HalfTotal {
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
      if constexpr (kInFloat) {
#pragma unroll
        for (int index = 0; index < Width / 2; ++index) sums[index] += acc(index);
      } else if constexpr (T::kHoldsRatios) {
        add<Width>(acc, [&](int chunk) { return held[chunk]; });
      } else {
        add<Width>(acc, stored);
      }
    };
    mainloop.prepare();
#pragma unroll 1
    for (; left >= kRun; left -= kRun) {
      mainloop.template multiply<Width, kRun>(acc, left > kRun, await_scales);
      keep();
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
      add<Width>(sums, stored);
    }
  }

  // `ratios_of` a chunk are those of this thread's eight tokens in it.
  template <int Width, class Sums, class Ratios>
  CUTLASS_DEVICE void add(const Sums& sums, Ratios ratios_of) {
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
          product = __floats2half2_rn(sums[2 * pair] * p.shrink, sums[2 * pair + 1] * p.shrink);
        }
        pairs[pair] = __hfma2(product, reinterpret_cast<const __half2*>(&ratios)[inside / 2], pairs[pair]);
      }
    }
  }

  CUTLASS_DEVICE float unit() const { return p.grow; }
  CUTLASS_DEVICE float2 in_float(int pair) const { return __half22float2(pairs[pair]); }
  CUTLASS_DEVICE __half2 in_half(int pair) const { return pairs[pair]; }
  CUTLASS_DEVICE void set(int pair, __half2 value) { pairs[pair] = value; }
};

}  // namespace mx
