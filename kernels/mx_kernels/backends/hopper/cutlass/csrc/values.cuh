// What an Output stores of a chunk of the total. It is staged in shared memory, as one swizzled line a token.
#pragma once

#include "gates.cuh"
#include "total.cuh"

namespace mx {

// A warpgroup's 64 columns as they are.
struct Plain {
  static constexpr int kColumns = kTileN;

  // The place of 16 bytes of a line, in such units.
  static CUTLASS_DEVICE int place(unsigned token, unsigned piece) { return 8 * token + (piece ^ token % 8); }

  // The output's column for a piece of the line that begins at a row of the tiles. Paired rows go back to their halves.
  static CUTLASS_DEVICE int column(const Sizes& p, int first_row, int piece) {
    static_assert(kPairedRows == 8);
    const int row = first_row + 8 * piece;
    return row < p.n ? unpaired(p, row) : -1;
  }

  template <class Pair, class T>
  static CUTLASS_DEVICE void stage(const Total<T>& total, int chunk, const typename T::Slot& slot,
                                   const float2 (&rows)[2], uint4* buffer) {
    const unsigned warp = total.thread / 32, lane = total.thread % 32;
    buffer += place(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[4];
      total.template round<Pair>(chunk, half, slot, rows, words);
      store_transposed(words, buffer + 128 * half);
    }
  }
};

// The 32 products of its paired rows. Gate and up are rounded first, as they would be on their way through memory.
template <class Gate>
struct Gated {
  static constexpr int kColumns = kTileN / 2;

  static CUTLASS_DEVICE int place(unsigned token, unsigned piece) { return 4 * token + (piece ^ token / 2 % 4); }

  static CUTLASS_DEVICE int column(const Sizes& p, int first_row, int piece) {
    const int row = first_row + 16 * piece;
    return row < p.n ? row / 2 : -1;
  }

  template <class Pair, class T>
  static CUTLASS_DEVICE void stage(const Total<T>& total, int chunk, const typename T::Slot& slot,
                                   const float2 (&rows)[2], uint4* buffer) {
    uint32_t products[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[4];
      total.template round<Pair>(chunk, half, slot, rows, words);
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        const float2 gate = widened<Pair>(words[2 * index]), up = widened<Pair>(words[2 * index + 1]);
        products[2 * half + index] =
            narrowed<Pair>({Gate::apply(total.p, gate.x, up.x), Gate::apply(total.p, gate.y, up.y)});
      }
    }
    store_transposed(products, buffer + place(total.thread % 32u, total.thread / 32u));
  }
};

// The chunks that fill a buffer.
template <class Values>
constexpr int kBatch = kTileN / Values::kColumns;

template <class Values, class Pair, class T>
CUTLASS_DEVICE void stage_batch(const Total<T>& total, int chunk, const typename T::Slot& slot, const float2 (&rows)[2],
                                uint4* buffer) {
#pragma unroll
  for (int part = 0; part < kBatch<Values>; ++part) {
    Values::template stage<Pair>(total, chunk + part, slot, rows, buffer + part * Values::place(kChunk, 0));
  }
}

}  // namespace mx
