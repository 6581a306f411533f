// Stores each token in a row of its own choosing, and only the tokens that a tile really has.
#pragma once

#include "total.cuh"

namespace mx {

// A Piece is the part of a staged chunk that one thread takes to global memory.
template <class Piece>
struct RowStore {
  struct Params {
    bool describe(const Arguments&) { return true; }
    CUTLASS_DEVICE void prefetch() const {}
  };

  template <class Format>
  static constexpr CUTLASS_HOST_DEVICE int buffers(int) {
    return 2;
  }

  template <int Tokens>
  struct PerToken {
    int destination[Tokens];  // each token's row of the output, or -1
  };

  struct Token {
    int destination;
    float factor;

    template <class Slot>
    CUTLASS_DEVICE float store(Slot& slot, int token, bool real, float scale) const {
      slot.destination[token] = real ? destination : -1;
      return scale * factor;
    }
  };

  static CUTLASS_DEVICE Token token(const Sizes& p, int row) {
    return {p.pairs ? __ldca(p.pairs + row) : row, p.factors ? __ldca(p.factors + row) : 1.f};
  }

  // Transposes the first chunks through two buffers in turn: one is read while the other is written.
  template <class Pair, class T>
  static CUTLASS_DEVICE void store(const Sizes& p, typename T::Storage& s, const typename T::Slot& slot,
                                   const Total<T>& total, uint32_t owned, int& next) {
    const int column = Piece::column(p, slot.first_row + kTileN * total.group, total.thread);
    const float2 rows[] = {total.row(slot, 0), total.row(slot, 1)};
    const auto read = [&](int chunk) {
      return Piece(reinterpret_cast<uint4*>(s.out[total.group][next ^ 1]), slot.destination + chunk * kChunk,
                   total.thread);
    };
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      if (chunk == 0) {
        total.template stage<Pair>(chunk, slot, rows, s.out[total.group][next]);
      } else {
        if (!(owned >> chunk & 1)) break;
        const Piece earlier = read(chunk - 1);
        total.template stage<Pair>(chunk, slot, rows, s.out[total.group][next]);
        earlier.template write<Pair>(p, column);
      }
      cutlass::arch::NamedBarrier::sync(128, total.group);
      next ^= 1;
    }
    read(__popc(owned) - 1).template write<Pair>(p, column);
  }

  static CUTLASS_DEVICE void finish(int) {}
};

CUTLASS_DEVICE uint4 staged_values(const uint4* staged, int token, int piece) {
  return staged[8 * token + (piece ^ token % 8)];
}

CUTLASS_DEVICE void store_values(const Sizes& p, int row, int column, const uint4& values) {
  uint16_t* out = static_cast<uint16_t*>(p.out) + int64_t(row) * p.out_stride + column;
  if ((row | column) >= 0) *reinterpret_cast<uint4*>(out) = values;
}

// Eight threads take a token's 128 bytes as they are. Paired columns go back to their halves.
struct Plain {
  uint4 values[2];
  int rows[2];

  // Of the output, or -1.
  static CUTLASS_DEVICE int column(const Sizes& p, int first_row, int thread) {
    static_assert(kPairedRows == 8);
    const int row = first_row + thread % 8 * 8;
    return row < p.n ? unpaired(p, row) : -1;
  }

  CUTLASS_DEVICE Plain(const uint4* staged, const int* destinations, int thread) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = destinations[16 * half + thread / 8];
      values[half] = staged_values(staged, 16 * half + thread / 8, thread % 8);
    }
  }

  template <class Pair>
  CUTLASS_DEVICE void write(const Sizes& p, int column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) store_values(p, rows[half], column, values[half]);
  }
};

using Rows = RowStore<Plain>;

}  // namespace mx
