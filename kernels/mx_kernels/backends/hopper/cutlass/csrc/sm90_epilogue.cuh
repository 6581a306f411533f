// What a consumer warpgroup does with its products: sums them over K and over a cluster, and stores them.
//
// Hopper's FP8 accumulator truncates each product to 13 bits below the largest value so far. After a large activation
// the small ones are lost, so it starts again with every run. A second float32 accumulator would not fit beside a
// 256-token tile, so the running total is fp16, which rounds to nearest, in units that rule out overflow.
#pragma once

#include <cuda_bf16.h>

#include "sm90_storage.cuh"

namespace mx {

template <class T>
struct Epilogue {
  static constexpr int kPairs = T::kTokens / 4, kChunkPairs = kChunk / 4;
  using Total = __half2[kPairs];

  const Params& p;
  typename T::Storage& s;
  const int group, thread;

  // Adds the next `k_tiles` of one segment to the total. Its scales are there once `scales_full` ends `phase`.
  template <class Mainloop>
  CUTLASS_DEVICE void add_segment(Mainloop& mainloop, int k_tiles, Barrier& scales_full, int phase,
                                  Total& total) const {
    auto acc = Mainloop::template make_accumulator<T::kTokens>();
    [[maybe_unused]] float sums[2 * kPairs] = {};
    mainloop.prepare();
#pragma unroll 1
    for (int left = k_tiles; left > 0; left -= kRun) {
      mainloop.template multiply<T::kTokens>(acc, left > kRun);
      if constexpr (T::kNarrow) {
#pragma unroll
        for (int index = 0; index < 2 * kPairs; ++index) sums[index] += acc(index);
      } else {
        if (left == k_tiles) scales_full.wait(phase);
        add(acc, total);
      }
    }
    if constexpr (T::kNarrow) {
      scales_full.wait(phase);
      add(sums, total);
    }
  }

  template <class Sums>
  CUTLASS_DEVICE void add(const Sums& sums, Total& total) const {
    const float shrink = T::kRatiosShrink ? 1.f : p.shrink;
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      const uint4 ratios = reinterpret_cast<const uint4*>(s.scales.ratio)[4 * chunk + thread % 4];
#pragma unroll
      for (int inside = 0; inside < kChunkPairs; ++inside) {
        const int pair = chunk * kChunkPairs + inside;
        const __half2 product = __floats2half2_rn(sums[2 * pair] * shrink, sums[2 * pair + 1] * shrink);
        total[pair] = __hfma2(product, reinterpret_cast<const __half2*>(&ratios)[inside / 2], total[pair]);
      }
    }
  }

  // Scales a chunk of the total, and writes it to `buffer` in the output's type: a swizzled 128-byte line a token.
  template <class Pair>
  CUTLASS_DEVICE void stage_chunk(const Total& total, int chunk, const float2 (&rows)[2], uint8_t* buffer) const {
    const int warp = thread / 32, lane = thread % 32;
    const int offset = (lane / 16 * 8 + lane % 8) * 128 + ((2 * warp + lane / 8 % 2) ^ lane % 8) * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 largest = reinterpret_cast<const float4*>(s.scales.largest)[8 * chunk + lane % 4 * 2 + half];
      uint32_t packed[4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const float2 sum = __half22float2(total[chunk * kChunkPairs + 4 * half + index]), row = rows[index % 2];
        const float2 value = {fmaf(sum.x * row.x, (&largest.x)[index / 2 * 2], row.y),
                              fmaf(sum.y * row.x, (&largest.x)[index / 2 * 2 + 1], row.y)};
        if constexpr (std::is_same_v<Pair, __half2>) {
          packed[index] = bits(__float22half2_rn(value));
        } else {
          packed[index] = bits(__float22bfloat162_rn(value));
        }
      }
      cute::SM90_U16x8_STSM_T::copy(packed[0], packed[1], packed[2], packed[3],
                                    *reinterpret_cast<cute::uint128_t*>(buffer + 2048 * half + offset));
    }
  }

  // The factor from the total's units, and the bias, of one of this thread's two weight rows.
  CUTLASS_DEVICE float2 row(int half) const {
    const float2 stored = s.scales.row[kTileN * group + thread / 32 * 16 + 8 * half + thread % 32 / 4];
    return {stored.x * p.grow, stored.y};
  }

  template <class Pair>
  static CUTLASS_DEVICE uint32_t bits(Pair pair) {
    return reinterpret_cast<uint32_t&>(pair);
  }

  // A bit for each chunk that `part` finishes: every `split`th one.
  static CUTLASS_DEVICE uint32_t owned_chunks(int part, int split) {
    uint32_t owned = 0;
#pragma unroll 1
    for (int chunk = part; chunk < T::kChunks; chunk += split) owned |= 1 << chunk;
    return owned;
  }

  // Sends each chunk to its owner, into the drained pipeline's memory. Owners add the parts in the order of K.
  CUTLASS_DEVICE void add_parts(Total& total, const Place& place, uint32_t owned) const {
    constexpr int kThreads = 128 * kGroups;
    const int split = p.args.split;
    if (thread % 32 < split) s.drained.arrive(thread % 32 * p.args.pair + place.member, true);
    s.drained.wait(0);

    uint4* inbox = reinterpret_cast<uint4*>(s.x) + 128 * group + thread;
    int owner = 0, first = 0;
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      const uint32_t rank = owner * p.args.pair + place.member;
      const uint32_t barrier = cute::set_block_rank(cute::cast_smem_ptr_to_uint(&s.summed), rank);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4* slot = inbox + (2 * (first + place.part) + half) * kThreads;
        const int pair = chunk * kChunkPairs + 4 * half;
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                         cute::set_block_rank(cute::cast_smem_ptr_to_uint(slot), rank)),
                     "r"(barrier), "r"(bits(total[pair])), "r"(bits(total[pair + 1])), "r"(bits(total[pair + 2])),
                     "r"(bits(total[pair + 3]))
                     : "memory");
      }
      if (++owner == split) owner = 0, first += split;
    }

    s.summed.wait(0);
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      if (!(owned >> chunk & 1)) continue;
#pragma unroll
      for (int inside = 0; inside < kChunkPairs; ++inside) total[chunk * kChunkPairs + inside] = {};
#pragma unroll 1
      for (int sender = 0; sender < split; ++sender, inbox += 2 * kThreads) {
        const uint4 received[2] = {inbox[0], inbox[kThreads]};
#pragma unroll
        for (int inside = 0; inside < kChunkPairs; ++inside) {
          total[chunk * kChunkPairs + inside] += reinterpret_cast<const __half2*>(received)[inside];
        }
      }
    }
  }

  // Scales the owned chunks and stores them, transposed through a ring of swizzled buffers. `slot` is the next one.
  template <class Pair>
  CUTLASS_DEVICE void store(const Total& total, uint32_t owned, int& slot) const {
    const int first_token = s.scales.first_token, first_row = s.scales.first_row + kTileN * group;
    const float2 rows[] = {row(0), row(1)};
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      if (!(owned >> chunk & 1)) continue;
      uint8_t* buffer = s.out[group][slot];
      stage_chunk<Pair>(total, chunk, rows, buffer);
      cute::tma_store_fence();
      if (thread == 0) cute::tma_store_wait<T::kOutSlots - 2>();  // the next slot is free once all pass the barrier
      cutlass::arch::NamedBarrier::sync(128, group);
      if (thread == 0) {
        cute::SM90_TMA_STORE_2D::copy(&p.out_map, buffer, first_row, first_token + chunk * kChunk);
        cute::tma_store_arrive();
      }
      slot = (slot + 1) % T::kOutSlots;
    }
  }
};

}  // namespace mx
