// Stores each token in a row of its own choosing, and only the tokens that a tile really has.
#pragma once

#include "values.cuh"

namespace mx {

template <class Values_>
struct RowStore {
  using Values = Values_;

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

  // The part of a buffer that one thread takes to global memory: 16 bytes each of two tokens.
  struct Piece {
    static constexpr unsigned kPerToken = Values::kColumns / 8, kApart = 128 / kPerToken;
    uint4 values[2];
    int rows[2];

    CUTLASS_DEVICE Piece(const uint4* staged, const int* destinations, unsigned thread, bool both) {
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        rows[index] = index == 0 || both ? destinations[kApart * index + thread / kPerToken] : -1;
        values[index] = staged[128 * index + Values::place(thread / kPerToken, thread % kPerToken)];
      }
    }

    CUTLASS_DEVICE void write(const Sizes& p, int column) const {
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        uint16_t* out = static_cast<uint16_t*>(p.out) + int64_t(rows[index]) * p.out_stride + column;
        if ((rows[index] | column) >= 0) *reinterpret_cast<uint4*>(out) = values[index];
      }
    }
  };

  // Transposes the first chunks through two buffers in turn: one is read while the other is written.
  template <class Pair, class T>
  static CUTLASS_DEVICE void store(const Sizes& p, typename T::Storage& s, const typename T::Slot& slot,
                                   const Total<T>& total, uint32_t owned, int& next) {
    constexpr int kStep = kBatch<Values>;
    const int column = Values::column(p, slot.first_row + kTileN * total.group, total.thread % Piece::kPerToken);
    const float2 rows[] = {total.row(slot, 0), total.row(slot, 1)};
    const auto read = [&](int chunk) {
      return Piece(s.out[total.group][next ^ 1], slot.destination + chunk * kChunk, total.thread,
                   kStep == 1 || owned >> chunk + 1 & 1);
    };
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; chunk += kStep) {
      if (chunk == 0) {
        stage_batch<Values, Pair>(total, chunk, slot, rows, s.out[total.group][next]);
      } else {
        if (!(owned >> chunk & 1)) break;
        const Piece earlier = read(chunk - kStep);
        stage_batch<Values, Pair>(total, chunk, slot, rows, s.out[total.group][next]);
        earlier.write(p, column);
      }
      cutlass::arch::NamedBarrier::sync(128, total.group);
      next ^= 1;
    }
    read(__popc(owned) - 1 & -kStep).write(p, column);
  }

  static CUTLASS_DEVICE void finish(int) {}
};

}  // namespace mx
