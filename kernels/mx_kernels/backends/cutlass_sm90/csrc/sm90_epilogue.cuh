// What a consumer warpgroup does with its products: sums them over segments and over a cluster, and stores them.
//
// Hopper's FP8 accumulator truncates to about 13 bits, so it starts again at each segment. A second float32
// accumulator would not fit beside a 256-token tile, so the running total is fp16, in units that rule out overflow.
// Its rounding (2e-4) is far below the accumulator's own error.
#pragma once

#include <cuda_bf16.h>

#include "sm90_storage.cuh"

namespace mx {

template <class T>
struct Epilogue {
  static constexpr int kPairs = T::kTokens / 4, kChunkPairs = kChunk / 4;

  const Params& p;
  typename T::Storage& s;
  const int group, thread;

  // Brings a segment's products to the total's units, and adds the total to them.
  template <class Accumulator>
  CUTLASS_DEVICE void add_total(Accumulator& acc, const __half2 (&total)[kPairs]) const {
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      const uint4 ratios = reinterpret_cast<const uint4*>(s.scales.ratio)[4 * chunk + thread % 4];
#pragma unroll
      for (int inside = 0; inside < kChunkPairs; ++inside) {
        const int pair = chunk * kChunkPairs + inside;
        const uint32_t ratio = (&ratios.x)[inside / 2];
        acc(2 * pair) = fmaf(acc(2 * pair), __uint_as_float(ratio << 16), __low2float(total[pair]));
        acc(2 * pair + 1) = fmaf(acc(2 * pair + 1), __uint_as_float(ratio & 0xFFFF0000u), __high2float(total[pair]));
      }
    }
  }

  template <class Pair, class Accumulator>
  static CUTLASS_DEVICE uint32_t pack(const Accumulator& acc, int pair) {
    Pair packed;
    if constexpr (std::is_same_v<Pair, __half2>) {
      packed = __floats2half2_rn(acc(2 * pair), acc(2 * pair + 1));
    } else {
      packed = __floats2bfloat162_rn(acc(2 * pair), acc(2 * pair + 1));
    }
    return reinterpret_cast<uint32_t&>(packed);
  }

  // A bit for each chunk that `part` finishes: every `split`th one.
  static CUTLASS_DEVICE uint32_t owned_chunks(int part, int split) {
    uint32_t owned = 0;
#pragma unroll 1
    for (int chunk = part; chunk < T::kChunks; chunk += split) owned |= 1 << chunk;
    return owned;
  }

  // Sends each chunk to its owner, into the drained pipeline's memory. Owners add the parts in the order of K.
  template <class Accumulator>
  CUTLASS_DEVICE void add_parts(Accumulator& acc, const Place& place, uint32_t owned) const {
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
                     "r"(barrier), "r"(pack<__half2>(acc, pair)), "r"(pack<__half2>(acc, pair + 1)),
                     "r"(pack<__half2>(acc, pair + 2)), "r"(pack<__half2>(acc, pair + 3))
                     : "memory");
      }
      if (++owner == split) owner = 0, first += split;
    }

    s.summed.wait(0);
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      if (!(owned >> chunk & 1)) continue;
#pragma unroll
      for (int index = 0; index < 2 * kChunkPairs; ++index) acc(2 * chunk * kChunkPairs + index) = 0.f;
#pragma unroll 1
      for (int sender = 0; sender < split; ++sender, inbox += 2 * kThreads) {
        const uint4 received[2] = {inbox[0], inbox[kThreads]};
#pragma unroll
        for (int inside = 0; inside < kChunkPairs; ++inside) {
          const float2 values = __half22float2(reinterpret_cast<const __half2*>(received)[inside]);
          acc(2 * (chunk * kChunkPairs + inside)) += values.x;
          acc(2 * (chunk * kChunkPairs + inside) + 1) += values.y;
        }
      }
    }
  }

  // Scales the owned chunks and stores them, transposed through a ring of swizzled buffers. `slot` is the next one.
  template <class Pair, class Accumulator>
  CUTLASS_DEVICE void store(Accumulator& acc, uint32_t owned, int& slot) const {
    const int warp = thread / 32, lane = thread % 32;
    const int first_token = s.scales.first_token, first_row = s.scales.first_row + kTileN * group;
    float2 rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = s.scales.row[kTileN * group + 16 * warp + 8 * half + lane / 4];
      rows[half].x *= p.grow;
    }
    const int offset = (lane / 16 * 8 + lane % 8) * 128 + ((2 * warp + lane / 8 % 2) ^ lane % 8) * 16;
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      if (!(owned >> chunk & 1)) continue;
      uint8_t* buffer = s.out[group][slot];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 largest = reinterpret_cast<const float4*>(s.scales.largest)[8 * chunk + lane % 4 * 2 + half];
        const int pair = chunk * kChunkPairs + 4 * half;
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          float& value = acc(2 * pair + index);
          value = fmaf(value * rows[index / 2 % 2].x, (&largest.x)[index / 4 * 2 + index % 2], rows[index / 2 % 2].y);
        }
        cute::SM90_U16x8_STSM_T::copy(pack<Pair>(acc, pair), pack<Pair>(acc, pair + 1), pack<Pair>(acc, pair + 2),
                                      pack<Pair>(acc, pair + 3),
                                      *reinterpret_cast<cute::uint128_t*>(buffer + 2048 * half + offset));
      }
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
