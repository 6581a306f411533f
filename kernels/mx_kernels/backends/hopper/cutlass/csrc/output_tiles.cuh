// Stores a tile where it belongs in a dense output, by TMA.
#pragma once

#include "values.cuh"

namespace mx {

template <class Values_>
struct TileStore {
  using Values = Values_;

  struct Params {
    cute::TmaDescriptor map;

    bool describe(const Arguments& args) {
      const int columns = args.n / kBatch<Values>;
      return mx::describe(map, args.out, 2, columns, args.m, args.out_stride, Values::kColumns, kChunk);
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

  // Transposes the `owned` chunks through a ring of buffers, of which `next` is the next.
  template <class Pair, class T>
  static CUTLASS_DEVICE void store(const typename T::Params& p, typename T::Storage& s, const typename T::Slot& slot,
                                   const Total<T>& total, uint32_t owned, int& next) {
    const float2 rows[] = {total.row(slot, 0), total.row(slot, 1)};
    const int first_token = slot.first_token;
    const int column = (slot.first_row / unsigned(kTileN) + total.group) * Values::kColumns;
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; chunk += kBatch<Values>) {
      if (!(owned >> chunk & (1 << kBatch<Values>)-1)) continue;
      uint4* buffer = s.out[total.group][next];
      stage_batch<Values, Pair>(total, chunk, slot, rows, buffer);
      cute::tma_store_fence();
      if (total.thread == 0) cute::tma_store_wait<T::kBuffers - 2>();  // the next is free once all pass the barrier
      cutlass::arch::NamedBarrier::sync(128, total.group);
      if (total.thread == 0) {
#pragma unroll
        for (int part = 0; part < kBatch<Values>; ++part) {
          if (kBatch<Values> > 1 && !(owned >> chunk + part & 1)) continue;
          cute::SM90_TMA_STORE_2D::copy(&p.output.map, buffer + part * Values::place(kChunk, 0), column,
                                        first_token + (chunk + part) * kChunk);
        }
        cute::tma_store_arrive();
      }
      next = next + 1 < T::kBuffers ? next + 1 : 0;
    }
  }

  static CUTLASS_DEVICE void finish(int thread) {
    if (thread == 0) cute::tma_store_wait<0>();
  }
};

}  // namespace mx
