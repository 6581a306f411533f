// Takes a finished tile to the Output. A multiprocessor sends 32 bytes a cycle, so most of that must overlap the next.
#pragma once

#include "total.cuh"

namespace mx {

template <class T>
struct Departure {
  static constexpr int kPrompt = T::kPrompt, kChunks = T::kChunks;

  const typename T::Params& p;
  typename T::Storage& s;
  Total<T> waiting;    // if the store is spread. Otherwise the tile waits in the running total
  uint32_t owned = 0;  // a bit for each chunk to store
  int slot = -1;       // the tile's scales, until it has left
  int buffer = 0;

  CUTLASS_DEVICE void begin(Total<T>& total, uint32_t chunks, int scales) {
    owned = chunks, slot = scales;
    store<0, kPrompt>(total);
    if constexpr (T::kSpreads) keep_rest(total, kChunks);
    if constexpr (kPrompt == kChunks) release();
  }

  CUTLASS_DEVICE void step(Total<T>& total) {
    if constexpr (T::kSpreads) {
      store<0, kPrompt>(waiting);
      keep_rest(waiting, kChunks - kPrompt);
    } else if constexpr (kPrompt < kChunks) {
      store<kPrompt, kChunks>(total);
      total.clear();
      release();
    }
  }

  // Stores more of the tile, if any is left. `kChunks` steps are enough for all.
  CUTLASS_DEVICE void steps(Total<T>& total, int count) {
#pragma unroll 1
    for (; slot >= 0 && count > 0; --count) step(total);
  }

  CUTLASS_DEVICE void keep_rest(const Total<T>& from, int end) {
    waiting.template take_rest<kPrompt>(from, end);
    if ((owned >>= kPrompt) == 0) release();
  }

  CUTLASS_DEVICE void release() {
    s.scales_empty[slot].arrive();
    slot = -1;
  }

  template <int Begin, int End>
  CUTLASS_DEVICE void store(const Total<T>& total) {
    if (p.out_dtype == kBfloat16) {
      T::Output::template store<__nv_bfloat162, Begin, End>(p, s, s.slots[slot], total, owned, buffer);
    } else {
      T::Output::template store<__half2, Begin, End>(p, s, s.slots[slot], total, owned, buffer);
    }
  }
};

}  // namespace mx
