// Stores a tile where it belongs in a dense output, by TMA.
#pragma once

#include "total.cuh"

namespace mx {

struct TileStore {
  struct Params {
    cute::TmaDescriptor map;

    bool describe(const Arguments& args) {
      return mx::describe(map, args.out, 2, args.n, args.m, args.out_stride, kChunk);
    }
    CUTLASS_DEVICE void prefetch() const { cute::prefetch_tma_descriptor(&map); }
  };

  template <class Format>
  static constexpr CUTLASS_HOST_DEVICE int buffers(int chunks) {
    return chunks < 4 || Format::kInRegisters ? 2 : 3;
  }

  template <int Tokens>
  struct PerToken {};

  // What a scale thread learns of a token. `store` returns the factor for its results.
  struct Token {
    template <class Slot>
    CUTLASS_DEVICE float store(Slot&, int, bool, float scale) const {
      return scale;
    }
  };

  static CUTLASS_DEVICE Token token(const Sizes&, int) { return {}; }

  // Transposes the `owned` chunks through a ring of swizzled buffers, of which `next` is the next.
  template <class Pair, class T>
  static CUTLASS_DEVICE void store(const typename T::Params& p, typename T::Storage& s, const typename T::Slot& slot,
                                   const Total<T>& total, uint32_t owned, int& next) {
    const int first_token = slot.first_token, first_row = slot.first_row + kTileN * total.group;
    const float2 rows[] = {total.row(slot, 0), total.row(slot, 1)};
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      if (!(owned >> chunk & 1)) continue;
      uint8_t* buffer = s.out[total.group][next];
      total.template stage<Pair>(chunk, slot, rows, buffer);
      cute::tma_store_fence();
      if (total.thread == 0) cute::tma_store_wait<T::kBuffers - 2>();  // the next is free once all pass the barrier
      cutlass::arch::NamedBarrier::sync(128, total.group);
      if (total.thread == 0) {
        cute::SM90_TMA_STORE_2D::copy(&p.output.map, buffer, first_row, first_token + chunk * kChunk);
        cute::tma_store_arrive();
      }
      next = (next + 1) % T::kBuffers;
    }
  }

  static CUTLASS_DEVICE void finish(int thread) {
    if (thread == 0) cute::tma_store_wait<0>();
  }
};

}  // namespace mx
